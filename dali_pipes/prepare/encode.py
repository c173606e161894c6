"""Re-encodes one video for fast random access, frame for frame."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import IO, Any, Literal, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dali_pipes.decode import ffmpeg
from dali_pipes.decode.convert import conform
from dali_pipes.index.entry import Entry, Format, Stream
from dali_pipes.media import MediaFile

Codec = Literal["h264", "mpeg4"]

QUALITIES: dict[Codec, tuple[int, ...]] = {"h264": (26, 24, 22, 20, 18), "mpeg4": (8, 6, 5, 4, 3)}
"""From the quickest to decode to the most faithful: x264's CRF, or MPEG-4's quantiser."""

VIEW_SIZE = 112
"""PSNR is that of whole frames, resized to this as a loader would."""
_CHECKED_FRAMES = 8
_TICKS = 60_000  # a second; exact for 23.976, 25, 29.97 and 60 frames a second
_BT601, _LIMITED = 6, 1  # FFmpeg's codes


class Encoding(NamedTuple):
    short_side: int
    codec: Codec
    quality: int

    def encoder(self) -> tuple[str, dict[str, str]]:
        """Most pictures are referred to by none, so unwanted ones cost nothing."""
        if self.codec == "mpeg4":
            quantiser = str(self.quality)
            return "mpeg4", {"qmin": quantiser, "qmax": quantiser, "g": "16", "bf": "3"}
        return "libx264", {
            "preset": "veryfast",
            "tune": "fastdecode",
            "crf": str(self.quality),
            "x264-params": "keyint=32:scenecut=0:bframes=7:b-adapt=0:b-pyramid=none:ref=1"
            ":partitions=none",
        }


def prepared_size(stream: Stream, short_side: int) -> tuple[int, int, Fraction]:
    """Height and width in multiples of 16, and the pixel aspect that keeps the true shape."""
    stored = stream.size
    shown = (stored[0], stored[1] * stream.pixel_aspect)
    scale = min(short_side / min(shown), 1)
    height, width = (
        min(max(round(side * scale / 16), 1), most // 16) * 16 or max(most // 2 * 2, 2)
        for side, most in zip(shown, stored, strict=True)
    )
    return height, width, Fraction(shown[1] / shown[0] * height / width).limit_denominator(255)


def _scaled(
    file: MediaFile, entry: Entry, numbers: NDArray[np.int64], size: tuple[int, int], form: str
) -> Iterator[av.VideoFrame]:
    """Frames in RGB or limited-range BT.601, that have `size` once they are turned upright."""
    height, width = size[:: -1 if entry.stream.transposed else 1]
    frames = conform(ffmpeg.decode_frames(file, entry, numbers), entry.stream)
    target = Format(width, height, form, _BT601, _LIMITED, 0, False)
    return conform(frames, entry.stream._replace(format=target, crop=()))


def _upright(pixels: NDArray[Any], stream: Stream) -> NDArray[Any]:
    pixels = pixels.swapaxes(0, 1) if stream.transposed else pixels
    return pixels[:: -1 if stream.flip_y else 1, :: -1 if stream.flip_x else 1]


def _upright_frame(frame: Any, stream: Stream) -> av.VideoFrame:
    """A new frame, so it carries no rotation, picture type or other tag of the source's."""
    stored = (
        np.frombuffer(each, np.uint8).reshape(each.height, -1)[:, : each.width]
        for each in frame.planes
    )
    planes = [_upright(each, stream) for each in stored]
    stacked = np.concatenate(planes, axis=None).reshape(-1, planes[0].shape[1])
    return av.VideoFrame.from_ndarray(stacked, "yuv420p")


def transcode(file: MediaFile, entry: Entry, target: IO[bytes], encoding: Encoding) -> None:
    """Write an MP4 with the same frames at the same times."""
    height, width, aspect = prepared_size(entry.stream, encoding.short_side)
    name, options = encoding.encoder()
    with av.open(target, "w", "mp4") as container:
        video: Any = container.add_stream(
            name, Fraction(entry.rate).limit_denominator(1001), options
        )
        context = video.codec_context
        context.height, context.width, context.pix_fmt = height, width, "yuv420p"
        context.sample_aspect_ratio, context.thread_count = aspect, 1
        context.colorspace, context.color_range = _BT601, _LIMITED
        video.time_base = context.time_base = Fraction(1, _TICKS)
        numbers, ticks = np.arange(entry.frame_count), -1
        for number, stored in enumerate(_scaled(file, entry, numbers, (height, width), "yuv420p")):
            frame = _upright_frame(stored, entry.stream)
            ticks = max(round(entry.time_of(number) * _TICKS), ticks + 1)
            frame.pts, frame.time_base = ticks, context.time_base
            _mux(container, video.encode(frame), entry)
        _mux(container, video.encode(), entry)


def _mux(container: Any, packets: list[av.Packet], entry: Entry) -> None:
    for packet in packets:
        packet.duration = max(round(_TICKS / entry.rate), 1)  # with none, the last frame is hidden
        container.mux_one(packet)


def psnr(*videos: tuple[MediaFile, Entry]) -> float:
    """Between a few frames of two videos, in dB."""
    last = videos[0][1].frame_count - 1
    numbers = np.unique(np.linspace(0, last, _CHECKED_FRAMES).astype(np.int64))

    def views(file: MediaFile, entry: Entry) -> NDArray[np.float64]:
        frames = _scaled(file, entry, numbers, entry.stream.size, "rgb24")
        images = (Image.fromarray(_upright(each.to_ndarray(), entry.stream)) for each in frames)
        planes = (plane.convert("F") for image in images for plane in image.split())
        return np.array(
            [each.resize((VIEW_SIZE,) * 2, Image.Resampling.BILINEAR) for each in planes], float
        )

    error = float(np.mean((views(*videos[0]) - views(*videos[1])) ** 2))
    return 10 * math.log10(255**2 / max(error, 0.01))
