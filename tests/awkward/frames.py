"""Frames that say what they are, so that a reader can be tested with no reference decoder.

Shown upright, a frame is a grid of 8 x 8 cells:

    row 0      orientation marker: left half white, right half black
    row 1      the frame's number, as an 8-bit Gray code (white is 1)
    row 2      row 1 inverted
    row 3      eight flat patches of known colour, the first three fully saturated
    rows 4-7   drifting scenery, which gives the encoders motion to predict

The readers take one whole frame as height x width x 3 RGB in 0-255, at any size and aspect.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

Pixels = NDArray[np.uint8]
Cells = NDArray[np.float64]

GRID = 8
MARKER_ROW, CODE_ROW, INVERTED_CODE_ROW, PATCH_ROW, FIRST_SCENERY_ROW = range(5)
PATCH_COLOURS = np.array(
    [
        (255, 0, 0),
        (0, 255, 0),
        (0, 0, 255),
        (200, 200, 40),
        (40, 200, 200),
        (200, 40, 200),
        (32, 32, 32),
        (224, 224, 224),
    ]
)
SCENE_COLOURS = np.array([(80, 110, 170), (180, 170, 90), (110, 60, 70), (110, 180, 170)])
BT601_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])

COLOUR_TOLERANCE = 10.0
"""Lossy coding keeps `colour_error` below this; a wrong matrix or range puts it above."""


# Reading a frame


def read_frame_number(rgb: ArrayLike) -> int | None:
    """Return the number on the frame, whichever way up it is, or None if it is illegible."""
    cells = _turn_upright(cell_colours(rgb))
    if cells is None:
        return None
    contrast = (cells[CODE_ROW] - cells[INVERTED_CODE_ROW]).mean(axis=-1)
    if np.abs(contrast).min() < 128:
        return None
    binary_digits = np.cumsum(contrast > 0) % 2
    return int(np.packbits(binary_digits)[0])


def is_upright(rgb: ArrayLike) -> bool:
    """Return whether the frame is neither rotated nor mirrored."""
    return _has_marker_on_top(cell_colours(rgb))


def colour_error(rgb: ArrayLike, *, grey: bool = False, patches: slice = slice(None)) -> float:
    """Return the worst channel error of any patch, in levels of 255, whichever way up.

    Pass ``grey=True`` for a file stored without colour. The result is infinite if the
    marker cannot be found.
    """
    cells = _turn_upright(cell_colours(rgb))
    if cells is None:
        return float("inf")
    wanted = (PATCH_COLOURS @ BT601_LUMA_WEIGHTS)[:, None] if grey else PATCH_COLOURS
    return float(np.abs(cells[PATCH_ROW] - wanted)[patches].max())


def cell_colours(rgb: ArrayLike) -> Cells:
    """Average the middle of each cell, away from the edges that coding and resizing blur."""
    image = np.asarray(rgb)
    if image.ndim != 3 or image.shape[2] != 3 or min(image.shape[:2]) < GRID:
        raise ValueError(f"need height x width x 3, at least {GRID} x {GRID}; got {image.shape}")

    def middles(length: int) -> NDArray[np.int64]:
        cell = length / GRID
        span = max(1, int(0.4 * cell))
        starts = np.round((np.arange(GRID) + 0.5) * cell - span / 2).astype(int)
        return starts[:, None] + np.arange(span)

    return image[middles(image.shape[0])].mean(1)[:, middles(image.shape[1])].mean(2)


def _has_marker_on_top(cells: Cells) -> bool:
    left, right = np.split(cells[MARKER_ROW].mean(axis=-1), 2)
    return bool(left.min() > 192 and right.max() < 64)


def _turn_upright(cells: Cells) -> Cells | None:
    for side in (cells, cells[:, ::-1]):
        for quarter_turns in range(4):
            turned = np.rot90(side, quarter_turns)
            if _has_marker_on_top(turned):
                return turned
    return None


# Drawing a frame


@lru_cache(256)
def draw_frame(number: int, width: int, height: int, scene: int = 0) -> Pixels:
    """Return frame `number` (0-255), upright."""
    # A Gray code changes one cell per frame, so that counting never looks like a scene cut.
    code = np.unpackbits(np.array([number ^ (number >> 1)], np.uint8))
    cells = np.zeros((GRID, GRID, 3), np.uint8)
    cells[MARKER_ROW, : GRID // 2] = 255
    cells[CODE_ROW, code == 1] = 255
    cells[INVERTED_CODE_ROW, code == 0] = 255
    cells[PATCH_ROW] = PATCH_COLOURS
    rows = np.arange(height) * GRID // height
    frame = cells[rows][:, np.arange(width) * GRID // width]

    in_scenery = rows >= FIRST_SCENERY_ROW
    x = np.arange(width) / width + number / 128
    y = np.arange(height)[in_scenery, None] / height
    waves = 25 * np.sin(19 * x + (5 + 11 * scene) * y) + 15 * np.sin(53 * x) * np.cos(41 * y)
    frame[in_scenery] = SCENE_COLOURS[scene % len(SCENE_COLOURS)] + waves[..., None]
    return frame
