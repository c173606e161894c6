"""The one form in which decoding ends: 8-bit, progressive, not HDR, one size for a video."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from dali_pipes import colour
from dali_pipes.index.entry import Format, Stream

# FFmpeg's codes. Untagged video (2) is BT.601.
MATRICES = {1: "bt709", 2: "bt601", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m", 9: "bt2020"}
UNTAGGED = 2
HDR_TRANSFERS = (16, 18)  # PQ and HLG
_FULL_RANGE = 2
_SUBSAMPLING = {"420": (2, 2), "422": (1, 2), "444": (1, 1), "440": (2, 1), "411": (1, 4)}
_CENTRED_CHROMA = ("mjpeg", "mpeg1video", "theora")


@dataclass(frozen=True)
class Pictures:
    """Some frames of one video, as three planes each, the way they are stored."""

    frames: NDArray[np.int64]
    """Their numbers, sorted."""
    planes: NDArray[np.int64]
    """(F, 2, 3): the address of each plane, then its row stride in bytes."""
    stream: Stream
    to_rgb: NDArray[np.float64]
    owner: object
    """Keeps the memory alive."""
    step: int = 1
    """Bytes from pixel to pixel: 1, or 3 for packed RGB."""
    subsampling: tuple[int, int] = (1, 1)
    """Of planes 1 and 2: vertical, horizontal."""
    on_gpu: bool = False

    @property
    def plane_shapes(self) -> NDArray[np.int64]:
        """(3, 2) rows, and bytes in a row."""
        size = np.array([self.stream.format.height, self.stream.format.width * self.step])
        chroma = -(-size // self.subsampling)
        return np.stack([size, chroma, chroma])

    @property
    def centred_chroma(self) -> bool:
        """Otherwise chroma is sited on the left pixel of those that share it."""
        return self.stream.codec in _CENTRED_CHROMA


class Form(NamedTuple):
    """What frames of some `Format` are delivered as."""

    pixel_format: str
    matrix: str
    full_range: bool
    subsampling: tuple[int, int]


def format_of(frame: av.VideoFrame) -> Format:
    return Format(
        frame.width,
        frame.height,
        frame.format.name,
        frame.colorspace,
        frame.color_range,
        frame.color_trc,
        frame.interlaced_frame,
    )


@lru_cache(256)
def form_of(found: Format) -> Form:
    """YUV stays YUV, for the kernel to convert. Everything else becomes packed RGB."""
    name = found.pixel_format
    sampling = name.removeprefix("yuv").lstrip("aj")[:3]
    if sampling not in _SUBSAMPLING or found.transfer in HDR_TRANSFERS:
        return Form("rgb24", "rgb", True, (1, 1))
    jpeg = name.startswith("yuvj")
    return Form(
        f"yuv{'j' * jpeg}{sampling}p",
        MATRICES.get(found.colorspace, "bt601"),
        jpeg or found.color_range == _FULL_RANGE,
        _SUBSAMPLING[sampling],
    )


def pictures_of(
    frames: list[av.VideoFrame], numbers: NDArray[np.int64], stream: Stream
) -> Pictures:
    """Point at the planes of conformed frames, without copying them."""
    form = form_of(stream.format)
    places = [(plane.buffer_ptr, plane.line_size) for frame in frames for plane in frame.planes]
    table = np.array(places).reshape(len(numbers), -1, 2).transpose(0, 2, 1)
    packed = form.matrix == "rgb"
    planes = packed_planes(table[:, 0, 0], table[:, 1, 0]) if packed else table.copy()
    to_rgb = colour.to_rgb(form.matrix, form.full_range)
    return Pictures(numbers, planes, stream, to_rgb, frames, 3 if packed else 1, form.subsampling)


def packed_planes(addresses: NDArray[np.int64], strides: Any) -> NDArray[np.int64]:
    """The `planes` of packed RGB frames."""
    planes = np.empty((len(addresses), 2, 3), np.int64)
    planes[:, 0] = addresses[:, None] + np.arange(3)
    planes[:, 1] = np.reshape(strides, (-1, 1))
    return planes
