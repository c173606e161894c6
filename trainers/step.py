"""One step's gradients: mixed precision, gradient caching and DDP."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dali_pipes.trainers.caching import GradientCache
from dali_pipes.trainers.distributed import world_size
from dali_pipes.trainers.method import Method


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """The context in which a model runs at the `precision` setting."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    enabled = precision == "bf16" or (precision == "auto" and native)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


class _WholeStep(nn.Module):
    """Shows DDP a step as one forward pass, however many networks and calls it has."""

    def __init__(self, method: Method, device: torch.device) -> None:
        super().__init__()
        self.method = method
        # A backward pass through this alone makes DDP average the gradients gathered so far.
        self.trigger = nn.Parameter(torch.zeros((), device=device))

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class Step:
    """Leaves the gradient of the whole batch's loss in a method's parameters, on every rank."""

    def __init__(
        self, method: Method, device: torch.device, precision: str, chunk_size: int | None
    ) -> None:
        self.method, self.device, self.precision = method, device, precision
        self.ddp = None
        if world_size() > 1:
            if device.type == "cuda":
                nn.SyncBatchNorm.convert_sync_batchnorm(method)
            self.ddp = DistributedDataParallel(
                _WholeStep(method, device), find_unused_parameters=True
            )
        self.cache = GradientCache(method.model, chunk_size) if chunk_size else None
        # In torch 2.14, oneDNN's bf16 Conv3d gives garbage weight gradients for inputs of 2 frames,
        # which is what reaches the last stage of R3D-18.
        has_conv3d = any(isinstance(module, nn.Conv3d) for module in method.modules())
        self.avoid_onednn = device.type == "cpu" and precision == "bf16" and has_conv3d

    def __call__(self, batch: Any) -> dict[str, Tensor]:
        """Run the forward and backward passes, and return this rank's figures."""
        if not self.avoid_onednn:
            return self._passes(batch)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return self._passes(batch)

    def _passes(self, batch: Any) -> dict[str, Tensor]:
        self.method.zero_grad()
        if self.cache is not None:
            figures = self._figures(batch)
            self.cache.backward(figures["loss"])
            if self.ddp is not None:
                self.ddp(self.ddp.module.trigger.clone).backward()
        else:
            figures = self.ddp(lambda: self._figures(batch)) if self.ddp else self._figures(batch)
            figures["loss"].backward()
        return figures

    def _figures(self, batch: Any) -> dict[str, Tensor]:
        result = self.method.loss(batch, self._encode)
        figures = result if isinstance(result, Mapping) else {"loss": result}
        tensors = {name: torch.as_tensor(v, device=self.device) for name, v in figures.items()}
        # DDP waits for a gradient from every parameter that an output depends on.
        return {name: v if name == "loss" else v.detach().clone() for name, v in tensors.items()}

    def _encode(self, *args: Any, **keywords: Any) -> Any:
        model = self.method.model if self.cache is None else self.cache
        with autocast(self.device, self.precision):
            return model(*args, **keywords)
