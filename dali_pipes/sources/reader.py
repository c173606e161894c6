"""Telling what kind of source was given, and handing it to its reader."""

import codecs
import glob
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Unpack

from braceexpand import braceexpand

from dali_pipes.errors import DataError
from dali_pipes.sources.catalog import Catalog
from dali_pipes.sources.classes import read_classes
from dali_pipes.sources.datasets import HMDB51_NAME, Reading, hmdb51
from dali_pipes.sources.entries import (
    ALL,
    Entries,
    is_split,
    join,
    rows_of_split,
    split_in,
    to_catalog,
)
from dali_pipes.sources.folders import read_tree, walk
from dali_pipes.sources.images import is_aligned, multi30k
from dali_pipes.sources.lists import LIST_SUFFIXES, read_list, read_metadata
from dali_pipes.sources.media import ADDRESS, MEDIA_SUFFIXES, SUFFIXES
from dali_pipes.sources.options import ListOptions, Source
from dali_pipes.sources.records import ORIGIN, as_items, read_records, rebased
from dali_pipes.sources.roles import Roles
from dali_pipes.sources.tars import read_tars

MAX_EXPANSION = 1_000_000

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def read_catalog(
    source: Source,
    *,
    media: Literal["video", "image"] = "video",
    cache: Path | None = None,
    **options: Unpack[ListOptions],
) -> Catalog:
    """List the samples of `source`, without touching their files.

    `source` is a folder, a video, a list or annotation file, tar shards (a path, a brace range,
    a glob or several), or a sequence of paths or records. `media` says which files count in
    folders and tars. `cache` is a folder for tar listings.
    Raises `DataError`, naming the file and line, for what is unreadable or ambiguous.
    """
    if media not in SUFFIXES:
        raise ValueError(f"media={media!r}, but it must be 'video' or 'image'")
    reader = _Reader.of(options, cache, media)
    if isinstance(source, str | os.PathLike):
        entries = reader.read_path(os.path.expanduser(source))
    else:
        entries = reader.read_items(as_items(source))
    return to_catalog(entries, reader.root, reader.classes, reader.split)


