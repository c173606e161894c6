"""The operators on arrays: what users call, and the checks of what they pass.

Each takes torch, CuPy or NumPy arrays with any strides and any number of channels, and returns a
new contiguous array of the same kind, on the same device and stream. Values keep their scale.
Mixing keeps a floating dtype, and gives float32 for integers.

`weight`, `start` and `stride` are each one number, or an array that broadcasts against the video's
leading dimensions. So do the leading dimensions of the noise.
"""

from functools import lru_cache
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from dali_pipes import checks
from dali_pipes.kernels.mix_task import AXES
from dali_pipes.ops.arrays import Home, dtype_of, home_of
from dali_pipes.ops.mixing import Mixture, make
from dali_pipes.recipe import Range, TileNoise

Array = TypeVar("Array", bound=Any)
PerSample = Any
"""A number, a list, an array on the host, or one of the video's kind on its device."""

_FRAME, _VIDEO = ("C", "H", "W"), ("C", "T", "H", "W")


def tile_noise(frame: Array, size: int | tuple[int, int] | None = None, tiles: Range = 3) -> Array:
    """Shrink (..., C, h, w) and repeat it to fill (..., C, H, W).

    Args:
        size: One number or (H, W). By default the frame's own.
        tiles: Along both axes, or (rows, columns). 1 only resizes; 2.5 leaves partial tiles.
    """
    home, dtype = _checked("frame", frame, _FRAME), _mixed_dtype("frame", frame)
    sides = checks.several("size", frame.shape[-2:] if size is None else size, 2)
    height, width = (checks.whole("size", each) for each in sides)
    shape = (*frame.shape[:-2], height, width)
    return make(Mixture(home, shape, dtype, None, frame, _tile_size(tiles, height, width)))


def blend(
    clip: Array, noise: Array, weight: PerSample = 0.3, *, fit: Literal["scale", "crop"] = "scale"
) -> Array:
    """`(1 − weight)·clip + weight·noise`, with one (..., C, H, W) noise in every frame of
    (..., C, T, H, W).

    Args:
        fit: Noise of another size is scaled to the clip's, or has that size cut from its centre.
    """
    home = _checked("clip", clip, _VIDEO)
    _check_noise("noise", noise, clip, home)
    frames, height, width = clip.shape[-3:]
    if checks.one_of("fit", fit, ("scale", "crop")) == "crop":
        top, left = (noise.shape[-2] - height) // 2, (noise.shape[-1] - width) // 2
        if min(top, left) < 0:
            checks.refuse("noise to crop", tuple(noise.shape), f"at least {height} × {width}")
        noise = noise[..., top : top + height, left : left + width]
    return _make_clips(home, clip, noise, frames, (height, width), weight, 0, 1)


def frame_skip(
    video: Array, stride: PerSample = 2, frames: int = 16, start: PerSample = 0
) -> Array:
    """Copy the frames `start + j·stride` of (..., C, N, H, W) to (..., C, frames, H, W)."""
    home = _checked("video", video, _VIDEO)
    return _make_clips(home, video, None, frames, (0, 0), 0, start, stride)


def disturb(
    video: Array,
    frame: Array,
    stride: PerSample = 2,
    frames: int = 16,
    start: PerSample = 0,
    tiles: Range = 3,
    weight: PerSample = 0.3,
) -> Array:
    """`frame_skip`, `tile_noise` and `blend` in one pass over the video.

    Takes (..., C, N, H, W) and a donor's (..., C, h, w), and gives (..., C, frames, H, W).
    """
    home = _checked("video", video, _VIDEO)
    _check_noise("frame", frame, video, home)
    tile = _tile_size(tiles, *video.shape[-2:])
    return _make_clips(home, video, frame, frames, tile, weight, start, stride)


