"""What a user may hand to `read_catalog`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

StrPath: TypeAlias = str | os.PathLike[str]
Classes: TypeAlias = Sequence[str] | Mapping[str, int] | StrPath
Columns: TypeAlias = str | Sequence[str | None] | Mapping[str, str | Sequence[str] | None]


@dataclass(frozen=True)
class Record:
    """One sample. `start` and `end` are seconds from the first frame."""

    path: StrPath
    label: int | str | Sequence[int] | Sequence[str] | None = None
    caption: str | Sequence[str] | None = None
    start: float | None = None
    end: float | None = None


Source: TypeAlias = StrPath | Iterable[StrPath | Record | Mapping[str, Any] | Sequence[Any]]
"""A folder, a video, a list file, tar shards, a pattern, or paths and records from Python."""


class ListOptions(TypedDict, total=False):
    """How to read a source. None is the same as leaving a keyword out."""

    root: StrPath | None
    """The folder that a list's paths start from. Default: the list's own."""
    classes: Classes | None
    """Class names in label order, a mapping from name to label, or a file of either."""
    split: StrPath | None
    """The part to take of a source that has several, or "all". For MSR-VTT, also a file of ids."""
    columns: Columns | None
    """Each column's role ("path,label,start,end"), or each role's column ("caption=text_en")."""
    encoding: str | None
    """The encoding of text lists. Default: UTF-8, with or without a byte-order mark."""
