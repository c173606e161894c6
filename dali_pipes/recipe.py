"""What to make of each video: the views, their noise and their augmentation."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from dali_pipes import checks

Range = float | tuple[float, float]
"""One number, or (low, high) to draw from."""
DonorFrame = Literal["random", "first", "middle", "last"]
Interpolation = Literal["bilinear", "bicubic"]

MAX_SIZE = 4096
MAX_FRAMES = 4096


def _settle(settings: object, **values: Any) -> None:
    """Replace a frozen dataclass's fields with their checked, canonical forms."""
    for name, value in values.items():
        object.__setattr__(settings, name, value)


@dataclass(frozen=True)
class TileNoise:
    """Blend a frame of another video, shrunk and tiled, into every frame of a clip."""

    tiles: Range = 3
    """Tiles along both axes, or (rows, columns). 1 is a plain overlay; 2.5 leaves partial tiles."""
    _: KW_ONLY
    weight: Range = (0.1, 0.5)
    """λ in `(1 − λ)·clip + λ·noise`."""
    frame: DonorFrame = "random"
    """Which frame of the donor."""
    colour_distance: float | None = None
    """The donor's mean RGB must be farther than this from the video's, on a scale of 0..1."""

    def __post_init__(self) -> None:
        tiles = tuple(
            checks.number("tiles", each, 1) for each in checks.several("tiles", self.tiles, 2)
        )
        _settle(self, tiles=tiles, weight=checks.interval("weight", self.weight, 0, 1))
        checks.one_of("frame", self.frame, get_args(DonorFrame))
        if self.colour_distance is not None:
            distance = checks.number("colour_distance", self.colour_distance, 0, math.sqrt(3))
            _settle(self, colour_distance=distance)

    def tile_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The height and width of one tile in a frame of `size`."""
        rows, columns = checks.several("tiles", self.tiles, 2)
        return math.ceil(size[0] / rows), math.ceil(size[1] / columns)


@dataclass(frozen=True)
class View:
    """A clip with a role."""

    name: str
    _: KW_ONLY
    speed: Literal["anchor", "different", "spread"] | int = "anchor"
    """The anchor's stride; another of the loader's `strides`; a fixed stride; or "spread", which
    takes one frame from each of `frames` equal parts of the video."""
    noise: TileNoise | None = None
    start: float | None = None
    """Fixes the clip in time, from 0 (as early as it fits) to 1 (as late). None draws it."""
    crop: float | None = None
    """Fixes the crop along the frame's longer side, from 0 to 1. None draws it."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            checks.refuse("a view's name", self.name, "some text")
        if isinstance(self.speed, str):
            if self.speed not in ("anchor", "different", "spread"):
                checks.refuse("speed", self.speed, "'anchor', 'different', 'spread' or a stride")
        else:
            _settle(self, speed=checks.whole("speed", self.speed))
        if not isinstance(self.noise, TileNoise | None):
            checks.refuse("noise", self.noise, "a TileNoise or None")
        for name in ("start", "crop"):
            if getattr(self, name) is not None:
                _settle(self, **{name: checks.number(name, getattr(self, name), 0, 1)})


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Drawn for each view, and constant within it. The numbers mean what torchvision's do."""

    area: Range = (0.3, 1.0)
    """The share of the frame that the crop covers."""
    aspect: Range | None = (3 / 4, 4 / 3)
    """The crop's width over its height. None is the frame's own."""
    zoom: Range | None = None
    """In place of `area` and `aspect`: resize the frame until it just covers `zoom` × `size`,
    keeping its shape, and cut `size` from it."""
    flip: float = 0.5
    """The probability of a mirror image."""
    jitter: float = 0.8
    """The probability of colour jitter, whose strengths are the next four."""
    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.4
    hue: float = 0.1
    grey: float = 0.2
    """The probability of losing all colour."""
    blur: float = 0.5
    """The probability of a Gaussian blur."""
    sigma: Range = (0.1, 2.0)
    """The blur's deviation, in output pixels."""

    def __post_init__(self) -> None:
        for name in ("flip", "jitter", "grey", "blur"):
            _settle(self, **{name: checks.number(name, getattr(self, name), 0, 1)})
        for name in ("brightness", "contrast", "saturation"):
            _settle(self, **{name: checks.number(name, getattr(self, name))})
        _settle(
            self,
            hue=checks.number("hue", self.hue, 0, 0.5),
            area=checks.interval("area", self.area, 0.001, 1),
            aspect=None
            if self.aspect is None
            else checks.interval("aspect", self.aspect, 0.01, 100),
            zoom=None if self.zoom is None else checks.interval("zoom", self.zoom, 1, 100),
            sigma=checks.interval("sigma", self.sigma, 0, 50),
        )

    @classmethod
    def only(cls, **steps: Any) -> "Augment":
        """Just the named steps, such as `Augment.only(flip=0.5)`. All others are off."""
        off: dict[str, Any] = {
            "area": 1,
            "aspect": None,
            "flip": 0,
            "jitter": 0,
            "grey": 0,
            "blur": 0,
        }
        if "area" in steps:
            del off["aspect"]
        return cls(**(off | steps))


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Every setting that the plan depends on. `VideoPairLoader` documents them."""

    frames: int
    size: tuple[int, int]
    strides: tuple[int, ...]
    fps: float | None
    window: float | None
    views: tuple[View, ...]
    augment: Augment
    interpolation: Interpolation
    single_shot: bool

    @classmethod
    def checked(
        cls,
        *,
        frames: int,
        size: int | tuple[int, int],
        strides: int | Sequence[int],
        fps: float | None,
        window: float | None,
        views: Sequence[View],
        augment: Augment | None,
        interpolation: Interpolation,
        single_shot: bool,
    ) -> "Recipe":
        listed = isinstance(views, Sequence) and all(isinstance(each, View) for each in views)
        if not listed or not views or len({each.name for each in views}) < len(views):
            checks.refuse("views", views, "a list of View with different names")
        given = strides if isinstance(strides, Sequence) else [strides]
        speeds = tuple(dict.fromkeys(checks.whole("strides", each) for each in given))
        if len(speeds) < 1 + any(each.speed == "different" for each in views):
            checks.refuse("strides", strides, "one or more; two if a view has speed='different'")
        if not isinstance(augment, Augment | None):
            checks.refuse("augment", augment, "an Augment or None")
        height, width = (
            checks.whole("size", n, 1, MAX_SIZE) for n in checks.several("size", size, 2)
        )
        return cls(
            frames=checks.whole("frames", frames, 1, MAX_FRAMES),
            size=(height, width),
            strides=speeds,
            fps=None if fps is None else checks.positive("fps", fps),
            window=None if window is None else checks.positive("window", window),
            views=tuple(views),
            augment=augment or Augment.only(),
            interpolation=checks.one_of("interpolation", interpolation, get_args(Interpolation)),
            single_shot=bool(checks.one_of("single_shot", single_shot, (False, True))),
        )

    @property
    def noises(self) -> dict[int, TileNoise]:
        """The noise of each view that has some, by the view's position."""
        return {place: view.noise for place, view in enumerate(self.views) if view.noise}

    @property
    def needs_deep_scan(self) -> bool:
        by_colour = any(each.colour_distance is not None for each in self.noises.values())
        return self.single_shot or by_colour
