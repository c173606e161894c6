"""Chooses the fewest packets that give some frames, and reads them."""

import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from dali_pipes.index.entry import DISPOSABLE, LEADING, NO_PICTURE, OPEN, Entry
from dali_pipes.media import MediaFile

Run = NDArray[np.int64]
"""Packet numbers to decode in turn, from a keyframe on."""

_GAP_BYTES = 1 << 16  # reading this much in vain is cheaper than another call
_READ_BYTES = 1 << 22
_SEEK_SLACK = 1 << 17  # a demuxer's parser may need what comes just before a packet
_PADDING = bytes(64)


class StaleEntry(Exception):
    """The file does not hold what its entry says."""


def select(entry: Entry, frames: NDArray[np.int64], *, joinable: bool = False) -> list[Run]:
    """The runs that give `frames`, without the unwanted pictures that nothing refers to.

    `joinable` runs make a valid stream end to end: none but the first starts at an open keyframe.
    """
    wanted = np.sort(entry.shown[frames])
    packets = entry.packets
    leading = packets["flags"][wanted] & LEADING > 0
    starts = entry.keys[np.searchsorted(entry.keys, wanted, "right") - 1 - leading]
    starts = np.minimum.accumulate(starts[::-1])[::-1]
    jumps = starts[1:] > wanted[:-1] + 1
    if joinable:
        jumps &= packets["flags"][starts[1:]] & OPEN == 0
    breaks = (np.flatnonzero(jumps) + 1).tolist()
    runs = []
    for first, last in pairwise([0, *breaks, len(wanted)]):
        start, end = int(starts[first]), int(wanted[last - 1]) + 1
        if entry.stream.format.interlaced and end < len(packets):
            end += int(packets["frame"][end] == NO_PICTURE)  # the last picture's second field
        keep = packets["flags"][start:end] & DISPOSABLE == 0
        if (
            not entry.stream.format.interlaced
        ):  # the first keyframe's leading pictures lack references
            group = entry.keys[np.searchsorted(entry.keys, start, "right") :][:1].tolist() or [end]
            own = slice(0, min(group[0], end) - start)
            keep[own] &= packets["flags"][start:end][own] & LEADING == 0
        keep[wanted[first:last] - start] = True
        runs.append(np.flatnonzero(keep) + start)
    return runs


def padded(data: bytes | memoryview) -> av.Packet:
    """A packet that FFmpeg may read past the end of, as it does. It needs zeros there."""
    return av.Packet(memoryview(b"".join((data, _PADDING)))[: len(data)])


def read(file: MediaFile, entry: Entry, run: Run) -> Iterator[av.Packet]:
    """Read packets by their offsets. Each has its number as `pts`."""
    rows = entry.packets[run]
    offsets, ends = rows["offset"], rows["offset"] + rows["size"]
    apart = (offsets[1:] > ends[:-1] + _GAP_BYTES) | (offsets[1:] < ends[:-1])
    apart |= np.diff((offsets - offsets[:1]) // _READ_BYTES) != 0
    listed = list(
        zip(run.tolist(), offsets.tolist(), ends.tolist(), rows["crc"].tolist(), strict=True)
    )
    for first, last in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(run)]):
        base = listed[first][1]
        block = memoryview(file.read_at(base, listed[last - 1][2] - base))
        for number, offset, end, crc in listed[first:last]:
            data = block[offset - base : end - base]
            if zlib.crc32(data) != crc:
                raise StaleEntry("its bytes are not those that were indexed")
            packet = padded(data)
            packet.pts = number
            yield packet


def numbered(container: Any, video: av.VideoStream) -> Iterator[av.Packet]:
    """Demux every packet from the start. Each has its number as `pts`."""
    for number, packet in enumerate(each for each in container.demux(video) if each.size):
        yield _renumbered(packet, number)


def _renumbered(packet: av.Packet, number: int) -> av.Packet:
    if packet.is_discard:  # the decoder would drop its picture, and the flag cannot be cleared
        hidden, packet = packet, av.Packet(packet.size)
        packet.update(bytes(hidden))
        for side_data in hidden.iter_sidedata():
            packet.set_sidedata(side_data)
    packet.pts, packet.dts = number, None
    return packet


def demux(container: Any, video: av.VideoStream, entry: Entry, run: Run) -> Iterator[av.Packet]:
    """As `read`, for containers that split packets up or keep part of them elsewhere."""
    start, wanted, last = int(run[0]), set(run.tolist()), int(run[-1])
    anchor = entry.keys[np.searchsorted(entry.keys, start, "right") - 1]
    offset = int(entry.packets["offset"][anchor])
    number, found = int(anchor), not anchor
    position = -1
    if not found:
        container.seek(max(offset - _SEEK_SLACK, 0), unsupported_byte_offset=True)
    for packet in container.demux(video):
        position = max(position, packet.pos or -1)
        found = found or (position == offset and zlib.crc32(packet) == entry.packets["crc"][anchor])
        if not found and position > offset:
            break
        if not found or not packet.size:
            continue
        if number in wanted:
            if zlib.crc32(packet) != entry.packets["crc"][number]:
                break
            yield _renumbered(packet, number)
        if number == last:
            return
        number += 1
    raise StaleEntry("its bytes are not those that were indexed")
