"""The annotation files of well-known data sets, each with what its rows leave unsaid."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dali_pipes.errors import DataError
from dali_pipes.sources.cells import Label, parse_captions, parse_column, whole_number
from dali_pipes.sources.classes import class_finder, read_classes
from dali_pipes.sources.columns import to_entries
from dali_pipes.sources.entries import ALL, Entries, join, split_key
from dali_pipes.sources.folders import list_folder
from dali_pipes.sources.locate import locate
from dali_pipes.sources.roles import Roles
from dali_pipes.sources.tables import Table, from_records, read_json
from dali_pipes.sources.text import read_text

HMDB51_NAME = re.compile(r"(.+)_test_split(\d+)\.txt", re.I)
_HMDB51_FLAGS = {0: "unused", 1: "train", 2: "test"}
_UCF101_LIST = re.compile(r"(train|test)list\d+", re.I)
_UCF101_PATH = re.compile(r"(.*/)?v_\w+_g\d+_c\d+\.\w+")


@dataclass(frozen=True)
class Reading:
    """A list file, and what the user said about it."""

    path: Path
    base: Path
    """The folder that its paths start from."""
    roles: Roles
    classes: dict[str, int] | None
    encoding: str | None

    def beside(self, pattern: str) -> list[Path]:
        """The files next to this one whose names match a regular expression, in any case."""
        files, _ = list_folder(self.path.parent)
        return [self.path.with_name(name) for name in files if re.fullmatch(pattern, name, re.I)]

    def entries(self, table: Table, **defaults: tuple[str, ...]) -> Entries:
        """Parse `table`, with a data set's own columns for the roles that the user left open."""
        return to_entries(table, self.base, Roles(named=defaults | self.roles.named))


def kinetics(table: Table, reading: Reading) -> Entries:
    """`label,youtube_id,time_start,time_end,split`: the times name a file that is already cut."""
    entries = reading.entries(table, path=("youtube_id",), start=("time_start",), end=("time_end",))
    ids: list[str] = []
    for video, start, end in zip(
        entries.paths, entries.starts or (), entries.ends or (), strict=True
    ):
        if not (start.is_integer() and end.is_integer()):
            raise DataError(f"{entries.where(len(ids))}: Kinetics times must be whole seconds")
        ids.append(f"{video}_{start:06.0f}_{end:06.0f}")
    groups = [str(labels[0]) if labels else "" for labels in entries.labels or ()]
    entries = replace(entries, paths=[], starts=None, ends=None)
    table.columns.clear()  # The largest lists are of this kind, and listings come next.
    entries.paths = locate(
        reading.base, ids, groups, entries.splits, shorten=lambda name: name.rsplit("_", 2)[0]
    )
    return entries


def webvid(table: Table, reading: Reading) -> Entries:
    """`videoid`, `name` (the caption) and `page_dir`."""
    entries = reading.entries(table, path=("videoid",), caption=("name",))
    pages = [str(page or "") for page in table.get("page_dir") or ()]
    ids = [video.removesuffix(".0") for video in entries.paths]  # As pandas may write them.
    entries.paths = locate(reading.base, ids, pages, entries.splits)
    return entries


def something_something(table: Table, reading: Reading) -> Entries:
    """`id` and `template`. Their `label` is the template filled in, which is a caption."""
    caption = ("label",) if table.get("label") else ()
    entries = reading.entries(table, path=("id",), label=("template",), caption=caption)
    plain: dict[tuple[Label, ...], tuple[Label, ...]] = {
        labels: tuple(re.sub(r"[\[\]]", "", str(label)) for label in labels)
        for labels in set(entries.labels or ())
    }
    entries.labels = entries.labels and [plain[labels] for labels in entries.labels]
    if entries.labels and not reading.classes:
        files = reading.beside(r"(.*-)?labels\.json")
        if len(files) != 1:
            raise DataError(
                f"{reading.path} needs the one labels.json that numbers its templates; "
                "put it beside the list, or pass it as classes="
            )
        entries.classes = read_classes(files[0])
    entries.paths = locate(reading.base, entries.paths, suffix=".webm")
    return entries


def msrvtt(document: dict[str, Any], reading: Reading) -> Entries:
    """`videos` and `sentences`. The videos' times lie in the originals, not in the clips."""
    videos, sentences = (
        from_records(str(reading.path), enumerate(document[key], 1), key.removesuffix("s"))
        for key in ("videos", "sentences")
    )
    entries = reading.entries(videos, path=("video_id",), start=(), end=(), caption=())
    entries.captions = captions_by_id(entries.paths, sentences, "video_id")
    return entries


def captions_by_id(ids: Sequence[Any], sentences: Table, key: str) -> list[tuple[str, ...]]:
    """The captions of each of `ids`, from a table of `key` and `caption`."""
    captions: dict[str, list[str]] = {str(own): [] for own in ids}
    owners, texts = sentences.get(key) or [], sentences.get("caption") or []
    if len(sentences) and not (owners and texts):
        raise DataError(f"{sentences.origin}: its {sentences.unit}s need {key} and caption")
    for row, found in enumerate(parse_column(texts, parse_captions, sentences.where)):
        if (owner := str(owners[row])) not in captions:
            raise DataError(f"{sentences.where(row)}: the {key} {owner!r} is not listed")
        captions[owner] += found
    return [tuple(captions[str(own)]) for own in ids]


