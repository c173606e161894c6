"""Rows as every reader gives them, and the one step that makes a `Catalog` of them."""

import math
import os
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipes.errors import DataError
from dali_pipes.sources.catalog import Catalog
from dali_pipes.sources.cells import Label
from dali_pipes.sources.classes import label_array, number_labels
from dali_pipes.sources.media import ADDRESS

ALL = "all"
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ABSENT: dict[str, Any] = {
    "labels": (),
    "captions": (),
    "starts": 0.0,
    "ends": math.inf,
    "splits": "",
    "members": None,
}
"""The optional columns of `Entries`, and what stands for a value that a row lacks."""


@dataclass
class Entries:
    """N rows, column by column. A column that the source lacks is None."""

    origin: str
    base: Path
    """The absolute folder that relative `paths` start from."""
    paths: list[str]
    where: Callable[[int], str]
    """Names a row in a message."""
    labels: list[tuple[Label, ...]] | None = None
    captions: list[tuple[str, ...]] | None = None
    starts: list[float] | None = None
    ends: list[float] | None = None
    splits: list[str] | None = None
    members: list[tuple[str, int, int] | None] | None = None
    """Where the row's path is a tar: the name, offset and size of its member."""
    classes: dict[str, int] | None = None
    """The source's own numbering of its classes."""
    class_names: list[str] = field(default_factory=list)
    """Classes that count even if no row has them."""

    def take(self, rows: Sequence[int]) -> "Entries":
        """The given rows."""
        columns: dict[str, Any] = {
            name: [column[row] for row in rows]
            for name in ("paths", *_ABSENT)
            if (column := getattr(self, name)) is not None
        }
        where = self.where
        return replace(self, where=lambda row: where(rows[row]), **columns)


def join(parts: Sequence[Entries], origin: str) -> Entries:
    """The rows of several sources, one after another."""
    if len(parts) == 1:
        return parts[0]
    base = Path(os.path.commonpath([part.base for part in parts]))
    paths: list[str] = []
    for part in parts:
        folder = os.path.relpath(part.base, base)
        paths += part.paths if folder == "." else (os.path.join(folder, p) for p in part.paths)
    columns: dict[str, Any] = {
        name: list(chain(*(getattr(p, name) or [absent] * len(p.paths) for p in parts)))
        for name, absent in _ABSENT.items()
        if any(getattr(part, name) is not None for part in parts)
    }
    numberings = [part.classes for part in parts if part.classes]
    if any(classes != numberings[0] for classes in numberings):
        raise DataError(f"the lists of {origin} number their classes differently; pass classes=")
    firsts = [0, *accumulate(len(part.paths) for part in parts)]
    wheres = [part.where for part in parts]

    def where(row: int) -> str:
        part = bisect_right(firsts, row) - 1
        return wheres[part](row - firsts[part])

    names = [name for part in parts for name in part.class_names]
    classes = numberings[0] if numberings else None
    return Entries(origin, base, paths, where, classes=classes, class_names=names, **columns)


