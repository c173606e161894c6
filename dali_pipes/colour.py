"""Colour as matrices. An affine one is (3, 4), and gives RGB on a scale of 0..255."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

LUMA_WEIGHTS = {  # of red and blue
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}
GREY = np.array([0.299, 0.587, 0.114])


@cache
def to_rgb(matrix: str, full_range: bool) -> Floats:
    """The affine matrix from 8-bit planes to RGB. `matrix` is "rgb" or in `LUMA_WEIGHTS`."""
    if matrix == "rgb":
        return np.eye(3, 4)
    red, blue = LUMA_WEIGHTS[matrix]
    luma = np.array([red, 1 - red - blue, blue])
    from_rgb = np.stack(
        [luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)]
    )
    if not full_range:
        from_rgb *= np.array([[219], [224], [224]]) / 255
    linear = np.linalg.inv(from_rgb)
    return np.c_[linear, -linear @ [0 if full_range else 16, 128, 128]]


def compose(second: Floats, first: Floats) -> Floats:
    """The affine matrix that applies `first` and then `second`. Leading dimensions broadcast."""
    both = second[..., :3] @ first
    both[..., 3] += second[..., 3]
    return both


def reinterpret(used: Floats, right: Floats) -> Floats:
    """The affine matrix that corrects RGB which was converted with `used` in place of `right`."""
    return compose(right, np.linalg.inv(np.r_[used, [[0, 0, 0, 1]]])[:3])


def jitter(
    brightness: Floats, contrast: Floats, saturation: Floats, hue: Floats
) -> tuple[Floats, Floats]:
    """Return (..., 3, 3) matrices A and B such that `A·pixel + B·mean pixel` is the jittered pixel.

    The first three are torchvision's factors. `hue` is in turns, about the grey axis.
    """
    brightness, contrast, saturation, angle = (
        each[..., None, None] for each in (brightness, contrast, saturation, 2 * np.pi * hue)
    )
    grey, axis = np.tile(GREY, (3, 1)), np.full((3, 3), 1 / 3)
    quarter_turn = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
    turn = axis + np.cos(angle) * (np.eye(3) - axis) + np.sin(angle) * quarter_turn
    saturate = grey + saturation * (np.eye(3) - grey)
    return brightness * contrast * (turn @ saturate), brightness * (1 - contrast) * grey
