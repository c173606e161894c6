"""Re-encodes a collection once, so that every later epoch decodes less."""

import errno
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Unpack

import numpy as np

from dali_pipes import checks
from dali_pipes.atomic import replacing
from dali_pipes.decode.packets import StaleEntry
from dali_pipes.errors import BrokenFile, DataError
from dali_pipes.index import build
from dali_pipes.index.entry import Entry
from dali_pipes.index.scan import scan
from dali_pipes.index.store import Record, Store
from dali_pipes.index.videos import SHIPPED_INDEX, Videos, cache_folder, keys_of
from dali_pipes.media import Location, MediaFile, retrying
from dali_pipes.parallel import for_each, own_cores
from dali_pipes.prepare.encode import QUALITIES, Codec, Encoding, psnr, transcode
from dali_pipes.sources import NO_LABEL, Catalog, ListOptions, Source, read_catalog

VERSION = 1
MANIFEST = ".dali-pipes-prepared.json"
TARGET_PSNR, MOST_GROWTH = 37.5, 2.0
_TRIAL_VIDEOS = 8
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


@dataclass
class Summary:
    """Of this process's share."""

    encoding: Encoding
    kept: int = 0
    """Videos that an earlier run made."""
    source_bytes: int = 0
    prepared_bytes: int = 0
    psnr: list[float] = field(default_factory=list)
    """Of each video made."""
    skipped: dict[str, str] = field(default_factory=dict)


def prepare(
    source: Source,
    destination: str | os.PathLike[str],
    *,
    short_side: int = 256,
    codec: Codec = "h264",
    quality: int | None = None,
    workers: int | None = None,
    share: tuple[int, int] = (0, 1),
    **options: Unpack[ListOptions],
) -> Summary:
    """Write MP4s, their labels and captions, and their index. Running it again resumes.

    `share` is (i, n): this process does the i-th of n parts. Without `quality`, trial encodes of a
    few videos choose it.
    """
    checks.whole("short_side", short_side, 16)
    checks.one_of("codec", codec, QUALITIES)
    if quality is not None:
        checks.whole("quality", quality, 1, 51 if codec == "h264" else 31)
    workers = own_cores() if workers is None else checks.whole("workers", workers)
    catalog = read_catalog(source, cache=cache_folder(), **options)
    folder = Path(destination).expanduser().absolute()
    _check_apart(catalog, folder)
    videos = Videos(catalog, None, deep=False, max_bad=1)

    listed = os.path.abspath(source) if isinstance(source, str | os.PathLike) else str(catalog.root)
    asked = {
        "source": listed,
        "split": str(options.get("split")),
        "short_side": short_side,
        "codec": codec,
    }
    encoding = _settle_encoding(
        videos, folder, asked | ({"quality": quality} if quality else {}), workers
    )
    names = _prepared_names(catalog)
    _write_metadata(catalog, names, folder)

    store, keys = Store(folder / SHIPPED_INDEX), keys_of(names)
    indexed = store.find(keys)["frames"] > 0
    samples = np.sort(np.unique(keys, return_index=True)[1])[share[0] :: share[1]].tolist()
    summary = Summary(encoding)

    def task(sample: int) -> tuple[Any, ...]:
        deep = (
            videos.entry(sample)
            if np.isfinite(videos.rows["colour"][sample, 0]) and videos.rows["frames"][sample]
            else None
        )
        return (
            videos.location(sample),
            folder / names[sample],
            int(keys[sample]),
            encoding,
            indexed[sample],
            deep,
        )

    def records() -> Iterator[Record]:
        named = {videos.location(sample): str(videos.path(sample)) for sample in samples}
        for outcome in for_each(_prepare_one, list(map(task, samples)), workers, "Preparing"):
            if outcome.reason:
                summary.skipped[named[outcome.source]] = outcome.reason
                continue
            summary.source_bytes += outcome.source_bytes
            summary.prepared_bytes += outcome.prepared_bytes
            summary.kept += outcome.psnr is None
            summary.psnr += [] if outcome.psnr is None else [outcome.psnr]
            if outcome.record:
                yield outcome.record

    store.add(records())
    return summary


def _check_apart(catalog: Catalog, folder: Path) -> None:
    """Nothing may be written where the source's videos are, whatever links lead there."""
    real = folder.resolve()
    parents = {os.path.dirname(name) for name in catalog.names}
    for held in {catalog.root.resolve(), *((catalog.root / each).resolve() for each in parents)}:
        if real.is_relative_to(held) or held.is_relative_to(real):
            raise DataError(
                f"the destination {folder} overlaps the source {held}; choose one apart"
            )


