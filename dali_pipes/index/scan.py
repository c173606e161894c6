"""Builds the `Entry` of one file.

Most files are only demuxed. Where timestamps and headers cannot prove which picture each packet
shows (AVI with B-frames, older codecs, open GOPs in H.264, interlacing), the file is decoded once,
and random access to it is tried against that decode.
"""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from dali_pipes.decode import ffmpeg
from dali_pipes.decode.packets import StaleEntry, numbered
from dali_pipes.decode.pictures import format_of
from dali_pipes.errors import BrokenFile
from dali_pipes.index import bitstream
from dali_pipes.index.entry import (
    DISPOSABLE,
    LEAD_IN,
    LEADING,
    NO_PICTURE,
    PACKET,
    TIME_SLACK,
    Entry,
    Stream,
)
from dali_pipes.media import MAX_SIDE, MediaFile, complaints

_TIMED = ("mov", "matroska", "flv", "mpegts")  # containers that store display times
_BYTE_SEEKABLE = ("mpegts", "mpeg")
_UNREFERENCED_B = ("mpeg1video", "mpeg2video", "mpeg4")
_BLOCK_HEADER = 32  # at most this many bytes lie between a packet's position and its data
_MAX_REORDER = 32
_TRIAL_PACKETS = 24


class _Demuxed(NamedTuple):
    packets: NDArray[np.void]
    facts: list[bitstream.Facts]
    pts: NDArray[np.float64]  # seconds; NaN where missing
    dts: NDArray[np.float64]
    hidden: NDArray[np.bool_]
    container: str
    access: Any
    nominal_rate: float


class _Order(NamedTuple):
    frames: NDArray[np.int32]  # of each packet
    flags: NDArray[np.uint8]
    keys: NDArray[np.bool_]
    checksums: dict[int, int]  # of the pictures that follow unproved keyframes, by packet


def scan(file: MediaFile, *, decode: bool = False) -> Entry:
    """Index a video, or raise `BrokenFile`. With `decode`, no timestamp is trusted."""
    stream, demuxed = _demux(file)
    order = None if decode else _order_from_timestamps(stream, demuxed)
    decoded = order is None
    order = order or _order_from_decoding(file, stream, demuxed)

    packets = demuxed.packets
    packets["frame"], packets["flags"] = order.frames, order.flags
    shown = np.flatnonzero((order.frames >= 0) & ~demuxed.hidden)
    shown = shown[np.argsort(order.frames[shown])].astype(np.int32)
    rate, times = _timing(demuxed, shown)
    irregular = next((each.irregular for each in demuxed.facts if each.irregular), "")
    if (order.frames == NO_PICTURE).any():
        irregular = irregular or "a packet holds no picture"
    entry = Entry(stream, packets, shown, shown[:0], rate, times, demuxed.access, irregular)
    entry = _with_keys(entry, order.keys)
    return _after_trials(file, entry, order, demuxed.facts) if decoded else entry


def _demux(file: MediaFile) -> tuple[Stream, _Demuxed]:
    with complaints() as messages, file.demuxer() as (container, video):
        decoder = video.codec_context
        _check_size(decoder.width, decoder.height)
        name, extradata = container.format.name, decoder.extradata or b""
        read = bitstream.reader_for(decoder.name, extradata, decoder.codec.intra_only)
        # These change the decoder's state from outside the packets' bytes.
        outside = ["new_extradata", "param_change", *["palette"] * (decoder.pix_fmt == "pal8")]
        rows, facts, stamps, offsets, first, plain = [], [], [], [], None, False
        ffmpeg.configure(decoder)
        for packet in container.demux(video):
            if not packet.size:
                continue
            if packet.is_corrupt:
                raise BrokenFile("truncated or damaged: a packet is incomplete")
            data, position = bytes(packet), -1 if packet.pos is None else packet.pos
            rows.append((position, len(data), zlib.crc32(data), 0, 0))
            facts.append(read(data, packet.is_keyframe))
            stamps.append((packet.pts, packet.dts, packet.is_discard))
            plain = plain or any(map(packet.has_sidedata, outside))
            if len(offsets) == len(rows) - 1 and position >= 0:
                found = file.read_at(position, len(data) + _BLOCK_HEADER).find(data)
                offsets += [position + found] * (found >= 0)
            first = first or _first_frame(decoder, packet)
        first = first or _first_frame(decoder, None)

        for level, source, text in messages:
            # An MP4's table of packets is exact, so its demuxer's other errors concern metadata.
            fatal = "partial file" in text or not name.startswith("mov")
            if level <= av.logging.ERROR and source == name != decoder.name and fatal:
                raise BrokenFile(f"truncated or damaged: {text.strip()}")
        if first is None:
            raise BrokenFile("no frame can be decoded")
        _check_size(first.width, first.height)

        packets, access = np.array(rows, PACKET), "seek" if name in _BYTE_SEEKABLE else "plain"
        if plain:
            access = "plain"
        elif len(offsets) == len(rows):
            packets["offset"], access = offsets, "direct"
        pts, dts, hidden = np.array(stamps, np.float64).T
        tick, rate = float(video.time_base or 0), float(video.guessed_rate or 25)
        demuxed = _Demuxed(packets, facts, pts * tick, dts * tick, hidden > 0, name, access, rate)
        return _describe(video, first, extradata), demuxed


