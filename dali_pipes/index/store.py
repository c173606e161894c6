"""The index on disk: a folder of segments, each written once and renamed into place.

No lock is needed, so any number of processes may add to it at once, on any file system.

    segment = blobs, padded to 8 bytes each · rows (ROW) · footer (count, CRC of the rows, MAGIC)
"""

import mmap
import os
import struct
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

VERSION = 1
MAGIC = b"dpindex%d" % VERSION

ROW = np.dtype(
    [
        ("key", "<u8"),  # a hash of the video's name
        ("written", "<i8"),  # the newest row of a key is the true one
        ("offset", "<i8"),  # of the blob: an Entry, or the reason why the file is broken
        ("size", "<i8"),  # of the file, as are the next two
        ("modified", "<i8"),
        ("outline", "<u4"),
        ("length", "<u4"),  # of the blob, as is the next
        ("crc", "<u4"),
        ("segment", "<i4"),  # set when the row is loaded; -1 for a video that has no row
        ("frames", "<i4"),  # 0 if the file is broken
        ("seconds", "<f4"),
        ("height", "<u2"),
        ("width", "<u2"),
        ("kind", "<u4"),  # equal for streams that a decoder will treat alike
        ("colour", "<f4", 3),  # NaN before the deep scan
    ]
)

Record = tuple[np.void, bytes]
"""A row and its blob."""

_FOOTER = struct.Struct("<QI8s")
_SMALL = 1 << 20  # such segments are read whole, so merging may delete them under a reader
_MOST_SMALL = 16


class DamagedIndex(Exception):
    """A blob is not what was written."""


class Store:
    """The segments of one folder, and of one that came with the data, which is only read."""

    def __init__(self, folder: Path, shipped: Path | None = None) -> None:
        self.folder = folder / f"v{VERSION}"
        self._folders = [self.folder, *([shipped / f"v{VERSION}"] if shipped else [])]
        self._paths: list[Path] = []
        self._small: dict[int, bytes] = {}
        self._rows = np.zeros(0, ROW)

    def find(self, keys: NDArray[np.uint64]) -> NDArray[np.void]:
        """The newest row of each key, including those that other processes have just added."""
        self._load_new()
        rows = np.zeros(len(keys), ROW)
        if len(self._rows):
            last = np.searchsorted(self._rows["key"].copy(), keys, "right") - 1
            rows = self._rows[last]
        absent = rows["key"] != keys
        rows[absent] = np.zeros((), ROW)
        rows["segment"][absent] = -1
        return rows

    def blob(self, row: np.void, *, verify: bool = True) -> memoryview:
        segment, start = int(row["segment"]), int(row["offset"])
        try:
            data = self._small.get(segment) or _mapped(self._paths[segment])
        except (OSError, ValueError) as error:
            raise DamagedIndex from error
        blob = memoryview(data)[start : start + int(row["length"])]
        if verify and zlib.crc32(blob) != row["crc"]:
            raise DamagedIndex
        return blob

    def add(self, records: Iterable[Record]) -> None:
        """Store records as they come, in ever longer segments, so an interrupt loses little."""
        source, seconds = iter(records), 2.0
        while self._write(source, time.monotonic() + seconds):
            seconds = min(2 * seconds, 300)

    def merge_small(self) -> None:
        """Keep the number of files down when many runs have each added a few videos."""
        own = [each for each in self._small if self._paths[each].parent == self.folder]
        if len(own) > _MOST_SMALL:
            rows = self._rows[np.isin(self._rows["segment"], own)]
            with suppress(OSError):  # the folder may be read-only
                self.add((row, bytes(self.blob(row, verify=False))) for row in rows)
                for segment in own:
                    self._paths[segment].unlink(missing_ok=True)

    def _write(self, source: Iterator[Record], deadline: float) -> bool:
        """Write one segment. Return whether `source` may hold more."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path, rows = self.folder / f"{uuid.uuid4().hex}.part", []
        with path.open("wb") as file:
            try:
                for row, blob in source:
                    row = row.copy()
                    row["offset"] = file.tell()
                    file.write(blob + bytes(-len(blob) % 8))
                    rows.append(row.tobytes())
                    if time.monotonic() > deadline:
                        return True
            finally:
                if rows:
                    table = b"".join(rows)
                    file.write(table + _FOOTER.pack(len(rows), zlib.crc32(table), MAGIC))
                    file.flush()
                    path.rename(path.with_suffix(".segment"))
                else:
                    path.unlink()
        return False

    def _load_new(self) -> None:
        found = {path for folder in self._folders for path in folder.glob("*.segment")}
        tables = [self._load(path) for path in sorted(found - set(self._paths))]
        if tables:
            rows = np.concatenate([self._rows, *tables])
            self._rows = rows[np.lexsort((rows["written"], rows["key"]))]

    def _load(self, path: Path) -> NDArray[np.void]:
        """A segment's rows. A damaged segment is removed, so that its videos are indexed again."""
        try:
            with path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                start = file.seek(0 if size <= _SMALL else size - _FOOTER.size)
                tail = file.read()
                count, crc, magic = _FOOTER.unpack(tail[-_FOOTER.size :])
                length = count * ROW.itemsize
                if magic != MAGIC or length + _FOOTER.size > size:
                    raise DamagedIndex
                file.seek(size - _FOOTER.size - length)
                table = file.read(length)
            if zlib.crc32(table) != crc:
                raise DamagedIndex
        except FileNotFoundError:  # another process has just merged it
            return np.zeros(0, ROW)
        except (DamagedIndex, struct.error):
            if path.parent == self.folder:
                with suppress(OSError):
                    path.unlink()
            return np.zeros(0, ROW)
        rows = np.frombuffer(table, ROW).copy()
        rows["segment"] = len(self._paths)
        if not start:
            self._small[len(self._paths)] = tail
        self._paths.append(path)
        return rows


@lru_cache(32)  # each mapping holds a file open
def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
