"""Cropping, resizing, flipping and blurring along one axis, as one table of taps."""

import math
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

# Places are in source pixels, with pixel i covering i..i + 1.
AXIS = np.dtype(
    [
        ("begin", np.float64),  # where the first output begins
        ("end", np.float64),  # where the last one ends; less than `begin` flips the axis
        ("low", np.int64),  # the first pixel that may be read
        ("high", np.int64),  # one past the last
        ("size", np.int64),  # the number of outputs
        ("sigma", np.float64),  # of a Gaussian blur, in outputs; 0 for none
        ("cubic", np.int64),
    ]
)

_NEGLIGIBLE = 1e-9


@njit(nogil=True, error_model="numpy")
def _resize(axis: Any) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
    """Each output's first pixel, last pixel and weights, as torch's `antialias=True` has them."""
    scale = (axis.end - axis.begin) / axis.size
    stretch = max(abs(scale), 1.0)
    reach = stretch * (2 if axis.cubic else 1) - _NEGLIGIBLE
    first, last = np.empty(axis.size, np.int64), np.empty(axis.size, np.int64)
    weights = np.empty((axis.size, int(2 * reach) + 2))
    for i in range(axis.size):
        centre = min(max(axis.begin + (i + 0.5) * scale, axis.low), axis.high) - 0.5
        first[i] = max(math.ceil(centre - reach), axis.low)
        last[i] = min(math.floor(centre + reach), axis.high - 1)
        total = 0.0
        for k in range(last[i] - first[i] + 1):
            d = abs(first[i] + k - centre) / stretch
            if not axis.cubic:
                weights[i, k] = 1 - d
            elif d < 1:
                weights[i, k] = (1.5 * d - 2.5) * d * d + 1
            else:
                weights[i, k] = ((2.5 - 0.5 * d) * d - 4) * d + 2
            total += weights[i, k]
        for k in range(last[i] - first[i] + 1):
            weights[i, k] /= total
    return first, last, weights


@njit(nogil=True, error_model="numpy")
def _blur_radius(axis: Any) -> int:
    return min(int(3 * axis.sigma + 0.5), axis.size - 1)


@njit(nogil=True, error_model="numpy")
def _same(one: Any, other: Any) -> bool:
    places = one.begin == other.begin and one.end == other.end and one.size == other.size
    limits = one.low == other.low and one.high == other.high
    return places and limits and one.sigma == other.sigma and one.cubic == other.cubic


@njit(nogil=True, error_model="numpy", cache=True)
def build_taps(axes: Any) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float32]]:
    """Return (n, 3) entries for the jobs, and the `starts` and `weights` of a `Launch`."""
    outputs = capacity = 0
    for axis in axes:
        stretch = max(abs(axis.end - axis.begin) / axis.size, 1.0)
        outputs += axis.size
        capacity += axis.size * (int(stretch * (4 + 2 * _blur_radius(axis))) + 2)
    entries = np.empty((len(axes), 3), np.int32)
    starts, weights = np.empty(outputs, np.int32), np.zeros(capacity, np.float32)

    start_at = weight_at = 0
    for n, axis in enumerate(axes):
        if n and _same(axis, axes[n - 1]):  # as chroma's is when it is not subsampled
            for column in range(3):
                entries[n, column] = entries[n - 1, column]
            continue
        first, last, resize = _resize(axis)
        size, radius = axis.size, _blur_radius(axis)
        bell, total = np.ones(2 * radius + 1), 0.0
        for r in range(-radius, radius + 1):
            if r:
                bell[r + radius] = math.exp(-0.5 * (r / axis.sigma) ** 2)
            total += bell[r + radius]

        count = 1
        for i in range(size):
            before, after = max(i - radius, 0), min(i + radius, size - 1)
            starts[start_at + i] = min(first[before], first[after])
            count = max(count, max(last[before], last[after]) - starts[start_at + i] + 1)
        for i in range(size):
            start = starts[start_at + i] = min(starts[start_at + i], axis.high - count)
            for r in range(-radius, radius + 1):
                j = size - 1 - abs(size - 1 - abs(i + r))  # reflected at both ends
                at, share = weight_at + i * count + first[j] - start, bell[r + radius] / total
                for k in range(last[j] - first[j] + 1):
                    weights[at + k] += share * resize[j, k]
        entries[n, 0], entries[n, 1], entries[n, 2] = start_at, weight_at, count
        start_at += size
        weight_at += size * count
    return entries, starts[:start_at], weights[:weight_at]
