"""Scans many files in parallel, giving records for the store."""

import time
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dali_pipes.errors import BrokenFile
from dali_pipes.index.deep import deep_scan
from dali_pipes.index.entry import Entry
from dali_pipes.index.scan import scan
from dali_pipes.index.store import ROW, Record
from dali_pipes.media import Location, MediaFile, retrying
from dali_pipes.parallel import for_each

Scanner = Callable[[MediaFile, bool], Entry]
"""Its second argument says to trust no timestamp."""

_OUTLINE_BYTES = 1 << 22


def outline(file: MediaFile, entry: Entry) -> int:
    """A checksum of what lies before and after the packets, where containers keep their headers.

    With the packets' own checksums it tells a copy, which has a new date, from a changed file.
    """
    offsets = entry.packets["offset"]
    head = min(max(int(offsets.min()), 0), _OUTLINE_BYTES)
    tail = file.read_at(max(int(offsets.max()), 0), _OUTLINE_BYTES)
    return zlib.crc32(tail, zlib.crc32(file.read_at(0, head)))


def record_for(key: int, file: MediaFile, found: Entry | BrokenFile) -> Record:
    """What to store of a scanned file. A broken one gets a row with no frames."""
    row = np.zeros(1, ROW)[0]
    row["key"], row["written"], row["colour"] = key, time.time_ns(), np.nan
    row["size"], row["modified"] = file.size, file.modified_ns
    if isinstance(found, BrokenFile):
        blob = str(found).encode()
    else:
        blob, stream = found.to_bytes(), found.stream
        row["frames"], row["seconds"] = found.frame_count, found.seconds
        row["height"], row["width"] = stream.size
        kind = (stream.codec, stream.profile, stream.format, found.access, found.irregular)
        row["kind"], row["outline"] = zlib.crc32(repr(kind).encode()), outline(file, found)
        row["colour"] = found.colour or np.nan
    row["length"], row["crc"] = len(blob), zlib.crc32(blob)
    return row, blob


def scan_video(file: MediaFile, decode: bool) -> Entry:
    return scan(file, decode=decode)


def scan_video_deeply(file: MediaFile, decode: bool) -> Entry:
    return deep_scan(file, scan(file, decode=decode))


def record_of(key: int, location: Location, scanner: Scanner, decode: bool = False) -> Record:
    """Scan one file. Raises if it cannot be read at all."""

    def attempt() -> Record:
        with MediaFile(location) as file:
            try:
                return record_for(key, file, scanner(file, decode))
            except BrokenFile as error:
                return record_for(key, file, error)

    return retrying(attempt)


def describe(error: Exception) -> str:
    """The reason for `loader.skipped`."""
    if not isinstance(error, OSError):
        return str(error)
    return "missing" if isinstance(error, FileNotFoundError) else f"unreadable: {error.strerror}"


def _outcome(key: int, location: Location, scanner: Scanner) -> tuple[int, Record | str]:
    try:
        return key, record_of(key, location, scanner)
    except (OSError, BrokenFile) as error:
        return key, describe(error)


def scan_all(
    files: Sequence[tuple[int, Location]], scanner: Scanner, *, workers: int, progress: bool
) -> Iterator[tuple[int, Record | str]]:
    """Yield each key with its record, or with the reason why the file could not be read."""
    title = "Scanning every frame" if scanner is scan_video_deeply else "Indexing"
    return for_each(
        _outcome, [(*each, scanner) for each in files], workers, title if progress else None
    )
