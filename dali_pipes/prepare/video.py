"""Prepares and indexes one file, unless an earlier run has."""

import errno
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dali_pipes.atomic import replacing
from dali_pipes.decode.packets import StaleEntry
from dali_pipes.errors import BrokenFile, DataError
from dali_pipes.index import build
from dali_pipes.index.entry import Entry
from dali_pipes.index.scan import scan
from dali_pipes.index.store import Record
from dali_pipes.media import Location, MediaFile, retrying
from dali_pipes.prepare.encode import Encoding, psnr, transcode

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG)


class Outcome(NamedTuple):
    """Of one file: a reason, or a record for the index."""

    source: Location
    reason: str = ""
    record: Record | None = None
    source_bytes: int = 0
    prepared_bytes: int = 0
    psnr: float | None = None
    """None if an earlier run made the file."""


def prepare_one(
    source: Location,
    target: Path,
    encoding: Encoding,
    key: int = 0,
    indexed: bool = False,
    deep: Entry | None = None,
) -> Outcome:
    """`key` and `indexed` are the target's. `deep` is the source's entry, if it has a deep scan."""

    def attempt(decode: bool) -> Outcome:
        with MediaFile(source) as original:
            # A prepared file takes its source's date, so that a changed source shows.
            done = (
                target.exists()
                and target.stat().st_mtime_ns // 10**9 == original.modified_ns // 10**9
            )
            if done and indexed:
                return Outcome(source, "", None, original.size, target.stat().st_size)
            entry = scan(original, decode=decode)
            if not done:
                _write(original, entry, target, encoding)
            with MediaFile(Location(str(target))) as prepared:
                made = scan(prepared)
                if made.frame_count != entry.frame_count:
                    raise RuntimeError(
                        f"{target} has {made.frame_count} of {entry.frame_count} frames"
                    )
                if deep and np.array_equal(deep.packets, entry.packets):
                    made = replace(made, colour=deep.colour, cuts=deep.cuts)
                score = None if done else psnr((original, entry), (prepared, made))
                record = build.record_for(key, prepared, made)
                return Outcome(source, "", record, original.size, prepared.size, score)

    try:
        try:
            return retrying(lambda: attempt(False))
        except StaleEntry:  # its timestamps may be the lie
            return retrying(lambda: attempt(True))
    except (BrokenFile, StaleEntry, OSError) as error:
        return Outcome(source, build.describe(error))


def _write(original: MediaFile, entry: Entry, target: Path, encoding: Encoding) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            transcode(original, entry, file, encoding)
        os.utime(target, ns=(original.modified_ns,) * 2)
    except OSError as error:
        if error.errno in _CANNOT_WRITE:  # which is no fault of the source's
            raise DataError(f"cannot write {target}: {error.strerror}") from error
        raise
