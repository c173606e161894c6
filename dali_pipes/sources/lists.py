"""One list or annotation file: telling which format it has, and reading it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dali_pipes.errors import DataError
from dali_pipes.sources import datasets, images
from dali_pipes.sources.classes import read_classes
from dali_pipes.sources.columns import to_entries
from dali_pipes.sources.datasets import Reading
from dali_pipes.sources.entries import Entries
from dali_pipes.sources.languages import file_language, tagged
from dali_pipes.sources.locate import are_ids, locate
from dali_pipes.sources.roles import NAMES, Roles, fold
from dali_pipes.sources.tables import (
    Table,
    from_records,
    read_json,
    read_json_lines,
    read_parquet,
)
from dali_pipes.sources.text import read_text

LIST_SUFFIXES = (
    ".txt",
    ".csv",
    ".tsv",
    ".list",
    ".lst",
    ".json",
    ".jsonl",
    ".ndjson",
    ".parquet",
    ".token",
)
_ADVICE = {
    **dict.fromkeys((".xls", ".xlsx", ".ods", ".numbers"), "save it as CSV in UTF-8"),
    **dict.fromkeys((".zip", ".rar", ".7z", ".gz", ".tgz", ".bz2", ".xz", ".zst"), "unpack it"),
}


def read_list(reading: Reading, subset: Path | None = None) -> Entries:
    """The rows of a list. `subset` is a file of ids to choose from MSR-VTT's JSON."""
    content = _load(reading)
    if datasets.is_msrvtt(content):
        entries = datasets.msrvtt(content, reading)
        if subset:
            chosen = replace(reading, path=subset, roles=Roles())
            entries = datasets.msrvtt_subset(entries, chosen.entries(_table(_load(chosen), subset)))
        return _with_paths(entries)
    if subset:
        raise DataError(f"split={str(subset)!r} is a file, which only MSR-VTT's JSON takes")

    entries = images.annotated(content, reading) or _read_table(
        _table(content, reading.path), reading
    )
    if entries.captions and (language := file_language(reading.path.stem)):
        entries.captions = [tagged(captions, language) for captions in entries.captions]
    return images.with_image_folder(entries, reading)


def read_metadata(reading: Reading) -> Entries | None:
    """The rows of a Hugging Face metadata file; None if it has the name but no `file_name`."""
    table = _table(_load(reading), reading.path)
    if "path" in reading.roles.named or any(fold(x).endswith("filename") for x in table.header):
        entries = _read_table(table, reading)
        if not reading.classes and (files := reading.beside(r"classes\.json")):
            entries.classes = read_classes(files[0])  # as `dali-pipes prepare` leaves it
        return entries
    return None


def _read_table(table: Table, reading: Reading) -> Entries:
    names = set(map(fold, table.header))
    roles = reading.roles
    # Whoever says where the paths or the times are has a table of their own.
    if not roles.order and roles.named.keys().isdisjoint({"path", "start", "end"}):
        if {"youtubeid", "timestart", "timeend"} <= names:
            return datasets.kinetics(table, reading)
        if {"videoid", "name"} <= names and names & {"pagedir", "contenturl"}:
            return datasets.webvid(table, reading)
        if {"id", "template"} <= names:
            return datasets.something_something(table, reading)
    if images.token_column(table) is not None:
        entries = images.flickr_tokens(table, reading)
    elif {"commentnumber", "comment"} <= names and not roles.order:
        entries = images.flickr_comments(table, reading)
    else:
        entries = to_entries(table, reading.base, roles)
    # Lists made on Windows part their folders with backslashes.
    entries.paths = [path.replace("\\", "/").strip() or path for path in entries.paths]
    if names == {"videoid"}:
        entries = datasets.with_msrvtt_captions(entries, reading)
    elif not roles.order and "label" not in roles.named:
        entries = datasets.with_folder_classes(entries, reading)
    return _with_paths(entries)


def _load(reading: Reading) -> Any:
    path, suffix = reading.path, reading.path.suffix.lower()
    if suffix in _ADVICE:
        raise DataError(f"{path} cannot be read as it is; {_ADVICE[suffix]} first")
    if suffix == ".json":
        return read_json(path, reading.encoding)
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(path, reading.encoding)
    if suffix == ".parquet":
        return read_parquet(path)
    return read_text(path, reading.roles, reading.encoding)


def _table(content: Any, path: Path) -> Table:
    """The rows of a JSON document: a list, an object around one list, or a single row."""
    if isinstance(content, Table):
        return content
    if isinstance(content, dict):
        lists = [
            v for v in content.values() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        if len(lists) == 1:
            content = lists[0]
        elif not lists and not set(map(fold, content)).isdisjoint(NAMES["path"]):
            content = [content]
    if not isinstance(content, list):
        raise DataError(
            f"{path} is not a list of samples; expected objects with a path each, "
            "MSR-VTT's videos and sentences, or COCO's images and annotations"
        )
    return from_records(str(path), enumerate(content, 1), "item")


def _with_paths(entries: Entries) -> Entries:
    """Find the files of a list that gives ids for paths."""
    if not are_ids(entries.paths):
        return entries
    ids, groups = entries.paths, None
    if all(path.count("/") == 1 for path in ids):
        groups = [path.partition("/")[0] for path in ids]
        ids = [path.partition("/")[2] for path in ids]
    return replace(entries, paths=locate(entries.base, ids, groups, entries.splits))
