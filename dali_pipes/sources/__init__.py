"""Users' folders, lists and tars, read into one `Catalog`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np

from dali_pipes.errors import DataError
from dali_pipes.sources.catalog import NO_LABEL, Catalog
from dali_pipes.sources.folders import VIDEO_SUFFIXES, walk

StrPath: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Record:
    """One sample. `start` and `end` are seconds from the first frame."""

    path: StrPath
    label: int | str | None = None
    caption: str | Sequence[str] | None = None
    start: float | None = None
    end: float | None = None


Source: TypeAlias = StrPath | Iterable[Any]


class ListOptions(TypedDict, total=False):
    """How to read a source."""

    root: StrPath | None
    classes: Sequence[str] | Mapping[str, int] | StrPath | None
    split: str | None


def read_catalog(
    source: Source, *, cache: Path | None = None, **options: Unpack[ListOptions]
) -> Catalog:
    """List the samples of a folder or a sequence of paths."""
    if unknown := options.keys() - ListOptions.__annotations__.keys():
        allowed = ", ".join(ListOptions.__annotations__)
        raise TypeError(f"unknown keyword {min(unknown)!r}; those for lists are {allowed}")
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        root = Path(os.path.abspath(source))
        names = [name for name in walk(root) if name.lower().endswith(VIDEO_SUFFIXES)]
        if not names:
            raise DataError(f"{root} holds no videos")
        tops = [name.partition("/")[0] if "/" in name else "" for name in names]
        classes = sorted(set(tops) - {""})
        ids = {name: number for number, name in enumerate(classes)}
        labels = np.array([ids.get(top, NO_LABEL) for top in tops], np.int64)
        return Catalog(root, names, labels=labels if classes else None, classes=classes or None)
    items = [source] if isinstance(source, str | os.PathLike) else list(source)
    paths = [os.path.abspath(os.path.join(options.get("root") or "", item)) for item in items]
    base = options.get("root") or os.path.commonpath([os.path.dirname(path) for path in paths])
    return Catalog(Path(os.path.abspath(base)), [os.path.relpath(path, base) for path in paths])
