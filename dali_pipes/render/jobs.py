"""Packs planned clips and decoded planes into one `Launch`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from dali_pipes import checks
from dali_pipes.decode.pictures import Pictures
from dali_pipes.kernels.launch import BFLOAT16, FLOAT16, FLOAT32, JOB, UINT8, Launch
from dali_pipes.render.taps import AXIS, build_taps

Layout = Literal["CTHW", "TCHW", "THWC"]
DTYPES = {
    torch.float32: FLOAT32,
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
    torch.uint8: UINT8,
}


@dataclass(frozen=True)
class Output:
    """How pixels are written."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    dtype: torch.dtype
    layout: Layout

    @classmethod
    def checked(
        cls,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        dtype: torch.dtype,
        layout: Layout,
    ) -> "Output":
        return cls(
            tuple(checks.number("mean", each, 0, 1) for each in checks.several("mean", mean, 3)),
            tuple(checks.number("std", each, 1e-4, 10) for each in checks.several("std", std, 3)),
            checks.one_of("dtype", dtype, DTYPES),
            checks.one_of("layout", layout, get_args(Layout)),
        )

    def shape(self, frames: int, size: tuple[int, int]) -> tuple[int, ...]:
        """Of one clip."""
        lengths = dict(zip("CTHW", (3, frames, *size), strict=True))
        return tuple(lengths[axis] for axis in self.layout)

    def jobs_for(self, clips: torch.Tensor) -> NDArray[np.void]:
        """Jobs that write each clip of a contiguous (..., *shape) tensor, as yet from no source."""
        jobs = np.zeros(clips.shape[:-4], JOB)
        clip_bytes = clips.nbytes // jobs.size
        jobs["out"] = clips.data_ptr() + clip_bytes * np.arange(jobs.size).reshape(jobs.shape)
        axes = [self.layout.index(axis) - 4 for axis in "CTHW"]
        jobs["out_strides"] = [clips.stride(axis) for axis in axes]
        _, jobs["frame_count"], jobs["height"], jobs["width"] = (clips.shape[axis] for axis in axes)
        jobs["dtype"] = DTYPES[self.dtype]
        if self.dtype == torch.uint8:
            jobs["scale"] = 1
        else:
            jobs["scale"], jobs["bias"] = (
                np.divide(1 / 255, self.std),
                -np.divide(self.mean, self.std),
            )
        return jobs


TILES = Output((0.0,) * 3, (1 / 255,) * 3, torch.float32, "CTHW")
"""Noise tiles stay on the scale of 0..255."""


def add_noise(
    jobs: NDArray[np.void], tiles: NDArray[np.void], weights: NDArray[np.float32]
) -> None:
    """Have `jobs` blend in what the jobs `tiles` write."""
    jobs["noise"], jobs["noise_weight"] = tiles["out"], weights
    jobs["noise_height"], jobs["noise_width"] = tiles["height"], tiles["width"]


class Clips(NamedTuple):
    """N clips of one video."""

    pictures: Pictures
    jobs: NDArray[np.void]
    """(N,) from `Output.jobs_for`."""
    looks: NDArray[np.void]
    """(N,) or (1,) of `LOOK`."""
    frames: NDArray[np.int64]
    """(N, T) frame numbers."""


def pack(videos: Sequence[Clips], *, cubic: bool) -> Launch:
    jobs = np.concatenate([each.jobs for each in videos], dtype=JOB)
    axes = np.empty((len(jobs), 2, 2), AXIS)  # source rows or columns, then luma or chroma
    planes, at = [], 0
    for pictures, _, looks, frames in videos:
        own = slice(at, at + len(frames))
        at = own.stop
        planes.append(pictures.planes[np.searchsorted(pictures.frames, frames.ravel())])
        _set_source(jobs[own], pictures, looks)
        _set_axes(axes[own], jobs[own], pictures, looks)
    axes["cubic"] = cubic
    jobs["first_frame"] = np.cumsum(jobs["frame_count"]) - jobs["frame_count"]
    entries, starts, weights = build_taps(axes.reshape(-1))
    jobs["row_taps"], jobs["column_taps"] = entries.reshape(-1, 2, 2, 3).swapaxes(0, 1)
    return Launch(jobs, np.concatenate(planes), starts, weights)


def _set_source(jobs: NDArray[np.void], pictures: Pictures, looks: NDArray[np.void]) -> None:
    jobs["transposed"], jobs["step"] = pictures.stream.transposed, pictures.step
    jobs["row_bytes"] = pictures.plane_shapes[:2, 1]
    matrix, from_mean = looks["colour"] @ pictures.to_rgb, looks["from_mean"] @ pictures.to_rgb
    matrix[..., 3] += from_mean[..., 3]
    jobs["colour"], jobs["from_mean"] = matrix, from_mean[..., :3]


def _set_axes(
    axes: NDArray[np.void], jobs: NDArray[np.void], pictures: Pictures, looks: NDArray[np.void]
) -> None:
    """Carry each box from the upright frame to the planes as they are stored."""
    stream = pictures.stream
    box, limits = looks["box"].copy(), looks["limits"].copy()
    for axis, flipped in enumerate((stream.flip_y, stream.flip_x)):
        if flipped:
            box[:, axis] = stream.size[axis] - box[:, axis]
            limits[:, axis] = stream.size[axis] - limits[:, axis, ::-1]
    sizes = np.array([jobs["height"], jobs["width"]]).T
    if stream.transposed:
        box, limits, sizes = box[:, ::-1], limits[:, ::-1], sizes[:, ::-1]

    down, across = pictures.subsampling
    factors = np.array([[1, down], [1, across]])
    shift = np.array([[0, 0], [0, 0 if pictures.centred_chroma else 0.5 - 0.5 / across]])
    axes["begin"], axes["end"] = box[..., :1] / factors + shift, box[..., 1:] / factors + shift
    axes["low"], axes["high"] = limits[..., :1] // factors, -(-limits[..., 1:] // factors)
    axes["size"], axes["sigma"] = sizes[..., None], looks["sigma"][:, None, None]
