"""The tensor operators' kernels for CPUs. They hold no GIL, and are cached on disk.

Per-sample values must be float64. Sums are float32, or float64 for such an output.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray

from dali_pipes.kernels import lanes
from dali_pipes.kernels.lanes import LANES, inner
from dali_pipes.kernels.mix_rows import add_scaled, gather, pointer
from dali_pipes.kernels.mix_task import Strided, Taps, pack

_WORTH_A_THREAD = 1 << 21  # elements
_SINGLE, _DOUBLE = np.ones(1, np.float32), np.ones(1, np.float64)


def mix(out: Strided, *operands: Any) -> None:
    """Fill `out` from the operands of `pack`."""
    task, one = pack(out, *operands), _DOUBLE if out.dtype == "float64" else _SINGLE
    frames, threads = math.prod(out.shape[:-2]), _threads(math.prod(out.shape))
    share_out(partial(_mix, task, one), frames, threads)


def shrink(out: Strided, frame: Strided, taps: Taps) -> None:
    """Resize (..., 1, h, w) into `out`, which is float32 or float64."""
    task, one = pack(out, None, frame), _DOUBLE if out.dtype == "float64" else _SINGLE
    rows = math.prod(out.shape[:-1])
    threads = _threads(rows * int(taps.entries[0, 2]) * frame.shape[-1])
    share_out(partial(_shrink, task, one, *taps), rows, threads)


def _threads(elements: int) -> int:
    return min(elements // _WORTH_A_THREAD, torch.get_num_threads())


def share_out(work: Callable[[int, int], None], count: int, threads: int) -> None:
    """Call `work(first, end)` on equal parts of 0..count, side by side.

    Numba's own pools abort under `fork` or when two threads call at once, and a DataLoader or DALI
    does both. So these threads last for one call.
    """
    threads = min(threads, count)
    if threads <= 1:
        work(0, count)
        return
    edges = [count * part // threads for part in range(threads + 1)]
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(work, edges[1:-1], edges[2:])
        work(0, edges[1])
        list(others)


@inner
def _locate(task: Any, operand: Any, plane: int) -> int:
    address = operand.address
    for axis in range(3, task.rank):
        address += plane % task.shape[axis] * operand.strides[axis]
        plane //= task.shape[axis]
    return address


@inner
def _value(task: Any, operand: Any, plane: int) -> float:
    return pointer(_locate(task, operand, plane), 0.0)[0] if operand.address else operand.value


@inner
def _add_row(
    target: int, base: int, scale: Any, source: int, step: int, count: int, dtype: int
) -> None:
    add_scaled(target, base, scale, source, step, count, dtype)  # its loops are emitted once


@inner
def _fill_band(task: Any, plane: int, band: int, zeros: int, weight: Any, size: int) -> None:
    """Repeat each weighted row of the noise across the output's width."""
    noise, width, period = task.noise, task.shape[0], task.noise_width
    source = _locate(task, noise, plane)
    for y in range(task.noise_height):
        row, at = band + y * width * size, source + y * noise.strides[1]
        _add_row(row, zeros, weight, at, noise.strides[0], period, noise.dtype)
        for x in range(period, width, period):
            lanes.copy_bytes(row + x * size, row, min(period, width - x) * size)


@njit(nogil=True, error_model="numpy", cache=True)
def _mix(tasks: Any, one: NDArray[np.floating], first: int, end: int) -> None:
    """Write the frames `first` to `end`, counted through all planes."""
    task, size = tasks[0], one.itemsize
    video, width, height, frames = task.video, task.shape[0], task.shape[1], task.shape[2]
    step, period = video.strides[0], task.noise_height if task.noise.address else height
    run = period if video.strides[1] == width * step else 1  # rows that make one long row
    halves = task.noise.address and task.item_size == 2  # these are summed apart, then rounded

    band_length = task.noise_height * width
    scratch = np.zeros(2 + width + band_length * (2 if halves else 1) + 2 * LANES, one.dtype)
    zeros = np.int64(scratch.ctypes.data) + 2 * size
    band = zeros + width * size
    sums = band + band_length * size
    source = jump = 0
    for item in range(first, end):
        plane, time = item // frames, item % frames
        if item == first or time == 0:
            weight = _value(task, task.weight, plane)
            scratch[0], scratch[1] = weight, 1 - weight
            start = np.int64(_value(task, task.start, plane))
            source = _locate(task, video, plane) + start * video.strides[2]
            jump = np.int64(_value(task, task.stride, plane)) * video.strides[2]
            _fill_band(task, plane, band, zeros, scratch[0], size)
        for y in range(0, height, run):
            count = min(run, height - y) * width
            at = source + time * jump + y * video.strides[1]
            out = task.out + (item * height + y) * width * task.item_size
            if not task.noise.address:
                if step == task.item_size:
                    lanes.copy_bytes(out, at, count * step)
                else:
                    gather(out, at, step, count, task.item_size)
                continue
            result = band + y % period * width * size
            if video.address:
                target = sums if halves else out
                _add_row(target, result, scratch[1], at, step, count, video.dtype)
                result = target
            if halves:
                for x in range(0, count, LANES):
                    lanes.store_as(sums + 2 * x, lanes.load(result + 4 * x), task.dtype)
                result = sums
            if result != out:
                lanes.copy_bytes(out, result, count * task.item_size)
    scratch[0] = 0  # Numba frees an array after its last use by name


@njit(nogil=True, error_model="numpy", cache=True)
def _shrink(
    tasks: Any,
    one: NDArray[np.floating],
    entries: NDArray[np.int32],
    starts: NDArray[np.int32],
    weights: NDArray[np.float32],
    first: int,
    end: int,
) -> None:
    """Write the rows `first` to `end`, counted through all planes."""
    task = tasks[0]
    frame, width, height, length = task.noise, task.shape[0], task.shape[1], task.noise_width
    scratch = np.zeros(2 * length, one.dtype)
    zeros = np.int64(scratch.ctypes.data)
    row = zeros + length * one.itemsize
    out, sums = pointer(task.out, one[0]), pointer(row, one[0])
    down, across = (
        pointer(np.int64(weights.ctypes.data) + 4 * entries[0, 1], weights[0]),
        pointer(np.int64(weights.ctypes.data) + 4 * entries[1, 1], weights[0]),
    )
    row_count, column_count = entries[0, 2], entries[1, 2]
    for item in range(first, end):
        y = item % height
        source = _locate(task, frame, item // height) + starts[entries[0, 0] + y] * frame.strides[1]
        for k in range(row_count):
            weight, at = one[0] * down[y * row_count + k], source + k * frame.strides[1]
            _add_row(row, row if k else zeros, weight, at, frame.strides[0], length, frame.dtype)
        for x in range(width):
            total, left = scratch[0], starts[entries[1, 0] + x]
            for k in range(column_count):
                total += across[x * column_count + k] * sums[left + k]
            out[item * width + x] = total
