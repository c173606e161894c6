"""The argument of the tensor operators' kernels. CUDA and Numba take the very same bytes.

`mix` writes `(1 − weight)·video[start + t·stride, y, x] + weight·noise[y mod h, x mod w]`. With no
video it writes the noise alone, and with no noise it copies. `shrink` resizes the noise.
"""

import math
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_pipes.kernels.launch import BFLOAT16, FLOAT16, FLOAT32, UINT8

FLOAT64, INT8, UINT16, INT16, UINT32, INT32, INT64 = range(4, 11)
CODES = {
    "bool": UINT8,
    "uint8": UINT8,
    "int8": INT8,
    "uint16": UINT16,
    "int16": INT16,
    "uint32": UINT32,
    "int32": INT32,
    "int64": INT64,
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
    "float32": FLOAT32,
    "float64": FLOAT64,
}
AXES = 16

# Axes run backwards, so that broadcasting only pads the end: column, row, time, channel, ...
# The structs in mix.cu have the same fields in the same order.
OPERAND = np.dtype(
    [
        ("address", np.int64),  # or 0
        ("dtype", np.int64),
        ("value", np.float64),  # of every element, when there is no address
        ("strides", np.int64, AXES),  # in bytes
    ]
)
TASK = np.dtype(
    [
        ("out", np.int64),  # address of a contiguous array
        ("dtype", np.int64),
        ("item_size", np.int64),
        ("planes", np.int64),  # the product of the shape, from the channels on
        ("video_frames", np.int64),
        ("noise_height", np.int64),
        ("noise_width", np.int64),
        ("rank", np.int64),
        ("shape", np.int64, AXES),
        *((name, OPERAND) for name in ("video", "noise", "weight", "start", "stride")),
    ]
)
_HEAD, _OPERAND = struct.Struct(f"{8 + AXES}q"), struct.Struct(f"2qd{AXES}q")
_PADDING = [(0,) * (AXES - used) for used in range(AXES + 1)]


class Strided(NamedTuple):
    """An array on any device."""

    address: int
    dtype: str
    item_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    owner: object
    """Keeps the memory alive."""

    def with_time(self) -> "Strided":
        """(..., H, W) as (..., 1, H, W)."""
        address, dtype, item_size, shape, strides, owner = self
        shape, strides = (*shape[:-2], 1, *shape[-2:]), (*strides[:-2], 0, *strides[-2:])
        return Strided(address, dtype, item_size, shape, strides, owner)


class Taps(NamedTuple):
    """As in `Launch`."""

    entries: NDArray[np.int32]
    """(2, 3) for the rows and the columns: place in `starts`, place in `weights`, tap count."""
    starts: NDArray[np.int32]
    weights: NDArray[np.float32]


def pack(
    out: Strided,
    video: Strided | None,
    noise: Strided | None,
    weight: Strided | float = 1,
    start: Strided | float = 0,
    stride: Strided | float = 1,
) -> NDArray[np.void]:
    """One `TASK`. The first three are (..., C, T, H, W); the rest have only the leading axes."""
    shape = out.shape
    head = _HEAD.pack(
        out.address,
        CODES[out.dtype],
        out.item_size,
        math.prod(shape[:-3]),
        video.shape[-3] if video else 0,
        *(noise.shape[-2:] if noise else (0, 0)),
        len(shape),
        *shape[::-1],
        *_PADDING[len(shape)],
    )
    arrays = _operand(video or 0, ()), _operand(noise or 0, ())
    values = [_operand(each, (0, 0, 0, 0)) for each in (weight, start, stride)]
    return np.frombuffer(b"".join((head, *arrays, *values)), TASK)


def _operand(array: Strided | float, inner: tuple[int, ...]) -> bytes:
    if not isinstance(array, Strided):
        return _OPERAND.pack(0, 0, array, *_PADDING[0])
    steps = [step * (size > 1) for size, step in zip(array.shape, array.strides, strict=True)]
    padding = _PADDING[len(inner) + len(steps)]
    return _OPERAND.pack(array.address, CODES[array.dtype], 0, *inner, *steps[::-1], *padding)