def is_msrvtt(document: Any) -> bool:
    """Whether a JSON document has MSR-VTT's shape."""
    keys = ("videos", "sentences")
    return isinstance(document, dict) and all(isinstance(document.get(k), list) for k in keys)


def msrvtt_subset(entries: Entries, subset: Entries) -> Entries:
    """The videos that a split CSV lists, in its order. Such splits cut across the JSON's own."""
    rows = {video: row for row, video in enumerate(entries.paths)}
    for row, video in enumerate(subset.paths):
        if video not in rows:
            raise DataError(f"{subset.where(row)}: {video!r} is not in {entries.origin}")
    taken = entries.take([rows[video] for video in dict.fromkeys(subset.paths)])
    return replace(taken, splits=None)


def with_msrvtt_captions(subset: Entries, reading: Reading) -> Entries:
    """Give a CSV of bare `video_id`s the captions of the annotation files beside it, if any."""
    files = reading.beside(r"msr.?vtt.?data\.json") or reading.beside(r".*videodatainfo.*\.json")
    parts = [
        msrvtt(document, replace(reading, path=file, roles=Roles()))
        for file in files
        if is_msrvtt(document := read_json(file, None))
    ]
    return msrvtt_subset(join(parts, ", ".join(map(str, files))), subset) if parts else subset


def with_folder_classes(entries: Entries, reading: Reading) -> Entries:
    """Take classes from folders for UCF101's lists, and for bare paths that come with `classes=`.

    UCF101's test lists have no labels and its training lists count from 1. Other projects' lists
    of the same videos count from 0, and those stay as written.
    """
    ucf101 = bool(_UCF101_PATH.fullmatch(entries.paths[0]))
    official = bool(_UCF101_LIST.fullmatch(reading.path.stem))
    if not (ucf101 or official or (reading.classes and entries.labels is None)):
        return entries
    files = reading.beside(r"classInd\.txt") if ucf101 or official else []
    own = read_classes(files[0]) if files else reading.classes
    if own is None:
        if official and ucf101:
            raise DataError(
                f"{reading.path} is a UCF101 list, whose labels follow classInd.txt; "
                "put that file beside the list, or pass it as classes="
            )
        return entries
    folders: dict[str, tuple[Label, ...]] = {}
    names = [("/" + path).rsplit("/", 2)[-2] for path in entries.paths]
    by_folder = [folders.setdefault(name, (name,)) for name in names]
    numbers = dict(zip(folders, map(class_finder(own), folders), strict=True))
    if entries.labels is not None:
        written = [whole_number(labels[0]) if labels else None for labels in entries.labels]
        odd = [i for i, name in enumerate(names) if (written[i] or 0) - 1 != numbers[name]]
        if odd and (not official or written == [numbers[name] for name in names]):
            return replace(entries, classes=own)
        # With only the user's classes to go by, the list's numbers have nothing to contradict.
        if odd and files:
            raise DataError(
                f"{entries.where(odd[0])}: the label is not the one that {files[0].name} gives "
                f"{names[odd[0]]!r}. Pass columns='path,label' to keep labels as written"
            )
    elif not official and all(number is None for number in numbers.values()):
        return entries
    return replace(entries, labels=by_folder, classes=own)


def hmdb51(readings: Sequence[Reading], split: str | None, origin: str) -> Entries:
    """`<class>_test_split<fold>.txt` files of `file flag`. `split` is like "train" or "test2"."""
    named = [(r, match) for r in readings if (match := HMDB51_NAME.fullmatch(r.path.name))]
    folds = sorted({match[2] for _, match in named})
    choice = re.fullmatch(r"([a-z]+)[-_ ]?0?(\d*)", (split or "").lower())
    part, fold = (split_key(choice[1]), choice[2]) if choice else ("", "")
    fold = fold or (folds[0] if len(folds) == 1 or part == ALL else "")
    if fold not in folds or part not in (*_HMDB51_FLAGS.values(), ALL):
        choices = [
            f"{name}{n if len(folds) > 1 else ''}" for n in folds for name in ("train", "test")
        ]
        raise DataError(
            f"{origin} flags videos for training and testing, as HMDB51 does; got split={split!r}, "
            f"but it takes {', '.join(map(repr, choices))} or {ALL!r}"
        )
    parts = []
    for reading, match in named:
        if match[2] != fold:
            continue
        roles = Roles(("path", "label"))
        entries = to_entries(read_text(reading.path, roles, reading.encoding), reading.base, roles)
        rows = []
        for row, flags in enumerate(entries.labels or [()]):
            flag = whole_number(flags[0]) if len(flags) == 1 else None
            if flag is None or flag not in _HMDB51_FLAGS:
                raise DataError(f"{entries.where(row)}: the flag must be 1 (train), 2 (test) or 0")
            if part in (ALL, _HMDB51_FLAGS[flag]):
                rows.append(row)
        entries = entries.take(rows)
        entries.paths = [f"{match[1]}/{path}" for path in entries.paths]
        entries.labels = [(match[1],)] * len(rows)
        parts.append(entries)
    # One class's file gives the label that this class has among all of them.
    siblings = readings[0].beside(HMDB51_NAME.pattern) + [reading.path for reading in readings]
    names = {HMDB51_NAME.sub(r"\1", path.name) for path in siblings}
    return replace(join(parts, origin), class_names=sorted(names))
