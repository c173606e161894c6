"""Text lists as people save them: finding the header, the separator and the rows."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from dali_pipes.errors import DataError
from dali_pipes.sources.media import SUFFIX_PATTERN, is_media
from dali_pipes.sources.roles import NAMES, PATH_NAMES, Roles, fold
from dali_pipes.sources.tables import Row, Table, from_rows, numbered_lines, open_text

SEPARATORS = ("\t", ",", ";", "|")
HEAD_LINES = 100
"""How many lines that hold something are looked at to learn a file's shape."""

Line = tuple[int, str]

_PADDING = ' \t,;|"`\n\r\xa0\x1a'
_FILE_NAME = re.compile(rf"{SUFFIX_PATTERN}(?=[\s,;|\"'#]|$)")
# Any suffix but a document's, so that a row of an unusual format is never taken for a title.
_ANY_FILE_NAME = re.compile(
    r"\w\.(?!csv|tsv|txt|xls|json)\d?[a-z]\w{1,3}\"?(?:\s*[\t,;|]|\s+-?\d+\s*$|\s*$)", re.I
)
_AFTER_PATH = re.compile(rf"{SUFFIX_PATTERN}\"?(?: *([\t,;|])|( )+\S)")
_SPACED = re.compile(rf"([\"']?)(.*{SUFFIX_PATTERN})\1(?:\s+(.*))?")
_NUMBERS = re.compile(r"[-+.,:\d\s]+")


class _QuoteError(DataError):
    """Quotes do not pair up as CSV requires."""


def read_text(path: Path, roles: Roles, encoding: str | None) -> Table:
    """Read a delimited or space-separated list. Titles, comments and empty rows are left out."""
    with open_text(path, encoding) as file:
        head = list(islice(_content(numbered_lines(file)), HEAD_LINES))
    if not head:
        raise DataError(f"{path} is empty")
    first, header, separator = _shape(head, roles)

    # Download addresses can outweigh all the rest of a list.
    said = {*map(fold, chain(*roles.named.values()))}
    folded = [fold(name) for name in header]
    unused = {i for i, name in enumerate(folded) if name.endswith("url") and name not in said}
    if roles.order or set(folded).isdisjoint(NAMES["path"]):
        unused = set()

    def read(quoted: bool) -> Table:
        with open_text(path, encoding) as file:
            lines = islice(numbered_lines(file), first - 1, None)
            if separator == " ":
                rows = _spaced_rows(_content(lines), roles.order or folded)
            else:
                rows = _delimited_rows(path, lines, first, separator, quoted)
            if header:  # Lists that were joined repeat it.
                rows = (row for row in rows if row[1] != header)
            names = [name.strip() for name in header]
            return from_rows(str(path), names, _without_total(rows), separator, unused)

    try:
        return read(quoted=True)
    except _QuoteError:
        if separator in ",;":
            raise
        # Tab-separated files are often written with no quoting, so that quotes are text.
        return read(quoted=False)


def split_line(line: str, separator: str) -> list[str]:
    """The cells of a line that stands alone, such as a header."""
    line = line.rstrip("\n")
    if separator == " ":
        return line.split()
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def _content(lines: Iterable[Line]) -> Iterator[Line]:
    return (item for item in lines if item[1].strip(_PADDING) and not _is_comment(item[1]))


def _without_total(rows: Iterable[Row]) -> Iterator[Row]:
    """Leave out the row of sums that a spreadsheet may end with."""
    last = None
    for row in rows:
        if last:
            yield last
        last = row
    if last:
        first = fold(next(filter(str.strip, last[1]), ""))
        if first not in ("total", "totals", "grandtotal") or any(map(is_media, last[1])):
            yield last


def _is_comment(line: str) -> bool:
    # A bare # is no comment: videos are named after hashtags.
    return line.startswith(("# ", "#\n"))