@dataclass
class _Reader:
    """The checked options of one call."""

    root: Path | None
    classes: dict[str, int] | None
    split: str | None
    """Becomes `ALL` once a reader has chosen the split itself."""
    roles: Roles
    encoding: str | None
    cache: Path | None
    media: str

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The files that count as samples in folders and tars."""
        return SUFFIXES[self.media]

    @classmethod
    def of(cls, options: ListOptions, cache: Path | None, media: str) -> "_Reader":
        allowed = ListOptions.__annotations__
        if unknown := sorted(options.keys() - allowed.keys()):
            raise TypeError(
                f"unknown keyword {', '.join(map(repr, unknown))}; "
                f"the keywords for reading a source are {', '.join(allowed)}"
            )
        root, classes, split = options.get("root"), options.get("classes"), options.get("split")
        if encoding := options.get("encoding"):
            try:
                codecs.lookup(encoding)
            except LookupError:
                raise ValueError(
                    f"encoding={encoding!r} is unknown; try 'utf-8', 'utf-16' or 'cp1252'"
                ) from None
        folder = None if root is None else Path(os.path.abspath(os.path.expanduser(root)))
        if folder and not folder.is_dir():
            raise DataError(f"root={str(root)!r} is not a folder")
        return cls(
            folder,
            None if classes is None else read_classes(classes, encoding),
            None if split is None else str(split),
            Roles.parse(options.get("columns")),
            encoding,
            None if cache is None else Path(cache),
            media,
        )

    def read_path(self, source: str) -> Entries:
        if os.path.isdir(source):
            return self._read_folder(Path(os.path.abspath(source)))
        return self._read_files(_expand(source), source)

    def read_items(self, items: list[Any]) -> Entries:
        if not items:
            raise DataError(f"{ORIGIN} is empty")
        if all(map(_is_list, items)):
            files = []
            for item in map(os.path.expanduser, items):
                # As in a list, shards start from root=; lists themselves lie anywhere.
                shard = self.root and item.lower().endswith(".tar") and not os.path.exists(item)
                files += _expand(os.path.join(self.root or "", item) if shard else item)
            return self._read_files(files, ORIGIN)
        return read_records(items, self.root, self.roles)

    def _read_files(self, files: list[str], origin: str) -> Entries:
        base, names = rebased(files)
        tars = [name for name in names if name.lower().endswith(".tar")]
        media = [name for name in names if name.lower().endswith(MEDIA_SUFFIXES)]
        lists = [name for name in names if not name.lower().endswith((".tar", *MEDIA_SUFFIXES))]
        if len(names) > 1 and (tars or media):  # A wide pattern also catches notes and statistics.
            lists = []
            media = [] if tars else [n for n in media if n.lower().endswith(self.suffixes)] or media
        if tars:
            return read_tars(base, tars, self.suffixes, self.roles, self.cache)
        if media:
            return Entries(origin, base, media, lambda row: media[row])
        return self._read_lists([base / name for name in lists], origin)

    def _read_lists(self, paths: list[Path], origin: str) -> Entries:
        readings = [self._reading(path, self.root or path.parent) for path in paths]
        if all(HMDB51_NAME.fullmatch(path.name) for path in paths) and not self.roles.order:
            split, self.split = self.split, ALL
            return hmdb51(readings, split, origin)
        subset = None
        if self.split and self.split.lower().endswith(LIST_SUFFIXES):
            subset, self.split = Path(self.split), ALL
        aligned, readings = multi30k(readings)
        return join(aligned + [read_list(reading, subset) for reading in readings], origin)

    def _reading(self, path: Path, base: Path) -> Reading:
        return Reading(path, base, self.roles, self.classes, self.encoding)

    def _read_folder(self, folder: Path) -> Entries:
        names = walk(folder)
        media = [name for name in names if name.lower().endswith(self.suffixes)]
        others = [name for name in names if not name.lower().endswith(self.suffixes)]
        tars = [name for name in others if name.lower().endswith(".tar")]
        metadata = [name for name in others if os.path.basename(name).lower() in _METADATA]
        if (media or not tars) and (listed := self._read_metadata(folder, metadata, media)):
            return listed
        flags = [folder / name for name in others if HMDB51_NAME.fullmatch(os.path.basename(name))]
        if flags and not media:
            return self._read_lists(flags, str(folder))
        if not media and not tars:
            lists = [name for name in others if name.lower().endswith(LIST_SUFFIXES)]
            hint = f"; to read a list such as {lists[0]}, give that file" if lists else ""
            raise DataError(f"{folder} holds no {self.media}s or tars{hint}")
        if not media:
            return self._read_shards(folder, tars)
        empty = [name for name in others if name.endswith("/")]
        entries = read_tree(folder, media, empty, self.classes, self.split)
        if not tars:
            return entries
        # An archive that was left beside its unpacked videos must not double them.
        packed = read_tars(folder, tars, self.suffixes, self.roles, self.cache)
        loose = set(map(os.path.basename, media))
        members = enumerate(packed.members or ())
        packed = packed.take([i for i, m in members if m and os.path.basename(m[0]) not in loose])
        packed.splits = list(map(split_in, packed.paths))
        return join([entries, packed], str(folder)) if packed.paths else entries

    def _read_shards(self, folder: Path, tars: list[str]) -> Entries:
        rows = rows_of_split(map(split_in, tars), self.split, str(folder))
        self.split = ALL
        chosen = tars if rows is None else [tars[row] for row in rows]
        return read_tars(folder, chosen, self.suffixes, self.roles, self.cache)

    def _read_metadata(self, folder: Path, files: list[str], media: list[str]) -> Entries | None:
        """A Hugging Face folder: each metadata file lists paths relative to itself."""
        parts: dict[str, Entries] = {}
        for name in files:
            path, prefix = folder / name, name.removesuffix(os.path.basename(name))
            if not (entries := read_metadata(self._reading(path, path.parent))):
                continue
            if prefix in parts:
                raise DataError(f"{path.parent} holds several metadata files; give the one to read")
            splits = entries.splits or [split_in(name)] * len(entries.paths)
            if not any(splits):  # One file at the top may list train/ and test/ together.
                tops = [item.partition("/")[0] for item in entries.paths]
                splits = tops if all(map(is_split, set(tops))) else splits
            parts[prefix] = replace(entries, splits=splits)
        if not parts:
            return None
        self.root = self.root or folder
        covered = tuple(parts)
        if rest := [name for name in media if not name.startswith(covered)]:
            splits = [split_in(os.path.dirname(name)) for name in rest]
            parts[""] = Entries(str(folder), folder, rest, rest.__getitem__, splits=splits)
        return join(list(parts.values()), str(folder))


def _is_list(item: Any) -> bool:
    """Whether an item of a sequence names a list or a tar, and not a sample."""
    name = os.fspath(item).lower() if isinstance(item, str | os.PathLike) else ""
    return name.endswith((".tar", *LIST_SUFFIXES)) or is_aligned(name)


def _expand(source: str) -> list[str]:
    """The files that a path, a brace range or a glob stands for."""
    if os.path.exists(source):
        return [source]
    if ADDRESS.match(source):
        raise DataError(f"{source} is an address; only local files are read")
    count = 1
    for first, last in re.findall(r"\{(\d{1,18})\.\.(\d{1,18})\}", source):
        count *= abs(int(last) - int(first)) + 1
    if count > MAX_EXPANSION:
        raise DataError(f"{source} names {count:,} files; the limit is {MAX_EXPANSION:,}")
    try:
        patterns = list(braceexpand(source, escape=False))
    except ValueError:  # Braces that do not pair up are part of a name.
        patterns = [source]
    files = []
    for pattern in patterns:
        # A shard that is absent is found when it is read, which saves a call for each.
        if len(patterns) > 1 and not re.search(r"[*?]", pattern):
            files.append(pattern)
        elif found := sorted(glob.glob(pattern, recursive=True)):
            files += found
        else:
            cause = "matches no files" if re.search(r"[*?]", pattern) else "does not exist"
            raise DataError(f"{pattern or repr(pattern)} {cause}")
    return files
