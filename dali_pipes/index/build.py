"""Scans many files in parallel, giving records for the store."""

import time
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from dali_pipes.errors import BrokenFile
from dali_pipes.index.deep import deep_scan
from dali_pipes.index.entry import Entry
from dali_pipes.index.scan import scan
from dali_pipes.index.store import ROW, Record
from dali_pipes.media import Location, MediaFile, retrying

_OUTLINE_BYTES = 1 << 22
_PROCESSES_FROM = 200  # for fewer files, starting processes takes longer than the work


def outline(file: MediaFile, entry: Entry) -> int:
    """A checksum of what lies before and after the packets, where containers keep their headers.

    With the packets' own checksums it tells a copy, which has a new date, from a changed file.
    """
    offsets = entry.packets["offset"]
    head = min(max(int(offsets.min()), 0), _OUTLINE_BYTES)
    tail = file.read_at(max(int(offsets.max()), 0), _OUTLINE_BYTES)
    return zlib.crc32(tail, zlib.crc32(file.read_at(0, head)))


def record_of(key: int, location: Location, *, deep: bool, decode: bool = False) -> Record:
    """Scan one file. A broken one gives a row with no frames. A lasting I/O error is raised."""

    def attempt() -> Record:
        row = np.zeros(1, ROW)[0]
        row["key"], row["written"], row["colour"] = key, time.time_ns(), np.nan
        try:
            with MediaFile(location) as file:
                row["size"], row["modified"] = file.size, file.modified_ns
                entry = scan(file, decode=decode)
                entry = deep_scan(file, entry) if deep else entry
                row["outline"] = outline(file, entry)
        except BrokenFile as error:
            blob = str(error).encode()
        else:
            blob, stream = entry.to_bytes(), entry.stream
            row["frames"], row["seconds"] = entry.frame_count, entry.seconds
            row["height"], row["width"] = stream.size
            kind = (stream.codec, stream.profile, stream.format, entry.access, entry.irregular)
            row["kind"] = zlib.crc32(repr(kind).encode())
            row["colour"] = entry.colour or np.nan
        row["length"], row["crc"] = len(blob), zlib.crc32(blob)
        return row, blob

    return retrying(attempt)


def describe(error: OSError) -> str:
    """The reason for `loader.skipped`."""
    return "missing" if isinstance(error, FileNotFoundError) else f"unreadable: {error.strerror}"


def _outcome(key: int, location: Location, deep: bool) -> tuple[int, Record | str]:
    try:
        return key, record_of(key, location, deep=deep)
    except OSError as error:
        return key, describe(error)


def scan_all(
    files: Sequence[tuple[int, Location]], *, deep: bool, workers: int, progress: bool
) -> Iterator[tuple[int, Record | str]]:
    """Yield each key with its record, or with the reason why the file could not be read."""
    from joblib import Parallel, delayed
    from rich.console import Console
    from rich.progress import track

    # Demuxing is mostly Python, so only processes scale. Loky's need no `__main__` guard.
    many = len(files) >= _PROCESSES_FROM
    options = {"backend": "loky", "idle_worker_timeout": 2} if many else {"backend": "threading"}
    parallel = Parallel(workers, return_as="generator_unordered", **options)
    outcomes = parallel(delayed(_outcome)(key, location, deep) for key, location in files)
    console = Console(stderr=True)
    yield from track(
        outcomes,
        "Scanning every frame" if deep else "Indexing",
        total=len(files),
        console=console,
        transient=True,
        disable=not (progress and console.is_terminal),
    )
