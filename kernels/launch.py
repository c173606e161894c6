"""The arguments of one launch. The CUDA and Numba kernels take the very same arrays."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FLOAT32, FLOAT16, BFLOAT16, UINT8 = range(4)
"""The values of a job's `dtype`."""

PROBE = 16
"""A clip's mean is taken over PROBE × PROBE points of its crop, spread over its frames."""

# One clip to make. `struct Job` in render.cu has the same fields in the same order.
# Where a field comes twice, the first is for plane 0 and the second for planes 1 and 2.
JOB = np.dtype(
    [
        ("out", np.int64),  # address
        ("out_strides", np.int64, 4),  # channel, time, row, column; in elements
        ("noise", np.int64),  # address of a float32 (3, noise_height, noise_width) tile, or 0
        ("noise_height", np.int32),
        ("noise_width", np.int32),
        ("height", np.int32),
        ("width", np.int32),
        ("dtype", np.int32),
        ("first_frame", np.int32),  # in Launch.frames
        ("frame_count", np.int32),
        ("transposed", np.int32),  # the source's rows become the output's columns
        ("step", np.int32),  # bytes from pixel to pixel: 1 for planes, 3 for packed RGB
        ("row_bytes", np.int32, 2),  # how much of a row may be read
        ("row_taps", np.int32, (2, 3)),  # place in Launch.starts, in Launch.weights; tap count
        ("column_taps", np.int32, (2, 3)),
        ("colour", np.float32, (3, 4)),  # RGB in 0..255 from (plane 0, plane 1, plane 2, 1)
        ("from_mean", np.float32, (3, 3)),  # what the planes' means add to that: contrast's pivot
        ("noise_weight", np.float32),
        ("scale", np.float32, 3),
        ("bias", np.float32, 3),
    ],
    align=True,
)


class Launch(NamedTuple):
    """Any number of clips, from any number of videos.

    Output `i` of an axis is `Σ_k weights[w + i·count + k] · source[starts[s + i] + k]`, where
    `(s, w, count)` is the axis's entry in the job. Starts only rise or only fall along an axis.
    """

    jobs: NDArray[np.void]
    frames: NDArray[np.int64]
    """(F, 2, 3): the address of each plane, then its row stride in bytes."""
    starts: NDArray[np.int32]
    weights: NDArray[np.float32]
