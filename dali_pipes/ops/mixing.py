"""Runs a checked operator: by the fused kernels, or by torch where autograd must see the steps."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.nn.functional import interpolate

from dali_pipes.kernels import mix_cpu, mix_cuda
from dali_pipes.kernels.mix_task import Strided, Taps
from dali_pipes.ops.arrays import Home, strided
from dali_pipes.render.taps import AXIS, build_taps

KERNELS: dict[str, Any] = {"cpu": mix_cpu, "cuda": mix_cuda}


class Mixture(NamedTuple):
    """What to make. Without a video the result is the noise alone, and has no time axis."""

    home: Home
    shape: tuple[int, ...]
    dtype: str
    video: Any
    noise: Any
    tile: tuple[int, int]
    weight: Any = 1
    start: Any = 0
    stride: Any = 1


def make(mixture: Mixture) -> Any:
    if mixture.home.library == "torch" and _needs_torch(mixture):
        return _in_steps(mixture)
    with mixture.home.current():
        return _fused(mixture)


def _needs_torch(mixture: Mixture) -> bool:
    if mixture.home.device.type not in KERNELS or torch.compiler.is_compiling():
        return True
    for each in (mixture.video, mixture.noise, mixture.weight):
        if isinstance(each, torch.Tensor) and each.is_floating_point():
            if each.requires_grad and torch.is_grad_enabled():
                return True
            if forward_ad.unpack_dual(each).tangent is not None:
                return True
    return False


def _fused(mixture: Mixture) -> Any:
    home, shape, dtype, video, noise, tile, *values = mixture
    result, kernels = home.empty(shape, dtype), KERNELS[home.device.type]
    if 0 in shape:
        return result
    if noise is not None:
        noise = strided(noise, "the noise").with_time()
        if noise.shape[-2:] != tile:
            sums = "float64" if dtype == "float64" else "float32"
            frame, noise = noise, strided(home.empty((*noise.shape[:-2], *tile), sums))
            kernels.shrink(noise, frame, _taps(frame.shape[-2:], tile))
    operands = [_operand(each, home) for each in values]
    if video is None:
        kernels.mix(strided(result).with_time(), None, noise, *operands)
    else:
        kernels.mix(strided(result), strided(video), noise, *operands)
    return result


def _operand(values: Any, home: Home) -> Strided | float:
    if isinstance(values, int | float):
        return values
    if isinstance(values, torch.Tensor) and values.device.type == "cpu":
        values = values.detach().double().numpy()
    if isinstance(values, np.ndarray) and home.device.type == "cuda":
        values = mix_cuda.upload(values)
    return strided(values)


@lru_cache(64)
def _taps(source: tuple[int, int], tile: tuple[int, int]) -> Taps:
    axes = np.zeros(2, AXIS)
    axes["end"], axes["high"], axes["size"] = source, source, tile
    return Taps(*build_taps(axes))


def _in_steps(mixture: Mixture) -> torch.Tensor:
    home, shape, dtype, video, noise, tile, weight, *places = mixture
    sums, result = torch.float64 if dtype == "float64" else torch.float32, getattr(torch, dtype)
    if noise is not None:
        small = noise.to(sums)
        for side in tile[::-1]:  # both at once go wrong for a width of 1 (torch 2.14)
            rows = small.reshape(-1, 1, *small.shape[-2:])
            rows = interpolate(rows, (rows.shape[2], side), mode="bilinear", antialias=True)
            small = rows.view(*small.shape[:-1], side).mT
        repeats = (-(-side // part) for side, part in zip(shape[-2:], tile, strict=True))
        noise = small.tile(*repeats)[..., : shape[-2], : shape[-1]]
    if video is None:
        return noise.to(result).contiguous()

    start, stride = (torch.as_tensor(each).long().to(home.device)[..., None] for each in places)
    index = (start + stride * torch.arange(shape[-3], device=home.device))[..., None, :, None, None]
    video = video.to(result).expand(*shape[:-3], -1, -1, -1)
    clip = video.gather(-3, index.expand(shape))
    if noise is None:
        return clip
    weight = torch.as_tensor(weight, dtype=sums, device=home.device)
    weight = weight[..., None, None, None, None]
    return ((1 - weight) * clip + weight * noise.unsqueeze(-3)).to(result).contiguous()
