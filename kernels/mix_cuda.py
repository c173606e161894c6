"""Launches mix.cu on torch's current stream of the current device. The host never waits."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dali_pipes.kernels.cuda import OPTIONS, run_kernel
from dali_pipes.kernels.mix_task import Strided, Taps, pack

SOURCE = Path(__file__).with_name("mix.cu")
THREADS, PIXELS, FRAMES = 256, 4, 8  # as in mix.cu
_AXIS = np.dtype([("starts", np.int32), ("weights", np.int32), ("count", np.int32)])


def mix(out: Strided, *operands: Any) -> None:
    """Fill `out` from the operands of `pack`."""
    *planes, frames, height, width = out.shape
    threads = math.prod(planes) * -(-frames // FRAMES) * -(-height * width // PIXELS)
    _launch("mix", threads, pack(out, *operands))


def shrink(out: Strided, frame: Strided, taps: Taps) -> None:
    """Resize (..., 1, h, w) into `out`, which is float32 or float64."""
    table = upload(np.concatenate([taps.starts, taps.weights.view(np.int32)]))
    addresses = np.uint64(table.data_ptr()), np.uint64(table.data_ptr() + taps.starts.nbytes)
    axes = taps.entries.view(_AXIS)  # each goes by value, as one struct
    _launch("shrink", math.prod(out.shape), pack(out, None, frame), *axes, *addresses)


def upload(array: NDArray[Any]) -> torch.Tensor:
    """Torch's allocators reuse both buffers only in stream order, so either may be dropped."""
    return torch.from_numpy(array).pin_memory().to("cuda", non_blocking=True)


def _launch(name: str, threads: int, *arguments: Any) -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    run_kernel(_kernel(name), (-(-threads // THREADS),), THREADS, arguments, device)


@cache
def _kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(SOURCE.read_text(), name, options=OPTIONS)
