"""DivX and XviD pack a B-frame into the packet of the picture before it, to suit AVI.

The decoder keeps the second picture, and decodes it in place of the next packet. That ties every
packet to its neighbours. Pointing each packet at the picture that it has decoded unties them, so
unwanted B-frames can be left out.
"""

import re
import zlib

import numpy as np
from numpy.typing import NDArray

from dali_pipes.index.bits import START_CODE
from dali_pipes.index.bitstream import MPEG4_PICTURE
from dali_pipes.index.entry import PACKET

_SIGNATURE = re.compile(START_CODE + rb"\xb2DivX\d+(?:Build|b)\d+(p?)")
_SEQUENCE = START_CODE + b"\xb0"
_PREDICTED = 0x40  # set in P- and S-pictures; only others are kept for later
_SHORTEST = 8


class Unpacker:
    """Follows what FFmpeg's MPEG-4 decoder does with each packet."""

    def __init__(self, extradata: bytes) -> None:
        self._rows: list[tuple[int, int, int, int, int]] = []
        self._kept: tuple[int, bytes] | None = None
        self._packing = self._any_packed = False
        self._notice(extradata)

    def _notice(self, headers: bytes) -> None:
        if found := _SIGNATURE.search(headers):
            self._packing = bool(found[1])

    def add(self, data: bytes, offset: int) -> None:
        """The next packet, and where it lies in the file."""
        kept = None if data.startswith(_SEQUENCE, max(data.find(START_CODE), 0)) else self._kept
        first = data.find(MPEG4_PICTURE)
        if not kept:
            self._notice(data[: max(first, 0)])
        spare = first if kept else data.find(MPEG4_PICTURE, max(first, 0) + 4)
        rest = 0 if kept else spare
        self._kept = None
        whole = spare >= 0 and len(data) - rest >= _SHORTEST and len(data) > spare + 4
        if self._packing and whole and not data[spare + 4] & _PREDICTED:
            self._kept, self._any_packed = (offset + rest, data[rest:]), True
        start, picture = kept or (offset, data[:rest] if self._kept else data)
        self._rows.append((start, len(picture), zlib.crc32(picture), 0, 0))

    def packets(self) -> NDArray[np.void] | None:
        """None if nothing was packed."""
        return np.array(self._rows, PACKET) if self._any_packed else None
