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
from dali_pipes.index.bits import START_CODE
from dali_pipes.index.entry import Entry, Stream
from dali_pipes.index.sps import sequence_of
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
    extradata = bytes.fromhex(entry.stream.extradata)
    size, edit = (entry.stream.format.width, entry.stream.format.height), (b"", b"")
    if entry.stream.codec == "h264" and any(side % 16 for side in size):
        # DALI 2.4 looks NVDEC sessions up by coded size but stores them by cropped size, so a
        # cropped stream never finds its own and may find another's. The kernel crops instead.
        size = (-(-size[0] // 16) * 16, -(-size[1] // 16) * 16)
        extradata, edit = _uncropped(extradata)

    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        video = _add_stream(container, entry.stream, size, extradata)
        for turn, packet in enumerate(packets.read(file, entry, run)):
            if edit[0] and edit[0] in (data := bytes(packet)):
                packet = packets.padded(data.replace(*edit))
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


def _add_stream(container: Any, stream: Stream, size: tuple[int, int], extradata: bytes) -> Any:
    video = container.add_stream_from_template(_template(stream.codec)[1])
    video.time_base = Fraction(1, _RATE)
    context, found = video.codec_context, stream.format
    (context.width, context.height), context.pix_fmt = size, found.pixel_format
    context.colorspace, context.color_range = found.colorspace, found.color_range
    context.extradata = extradata or None
    return video


def _uncropped(extradata: bytes) -> tuple[bytes, tuple[bytes, bytes]]:
    """H.264's new extradata, and what to replace with what in packets that repeat it."""
    _, old, new = sequence_of(extradata)
    if extradata[0] != 1:  # units follow start codes, not lengths
        return extradata.replace(old, new), (START_CODE + old, START_CODE + new)

    def edit(length_bytes: int) -> tuple[bytes, bytes]:
        return len(old).to_bytes(length_bytes) + old, len(new).to_bytes(length_bytes) + new

    return extradata.replace(*edit(2)), edit((extradata[4] & 3) + 1)