def split_key(name: str) -> str:
    """One spelling for each split: `Validation` and `val` are the same."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return _SPLITS.get(name, name)


def is_split(name: str) -> bool:
    """Whether `name` is one of the usual words for a split."""
    return name.casefold() in _SPLITS


def split_in(path: str) -> str:
    """The split that a path mentions, as `data/train-0001.tar` does; "" if none."""
    return next((word for word in re.split(r"[\W_\d]+", path) if is_split(word)), "")


def rows_of_split(splits: Iterable[str] | None, split: str | None, origin: str) -> list[int] | None:
    """The rows to keep, or None for all. Splits are never mixed unless the user says so."""
    splits = list(splits or ())
    keys = {name: split_key(name) for name in set(splits)}
    listed = ", ".join(map(repr, sorted(filter(None, keys))[:20]))
    if split == ALL or (split is None and len(set(keys.values()) - {""}) < 2):
        return None
    if split is None:
        raise DataError(f"{origin} holds the splits {listed}; pass split= with one, or {ALL!r}")
    if split_key(split) not in keys.values():
        has = f"the splits {listed}" if listed else "no splits"
        raise DataError(f"split={split!r}, but {origin} has {has}")
    wanted = {name for name, key in keys.items() if key == split_key(split)}
    return [row for row, name in enumerate(splits) if name in wanted]


def to_catalog(
    entries: Entries, root: Path | None, classes: dict[str, int] | None, split: str | None
) -> Catalog:
    """Choose the split, settle the root, merge rows of one sample and number the labels."""
    if (rows := rows_of_split(entries.splits, split, entries.origin)) is not None:
        # The other splits' classes count, so that every split of a source numbers them alike.
        if entries.labels and not (classes or entries.classes):
            _, everyone = number_labels(entries.labels, None, entries.class_names, entries.where)
            classes = {name: label for label, name in enumerate(everyone or ())} or None
        entries = entries.take(rows)
    if not entries.paths:
        raise DataError(f"{entries.origin} lists no samples")
    root, paths = _relative(entries, root)
    entries = replace(entries, paths=paths)
    _check_spans(entries)
    if entries.captions is not None and entries.members is None:
        entries = _merge(entries)

    labels, class_names = None, None
    if entries.labels and any(entries.labels):
        numbers, class_names = number_labels(
            entries.labels, classes or entries.classes, entries.class_names, entries.where
        )
        labels = label_array(entries.labels, numbers, entries.where)
    spans = None
    if entries.starts or entries.ends:
        spans = np.empty((len(entries.paths), 2))
        spans[:, 0], spans[:, 1] = entries.starts or 0.0, entries.ends or math.inf
    names, archives, extents = entries.paths, None, None
    if members := entries.members:
        archives = [path if member else "" for path, member in zip(names, members, strict=True)]
        extents = np.array([member[1:] if member else (0, 0) for member in members], np.int64)
        names = [f"{p}/{m[0]}" if m else p for p, m in zip(names, members, strict=True)]
    return Catalog(root, names, archives, extents, spans, labels, class_names, entries.captions)


def _relative(entries: Entries, root: Path | None) -> tuple[Path, list[str]]:
    """The root, and each path as seen from it. No file is touched: this is work on text."""
    base = os.path.join(entries.base, "")
    real = None
    names = list(entries.paths)
    for row, name in enumerate(names):
        if "./" in name or "//" in name:
            if ADDRESS.match(name):
                raise DataError(
                    f"{entries.where(row)}: {name!r:.120} is an address; only local files are read"
                )
            if (name := os.path.normpath(name)).startswith("../"):
                # The parent of a linked folder is not the folder that holds the link.
                real = real or os.path.realpath(base)
                name = os.path.normpath(f"{real}/{name}")
            names[row] = name
    outside = any(name[0] == "/" and not name.startswith(base) for name in names)
    if root is None and outside:
        root = common_folder(name if name[0] == "/" else base + name for name in names)
    root = root or entries.base
    prefix = os.path.join(root, "")
    for row, name in enumerate(names):
        if name[0] == "/":
            names[row] = name.removeprefix(prefix)
        elif prefix != base:
            names[row] = (base + name).removeprefix(prefix)
    return root, names


def common_folder(paths: Iterable[str]) -> Path:
    """The deepest folder that holds all of some absolute, normalised paths."""
    return Path(os.path.commonpath({path.rpartition("/")[0] or "/" for path in paths}))


def _check_spans(entries: Entries) -> None:
    starts, ends = np.broadcast_arrays(entries.starts or [0.0], entries.ends or [math.inf])
    for row in np.flatnonzero(ends <= starts)[:1].tolist():
        raise DataError(
            f"{entries.where(row)}: the end, {ends[row]:g} s, is not after the start, "
            f"{starts[row]:g} s"
        )


def _merge(entries: Entries) -> Entries:
    """Make one sample of the rows that share a file and a span, where the first of them stood."""
    times = [column for column in (entries.starts, entries.ends) if column]
    keys: Iterable[object] = zip(entries.paths, *times, strict=True) if times else entries.paths
    firsts: dict[object, int] = {}
    groups: dict[int, list[int]] = {}
    for row, key in enumerate(keys):
        if (first := firsts.setdefault(key, row)) != row:
            groups.setdefault(first, [first]).append(row)
    if not groups:
        return entries
    captions, labels = list(entries.captions or ()), entries.labels and list(entries.labels)
    for first, rows in groups.items():
        captions[first] = tuple(chain.from_iterable(captions[row] for row in rows))
        if labels:
            labels[first] = tuple(dict.fromkeys(chain.from_iterable(labels[row] for row in rows)))
    return replace(entries, captions=captions, labels=labels).take(list(firsts.values()))
