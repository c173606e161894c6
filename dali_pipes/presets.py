"""Ready recipes. The constants are for `views=`; the functions give a loader's keywords."""

from typing import Any

from dali_pipes import checks
from dali_pipes.recipe import Augment, TileNoise, View

_ANCHOR = View("anchor")

TWO_VIEWS = (_ANCHOR, View("positive"))
NOISY_POSITIVE = (_ANCHOR, View("positive", noise=TileNoise()))
SPEED_NEGATIVE = (*NOISY_POSITIVE, View("speed_negative", speed="different"))
QUADRUPLE = (*SPEED_NEGATIVE, View("noisy_speed_negative", speed="different", noise=TileNoise()))
TWO_SPEEDS = (_ANCHOR, View("positive", speed="different"))
"""The warm-up pair: two clips at different strides."""


def kinetics(stride: int = 4) -> dict[str, Any]:
    """One clip for supervised training. At size 224 the short side is drawn from 256 to 320."""
    augment = Augment.only(zoom=(256 / 224, 320 / 224), flip=0.5)
    return {"views": (View("clip", speed=stride),), "window": None, "augment": augment}


def something_something() -> dict[str, Any]:
    """One clip spread over the whole video, and never mirrored: labels tell left from right."""
    augment = Augment.only(zoom=(256 / 224, 320 / 224))
    return {"views": (View("clip", speed="spread"),), "augment": augment}


def clip(train: bool = True) -> dict[str, Any]:
    """CLIP's images: bicubic, with its mean and deviation, and a crop of 90% or more to train."""
    return {
        "augment": Augment.only(area=(0.9, 1)) if train else Augment.only(zoom=1),
        "views": (View("image", crop=None if train else 0.5),),
        "interpolation": "bicubic",
        "mean": (0.48145466, 0.4578275, 0.40821073),
        "std": (0.26862954, 0.26130258, 0.27577711),
    } | ({} if train else {"shuffle": False, "drop_last": False})


def evaluation(
    clips: int = 10, crops: int = 1, *, stride: int | None = 4, zoom: float = 1.0
) -> dict[str, Any]:
    """Evenly spaced clips with a centre crop or three crops. Nothing is random.

    The short side is resized to `zoom` × `size`. With `stride=None`, each clip is spread over the
    video, at its own offset. The views are named "clip0_crop0", "clip0_crop1" and so on.
    """
    checks.whole("clips", clips)
    places = {1: (0.5,), 3: (0, 0.5, 1)}[checks.one_of("crops", crops, (1, 3))]
    if stride is None or clips == 1:
        starts = [(clip + 0.5) / clips for clip in range(clips)]
    else:
        starts = [clip / (clips - 1) for clip in range(clips)]
    views = tuple(
        View(
            f"clip{i}_crop{j}", speed="spread" if stride is None else stride, start=start, crop=crop
        )
        for i, start in enumerate(starts)
        for j, crop in enumerate(places)
    )
    return {
        "views": views,
        "augment": Augment.only(zoom=zoom),
        "shuffle": False,
        "drop_last": False,
    }
