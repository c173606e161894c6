"""What losses and trainers share between ranks. Everything here also works in one process."""

import atexit
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def rank() -> int:
    """This process's rank; 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """The number of ranks; 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def join_ranks(device: str = "auto") -> torch.device:
    """Pick this rank's device and, under torchrun, join the process group until exit."""
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is 'cuda', but torch finds no GPU; use 'cpu' or 'auto'")
    chosen, backend = torch.device("cpu"), "gloo"
    if device != "cpu" and torch.cuda.is_available():
        chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(chosen)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group(backend)
        atexit.register(_leave_ranks)
    return chosen


def _leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def on_first_rank(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 and give every rank its result, or its error, so that none hangs."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def sum_over_ranks(values: Tensor) -> Tensor:
    """The element-wise sum of every rank's `values`, without a gradient."""
    total = values.detach().clone()
    if world_size() > 1:
        dist.all_reduce(total)
    return total


class _GatherRows(torch.autograd.Function):
    """torch's own differentiable all_gather needs the same number of rows on every rank."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int]) -> Tensor:
        ctx.counts = counts
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Every rank's loss depends on this rank's rows.
        return sum_over_ranks(gradient.contiguous()).split(ctx.counts)[rank()], None


def gather(*tensors: Tensor) -> tuple[slice, list[Tensor]]:
    """Concatenate every rank's rows, in rank order, keeping gradients.

        local, (everyone, ids) = gather(embeddings, ids)     # everyone[local] is embeddings

    Args:
        tensors: embeddings, ids or masks, each (B, ...). B may differ between ranks.

    Returns:
        Where this rank's rows lie, and the tensors of the whole batch.
    """
    count = len(tensors[0])
    if any(len(tensor) != count for tensor in tensors):
        raise ValueError(f"gather needs equal numbers of rows, got {[len(t) for t in tensors]}")
    if world_size() == 1:
        return slice(0, count), list(tensors)
    own = torch.zeros(world_size(), dtype=torch.int64, device=tensors[0].device)
    own[rank()] = count
    counts = sum_over_ranks(own).tolist()
    start = sum(counts[: rank()])
    return slice(start, start + count), [_GatherRows.apply(t, counts) for t in tensors]


def mean_over_ranks(losses: Tensor, counted: Tensor | None = None) -> Tensor:
    """This rank's share of the mean of `losses` (B,) over the `counted` (B,) rows of all ranks.

    DDP averages gradients over ranks, so the share is scaled for that average to be the whole
    batch's mean, even when ranks count different numbers of rows. With no row at all it is 0.
    """
    if counted is None:
        counted = torch.ones_like(losses, dtype=torch.bool)
    rows = sum_over_ranks(counted.sum()).clamp(min=1)
    return torch.where(counted, losses, 0).sum() * world_size() / rows


def collect(ids: Tensor, *tensors: Tensor) -> list[Tensor]:
    """`ids` (N,) and `tensors` (N, ...) from every rank, sorted by id: the end of an evaluation."""
    _, parts = gather(ids, *tensors)
    order = parts[0].argsort(stable=True)
    return [part[order] for part in parts]
