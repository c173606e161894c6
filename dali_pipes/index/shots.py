"""Finds hard cuts in a stream of thumbnails, holding only a few of them.

A cut is a sudden change that motion does not explain, and that lasts. So a pan is no cut, since
each block of a frame is found nearby in the next, and nor is a flash, since the picture returns.
"""

from collections import deque
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Thumbnail = NDArray[np.int16]
"""(3, HEIGHT, WIDTH) RGB, on a scale of 0..255."""

HEIGHT, WIDTH = 32, 48
_BLOCK = 8
_REACH = 4  # pixels that a block may move from frame to frame
_FLASH = 3  # a change that is undone within this many frames is a flash
_AROUND = 5  # frames on each side that say how lively a shot is
_STILL_STEP = 4.0  # in levels, as is the next
_LEAST_CONTRAST = 12.0
_SUDDEN = 2.0  # times the usual step, to be looked at more closely
_UNLIKE = 0.25
_SUDDEN_AND_UNLIKE = 0.9  # their product: a jump within a still scene needs less unlikeness
_STANDS_OUT = 1.5  # times the usual unlikeness


class CutFinder:
    """Give `add` every frame in order, then call `finish`."""

    def __init__(self) -> None:
        self._recent: deque[Thumbnail] = deque(maxlen=2 * _AROUND + 2)
        self._steps: deque[float] = deque(maxlen=2 * _AROUND + 2)  # from the frame before
        self._count = 0
        self._cuts: list[int] = []

    def add(self, thumbnail: Thumbnail) -> None:
        before = self._recent[-1] if self._recent else thumbnail
        self._steps.append(_step(before, thumbnail))
        self._recent.append(thumbnail)
        self._count += 1
        self._judge(_AROUND)

    def finish(self) -> list[int]:
        """The frames that begin a new shot."""
        for later in reversed(range(_AROUND)):
            self._judge(later)
        return self._cuts

    def _judge(self, later: int) -> None:
        """Decide on the frame that has `later` frames after it."""
        at = len(self._recent) - 1 - later
        if at > 0 and self._steps[at] > _SUDDEN * _STILL_STEP and self._is_cut(at):
            self._cuts.append(self._count - 1 - later)

    def _is_cut(self, at: int) -> bool:
        frames, steps = self._recent, self._steps
        # The second liveliest neighbour is "usual": frames may repeat, and another cut may be near.
        others = sorted((i for i in range(1, len(frames)) if i != at), key=steps.__getitem__)
        usual = others[-2:][0] if len(others) > 1 else None
        suddenness = steps[at] / max(steps[usual] if usual else 0, _STILL_STEP)
        if suddenness < _SUDDEN:
            return False
        found = unlikeness(frames[at - 1], frames[at])
        if found < max(_UNLIKE, _SUDDEN_AND_UNLIKE / suddenness):
            return False
        if usual and found < _STANDS_OUT * unlikeness(frames[usual - 1], frames[usual]):
            return False
        pairs = product(range(max(at - 1 - _FLASH, 0), at), range(at, len(frames)))
        across = [(frames[a], frames[b]) for a, b in pairs if 1 < b - a <= _FLASH + 1]
        closest = sorted(across, key=lambda pair: _step(*pair))[:1]
        return all(unlikeness(*pair) > max(_UNLIKE, found / 2) for pair in closest)


def _step(first: Thumbnail, second: Thumbnail) -> float:
    return int(np.abs(first - second).sum(dtype=np.int32)) / first.size


def unlikeness(first: Thumbnail, second: Thumbnail) -> float:
    """What is left of the difference after motion, as a share of the pictures' contrast."""
    padded = np.pad(first, ((0, 0), (_REACH, _REACH), (_REACH, _REACH)), "edge")
    # A copy for each sideways move makes every shifted picture contiguous, which is far quicker.
    sideways = sliding_window_view(padded, WIDTH, 2).transpose(0, 2, 1, 3).copy()
    moved = sliding_window_view(sideways.reshape(3, 2 * _REACH + 1, -1), HEIGHT * WIDTH, 2)
    errors = moved[:, :, ::WIDTH] - second.reshape(3, 1, 1, -1)
    errors = np.abs(errors, out=errors).sum(0, np.int16)
    rows = errors.reshape(-1, _BLOCK, WIDTH).sum(1, np.int16)
    blocks = rows.reshape((2 * _REACH + 1) ** 2, -1, _BLOCK) @ np.ones(_BLOCK, np.int32)
    both = np.stack([first, second]).astype(np.float32)
    contrast = np.abs(both - both.mean((2, 3), keepdims=True)).mean()
    return float(blocks.min(0).sum() / second.size / max(contrast, _LEAST_CONTRAST))
