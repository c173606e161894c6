"""How each view looks: its crop, flip, blur and colour."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dali_pipes import colour
from dali_pipes.plan.random import Dice
from dali_pipes.recipe import Augment, View

Floats = NDArray[np.float64]

# Places are in pixels of the upright frame, as ((top, bottom), (left, right)).
LOOK = np.dtype(
    [
        ("box", np.float64, (2, 2)),  # what the output shows; left > right mirrors it
        ("limits", np.int64, (2, 2)),  # the pixels that the resampling filter may read
        ("sigma", np.float64),
        ("colour", np.float64, (3, 3)),  # applied to each RGB pixel
        ("from_mean", np.float64, (3, 3)),  # applied to the clip's mean RGB, and added
    ]
)

_ATTEMPTS = 10


def whole_frame(height: int, width: int) -> NDArray[np.void]:
    """One look that changes nothing."""
    edges = ((0, height), (0, width))
    return np.array([(edges, edges, 0, np.eye(3), np.zeros((3, 3)))], LOOK)


def plan_looks(
    augment: Augment, views: Sequence[View], size: tuple[int, int], dice: Dice, shapes: Floats
) -> NDArray[np.void]:
    """(B, V) looks. `shapes` is (B, 3): upright height, width and pixel aspect."""
    count = len(views)
    looks = np.zeros((len(shapes), count), LOOK)
    frame, aspect = shapes[:, None, :2], shapes[:, None, 2]

    # A crop of `extent` is taken from a grid of `grid` cells that spans the frame.
    if augment.zoom is None:
        grid, (extent, centred) = frame, _resized_crop(augment, dice, count, frame, aspect)
    else:
        shown = frame * np.stack([np.ones_like(aspect), aspect], -1)
        cover = (size / shown).max(-1) * dice.uniform("zoom", count, within=augment.zoom)
        tight = (size / shown).argmax(-1)[..., None] == np.arange(2)
        cover = (np.round(shown * cover[..., None]) / shown * tight).sum(-1, keepdims=True)
        grid = np.maximum(np.floor(shown * cover + 1e-6), size)
        extent, centred = np.broadcast_to(size, grid.shape), np.zeros(looks.shape, bool)
    spare = grid - extent
    corner = np.where(centred[..., None], spare // 2, dice.below("corner", spare + 1, count, 2))
    for place, view in enumerate(views):
        if view.crop is not None:
            longer = spare[:, place].argmax(-1)[:, None] == np.arange(2)
            corner[:, place] = np.round(np.where(longer, view.crop, 0.5) * spare[:, place])
    box = np.stack([corner, corner + extent], -1) * (frame / grid)[..., None]

    # Torchvision crops and then resizes in the one case, and resizes first in the other.
    looks["limits"] = box if augment.zoom is None else frame[..., None] * (0, 1)
    mirrored = dice.uniform("flip", count) < augment.flip
    box[mirrored, 1] = box[mirrored, 1, ::-1]
    looks["box"] = box
    blurred = dice.uniform("blur", count) < augment.blur
    looks["sigma"] = blurred * dice.uniform("sigma", count, within=augment.sigma)
    looks["colour"], looks["from_mean"] = _colours(augment, dice, count)
    return looks


def _resized_crop(
    augment: Augment, dice: Dice, count: int, frame: Floats, pixel_aspect: Floats
) -> tuple[Floats, NDArray[np.bool_]]:
    """(B, V, 2) height and width, and where no attempt fitted, so that the crop is centred."""
    own = frame[..., 1] / frame[..., 0]
    low, high = (
        (own, own) if augment.aspect is None else np.divide.outer(augment.aspect, pixel_aspect)
    )
    area = frame.prod(-1)[..., None] * dice.uniform("area", count, _ATTEMPTS, within=augment.area)
    bounds = np.log(low)[..., None], np.log(high)[..., None]
    ratio = np.exp(dice.uniform("aspect", count, _ATTEMPTS, within=bounds))
    tried = np.round(np.sqrt(np.stack([area / ratio, area * ratio], -1)))
    fits = ((tried >= 1) & (tried <= frame[:, :, None])).all(-1)
    first = np.take_along_axis(tried, fits.argmax(-1)[..., None, None], 2)[:, :, 0]

    nearest = np.clip(own, low, high)
    largest = np.minimum(np.round(frame[..., ::-1] * np.stack([1 / nearest, nearest], -1)), frame)
    failed = ~fits.any(-1)
    return np.where(failed[..., None], np.maximum(largest, 1), first), failed


def _colours(augment: Augment, dice: Dice, count: int) -> tuple[Floats, Floats]:
    jittered = dice.uniform("jitter", count) < augment.jitter

    def factor(name: str) -> Floats:
        strength = getattr(augment, name)
        return np.where(
            jittered, dice.uniform(name, count, within=(max(1 - strength, 0), 1 + strength)), 1
        )

    hue = jittered * dice.uniform("hue", count, within=(-augment.hue, augment.hue))
    matrix, from_mean = colour.jitter(
        factor("brightness"), factor("contrast"), factor("saturation"), hue
    )
    grey = dice.uniform("grey", count) < augment.grey
    matrix[grey] = (colour.GREY @ matrix[grey])[:, None]
    return matrix, from_mean
