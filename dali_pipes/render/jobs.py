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
    """All clips at once, so that many small ones cost little Python."""
    counts = [len(each.jobs) for each in videos]
    jobs = _joined([each.jobs for each in videos])
    looks = _joined([each.looks.repeat(len(each.jobs) // len(each.looks)) for each in videos])
    sources = np.array([_geometry(each.pictures) for each in videos], _GEOMETRY).repeat(counts)
    to_rgb = np.repeat([each.pictures.to_rgb for each in videos], counts, 0)
    planes = [one.planes[one.frames.searchsorted(frames.ravel())] for one, *_, frames in videos]

    jobs["first_frame"] = np.cumsum(jobs["frame_count"]) - jobs["frame_count"]
    jobs["transposed"], jobs["step"] = sources["transposed"], sources["step"]
    width = np.where(sources["transposed"], *sources["size"].T)
    jobs["row_bytes"] = -(-(width * sources["step"])[:, None] // sources["factors"][:, 1])
    matrix, from_mean = looks["colour"] @ to_rgb, looks["from_mean"] @ to_rgb
    matrix[..., 3] += from_mean[..., 3]
    jobs["colour"], jobs["from_mean"] = matrix, from_mean[..., :3]

    entries, starts, weights = build_taps(_axes(jobs, looks, sources, cubic).reshape(-1))
    jobs["row_taps"], jobs["column_taps"] = entries.reshape(-1, 2, 2, 3).swapaxes(0, 1)
    return Launch(jobs, np.concatenate(planes), starts, weights)


def _joined(parts: list[NDArray[np.void]]) -> NDArray[np.void]:
    """As `np.concatenate`, which takes ten times as long to compare the parts' fields."""
    return np.frombuffer(bytearray().join([each.tobytes() for each in parts]), parts[0].dtype)


_GEOMETRY = np.dtype(
    [
        ("size", np.int64, 2),  # upright, as is the next
        ("flipped", np.bool_, 2),
        ("transposed", np.bool_),
        ("step", np.int64),
        (
            "factors",
            np.int64,
            (2, 2),
        ),  # of subsampling: stored rows or columns, then luma or chroma
        ("centred", np.bool_),
    ]
)


def _geometry(pictures: Pictures) -> tuple[object, ...]:
    stream, (down, across) = pictures.stream, pictures.subsampling
    flipped, factors = (stream.flip_y, stream.flip_x), ((1, down), (1, across))
    return stream.size, flipped, stream.transposed, pictures.step, factors, pictures.centred_chroma


def _axes(
    jobs: NDArray[np.void], looks: NDArray[np.void], sources: NDArray[np.void], cubic: bool
) -> NDArray[np.void]:
    """Carry each box from the upright frame to the planes: (N, rows or columns, luma or chroma)."""
    box, limits, flipped = looks["box"], looks["limits"], sources["flipped"][..., None]
    sizes, turned = np.array([jobs["height"], jobs["width"]]).T, sources["transposed"]
    if flipped.any():
        box = np.where(flipped, sources["size"][..., None] - box, box)
        limits = np.where(flipped, sources["size"][..., None] - limits[..., ::-1], limits)
    if turned.any():
        for each in (box, limits, sizes):
            each[turned] = each[turned, ::-1]

    factors = sources["factors"]
    shift = np.zeros(factors.shape)
    shift[:, 1, 1] = ~sources["centred"] * (0.5 - 0.5 / factors[:, 1, 1])
    axes = np.empty(factors.shape, AXIS)
    axes["begin"], axes["end"] = box[..., :1] / factors + shift, box[..., 1:] / factors + shift
    axes["low"], axes["high"] = limits[..., :1] // factors, -(-limits[..., 1:] // factors)
    axes["size"], axes["sigma"], axes["cubic"] = (
        sizes[..., None],
        looks["sigma"][:, None, None],
        cubic,
    )
    return axes
