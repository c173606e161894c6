"""A catalog joined with its index: which samples can be used, and the entry of each."""

import hashlib
import os
import threading
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dali_pipes.decode.packets import StaleEntry
from dali_pipes.errors import BrokenFile, DataError
from dali_pipes.index import build
from dali_pipes.index.entry import Entry
from dali_pipes.index.images import scan_image
from dali_pipes.index.store import DamagedIndex, Record, Store
from dali_pipes.media import Location, MediaFile
from dali_pipes.sources.catalog import Catalog

MAX_BAD = 0.1
SHIPPED_INDEX = ".dali-pipes-index"
"""The folder in which `prepare` leaves the index, beside the videos."""
_HANDFUL = 5
_CALLS_AT_ONCE = 32
_RESCANNING = [threading.Lock() for _ in range(_CALLS_AT_ONCE)]


def cache_folder() -> Path:
    """Where indexes are kept unless the user says otherwise."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("DALI_PIPES_CACHE") or Path(base, "dali-pipes"))


def _hash(text: str) -> bytes:
    return hashlib.blake2b(os.fsencode(text), digest_size=8).digest()


def _folded(name: str) -> str:
    """What some file systems take for the same name."""
    return unicodedata.normalize("NFC", name).casefold()


def keys_of(names: list[str]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(map(_hash, names)), "<u8")


class Videos:
    """Samples are numbered as the catalog lists them. Call `scan`, then `settle`."""

    def __init__(
        self,
        catalog: Catalog,
        folder: Path | None,
        *,
        deep: bool,
        max_bad: float,
        images: bool = False,
        excluded: Mapping[int, str] | None = None,
    ) -> None:
        """`excluded` gives the reason for each sample that the loader has no use for."""
        self.catalog, self.deep, self._max_bad = catalog, deep and not images, max_bad
        self._scanner = build.scan_video_deeply if deep else build.scan_video
        self._excluded = dict(excluded or {})
        folder = (
            folder or cache_folder() / f"{catalog.root.name[:40]}-{_hash(str(catalog.root)).hex()}"
        )
        if images:
            self._scanner, self.store = scan_image, Store(folder / "images")
        else:
            self.store = Store(folder, catalog.root / SHIPPED_INDEX)
        self.keys = keys_of(catalog.names)
        self.rows = self.store.find(self.keys)
        self.usable = np.zeros(0, np.int64)
        """The samples that were playable at the start. It never changes after `settle`."""
        self.reasons: dict[int, str] = {}
        """Why each bad sample is bad, including those found since the start."""
        self._unreadable: dict[int, str] = {}  # by key; never stored, for it may pass
        self._rescanned: dict[int, tuple[np.void, Entry | str]] = {}  # by key
        self._unsaved: list[Record] = []
        self._verified = np.zeros(len(catalog), bool)
        self._warned = False
        self.notice_changes(self.rows["frames"] == 0)  # a broken download may have been mended
        self._notice_missing()

    def path(self, sample: int) -> Path:
        return self.catalog.root / self.catalog.names[sample]

    def location(self, sample: int) -> Location:
        catalog = self.catalog
        if catalog.archives and catalog.archives[sample] and catalog.extents is not None:
            archive = os.path.join(catalog.root, catalog.archives[sample])
            return Location(archive, *catalog.extents[sample].tolist())
        return Location(os.path.join(catalog.root, catalog.names[sample]))

    def is_usable(self, samples: NDArray[np.int64]) -> NDArray[np.bool_]:
        return self.usable[np.searchsorted(self.usable, samples, "right") - 1] == samples

    @cached_property
    def several_files(self) -> bool:
        """Whether any sample can have a donor. Another part of its own file is no other video."""
        return bool((self.keys[self.usable] != self.keys[self.usable[0]]).any())

    # Building

    def scan(self, *, workers: int, progress: bool, share: int = 0, shares: int = 1) -> int:
        """Index what is not indexed yet, or one share of that. Return the number of files."""
        if not len(self.unindexed()):
            return 0
        self._reload()  # others may have done part of it
        samples = self.unindexed()
        samples = samples[self.keys[samples] % shares == share]
        samples = np.sort(samples[np.unique(self.keys[samples], return_index=True)[1]])
        files = [(int(self.keys[sample]), self.location(sample)) for sample in samples]

        def records() -> Iterator[Record]:
            for key, found in build.scan_all(
                files, self._scanner, workers=workers, progress=progress
            ):
                if isinstance(found, str):
                    self._unreadable[key] = found
                else:
                    yield found

        if files:
            try:
                self.store.add(records())
            except OSError as error:
                raise DataError(
                    f"cannot write the index in {self.store.folder}: {error.strerror}; "
                    "name another folder with index= or DALI_PIPES_CACHE"
                ) from error
            self._reload()
        return len(files)

    def _reload(self) -> None:
        found = self.store.find(self.keys)
        newer = found["written"] > self.rows["written"]
        self.rows[newer] = found[newer]

    def unindexed(self) -> NDArray[np.int64]:
        """The samples that `scan` has yet to do."""
        needed = self.rows["segment"] < 0
        if self.deep:
            needed |= (self.rows["frames"] > 0) & np.isnan(self.rows["colour"][:, 0])
        samples = np.flatnonzero(needed)
        return samples[~np.isin(self.keys[samples], np.array(list(self._unreadable), np.uint64))]

    def notice_changes(self, among: NDArray[np.bool_] | bool = True) -> None:
        """Have `scan` index again the files whose size or date is not the stored one."""

        def changed(sample: int) -> bool:
            row = self.rows[sample]
            try:
                with MediaFile(self.location(sample)) as file:
                    self.store.blob(row)
                    return (file.size, file.modified_ns) != (row["size"], row["modified"])
            except (OSError, BrokenFile, DamagedIndex):
                return True

        samples = np.flatnonzero((self.rows["segment"] >= 0) & among)
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
            self.rows["segment"][samples[np.fromiter(pool.map(changed, samples), bool)]] = -1

    def _notice_missing(self) -> None:
        """Files that were never downloaded cost one call for their folder, not one each."""

        def listing(folder: str) -> set[str] | None:
            try:
                return {_folded(name) for name in os.listdir(folder)}
            except FileNotFoundError:
                return set()
            except OSError:  # the scan will find the cause
                return None

        samples = np.flatnonzero(self.rows["segment"] < 0).tolist()
        places = [os.path.split(self.location(sample).path) for sample in samples]
        folders = list({folder for folder, _ in places})
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
            listings = dict(zip(folders, pool.map(listing, folders), strict=True))
        for sample, (folder, name) in zip(samples, places, strict=True):
            present = listings[folder]
            if present is not None and _folded(name) not in present:
                self._unreadable[int(self.keys[sample])] = "missing"

    def settle(self) -> None:
        """Decide which samples are usable."""
        self.store.merge_small()
        self.reasons.clear()
        bad = (self.rows["frames"] == 0) | (self.rows["segment"] < 0)
        bad |= np.isin(self.keys, np.array(list(self._unreadable), np.uint64))
        for sample in np.flatnonzero(bad).tolist():
            reason = self._unreadable.get(int(self.keys[sample]))
            self.reasons[sample] = reason or bytes(self.store.blob(self.rows[sample])).decode()
        if self.catalog.spans is not None:
            starts, seconds = self.catalog.spans[:, 0], self.rows["seconds"]
            for sample in np.flatnonzero(~bad & (starts >= seconds)).tolist():
                bad[sample] = True
                self.reasons[sample] = (
                    f"too short: it ends at {seconds[sample]:g} s, before {starts[sample]:g} s"
                )
        self.reasons |= self._excluded
        bad[list(self._excluded)] = True
        self.usable = np.flatnonzero(~bad)

    # Bad files

    def report_bad(self) -> None:
        """Raise if too many samples are bad; else warn, once."""
        count, total = len(self.reasons), len(self.catalog)
        too_many = count > max(self._max_bad * total, _HANDFUL) or not len(self.usable)
        if not too_many and (self._warned or not count):
            return
        reasons = sorted(self.reasons.copy().items())
        examples = {reason.partition(":")[0]: (sample, reason) for sample, reason in reasons[::-1]}
        causes = Counter(reason.partition(":")[0] for _, reason in reasons)
        lines = "".join(
            f"\n  {number} such as {str(self.path(examples[cause][0]))!r}: {examples[cause][1]}"
            for cause, number in causes.most_common(8)
        )
        summary = f"{count} of {total} files cannot be used"
        if too_many:
            limit = (
                f", which is more than max_bad={self._max_bad:g} allows" if len(self.usable) else ""
            )
            raise DataError(f"{summary}{limit}:{lines}")
        self._warned = True
        warnings.warn(f"{summary}; loader.skipped lists them:{lines}", stacklevel=4)

    # Reading, from any thread

    def entry(self, sample: int) -> Entry:
        """Raises `BrokenFile` or `OSError` if the file has gone bad since the start."""
        key = int(self.keys[sample])
        if key not in self._rescanned:
            try:
                blob = self.store.blob(self.rows[sample], verify=not self._verified[sample])
                self._verified[sample] = True
                return Entry.from_bytes(blob)
            except DamagedIndex:
                self.rescan(sample, None)
        found = self._rescanned[key][1]
        if isinstance(found, str):
            raise BrokenFile(found)
        return found

    def check(self, sample: int, entry: Entry, file: MediaFile) -> None:
        """Raise `StaleEntry` if the open file is not the one that `entry` describes."""
        row, newest = self._rescanned.get(int(self.keys[sample])) or (self.rows[sample], entry)
        same = newest is entry and file.size == row["size"]
        if same and file.modified_ns != row["modified"]:
            same = build.outline(file, entry) == row["outline"]
        if not same:
            raise StaleEntry("it changed while being read")
        row["modified"] = file.modified_ns

    def rescan(self, sample: int, stale: Entry | None, *, decode: bool = False) -> None:
        """Index one file again, unless another thread has replaced `stale` already."""
        key = int(self.keys[sample])
        with _RESCANNING[key % len(_RESCANNING)]:
            if key in self._rescanned and self._rescanned[key][1] is not stale:
                return
            row, blob = build.record_of(key, self.location(sample), self._scanner, decode)
            self._rescanned[key] = row, Entry.from_bytes(blob) if row["frames"] else blob.decode()
            # A file that has broken is not stored as such, so a resumed run has the same order.
            if row["frames"]:
                self._unsaved.append((row, blob))

    def save(self) -> None:
        """Store what `rescan` has found."""
        if self._unsaved:
            with suppress(OSError):  # the index may be read-only
                self.store.add(self._unsaved.pop(0) for _ in range(len(self._unsaved)))
