"""Files and records as tables of cells. Nothing here knows a data set."""

import gzip
import json
import zlib
from array import array
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from dali_pipes.errors import DataError
from dali_pipes.sources.roles import fold

MAX_LINE_CHARACTERS = 1_000_000
MAX_JSON_BYTES = 2 << 30
MAX_COLUMNS = 1_000

Row = tuple[int, Sequence[Any]]
"""A line's number and its cells."""


@dataclass
class Table:
    """Columns of equal length. A cell that is absent is None or ""."""

    origin: str
    """The file, for messages."""
    header: list[str]
    """The name of each column; empty if they have none. Rows may run on past the last name."""
    columns: list[list[Any]]
    numbers: Sequence[int]
    """Where each row stands in the file, for messages."""
    unit: str = "line"
    separator: str | None = None
    """What stood between the cells of a text file; " " for any white space."""

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, row: int) -> str:
        """Name a row as its author would look for it."""
        return f"{self.origin}, {self.unit} {self.numbers[row]}"

    def find(self, name: str) -> int | None:
        """The position of the column called `name`, however it is spelled."""
        if name in self.header:
            return self.header.index(name)
        return next((i for i, own in enumerate(self.header) if fold(own) == fold(name)), None)

    def get(self, name: str) -> list[Any] | None:
        """The cells of the column called `name`."""
        position = self.find(name)
        return None if position is None else self.columns[position]


def from_rows(
    origin: str, header: list[str], rows: Iterable[Row], separator: str, unused: Container[int]
) -> Table:
    """Gather rows of text, leaving the `unused` columns blank.

    Working in chunks keeps only one copy of cells that repeat.
    """
    numbers = array("q")
    columns: list[list[Any]] = [[] for _ in header]
    rows = iter(rows)
    while chunk := list(islice(rows, 4096)):
        lines, cells = zip(*chunk, strict=True)
        if (width := max(map(len, cells))) > MAX_COLUMNS:
            line = next(line for line, row in chunk if len(row) == width)
            raise DataError(f"{origin}, line {line}: {width:,} cells; the limit is {MAX_COLUMNS:,}")
        columns += [[""] * len(numbers) for _ in range(width - len(columns))]
        seen: dict[str, str] = {}
        blank = [""] * len(chunk)
        for i, (column, raw) in enumerate(zip_longest(columns, zip_longest(*cells, fillvalue=""))):
            values = blank if raw is None or i in unused else list(map(str.strip, raw))
            column.extend(map(seen.setdefault, values, values))
        numbers.extend(lines)
    # Spreadsheets pad a table with columns that have neither a name nor a value.
    kept = [i for i, column in enumerate(columns) if any(column) or any(header[i : i + 1])]
    if not header and kept:
        kept = list(range(kept[0], kept[-1] + 1))
    names = [header[i] for i in kept if i < len(header)]
    return Table(origin, names, [columns[i] for i in kept], numbers, separator=separator)


def from_records(origin: str, records: Iterable[tuple[int, Any]], unit: str) -> Table:
    """Gather numbered mappings, whose keys may differ from one to the next."""
    numbers = array("q")
    columns: dict[str, list[Any]] = {}
    for number, record in records:
        if isinstance(record, str):
            record = {"path": record}
        elif not isinstance(record, dict | Mapping):
            raise DataError(
                f"{origin}, {unit} {number}: {record!r:.80} is neither a path nor an object"
            )
        if not record.keys() <= columns.keys():
            columns |= {key: [None] * len(numbers) for key in record if key not in columns}
            if len(columns) > MAX_COLUMNS:
                raise DataError(f"{origin}, {unit} {number}: over {MAX_COLUMNS:,} different keys")
        for key, column in columns.items():
            column.append(record.get(key))
        numbers.append(number)
    return Table(origin, list(map(str, columns)), list(columns.values()), numbers, unit)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open a list, and name it in whatever goes wrong while it is read."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding or "utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise DataError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}). Save it as UTF-8, or pass its "
            "encoding, such as encoding='utf-16' or encoding='cp1252'"
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read {path}: {cause}") from error


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """The lines of a file, counted from 1, without ever holding one that is over the limit."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS and line[-1] != "\n":
            raise DataError(
                f"{file.name}, line {number}: over the limit of {MAX_LINE_CHARACTERS:,} characters"
            )
        if "\0" in line:
            raise DataError(
                f"{file.name}, line {number}: a NUL character, so this is not a text list, "
                "or it needs encoding='utf-16-le'"
            )
        # Files that were joined keep their byte-order marks.
        yield number, line.removeprefix("\ufeff")


def read_json(path: Path, encoding: str | None) -> Any:
    """A JSON document; or a `Table`, for JSON Lines under the name `.json`."""
    with open_text(path, encoding) as file:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise DataError(f"{path} is over the limit of 2 GiB for JSON; use JSON Lines")
        try:
            return json.load(file)
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":
                return read_json_lines(path, encoding)
            raise DataError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from error
        except RecursionError as error:
            raise DataError(f"{path} is nested too deeply to be a list") from error


def read_json_lines(path: Path, encoding: str | None) -> Table:
    """One object on each line."""

    def records(file: TextIO) -> Iterator[tuple[int, Any]]:
        for number, line in numbered_lines(file):
            try:
                if line.strip():
                    yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise DataError(f"{path}, line {number}: not JSON ({cause})") from error

    with open_text(path, encoding) as file:
        return from_records(str(path), records(file), "line")


def read_parquet(path: Path) -> Table:
    """The columns of a Parquet file, less those that hold media or other structures."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise DataError(f"reading {path} needs pyarrow: pip install pyarrow") from error
    heavy = (pa.types.is_struct, pa.types.is_binary, pa.types.is_large_binary)
    try:
        with pq.ParquetFile(path) as file:
            names = [f.name for f in file.schema_arrow if not any(test(f.type) for test in heavy)]
            table = file.read(names)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"cannot read {path} as Parquet: {error}") from error
    columns = [column.to_pylist() for column in table.columns]
    return Table(str(path), names, columns, range(1, len(table) + 1), "row")