def _settle_encoding(videos: Videos, folder: Path, asked: dict[str, Any], workers: int) -> Encoding:
    """The destination's own encoding, if it has one. Otherwise choose it, and write it down."""
    manifest = folder / MANIFEST
    # Another rank writes the manifest before any other file, so look for it last.
    occupied = folder.is_dir() and any(not name.startswith(".") for name in os.listdir(folder))
    if not manifest.exists():
        if occupied:
            raise DataError(f"{folder} holds other files; choose an empty or new folder")
        quality = asked.get("quality") or _by_trial(
            videos, asked["short_side"], asked["codec"], workers
        )
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(manifest) as file:
            file.write(json.dumps({"version": VERSION, "quality": quality} | asked).encode())
    try:
        stored = json.loads(manifest.read_bytes())
        for name, value in (asked | {"version": VERSION}).items():
            if stored[name] != value:
                raise DataError(
                    f"{folder} was prepared with {name} {stored[name]!r}, not {value!r}"
                )
        return Encoding(stored["short_side"], stored["codec"], stored["quality"])
    except (json.JSONDecodeError, KeyError) as error:
        raise DataError(f"{manifest} is damaged: {error}") from error


def _by_trial(videos: Videos, short_side: int, codec: Codec, workers: int) -> int:
    """The quickest quality that is faithful enough; failing that, the best that is small enough."""
    count = len(videos.catalog)
    samples = np.unique(np.linspace(0, count - 1, _TRIAL_VIDEOS).astype(int)).tolist()
    chosen = QUALITIES[codec][0]
    for quality in QUALITIES[codec]:
        with tempfile.TemporaryDirectory() as scratch:
            encoding = Encoding(short_side, codec, quality)
            tasks = [
                (videos.location(each), Path(scratch, str(each)), 0, encoding, False, None)
                for each in samples
            ]
            trials = [
                each
                for each in for_each(_prepare_one, tasks, workers, f"Trying quality {quality}")
                if each.psnr
            ]
        if not trials:
            return QUALITIES[codec][1]
        if sum(each.prepared_bytes - MOST_GROWTH * each.source_bytes for each in trials) > 0:
            break
        chosen = quality
        if np.mean(sorted(each.psnr or 0 for each in trials)) >= TARGET_PSNR:
            break
    return chosen


def _prepare_one(
    source: Location, target: Path, key: int, encoding: Encoding, indexed: bool, deep: Entry | None
) -> Outcome:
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


def _prepared_names(catalog: Catalog) -> list[str]:
    """The same relative paths as MP4s. Names that would then collide keep their old suffix too."""

    def inside(name: str) -> PurePosixPath:
        *folders, file = (part for part in PurePosixPath(name).parts if part not in ("/", ".."))
        return PurePosixPath(*(each.removesuffix(".tar") for each in folders), file)

    names = {name: str(inside(name).with_suffix(".mp4")) for name in catalog.names}
    uses = Counter(each.casefold() for each in names.values())
    for (name, new), key in zip(names.items(), keys_of(list(names)).tolist(), strict=True):
        if uses[new.casefold()] > 1:
            names[name] = f"{inside(name)}.{key:016x}.mp4"
    return [names[name] for name in catalog.names]


def _write_metadata(catalog: Catalog, names: list[str], folder: Path) -> None:
    """List every sample, as a Hugging Face folder does. Broken ones stay listed, so ids hold."""
    with replacing(folder / "metadata.jsonl") as file:
        for sample, name in enumerate(names):
            row: dict[str, Any] = {"file_name": name}
            if catalog.labels is not None:
                labels = [
                    each
                    for each in np.atleast_1d(catalog.labels[sample]).tolist()
                    if each != NO_LABEL
                ]
                row["label"] = labels if catalog.labels.ndim > 1 else next(iter(labels), None)
            if catalog.captions is not None:
                row["caption"] = catalog.captions[sample]
            if catalog.spans is not None:
                start, end = catalog.spans[sample].tolist()
                row |= {"start": start, "end": end if np.isfinite(end) else None}
            file.write(json.dumps(row).encode() + b"\n")
    if catalog.classes:
        with replacing(folder / "classes.json") as file:
            file.write(json.dumps(catalog.classes).encode())
