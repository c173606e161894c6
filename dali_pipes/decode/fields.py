"""Makes an interlaced frame progressive, from that frame alone, so others wanted change nothing.

FFmpeg's only such filter, `estdif`, takes several times as long as decoding.
"""

import re

import av
import numpy as np


def can_interpolate(pixel_format: str) -> bool:
    """Whether each sample is a byte or a little-endian word."""
    return bool(re.fullmatch(r"yuv\w+p(\d+le)?|rgb24", pixel_format))


def keep_field(frame: av.VideoFrame, *, bottom: bool) -> None:
    """Overwrite each row of the other field with the mean of its neighbours. Rows run top down."""
    deep = frame.format.components[0].bits > 8
    for plane in frame.planes:
        rows = np.frombuffer(plane, "<u2" if deep else "u1")  # type: ignore[call-overload]
        rows = rows.reshape(plane.height, -1)
        if len(rows) < 2:
            continue
        first = int(bottom)
        above, below = rows[first:-2:2], rows[first + 2 :: 2]
        rows[first + 1 : -1 : 2] = (above | below) - ((above ^ below) >> 1)  # cannot overflow
        if bottom:
            rows[0] = rows[1]
        if len(rows) % 2 == first:
            rows[-1] = rows[-2]
