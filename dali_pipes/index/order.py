"""Which frame each packet shows: read off the timestamps where they are sure, or else decoded."""

from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from dali_pipes.decode import ffmpeg
from dali_pipes.decode.packets import numbered
from dali_pipes.errors import BrokenFile
from dali_pipes.index.bitstream import PARSED
from dali_pipes.index.demux import BROADCAST, Demuxed, checksum
from dali_pipes.index.entry import DISPOSABLE, LEAD_IN, NO_PICTURE
from dali_pipes.media import MediaFile

TIMED = ("mov", "matroska", "flv", "mpegts")
"""Containers that store display times."""

_UNREFERENCED_B = ("mpeg1video", "mpeg2video", "mpeg4")
_MAX_REORDER = 32
_TYPES = av.video.frame.PictureType


class Order(NamedTuple):
    """A value for each packet."""

    frames: NDArray[np.int32]
    flags: NDArray[np.uint8]
    keys: NDArray[np.bool_]
    checksums: NDArray[np.uint32]
    """Empty unless the file was decoded."""


def _disposable(demuxed: Demuxed) -> NDArray[np.bool_]:
    facts = demuxed.facts
    top = max(each.layer for each in facts)  # higher layers may refer to any picture below them
    disposable = np.array([each.disposable_layer == top for each in facts])
    return disposable & (not demuxed.stream.format.interlaced or all(each.key for each in facts))


def order_from_timestamps(demuxed: Demuxed) -> Order | None:
    """None unless each packet is sure to show one picture, in an order that is known."""
    stream, facts, count = demuxed.stream, demuxed.facts, len(demuxed.facts)
    fields = stream.format.interlaced and not all(each.key for each in facts)
    if fields or not facts[0].key or any(each.needs_decoding for each in facts):
        return None
    ranks = np.arange(count)
    if any(each.reordered for each in facts) or stream.reorder_depth > 0:
        if not demuxed.container.startswith(TIMED) or np.isnan(demuxed.pts).any():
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
    flags = (_disposable(demuxed) * DISPOSABLE).astype(np.uint8)
    keys = np.array([each.key for each in facts])
    return Order((ranks - visible.min()).astype(np.int32), flags, keys, np.zeros(0, np.uint32))


def order_from_decoding(file: MediaFile, demuxed: Demuxed) -> Order:
    """Decode from start to end. Raise `BrokenFile` at damage, but allow ragged ends."""
    stream, facts, count = demuxed.stream, demuxed.facts, len(demuxed.facts)
    checksums, types = np.zeros(count, np.uint32), np.zeros(count, np.int8)
    intra, played = np.zeros(count, bool), []
    troubles: dict[int, str] = {}
    open_keys = not facts[0].key or any(each.carries_on for each in facts)
    with file.demuxer() as (container, video):
        decoder = ffmpeg.configure(video.codec_context)
        source = numbered(container, video)
        for frame in ffmpeg.play(decoder, source, troubles.setdefault, open_keys=open_keys):
            packet = frame.pts
            if packet is None or not 0 <= packet < count:
                raise BrokenFile("its frames cannot be matched with its packets")
            played.append(packet)
            checksums[packet], types[packet] = checksum(frame), frame.pict_type
            intra[packet] = frame.key_frame
    if len(set(played)) < len(played):
        raise BrokenFile("its frames cannot be matched with its packets")

    order = np.array(played, np.int64)
    first_key = int(intra.argmax())
    # Pictures whose references precede the file are grey smears. Only H.264 holds them back.
    if stream.codec != "h264" and np.isin(types[:first_key], (_TYPES.P, _TYPES.B)).any():
        order = order[played.index(first_key) :]
    if demuxed.container in BROADCAST and count - 1 in troubles:
        order = order[order != count - 1]
    frames = _numbered(order, demuxed.hidden)
    if not (frames >= 0).any():
        raise BrokenFile(f"damaged: {next(iter(troubles.values()), 'no frame can be decoded')}")

    disposable = _disposable(demuxed)
    separate = demuxed.access != "plain" or stream.codec != "mpeg4"  # or pictures may be packed
    if stream.codec in _UNREFERENCED_B and separate:
        disposable |= (types == _TYPES.B) & (
            not stream.format.interlaced or stream.codec != "mpeg4"
        )
    flags = (disposable * DISPOSABLE).astype(np.uint8)
    second = np.sort(order)[:2][-1]
    for packet, text in troubles.items():
        ragged = packet < second or (packet == count - 1 and demuxed.container in BROADCAST)
        if not ragged or frames[packet] != NO_PICTURE or (facts[packet].key and not packet):
            raise BrokenFile(f"damaged: {text}")
        flags[packet] |= LEAD_IN

    keys = np.array([each.key or each.unproved for each in facts])
    keys &= intra | (stream.codec in PARSED)
    return Order(frames, flags, keys & (frames != NO_PICTURE), checksums)


def _numbered(order: NDArray[np.int64], hidden: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Number the packets in `order`, from 0 at the first one that is not hidden."""
    frames = np.full(len(hidden), NO_PICTURE, np.int32)
    places = np.flatnonzero(~hidden[order])
    if len(places):
        before, after = order[: places[0]], order[places[-1] + 1 :]
        kept = np.r_[before, order[places], after]
        frames[kept] = np.arange(len(kept)) - len(before)
    return frames
