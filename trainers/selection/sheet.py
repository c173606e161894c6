"""The CSV file that a person fills in: writing it, and reading the answers back."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dali_pipes.errors import DataError
from dali_pipes.sources.cells import whole_number
from dali_pipes.sources.roles import Roles, fold
from dali_pipes.sources.tables import Table
from dali_pipes.sources.text import read_text
from dali_pipes.trainers.selection.pool import Pool
from dali_pipes.trainers.sheets import write_csv

VERSION = 1
ANSWER, SAMPLES = "match", ("sample_a", "sample_b")
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("yes", "y", "true", "1"), True),
    **dict.fromkeys(("no", "n", "false", "0", "-1"), False),
    **dict.fromkeys(("?", "skip", "unsure"), None),
}
_ROLES = Roles(named={"path": SAMPLES[:1], "label": (ANSWER, SAMPLES[1])})


@dataclass(frozen=True)
class Answers:
    """What people said, each pair once."""

    pairs: Tensor
    """(n, 2) rows of the pool."""
    matches: Tensor
    """(n,) True or False."""
    unsure: Tensor
    """(k, 2) pairs that were passed over, and are not asked again."""
    blank: int
    """Pairs with no answer. They may be asked again."""


def write_sheet(path: Path, pool: Pool, pairs: Tensor) -> None:
    """One row for each of `pairs` (n, 2), with an empty first cell for the answer."""
    header = [ANSWER, *(f"{name}_{side}" for side in "ab" for name in pool.shown), *SAMPLES]
    rows = (
        [
            "",
            *(" ".join(cells[row].split()) for row in pair for cells in pool.shown.values()),
            *(pool.keys[row] for row in pair),
            VERSION,
        ]
        for pair in pairs.tolist()
    )
    write_csv(path, [*header, "version"], rows)


def read_answers(files: Iterable[Path], pool: Pool, encoding: str | None = None) -> Answers:
    """The answers in some sheets. One that is unclear, or contradicts another, is an error."""
    said: dict[tuple[int, int], tuple[bool | None, str]] = {}
    asked, rows_of = set(), {key: row for row, key in enumerate(pool.keys)}
    for file in files:
        table = _read_table(file, encoding)
        columns = [table.get(name) or [] for name in (ANSWER, *SAMPLES)]
        for row, (cell, *keys) in enumerate(zip(*columns, strict=True)):
            where = table.where(row)
            if not any(keys) and fold(cell) not in _WORDS:
                continue  # a note, or a sum, under the table
            if unknown := [key for key in keys if key.casefold() not in rows_of]:
                raise DataError(
                    f"{where}: the sample {unknown[0]!r} is not in {pool.origin}. A sample is "
                    f"known by its {' and '.join(pool.names)}; keep these, and the columns "
                    f"{' and '.join(SAMPLES)}, as they were"
                )
            first, second = sorted(rows_of[key.casefold()] for key in keys)
            asked.add(pair := (first, second))
            if not cell:
                continue
            answer, (before, there) = _parse(cell, where), said.get(pair, (None, ""))
            if None not in (answer, before) and answer != before:
                raise DataError(f"{where}: this pair has the opposite answer in {there}")
            if before is None:
                said[pair] = answer, where
    # Sorted, so that the order of rows and files changes nothing.
    known = {pair: answer for pair, (answer, _) in sorted(said.items()) if answer is not None}
    return Answers(
        _tensor(known),
        torch.tensor(list(known.values()), dtype=torch.bool),
        _tensor(said.keys() - known.keys()),
        len(asked) - len(said),
    )


def _read_table(file: Path, encoding: str | None) -> Table:
    if file.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DataError(f"{file} is a workbook; save it as CSV UTF-8")
    table = read_text(file, _ROLES, encoding)
    for name in (*SAMPLES, ANSWER):
        if (count := [fold(own) for own in table.header].count(fold(name))) != 1:
            raise DataError(
                f"{file} has {count} columns called {name}; it needs the header row that "
                "select-pairs wrote"
            )
    samples = table.get(SAMPLES[0]) or []
    for row, version in enumerate(table.get("version") or ()):
        if (whole_number(version) or VERSION) > VERSION and samples[row]:
            raise DataError(
                f"{table.where(row)} has version {version}; this release reads {VERSION}"
            )
    return table


def _parse(cell: str, where: str) -> bool | None:
    word = unicodedata.normalize("NFKC", cell).casefold().removeprefix("'").replace("−", "-")
    if (number := whole_number(word.replace(",", "."))) is not None:
        word = str(number)
    if word not in _WORDS:
        raise DataError(
            f"{where}: {cell!r:.80} is no answer. Write yes or no (or 1 or 0), ? if unsure, "
            "or nothing"
        )
    return _WORDS[word]


def _tensor(pairs: Iterable[tuple[int, int]]) -> Tensor:
    return torch.tensor(list(pairs), dtype=torch.int64).reshape(-1, 2)
