"""Writes the packets that some frames need as a small MP4 in memory, for DALI.

DALI never seeks, and trusts a container's times and edit lists. So it gets a stream that starts at
a keyframe at time 0, in which every packet shows one picture.
"""

import io
from fractions import Fraction
from functools import cache
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from dali_pipes.decode import packets
from dali_pipes.index.entry import Entry
from dali_pipes.media import MediaFile

_RATE = 25
_ENCODERS = {"h264": "libx264", "hevc": "libx265", "vp9": "libvpx-vp9"}


def thin_mp4(
    file: MediaFile, entry: Entry, frames: NDArray[np.int64]
) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Return the MP4's bytes, and the places of sorted, unique `frames` among its pictures."""
    run = np.concatenate(packets.select(entry, frames, joinable=True))
    is_key = entry.keys[np.searchsorted(entry.keys, run, "right") - 1] == run
    numbers = entry.packets["frame"][run]
    places = np.argsort(np.argsort(numbers))
    delay = int((np.arange(len(run)) - places).max())
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        video, uncrop = _add_stream(container, entry)
        for turn, packet in enumerate(packets.read(file, entry, run)):
            if uncrop:  # every packet, since the filter also turns length prefixes into start codes
                (packet,) = uncrop.filter(packet)
            packet.stream, packet.time_base, packet.duration = video, Fraction(1, _RATE), 1
            packet.pts, packet.dts, packet.is_keyframe = places[turn], turn - delay, is_key[turn]
            container.mux_one(packet)
    wanted = np.searchsorted(np.sort(numbers), frames).astype(np.int32)
    return np.frombuffer(buffer.getbuffer(), np.uint8), wanted


@cache
def _template(codec: str) -> tuple[Any, Any]:
    """PyAV muxes a stream without opening an encoder only if it is copied from another."""
    container: Any = av.open(io.BytesIO(), "w", "mp4")
    return container, container.add_stream(_ENCODERS[codec], _RATE)


def _add_stream(container: Any, entry: Entry) -> tuple[Any, Any]:
    stream, found = entry.stream, entry.stream.format
    video = container.add_stream_from_template(_template(stream.codec)[1])
    video.time_base = Fraction(1, _RATE)
    context = video.codec_context
    context.width, context.height, context.pix_fmt = found.width, found.height, found.pixel_format
    context.colorspace, context.color_range = found.colorspace, found.color_range
    context.extradata = bytes.fromhex(stream.extradata) or None
    if stream.codec != "h264" or not (found.width % 16 or found.height % 16):
        return video, None
    # DALI 2.4 looks NVDEC sessions up by coded size but stores them by cropped size, so a cropped
    # stream never finds its own and may find another's. The kernel crops instead.
    context.width, context.height = -(-found.width // 16) * 16, -(-found.height // 16) * 16
    scratch: Any = av.open(io.BytesIO(), "w", "mp4")
    source = scratch.add_stream_from_template(video)
    return video, av.BitStreamFilterContext(
        "h264_metadata=crop_right=0:crop_bottom=0", source, video
    )
