"""What a packet's own headers say of it. Containers' keyframe flags are often wrong or missing."""

import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dali_pipes.errors import BrokenFile
from dali_pipes.index.bits import START_CODE, Bits
from dali_pipes.index.sps import FIELDS, sequence_of

MPEG4_PICTURE = START_CODE + b"\xb6"
PARSED = ("h264", "hevc", "vp9", "libdav1d", "av1")
"""The codecs whose keyframes are told from their headers."""


class Facts(NamedTuple):
    """Of one packet."""

    key: bool = False
    """Decoding can start here."""
    unproved: bool = False
    """As `key`, but only if a trial decode shows it."""
    carries_on: bool = False
    """A keyframe that does not restart the count of pictures."""
    headers: int = 0
    """Equal for `unproved` packets that start a decoder in the same state."""
    disposable_layer: int = -1
    """The temporal layer of a picture that nothing in that layer refers to, else -1."""
    layer: int = 0
    reordered: bool = False
    """It may be shown before a packet that was decoded earlier."""
    irregular: str = ""
    """Why the stream is not one picture a packet, all of one format."""
    needs_decoding: bool = False
    """Only a decode can tell which pictures the stream shows."""


Reader = Callable[[bytes, bool], Facts]
"""Takes each packet's bytes and the container's keyframe flag, in decoding order."""


def reader_for(codec: str, extradata: bytes, intra_only: bool) -> Reader:
    if codec in ("h264", "hevc"):
        return _NalReader(codec, extradata)
    if codec == "vp9":
        return _Vp9Reader()
    if codec in ("libdav1d", "av1"):
        return _read_av1
    if intra_only:
        return lambda data, flagged: Facts(key=True, disposable_layer=0)
    if codec in ("mpeg1video", "mpeg2video", "mpeg4"):
        return _MpegReader(b"\xb3\xb6" if codec == "mpeg4" else b"\0\xb8")
    return lambda data, flagged: Facts(unproved=True, needs_decoding=True)


