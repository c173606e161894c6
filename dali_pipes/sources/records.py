"""Paths and records handed over from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from dali_pipes.errors import DataError
from dali_pipes.sources.columns import to_entries
from dali_pipes.sources.entries import Entries, common_folder
from dali_pipes.sources.options import Record
from dali_pipes.sources.roles import Roles
from dali_pipes.sources.tables import from_records

ORIGIN = "the given sequence"
_FIELDS = tuple(field.name for field in fields(Record))


def as_items(source: Any) -> list[Any]:
    """The items of a collection, in an order that is the same in every process."""
    if hasattr(source, "columns") and hasattr(source, "to_dict"):
        return source.to_dict("records")  # Iterating a DataFrame gives its column names.
    if isinstance(source, Mapping):
        return list(source.items())
    if isinstance(source, set | frozenset):
        return sorted(source, key=str)
    if isinstance(source, bytes) or not hasattr(source, "__iter__"):
        raise TypeError(f"the source must be a path, or a sequence of paths or records: {source!r}")
    return list(source)


def read_records(items: Sequence[Any], root: Path | None, roles: Roles) -> Entries:
    """Relative paths start from `root` or, without one, from the working folder."""
    order = tuple("label" if role == "labels" else role for role in roles.order) or _FIELDS

    def as_mapping(position: int, item: Any) -> Any:
        if isinstance(item, str | os.PathLike):
            return {"path": os.fspath(item)}
        if isinstance(item, Record):
            return {name: value for name, value in vars(item).items() if value is not None}
        if hasattr(item, "_asdict"):
            return item._asdict()
        if isinstance(item, tuple | list):
            if len(item) > len(order):
                raise DataError(
                    f"{ORIGIN}, item {position}: {len(item)} values, "
                    f"but a record is ({', '.join(order)})"
                )
            pairs = zip(order, item, strict=False)
            return {name: value for name, value in pairs if value is not None and name != "-"}
        return item

    table = from_records(ORIGIN, ((i, as_mapping(i, x)) for i, x in enumerate(items)), "item")
    entries = to_entries(table, root or Path.cwd(), Roles(named=roles.named))
    if root is None:
        entries.base, entries.paths = rebased(entries.paths)
    return entries


def rebased(paths: Sequence[str]) -> tuple[Path, list[str]]:
    """The common folder of some paths, and each as seen from there. Addresses stay as they are."""
    here = os.path.join(os.getcwd(), "")
    full = [
        path if "://" in path else os.path.normpath(path if path[0] == "/" else here + path)
        for path in paths
    ]
    base = common_folder([path for path in full if path[0] == "/"] or [here])
    prefix = os.path.join(base, "")
    return base, [path.removeprefix(prefix) for path in full]