def _make_clips(
    home: Home,
    video: Any,
    noise: Any,
    frames: int,
    tile: tuple[int, int],
    weight: PerSample,
    start: PerSample,
    stride: PerSample,
) -> Any:
    *leading, channels, length, height, width = video.shape
    frames = checks.whole("frames", frames)
    weight = _per_sample("weight", weight, home, 0, 1)
    start, stride = _per_sample("start", start, home, 0), _per_sample("stride", stride, home, 1)
    for name, values in (("weight", weight), ("start", start), ("stride", stride)):
        if not isinstance(values, int | float):
            leading = _broadcast(f"the shape of {name}", values.shape, leading)
    if noise is not None:
        leading = _broadcast("the noise's leading dimensions", noise.shape[:-3], leading)

    if all(isinstance(each, int | np.ndarray) for each in (start, stride)):
        last = start + stride * (frames - 1)
        last = last if isinstance(last, int) else int(last.max(initial=0))
        if last >= length:
            allowed = f"below the video's {length} frames"
            checks.refuse(f"start + stride × {frames - 1}, the last frame,", last, allowed)
    dtype = dtype_of("the video", video) if noise is None else _mixed_dtype("the video", video)
    shape = (*leading, channels, frames, height, width)
    return make(Mixture(home, shape, dtype, video, noise, tile, weight, start, stride))


def _checked(name: str, array: Any, axes: tuple[str, ...]) -> Home:
    home = home_of(array)
    if home is None:
        checks.refuse(name, type(array), "a torch, CuPy or NumPy array")
    if not len(axes) <= array.ndim <= AXES - len(_VIDEO) + len(axes) or 0 in array.shape[-2:]:
        allowed = f"(..., {', '.join(axes)}), with pixels and at most {AXES - 4} leading dimensions"
        checks.refuse(f"the shape of {name}", tuple(array.shape), allowed)
    return home


def _check_noise(name: str, noise: Any, video: Any, home: Home) -> None:
    if (own := _checked(name, noise, _FRAME)) != home:
        checks.refuse(name, str(own), f"{home}, as the video is")
    if noise.shape[-3] not in (1, video.shape[-4]):
        allowed = f"(..., C, H, W) with C = 1 or {video.shape[-4]}, as in (..., C, T, H, W)"
        checks.refuse(f"the shape of {name}", tuple(noise.shape), allowed)


def _mixed_dtype(name: str, array: Any) -> str:
    dtype = dtype_of(name, array)
    return dtype if "float" in dtype else "float32"


def _tile_size(tiles: Range, height: int, width: int) -> tuple[int, int]:
    if type(tiles) is int and not torch.compiler.is_compiling():  # which warns of any cache
        return _usual_tile_size(tiles, height, width)
    return TileNoise(tiles).tile_size((height, width))


@lru_cache(256)  # checking takes as long as the kernel does on a small clip
def _usual_tile_size(tiles: int, height: int, width: int) -> tuple[int, int]:
    return TileNoise(tiles).tile_size((height, width))


def _broadcast(name: str, shape: tuple[int, ...], leading: list[int]) -> list[int]:
    """Axes may stretch, but none is added: a weight of (B, 1, 1, 1, 1) would square the batch."""
    extra = len(leading) - len(shape)
    pairs = list(zip(leading[max(extra, 0) :], shape, strict=False))
    if extra < 0 or any(1 != own != other != 1 for own, other in pairs):
        allowed = f"one that broadcasts against the leading dimensions {tuple(leading)}"
        checks.refuse(name, tuple(shape), allowed)
    return leading[:extra] + [other if own == 1 else own for own, other in pairs]


def _per_sample(name: str, values: Any, home: Home, least: int, most: float = np.inf) -> Any:
    """A checked number or float64 host array. What lies on a GPU or may have a gradient stays."""
    whole = most == np.inf
    check = checks.whole if whole else checks.number
    if type(values) is (int if whole else float) and least <= values <= most:
        return values
    if name == "weight" and isinstance(values, tuple):  # TileNoise would read it as a range
        checks.refuse(name, values, "a number, or a list or array with one per sample, not a tuple")
    own = home_of(values)
    if own is None and not isinstance(values, list | tuple | range):
        return check(name, values, least, most)
    if own and own.device.type != "cpu":
        if own != home:
            checks.refuse(name, str(own), f"on the host, or {home}, as the video is")
        dtype = dtype_of(name, values)
        if dtype == "bool" or (whole and "float" in dtype):
            checks.refuse(name, values.dtype, "whole numbers" if whole else "numbers")
        return values

    is_tensor = isinstance(values, torch.Tensor)
    array = np.asarray(values.tolist() if is_tensor else values)
    array = array.reshape(values.shape) if is_tensor else array
    if array.size:
        extremes = (array.min(), array.max()) if array.dtype.kind in "iuf" else (values,)
        for each in extremes:
            check(name, each.item() if isinstance(each, np.generic) else each, least, most)
    return values if is_tensor and home.library == "torch" and not whole else array.astype(float)
