"""Re-encodes a collection once, so that every later epoch decodes less."""

import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from dali_pipes import checks
from dali_pipes.atomic import replacing
from dali_pipes.errors import DataError
from dali_pipes.index.store import Record, Store
from dali_pipes.index.videos import SHIPPED_INDEX, Videos, cache_folder, keys_of
from dali_pipes.parallel import for_each, own_cores
from dali_pipes.prepare.encode import QUALITIES, Codec, Encoding
from dali_pipes.prepare.layout import check_apart, prepared_names, write_metadata
from dali_pipes.prepare.video import prepare_one
from dali_pipes.sources import ListOptions, Source, read_catalog

VERSION = 1
MANIFEST = ".dali-pipes-prepared.json"
TARGET_PSNR, MOST_GROWTH = 36.5, 2.0
_TRIAL_VIDEOS = 8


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
    check_apart(catalog, folder)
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
    names = prepared_names(catalog)
    write_metadata(catalog, names, folder)

    store, keys = Store(folder / SHIPPED_INDEX), keys_of(names)
    indexed = store.find(keys)["frames"] > 0
    samples = np.sort(np.unique(keys, return_index=True)[1])[share[0] :: share[1]].tolist()
    summary = Summary(encoding)

    scanned = (videos.rows["frames"] > 0) & np.isfinite(videos.rows["colour"][:, 0])
    tasks = [
        (videos.location(n), folder / names[n], encoding, keys[n], indexed[n], deep)
        for n in samples
        for deep in [videos.entry(n) if scanned[n] else None]
    ]

    def records() -> Iterator[Record]:
        named = {videos.location(sample): str(videos.path(sample)) for sample in samples}
        for outcome in for_each(prepare_one, tasks, workers, "Preparing"):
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
                (videos.location(each), Path(scratch, str(each)), encoding) for each in samples
            ]
            trials = [
                each
                for each in for_each(prepare_one, tasks, workers, f"Trying quality {quality}")
                if each.psnr
            ]
        if not trials:
            return QUALITIES[codec][1]
        if sum(each.prepared_bytes - MOST_GROWTH * each.source_bytes for each in trials) > 0:
            break
        chosen = quality
        if statistics.mean(each.psnr or 0 for each in trials) >= TARGET_PSNR:
            break
    return chosen
