"""Launches render.cu through CuPy, on torch's memory and torch's current stream."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dali_pipes.kernels.launch import Launch

SOURCE = Path(__file__).with_name("render.cu")
OPTIONS = ("--std=c++17",)
THREADS, ROWS, COLUMNS = 256, 16, 128  # as in render.cu


def render(launch: Launch, device: torch.device) -> None:
    """Queue every clip of `launch`, whose addresses are on `device`. The host does not wait.

    The arguments go up in one copy. Torch's allocators reuse its two buffers only in stream order.
    """
    parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in launch]
    # Jobs and frames come first and are multiples of 8 bytes, so every part is aligned.
    offsets = np.cumsum([0, *map(len, parts)])
    staged = torch.empty(int(offsets[-1]), dtype=torch.uint8, pin_memory=True)
    np.concatenate(parts, out=staged.numpy())
    uploaded = staged.to(device, non_blocking=True)

    jobs = launch.jobs
    rows = np.where(jobs["transposed"], jobs["width"], jobs["height"])
    columns = jobs["width"] + jobs["height"] - rows
    tiles = -(-rows // ROWS) * -(-columns // COLUMNS)
    grid = (int(tiles.max()), int(jobs["frame_count"].max()), len(jobs))
    addresses = tuple(np.uint64(uploaded.data_ptr() + int(offset)) for offset in offsets[:-1])
    run_kernel(_kernel(), grid, THREADS, addresses, device)


def run_kernel(
    kernel: Any,
    grid: tuple[int, ...],
    threads: int,
    arguments: tuple[Any, ...],
    device: torch.device,
) -> None:
    """Queue a CuPy kernel on torch's current stream of `device`."""
    import cupy

    # `with Device` would restore the thread's former device, and so create a context on GPU 0.
    cupy.cuda.Device(device.index).use()
    with cupy.cuda.Stream.from_external(torch.cuda.current_stream(device)):
        kernel(grid, (threads,), arguments)


@cache
def _kernel() -> Any:
    import cupy

    return cupy.RawKernel(SOURCE.read_text(), "render", options=OPTIONS)
