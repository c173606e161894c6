"""Gradient caching: a contrastive batch larger than the activations that fit in memory."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.checkpoint import get_device_states, set_device_states


@dataclass
class _Call:
    """What it takes to repeat one call exactly."""

    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    chunks: tuple[Tensor, ...]
    buffers: list[Tensor]
    random_state: Tensor
    gpu_random_state: tuple[list[int], list[Tensor]]
    autocast: dict[str, Any]
    outputs: Any = None

    def run(self, model: nn.Module, rows: Tensor) -> Any:
        args, keywords = tree_map_only(Tensor, lambda tensor: tensor[rows], self.inputs)
        # Autocast's cache would hand the second pass weights that were cast without a graph.
        with torch.autocast(**self.autocast, cache_enabled=False):
            return model(*args, **keywords)


class GradientCache:
    """Runs a model in chunks, twice, for the gradient of a loss over the whole batch.

        cache = GradientCache(model, chunk_size=32)
        loss = quadruple_loss(cache(clips.flatten(0, 1)).unflatten(0, (-1, 4)))
        cache.backward(loss)        # in place of loss.backward()

    The first pass keeps only outputs. `backward` finds the loss's gradient at those, then repeats
    each chunk with a graph. Both passes see the same dropout and autocast, and BatchNorm's running
    statistics count each chunk once. A DDP model reduces its gradients once, after the last chunk.

    Args:
        model: takes and returns tensors (or tuples and dicts of them) with one row per sample.
            Other arguments reach every chunk as they are.
        chunk_size: the most rows in a chunk. Chunks are of equal size, to within one row.
        shuffle: deal rows to chunks at random, so that BatchNorm's statistics cannot reveal which
            rows belong together. Outputs keep the order of the inputs.
    """

    def __init__(self, model: nn.Module, chunk_size: int, *, shuffle: bool = True) -> None:
        if chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, got {chunk_size}")
        self.model, self.chunk_size, self.shuffle = model, chunk_size, shuffle
        self._bare = model.module if isinstance(model, DistributedDataParallel) else model
        self._calls: list[_Call] = []

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """The model's outputs for all rows. May be called several times before `backward`."""
        tensors = [leaf for leaf in tree_leaves((args, keywords)) if isinstance(leaf, Tensor)]
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
            raise ValueError(f"inputs must be tensors with the same rows, got shapes {shapes}")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise ValueError("an input requires a gradient; move what computes it into the model")
        count = len(tensors[0])
        order = torch.randperm(count) if self.shuffle else torch.arange(count)
        weights = list(self._bare.parameters())
        device = (weights or tensors)[0].device.type
        call = _Call(
            inputs=(args, keywords),
            chunks=order.tensor_split(math.ceil(count / self.chunk_size)),
            buffers=self._copy_buffers(),
            random_state=torch.get_rng_state(),
            gpu_random_state=get_device_states((weights or tensors)[0]),
            autocast={
                "device_type": device,
                "enabled": torch.is_autocast_enabled(device),
                "dtype": torch.get_autocast_dtype(device),
            },
        )
        with torch.no_grad():
            # A copy, since an output that is a view (a class token) pins its whole activation.
            parts = [tree_map(torch.clone, call.run(self._bare, rows)) for rows in call.chunks]
            place = order.argsort()
            call.outputs = tree_map(lambda *chunks: torch.cat(chunks)[place], *parts)
        if torch.is_grad_enabled():
            for output in tree_leaves(call.outputs):
                output.requires_grad_(output.is_floating_point())
            self._calls.append(call)
        return call.outputs

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of `loss` to the model's parameters and to any that the loss has."""
        calls, self._calls = self._calls, []
        loss.backward()
        calls = [c for c in calls if any(out.grad is not None for out in tree_leaves(c.outputs))]
        buffers = self._copy_buffers()
        for call in calls:
            self._set_buffers(call.buffers)
            with torch.random.fork_rng(devices=call.gpu_random_state[0]):
                torch.set_rng_state(call.random_state)
                set_device_states(*call.gpu_random_state, device_type=call.autocast["device_type"])
                for rows in call.chunks:
                    with self._reducing(call is calls[-1] and rows is call.chunks[-1]):
                        self._repeat(call, rows)
        self._set_buffers(buffers)

    def _repeat(self, call: _Call, rows: Tensor) -> None:
        pairs = zip(tree_leaves(call.run(self.model, rows)), tree_leaves(call.outputs), strict=True)
        used = [(new, old.grad) for new, old in pairs if new.requires_grad and old.grad is not None]
        if used:
            torch.autograd.backward([new for new, _ in used], [grad[rows] for _, grad in used])

    def _reducing(self, reduce: bool) -> AbstractContextManager[Any]:
        if isinstance(self.model, DistributedDataParallel) and not reduce:
            return self.model.no_sync()
        return nullcontext()

    def _copy_buffers(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self._bare.buffers()]

    @torch.no_grad()
    def _set_buffers(self, values: list[Tensor]) -> None:
        for buffer, value in zip(self._bare.buffers(), values, strict=True):
            buffer.copy_(value)