class _NalReader:
    """H.264 and HEVC."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._hevc, self._extradata = codec == "hevc", extradata
        at = 21 if self._hevc else 4
        prefixed = len(extradata) > at and extradata[0] == 1
        self._length_bytes = (extradata[at] & 3) + 1 if prefixed else 0
        self._parameter_kinds = {32, 33, 34} if self._hevc else {7, 8}
        self._replaced: set[int] = set()
        self._oddity = "" if self._hevc else sequence_of(extradata).oddity

    def _units(self, data: bytes) -> Iterator[bytes]:
        if not self._length_bytes:
            yield from (unit.rstrip(b"\0") for unit in data.split(START_CODE)[1:])
            return
        at = 0
        while at + self._length_bytes < len(data):
            start = at + self._length_bytes
            at = start + int.from_bytes(data[at:start])
            if at > len(data):
                raise BrokenFile("damaged: a packet is shorter than its header says")
            yield data[start:at].rstrip(b"\0")

    def __call__(self, data: bytes, flagged: bool) -> Facts:
        carried, slices, new, recovery, ended = set(), [], False, False, False
        for unit in self._units(data):
            if not unit:
                continue
            kind = unit[0] >> 1 & 63 if self._hevc else unit[0] & 31
            if kind in self._parameter_kinds:
                carried.add(kind)
                if unit not in self._extradata:
                    self._replaced.add(kind)
                    new = True
            elif len(unit) > 1 and (kind < 32 if self._hevc else 1 <= kind <= 5):
                # Escaping forbids three zero bytes in a row, and NVDEC would say nothing of them.
                if bytes(16) in unit:
                    raise BrokenFile("damaged: part of a packet reads as zeros")
                slices.append(unit)
            elif self._hevc:
                ended |= kind in (36, 37)
            elif kind == 6:
                recovery |= _recovers_at_once(unit)
        if not slices:
            if flagged and not data.strip(b"\0"):
                raise BrokenFile("damaged: part of a packet reads as zeros")
            return Facts(irregular="a packet holds no picture", needs_decoding=True)

        facts = _read_hevc(slices[0]) if self._hevc else _read_h264(slices, recovery)
        if self._oddity:
            facts = facts._replace(irregular=self._oddity)
        if self._oddity == FIELDS:  # a packet may hold half a picture
            facts = facts._replace(needs_decoding=True, disposable_layer=-1)
        if ended:  # the next keyframe's leading pictures are never shown
            facts = facts._replace(needs_decoding=True)
        if new:
            facts = facts._replace(disposable_layer=-1, irregular="its parameters change")
        if not carried >= self._replaced:  # starting here would use outdated parameters
            facts = facts._replace(key=False, unproved=False)
        return facts


def _recovers_at_once(sei: bytes) -> bool:
    """Whether an H.264 SEI unit marks a point from which every picture shown is exact."""
    at = 1
    while at + 2 < len(sei) and 255 not in sei[at : at + 2]:
        if sei[at] == 6:
            return sei[at + 2] >= 0b11000000
        at += 2 + sei[at + 1]
    return False


def _read_h264(slices: list[bytes], recovery: bool) -> Facts:
    bits = Bits(slices[0][1:17])
    bits.golomb()
    slice_type = bits.golomb() % 5
    key = slices[0][0] & 31 == 5
    open_gop = recovery and not key and slice_type == 2
    return Facts(
        key=key,
        unproved=open_gop,
        carries_on=open_gop,
        disposable_layer=-1 if any(unit[0] & 0x60 for unit in slices) else 0,
        reordered=slice_type == 1,
        needs_decoding=open_gop,
    )


def _read_hevc(unit: bytes) -> Facts:
    kind, layer = unit[0] >> 1 & 63, (unit[1] & 7) - 1
    return Facts(
        key=16 <= kind <= 21,
        carries_on=kind == 21,
        disposable_layer=layer if kind < 16 and kind % 2 == 0 else -1,
        layer=layer,
        needs_decoding=kind == 16,  # a splice, whose leading pictures are never shown
    )


class _Vp9Reader:
    def __init__(self) -> None:
        self._format: int | None = None

    def __call__(self, data: bytes, flagged: bool) -> Facts:
        bits = Bits(data)
        bits.take(2)
        profile = bits.take(2)
        bits.take(profile == 3)
        if bits.take(1):  # shows a picture that was decoded before
            return Facts()
        key, shown, resilient = not bits.take(1), bits.take(1), bits.take(1)
        bundle = data[-1] & 0xE0 == 0xC0  # hidden pictures, with a shown one after them
        if not shown and not bundle:
            return Facts(irregular="a packet holds no picture", needs_decoding=True)
        if key:
            found = bits.take(24 + 4 + 32)  # the sync code, colour and size of profile 0
            self._format = self._format or found
            changed = found != self._format
        else:
            intra = not shown and bits.take(1)
            bits.take((0 if resilient else 2) + 8 + 12)
            changed = bool(intra) or not bits.take(3)  # the size is that of no reference
        return Facts(key=key, irregular="its parameters change" if changed else "")


def _read_av1(data: bytes, flagged: bool) -> Facts:
    first_unit = data[2:3] if data[0] >> 3 & 15 == 2 else data[:1]  # after a delimiter, if any
    return Facts(key=flagged and int.from_bytes(first_unit) >> 3 & 15 == 1)  # a sequence header


class _MpegReader:
    """MPEG-1, -2 and -4, whose keyframes may or may not repeat the stream's parameters."""

    def __init__(self, group_and_picture: bytes) -> None:
        self._end_of_headers = re.compile(START_CODE + b"[" + group_and_picture + b"]")
        self._latest = b""

    def __call__(self, data: bytes, flagged: bool) -> Facts:
        end = self._end_of_headers.search(data)
        own = data[: end.start() if end else 0].strip(b"\0")
        self._latest = own or self._latest
        return Facts(unproved=True, headers=zlib.crc32(own + self._latest), needs_decoding=True)