def _check_size(width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise BrokenFile(f"its frames are {width}×{height}; the limit is {MAX_SIDE} a side")


def _first_frame(decoder: av.VideoCodecContext, packet: Any) -> av.VideoFrame | None:
    try:
        return next(iter(decoder.decode(packet)), None)
    except av.FFmpegError:  # a recording may begin between keyframes
        return None


def _describe(video: av.VideoStream, frame: av.VideoFrame, extradata: bytes) -> Stream:
    # The display matrix takes the stored (x, y) to (a·x + c·y, b·x + d·y).
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, "i4")[:5].tolist()
    transposed = abs(b) > abs(a)
    aspect = float(video.sample_aspect_ratio or 1)
    decoder = video.codec_context
    interlaced = decoder.field_order > 1  # 0 is unknown and 1 progressive
    found = format_of(frame)
    return Stream(
        codec=decoder.name,
        profile=decoder.profile or "",
        tag=decoder.codec_tag,
        extradata=extradata.hex(),
        bits_per_sample=decoder.bits_per_coded_sample,
        reorder_depth=decoder.reorder_depth,
        format=found._replace(interlaced=found.interlaced or interlaced),
        transposed=transposed,
        flip_x=(c if transposed else a) < 0,
        flip_y=(b if transposed else d) < 0,
        pixel_aspect=1 / aspect if transposed else aspect,
    )


def _disposable(stream: Stream, facts: list[bitstream.Facts]) -> NDArray[np.bool_]:
    # Higher layers may refer to a picture that its own layer does not.
    top = max(each.layer for each in facts)
    disposable = np.array([each.disposable_layer == top for each in facts])
    return disposable & (not stream.format.interlaced or all(each.key for each in facts))


def _order_from_timestamps(stream: Stream, demuxed: _Demuxed) -> _Order | None:
    """None unless each packet is sure to show one picture, in an order that is known."""
    facts, count = demuxed.facts, len(demuxed.facts)
    if stream.format.interlaced or not facts[0].key or any(each.needs_decoding for each in facts):
        return None
    ranks = np.arange(count)
    reordered = any(each.reordered for each in facts) or stream.reorder_depth > 0
    if reordered:
        if not demuxed.container.startswith(_TIMED) or np.isnan(demuxed.pts).any():
            return None
        ranks = np.argsort(np.argsort(demuxed.pts))
        moved = np.abs(ranks - np.arange(count)).max()
        repeated = len(np.unique(demuxed.pts)) < count or (np.diff(demuxed.dts) <= 0).any()
        # With nothing moved, the times may be those of decoding, copied from an AVI or raw stream.
        if repeated or not 0 < moved <= _MAX_REORDER or ranks[0]:
            return None
    visible = ranks[~demuxed.hidden]
    if not len(visible) or np.ptp(visible) + 1 != len(visible):
        return None
    flags = (_disposable(stream, facts) * DISPOSABLE).astype(np.uint8)
    keys = np.array([each.key for each in facts])
    return _Order((ranks - visible.min()).astype(np.int32), flags, keys, {})


