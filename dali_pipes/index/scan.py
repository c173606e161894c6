"""Builds the `Entry` of one file.

Most files are only demuxed. Where timestamps and headers cannot prove which picture each packet
shows (AVI with B-frames, older codecs, open GOPs in H.264, interlacing), the file is decoded once,
and random access to it is tried against that decode.
"""

import numpy as np
from numpy.typing import NDArray

from dali_pipes.decode import ffmpeg
from dali_pipes.decode.packets import StaleEntry
from dali_pipes.errors import BrokenFile
from dali_pipes.index.bitstream import PARSED
from dali_pipes.index.demux import BROADCAST, Demuxed, checksum, demux
from dali_pipes.index.entry import (
    DISPOSABLE,
    LEAD_IN,
    LEADING,
    NO_PICTURE,
    OPEN,
    TIME_SLACK,
    Access,
    Entry,
)
from dali_pipes.index.order import TIMED, Order, order_from_decoding, order_from_timestamps
from dali_pipes.media import MediaFile

_TRIAL_PACKETS = 24
_CLOCK_JUMP = 10.0  # seconds; players close a longer gap in a broadcast


def scan(file: MediaFile, *, decode: bool = False) -> Entry:
    """Index a video, or raise `BrokenFile`. With `decode`, no timestamp is trusted."""
    demuxed = demux(file)
    if not decode and (order := order_from_timestamps(demuxed)):
        entry = _entry(demuxed, order, demuxed.access)
        if _ends_are_sound(file, entry, demuxed):
            return entry
    return _after_trials(file, demuxed, order_from_decoding(file, demuxed))


def _entry(demuxed: Demuxed, order: Order, access: Access) -> Entry:
    unpacked = demuxed.unpacked if access == "direct" else None
    packets = (demuxed.packets if unpacked is None else unpacked).copy()
    frames, numbers = order.frames, np.arange(len(packets))
    keys = np.flatnonzero(np.r_[True, order.keys[1:]] if access != "plain" else [True])
    own_key = keys[np.searchsorted(keys, numbers, "right") - 1]
    leading = (frames != NO_PICTURE) & (frames < frames[own_key]) & (own_key > 0)
    carries_on = np.array([each.carries_on for each in demuxed.facts])
    carries_on[0] |= not demuxed.facts[0].key
    packets["frame"], packets["flags"] = frames, order.flags | leading * LEADING | carries_on * OPEN

    visible = np.flatnonzero((frames >= 0) & ~demuxed.hidden)
    shown = visible[np.argsort(frames[visible])].astype(np.int32)
    reasons = [each.irregular for each in demuxed.facts if each.irregular]
    if (frames == NO_PICTURE).any():
        reasons.append("a packet holds no picture")
    if demuxed.stream.codec == "h264" and (leading & (order.flags & DISPOSABLE == 0)).any():
        # Starting at such a keyframe leaves a gap among the references, which H.264 forbids.
        reasons.append("its open groups of pictures begin with references")
    irregular = reasons[0] if reasons else ""
    rate, times = _timing(demuxed, shown)
    return Entry(
        demuxed.stream, packets, shown, keys.astype(np.int32), rate, times, access, irregular
    )


def _checksums(file: MediaFile, entry: Entry, frames: NDArray[np.int64]) -> list[int] | None:
    try:
        return [checksum(each) for each in ffmpeg.decode_frames(file, entry, frames)]
    except (BrokenFile, StaleEntry):
        return None


def _ends_are_sound(file: MediaFile, entry: Entry, demuxed: Demuxed) -> bool:
    """Two quick trials, for the streams that may fail them."""
    if demuxed.container in BROADCAST:  # a capture may stop in the middle of a picture
        last = entry.packets["frame"][-1:].astype(np.int64)
        if _checksums(file, entry, last) is None:
            return False
    if entry.stream.codec in PARSED:
        return True
    # Its decoder may need something of the container that the index does not hold.
    return _checksums(file, entry, np.array([0])) == [demuxed.first_checksum]


def _after_trials(file: MediaFile, demuxed: Demuxed, order: Order) -> Entry:
    """Keep only the ways in that give the pictures of the start-to-end decode."""
    entry = _entry(demuxed, order, demuxed.access)

    def passes(key: int) -> bool:
        window = entry.packets[key : key + _TRIAL_PACKETS]
        usable = (window["frame"] >= 0) & (window["frame"] < entry.frame_count)
        frames = np.sort(window["frame"][usable & (window["flags"] & LEADING == 0)])
        frames = frames[::-2][::-1].astype(np.int64)  # not all, so that thinning is tried too
        return _checksums(file, entry, frames) == order.checksums[entry.shown[frames]].tolist()

    if entry.access != "plain":
        if not passes(0):
            return _entry(demuxed, order._replace(flags=order.flags & np.uint8(LEAD_IN)), "plain")
        # H.264 may refer past any open keyframe. Elsewhere one speaks for all with like headers.
        verdicts: dict[int, bool] = {}
        keys = order.keys.copy()
        for key in entry.keys[1:].tolist():
            facts = demuxed.facts[key]
            if not facts.key:
                kind = key if entry.stream.codec == "h264" else facts.headers
                keys[key] = verdicts[kind] = verdicts[kind] if kind in verdicts else passes(key)
        order = order._replace(keys=keys)
    return _entry(demuxed, order, entry.access)


def _timing(demuxed: Demuxed, shown: NDArray[np.int32]) -> tuple[float, NDArray[np.float64]]:
    """The mean rate and, if the rate varies, each frame's time."""
    steps = np.diff(demuxed.pts[shown])
    rising = len(steps) and (steps > 0).mean() >= 0.9
    if not rising or not demuxed.container.startswith(TIMED):
        # A picture leaves the decoder as each packet enters, once it holds enough to reorder.
        steps = np.diff(demuxed.dts[np.sort(shown)])
        held = min(demuxed.stream.reorder_depth, len(steps))
        steps = np.r_[steps[held:], np.zeros(held)]
    known = (steps > 0) & (steps < (_CLOCK_JUMP if demuxed.container in BROADCAST else np.inf))
    usual = np.median(steps[known]) if known.any() else 1 / demuxed.nominal_rate
    times = np.r_[0, np.cumsum(np.where(known, steps, usual))]
    step = times[-1] / len(steps) if len(steps) else usual
    constant = np.abs(times - step * np.arange(len(times))).max() < min(TIME_SLACK, step / 4)
    if constant:
        return float(1 / step), times[:0]
    return float(len(times) / (times[-1] + usual)), times