def _shape(head: list[Line], roles: Roles) -> tuple[int, list[str], str]:
    """The number of the first line of data, the header above it, and the separator."""
    start = next((i for i, (_, line) in enumerate(head) if _FILE_NAME.search(line)), None)
    found = _known_header(head[:start], roles)
    if found and (start is None or found[2] != " "):
        return found
    if start is None:  # A list of ids: nothing tells a title from a row.
        lines = [line for _, line in head]
        return head[0][0], [], next((s for s in SEPARATORS if all(s in x for x in lines)), " ")
    start = next(i for i, (_, line) in enumerate(head) if i == start or _ANY_FILE_NAME.search(line))
    separator = _separator([line for _, line in head[start:]], roles)
    if found and separator == " " and len(found[1]) > 1:
        return found
    header = []
    if start and separator != " ":
        above, row = (split_line(head[i][1], separator) for i in (start - 1, start))
        # A title fills one cell; a header has a name for the files and for something else.
        names = [name for name, cell in zip(above, row, strict=False) if name and cell]
        if len(above) == len(row) and len(names) > 1:
            header = above
    return head[start][0], header, separator


def _known_header(lines: list[Line], roles: Roles) -> tuple[int, list[str], str] | None:
    """Of the lines that name a column of paths, the first that names the most roles."""
    paths = {*NAMES["path"], *map(fold, roles.named.get("path", ()))}
    known = {*chain(*NAMES.values()), *map(fold, chain(*roles.named.values()))}
    best, found = (0, 0), None
    for number, line in lines:
        for separator in [s for s in SEPARATORS if s in line] or [" "]:
            cells = split_line(line, separator)
            names = [fold(cell) for cell in cells if cell.strip()]
            hits = sum(name in known for name in names)
            title = separator == " " and hits < len(names)  # Such as "Video list".
            if not title and not paths.isdisjoint(names) and (hits, len(names)) > best:
                best, found = (hits, len(names)), (number + 1, cells, separator)
    return found


def _separator(lines: list[str], roles: Roles) -> str:
    """What follows the file names. Counting commas would trip over those in names and captions."""
    votes = [match[1] or " " for line in lines if (match := _AFTER_PATH.search(line))]
    if votes:
        return max((*SEPARATORS, " "), key=votes.count)
    if roles.order != ("path",):
        for separator in SEPARATORS:  # The path is the last cell, or the only one.
            rows = [split_line(line, separator) for line in lines]
            if len({len(row) for row in rows}) == 1 and len(rows[0]) > 1 and is_media(rows[0][-1]):
                return separator
    return " "


def _delimited_rows(
    path: Path, lines: Iterator[Line], first: int, separator: str, quoted: bool
) -> Iterator[Row]:
    reader = csv.reader(
        (line for _, line in lines),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    row_inside = re.compile(rf"\n[^\n]*{SUFFIX_PATTERN}{re.escape(separator)}")
    number = first
    try:
        for cells in reader:
            following = first + reader.line_num
            if following > number + 1 and any(map(row_inside.search, cells)):
                raise csv.Error("a quoted cell runs on into the next rows")
            if "".join(cells).strip(_PADDING) and not cells[0].startswith("# "):
                yield number, cells
            number = following
    except csv.Error as error:
        raise _QuoteError(
            f"{path}, line {number}: {error}. A cell that starts with a quote must end with one, "
            "and quotes inside it are doubled"
        ) from error


def _spaced_rows(lines: Iterable[Line], names: Sequence[str]) -> Iterator[Row]:
    """Split `path label` lines, whose paths and last cells may hold spaces."""
    path_first = not names or set(names[1:]).isdisjoint(PATH_NAMES)
    for number, line in lines:
        line = line.strip()
        if not path_first:
            yield number, line.split(None, len(names) - 1)
        elif match := _SPACED.fullmatch(line):
            path, rest = match[2], match[3]
            if not rest:
                yield number, [path]
            elif rest.isdigit():
                yield number, [path, rest]
            elif _NUMBERS.fullmatch(rest):
                yield number, [path, *rest.replace(", ", ",").split()]
            else:
                cells = rest.split(None, max(len(names) - 2, 0))
                yield number, [path, *map(_unquote, cells)]
        else:  # No suffix shows where the path ends, so it ends before the numbers.
            words = line.split()
            count = len(words)
            while count > 1 and _NUMBERS.fullmatch(words[count - 1]):
                count -= 1
            if count == len(words) and len(names) > 1:
                yield number, line.split(None, len(names) - 1)
            else:
                path, *cells = line.rsplit(None, len(words) - count)
                yield number, [_unquote(path), *cells]


def _unquote(cell: str) -> str:
    return cell[1:-1] if cell.count('"') == 2 and cell[0] == cell[-1] == '"' else cell
