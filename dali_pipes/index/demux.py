"""Reads a container once: where each packet lies, what its headers say, and how it is shown."""

import re
import zlib
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from dali_pipes.decode import ffmpeg
from dali_pipes.decode.pictures import UNTAGGED, format_of
from dali_pipes.errors import BrokenFile
from dali_pipes.index import bitstream
from dali_pipes.index.entry import PACKET, Access, Stream
from dali_pipes.index.packed import Unpacker
from dali_pipes.media import MAX_SIDE, MediaFile, complaints

BROADCAST = ("mpegts", "mpeg")
"""Containers that may start and stop anywhere, and whose clock may jump."""

_BLOCK_HEADER = 32  # at most this many bytes lie between a packet's position and its data
_TOO_LARGE = re.compile(r"Picture size (\d+)x(\d+)")
_CROP = re.compile(r"^ {6}Frame [Cc]ropping: (\d+)/(\d+)/(\d+)/(\d+)$", re.MULTILINE)


class Demuxed(NamedTuple):
    """One video stream. Arrays and lists hold a value for each packet, in decoding order."""

    stream: Stream
    packets: NDArray[np.void]
    unpacked: NDArray[np.void] | None
    """In place of `packets`, if some hold two pictures: the picture that each one has decoded."""
    facts: list[bitstream.Facts]
    pts: NDArray[np.float64]
    """In seconds, as is the next; NaN where missing."""
    dts: NDArray[np.float64]
    hidden: NDArray[np.bool_]
    """By an edit list."""
    container: str
    access: Access
    nominal_rate: float
    first_checksum: int
    """Of the first picture, as the container's own decoder gives it."""


def checksum(frame: av.VideoFrame) -> int:
    """Of every fourth row of the first plane. A wrong reference shows there."""
    plane: Any = frame.planes[0]
    if plane.line_size < 0:  # stored bottom up
        return zlib.crc32(frame.to_ndarray(format="rgb24").tobytes())
    rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
    return zlib.crc32(rows[::4, : plane.width].tobytes())


def demux(file: MediaFile) -> Demuxed:
    """Raise `BrokenFile` at any sign of damage."""
    with complaints() as messages, file.demuxer() as (container, video):
        decoder = ffmpeg.configure(video.codec_context)
        _check_size(decoder.width, decoder.height)
        name, extradata = container.format.name, decoder.extradata or b""
        tagged = decoder.colorspace
        read = bitstream.reader_for(decoder.name, extradata, decoder.codec.intra_only)
        unpacker = Unpacker(extradata) if decoder.name == "mpeg4" else None
        # These change the decoder's state from outside the packets' bytes.
        outside = ["new_extradata", "param_change", *["palette"] * (decoder.pix_fmt == "pal8")]
        rows: list[tuple[int, ...]] = []
        offsets: list[int] = []
        facts, stamps, first, plain = [], [], None, False
        for packet in container.demux(video):
            if not packet.size:
                continue
            data, position = bytes(packet), -1 if packet.pos is None else packet.pos
            if packet.is_corrupt and name != "mpegts":
                raise BrokenFile("truncated or damaged: a packet is incomplete")
            # Packets that share one of the container's have no position of their own.
            rows.append(
                (max(position, rows[-1][0] if rows else -1), len(data), zlib.crc32(data), 0, 0)
            )
            facts.append(read(data, packet.is_keyframe))
            marks = packet.is_discard, packet.is_corrupt, packet.is_keyframe
            stamps.append((packet.pts, packet.dts, *marks))
            plain = plain or any(map(packet.has_sidedata, outside))
            if len(offsets) == len(rows) - 1 and position >= 0:
                found = file.read_at(position, len(data) + _BLOCK_HEADER).find(data)
                offsets += [position + found] * (found >= 0)
            if unpacker:
                unpacker.add(data, offsets[-1] if offsets else 0)
            first = first or _first_frame(decoder, packet)
        first = first or _first_frame(decoder, None)
        _check_log(messages, name, decoder.name)
        if first is None:
            raise BrokenFile("no frame can be decoded")
        _check_size(first.width, first.height)

        pts, dts, hidden, corrupt, flagged = np.array(stamps, np.float64).T
        for place in np.flatnonzero(corrupt).tolist():
            # Joining transport streams breaks their counters, just before a keyframe. If a picture
            # there is not whole, the decoder will say so.
            if flagged[:place].any() and not np.r_[flagged, 1][place : place + 3].any():
                raise BrokenFile("truncated or damaged: a packet is incomplete")
            facts[place] = facts[place]._replace(needs_decoding=True)

        packets = np.array(rows, PACKET)
        access: Access = "seek" if name in BROADCAST else "plain"
        unpacked = unpacker.packets() if unpacker else None
        if len(offsets) == len(rows) and not plain:
            packets["offset"], access = offsets, "direct"
        elif plain or unpacked is not None:
            access, unpacked = "plain", None
        stream = _describe(video, first, extradata, tagged, _crop(container, video))
        tick, rate = float(video.time_base or 0), float(video.guessed_rate or 25)
        times = pts * tick, dts * tick, hidden > 0
        return Demuxed(
            stream, packets, unpacked, facts, *times, name, access, rate, checksum(first)
        )