def _order_from_decoding(file: MediaFile, stream: Stream, demuxed: _Demuxed) -> _Order:
    facts = demuxed.facts
    keys = np.array([each.key or each.unproved for each in facts])
    on_trial = np.zeros(len(facts), bool)
    for key in _trial_keys(stream, facts):
        on_trial[key : key + _TRIAL_PACKETS] = True
    disposable = _disposable(stream, facts)
    packed = any(each.irregular == bitstream.PACKED for each in facts)
    drop_b = stream.codec in _UNREFERENCED_B and not packed and not stream.format.interlaced

    shown, checksums = [], {}
    troubles: dict[int, str] = {}
    with file.demuxer() as (container, video):
        decoder = ffmpeg.configure(video.codec_context)
        for frame in ffmpeg.play(decoder, numbered(container, video), troubles.setdefault):
            packet = frame.pts
            if packet is None or not 0 <= packet < len(facts):
                raise BrokenFile("its frames cannot be matched with its packets")
            shown.append(packet)
            disposable[packet] |= drop_b and frame.pict_type == av.video.frame.PictureType.B
            if on_trial[packet]:
                checksums[packet] = _checksum(frame)
    if not shown:
        raise BrokenFile(f"damaged: {next(iter(troubles.values()), 'no frame can be decoded')}")

    frames = np.full(len(facts), NO_PICTURE, np.int32)
    frames[shown] = np.arange(len(shown))
    if len(set(shown)) < len(shown):
        raise BrokenFile("its frames cannot be matched with its packets")
    flags = (disposable * DISPOSABLE).astype(np.uint8)
    second_shown = sorted(shown)[:2][-1]
    for packet, text in troubles.items():
        if packet >= second_shown or frames[packet] != NO_PICTURE:
            raise BrokenFile(f"damaged: {text}")
        flags[packet] |= LEAD_IN
    return _Order(frames, flags, keys & (frames >= 0), checksums)


def _trial_keys(stream: Stream, facts: list[bitstream.Facts]) -> list[int]:
    """H.264 may refer past any open keyframe. In other codecs, one keyframe speaks for all."""
    unproved = [packet for packet, each in enumerate(facts) if each.unproved and packet]
    return [0, *(unproved if stream.codec == "h264" else unproved[:1])]


def _checksum(frame: av.VideoFrame) -> int:
    plane = frame.planes[0]
    rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
    return zlib.crc32(np.ascontiguousarray(rows[:, : plane.width]))


def _with_keys(entry: Entry, is_key: NDArray[np.bool_]) -> Entry:
    """Set the keyframes, and mark the pictures that lead them."""
    keys = np.flatnonzero(np.r_[True, is_key[1:]] if entry.access != "plain" else [True])
    packets = entry.packets.copy()
    frames, numbers = packets["frame"], np.arange(len(packets))
    own_key = keys[np.searchsorted(keys, numbers, "right") - 1]
    leading = (frames != NO_PICTURE) & (frames < frames[own_key]) & (own_key > 0)
    packets["flags"] = packets["flags"] & ~np.uint8(LEADING) | leading * np.uint8(LEADING)
    return replace(entry, packets=packets, keys=keys.astype(np.int32))


def _after_trials(
    file: MediaFile, entry: Entry, order: _Order, facts: list[bitstream.Facts]
) -> Entry:
    """Keep only the ways in that give the pictures of the start-to-end decode."""

    def trials() -> Iterator[tuple[int, bool]]:
        for key in _trial_keys(entry.stream, facts):
            window = entry.packets[key : key + (_TRIAL_PACKETS if key else 4)]
            frames = np.sort(
                window["frame"][(window["frame"] >= 0) & (window["flags"] & LEADING == 0)]
            )
            frames = frames[::-2][::-1]  # not all, so that thinning is tried too
            try:
                found = [_checksum(each) for each in ffmpeg.decode_frames(file, entry, frames)]
                yield key, found == [order.checksums[packet] for packet in entry.shown[frames]]
            except (BrokenFile, StaleEntry):
                yield key, False

    failed = [key for key, passed in trials() if not passed] if entry.access != "plain" else []
    keys = order.keys.copy()
    keys[failed] = False
    if 0 in failed or (failed and entry.stream.codec != "h264"):
        packets = entry.packets.copy()
        packets["flags"] &= LEAD_IN
        entry = replace(entry, packets=packets, access="plain")
    return _with_keys(entry, keys)


def _timing(demuxed: _Demuxed, shown: NDArray[np.int32]) -> tuple[float, NDArray[np.float64]]:
    """The mean rate and, if the rate varies, each frame's time."""
    steps = np.diff(demuxed.pts[shown])
    if (
        not demuxed.container.startswith(_TIMED) or (steps > 0).mean() < 0.9
        if len(steps)
        else False
    ):
        steps = np.diff(demuxed.dts[np.sort(shown)])  # a picture leaves as each packet enters
    usual = np.median(steps[steps > 0]) if (steps > 0).any() else 1 / demuxed.nominal_rate
    times = np.r_[0, np.cumsum(np.where(steps > 0, steps, usual))]
    step = times[-1] / len(steps) if len(steps) else usual
    constant = np.abs(times - step * np.arange(len(times))).max() < min(TIME_SLACK, step / 4)
    if constant:
        return float(1 / step), times[:0]
    return float(len(times) / (times[-1] + usual)), times
