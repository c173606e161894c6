"""Decoding with DALI: NVDEC on a GPU, and the same graph on the CPU for VP9."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dali_pipes import colour
from dali_pipes.decode.pictures import Pictures, form_of, packed_planes
from dali_pipes.decode.pipelines import Pipelines
from dali_pipes.index.entry import Entry, Stream

MOST_VIDEOS = 4
"""In one run of a pipeline, which decodes them side by side."""
_SMALLEST_SIDE = {"h264": 64, "hevc": 144, "vp9": 128}
_LARGEST_SIDE = {"h264": 4096, "hevc": 8192, "vp9": 8192}


class Thinned(NamedTuple):
    """One video to decode. The first two are from `thin_mp4`."""

    mp4: NDArray[np.uint8]
    places: NDArray[np.int32]
    frames: NDArray[np.int64]
    stream: Stream


def obstacle(entry: Entry, *, gpu: bool, any_colour: bool) -> str:
    """Why DALI cannot be trusted with this video, or "" if it can."""
    codec, found = entry.stream.codec, entry.stream.format
    form = form_of(found)
    sides = (found.width, found.height)
    if codec not in (_SMALLEST_SIDE if gpu else ["vp9"]):
        return f"its codec is {codec}"
    if found.pixel_format not in ("yuv420p", "yuvj420p") or form.matrix == "rgb":
        return "it is not 8-bit 4:2:0 with a standard dynamic range"
    if found.interlaced:
        return "it is interlaced"
    if entry.irregular:
        return entry.irregular
    if entry.stream.crop:
        return "its container crops it"
    if entry.access != "direct":
        return "its container splits packets up"
    if any(side % 2 for side in sides):
        return "a side is odd"
    if gpu and not _SMALLEST_SIDE[codec] <= min(sides) <= max(sides) <= _LARGEST_SIDE[codec]:
        return "NVDEC does not take its frame size"
    if form.matrix != "bt601" and not any_colour:
        return "its colours are not BT.601"
    return ""


def _graph(device: str) -> list[Any]:
    from nvidia.dali import fn, types

    videos = fn.decoders.video(
        fn.external_source(name="mp4", dtype=types.UINT8, ndim=1),
        frames=fn.external_source(name="places", dtype=types.INT32, ndim=1),
        device=device,
        pad_mode="none",  # the default would pad with black frames
        affine=False,
    )
    return [videos]


class DaliDecoder:
    """A few pipelines, built when first needed and shared by threads."""

    def __init__(self, device: torch.device) -> None:
        self._pipelines = Pipelines(device, MOST_VIDEOS, _graph)

    def decode(self, videos: Sequence[Thinned]) -> list[Pictures]:
        """Packed RGB on the device, ordered on torch's current stream. One failure fails all."""
        (decoded,) = self._pipelines.run(
            mp4=[each.mp4 for each in videos], places=[each.places for each in videos]
        )
        return [_pictures(each, decoded, i, self._pipelines.gpu) for i, each in enumerate(videos)]


def _pictures(video: Thinned, decoded: Any, place: int, gpu: bool) -> Pictures:
    sample, found = decoded[place], video.stream.format
    count, height, width, channels = sample.shape()
    padded = 0 <= height - found.height < 32 and 0 <= width - found.width < 16
    if (count, channels) != (len(video.frames), 3) or not padded:
        raise RuntimeError(f"DALI returned frames of shape {sample.shape()}")
    planes = packed_planes(sample.data_ptr() + np.arange(count) * height * width * 3, width * 3)
    form = form_of(found)  # DALI converts every matrix as BT.601
    used, right = (colour.to_rgb(matrix, form.full_range) for matrix in ("bt601", form.matrix))
    to_rgb = colour.reinterpret(used, right)
    return Pictures(video.frames, planes, video.stream, to_rgb, decoded, step=3, on_gpu=gpu)