def _check_log(messages: list[tuple[int, str, str]], container: str, codec: str) -> None:
    for level, source, text in messages:
        if size := _TOO_LARGE.match(text):
            _check_size(int(size[1]), int(size[2]))
        # An MP4's table of packets is exact, so its demuxer's other errors concern metadata.
        fatal = "partial file" in text or not container.startswith("mov")
        if level <= av.logging.ERROR and source == container != codec and fatal:
            raise BrokenFile(f"truncated or damaged: {text.strip()}")


def _check_size(width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise BrokenFile(f"too large: {width}×{height} pixels; the limit is {MAX_SIDE} a side")


def _first_frame(decoder: av.VideoCodecContext, packet: Any) -> av.VideoFrame | None:
    try:
        return next(iter(ffmpeg.feed(decoder, packet)), None)
    except av.FFmpegError:  # a recording may begin between keyframes
        return None


def _crop(container: Any, video: av.VideoStream) -> tuple[int, ...]:
    """The margins that the container hides. PyAV 18 shows them only in FFmpeg's summary."""
    if not container.format.name.startswith(("mov", "matroska")):
        return ()
    with complaints(av.logging.INFO):
        summary = container.dumps_format()
    own = re.split(r"\n  Stream #0:", summary)[video.index + 1 : video.index + 2]
    found = _CROP.search("".join(own))
    return tuple(map(int, found.groups())) if found else ()


def _describe(
    video: av.VideoStream,
    frame: av.VideoFrame,
    extradata: bytes,
    tagged: int,
    crop: tuple[int, ...],
) -> Stream:
    # The display matrix takes the stored (x, y) to (a·x + c·y, b·x + d·y).
    matrix: Any = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, "i4")[:5].tolist()
    transposed = abs(b) > abs(a)
    aspect = float(video.sample_aspect_ratio or 1)
    decoder = video.codec_context
    interlaced = decoder.field_order > 1  # 0 is unknown and 1 progressive
    found = format_of(frame)
    width, height = found.width - sum(crop[:2]), found.height - sum(crop[2:])
    if min(width, height) <= 0 or not any(crop):  # a player ignores such margins too
        width, height, crop = found.width, found.height, ()
    return Stream(
        codec=decoder.name,
        profile=decoder.profile or "",
        tag=decoder.codec_tag,
        extradata=extradata.hex(),
        bits_per_sample=decoder.bits_per_coded_sample,
        reorder_depth=decoder.reorder_depth,
        format=found._replace(
            width=width,
            height=height,
            colorspace=tagged if found.colorspace == UNTAGGED else found.colorspace,
            interlaced=found.interlaced or interlaced,
        ),
        transposed=transposed,
        flip_x=(c if transposed else a) < 0,
        flip_y=(b if transposed else d) < 0,
        pixel_aspect=1 / aspect if transposed else aspect,
        crop=crop,
        field_order=decoder.field_order,
    )
