"""From a table to entries: which column plays which role, whatever the media."""

import math
import os
import re
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dali_pipes.errors import DataError
from dali_pipes.sources.cells import (
    is_blank,
    parse_captions,
    parse_column,
    parse_labels,
    parse_seconds,
    whole_number,
)
from dali_pipes.sources.entries import Entries
from dali_pipes.sources.languages import (
    column_language,
    group_of,
    in_languages,
    language_code,
    tagged,
)
from dali_pipes.sources.media import is_media
from dali_pipes.sources.roles import NAMES, PATH_NAMES, Roles, fold
from dali_pipes.sources.tables import Table

Positions = dict[str, list[int]]
"""The columns of each role."""

_NUMBERS = re.compile(r"[-+.,:;|\d\s\[\]]+")
# Scripts from Thai onwards write whole sentences without spaces.
_ONE_WORD = re.compile(r"[^\s\u0e00-\u1dff\u2000-\U0010ffff]+")


def to_entries(table: Table, base: Path, roles: Roles) -> Entries:
    """Parse the cells of every role. Paths stay as written."""
    if not len(table):
        raise DataError(f"{table.origin} lists no samples")
    if roles.order:
        positions = _by_order(table, roles.order)
    elif table.header:
        positions = _by_name(table, roles)
    elif roles.named:
        raise DataError(
            f"{table.origin} has no header with the names in columns=; give the roles in "
            "order, as in columns='path,caption'"
        )
    else:
        positions = _by_order(table, _evident_order(table))

    def parsed(role: str, parse: Any) -> list[Any] | None:
        columns = [parse_column(table.columns[i], parse, where) for i in positions.get(role, ())]
        if len(columns) > 1 and role == "label":
            return [tuple(chain(*cells)) for cells in zip(*columns, strict=True)]
        return columns[0] if columns else None

    # Entries outlive the table, so what names their rows must not hold its cells.
    where = Table(table.origin, [], [], table.numbers, table.unit).where
    paths = table.columns[positions["path"][0]]
    if not all(type(path) is str and path for path in paths):
        paths = parse_column(paths, _parse_path, where)
    names = roles.order or table.header
    plural = any(fold(name) in ("labels", "classes") for name in names)
    seconds = partial(parse_seconds, decimal_comma=table.separator == ";")
    return Entries(
        table.origin,
        base,
        paths,
        where,
        labels=parsed("label", partial(parse_labels, several_names=plural)),
        captions=_captions(table, positions, translated=roles.named.get("group") != ()),
        starts=parsed("start", partial(seconds, absent=0.0)),
        ends=parsed("end", partial(seconds, absent=math.inf)),
        splits=parsed("split", _text),
    )


def _text(cell: Any) -> str:
    return "" if is_blank(cell) else str(cell).strip()


def _captions(table: Table, positions: Positions, translated: bool) -> list[tuple[str, ...]] | None:
    """Each row's captions, with what their columns' names and the row's other cells say of them."""
    if not (places := positions.get("caption")):
        return None
    columns = [parse_column(table.columns[i], parse_captions, table.where) for i in places]
    languages = [column_language(table.header[i]) if table.header[i:] else None for i in places]
    captions = columns[0]
    if len(columns) > 1 or any(languages):
        translated = translated and all(languages) and not positions.get("group")
        captions = [in_languages(row, languages, translated) for row in zip(*columns, strict=True)]
    parsers: dict[str, Any] = {"language": language_code, "group": group_of, "target": str}
    for role, parse in parsers.items():
        for i in positions.get(role, ()):
            rows = zip(captions, map(_text, table.columns[i]), strict=True)
            captions = [tagged(own, **{role: parse(x)}) if x else own for own, x in rows]
    return captions


def _parse_path(cell: Any) -> str:
    if is_blank(cell):
        raise ValueError("the path is empty")
    if not isinstance(cell, str | int | os.PathLike):
        raise ValueError(f"{cell!r:.80} is not a path")
    return os.fspath(cell) if isinstance(cell, os.PathLike) else str(cell)


def _first_filled(column: list[Any]) -> int:
    return next((row for row, cell in enumerate(column) if not is_blank(cell)), 0)


def _sample(column: list[Any]) -> list[Any]:
    return list(islice((cell for cell in column if not is_blank(cell)), 50))


def _holds_files(column: list[Any]) -> bool:
    sample = _sample(column)
    return sum(map(is_media, sample)) * 2 > len(sample)


def _holds_text(column: list[Any], words: int) -> bool:
    texts = [cell[0] if isinstance(cell, list) and cell else cell for cell in _sample(column)]
    wordy = [t for t in texts if isinstance(t, str) and len(t.split()) >= words]
    return sum(not _NUMBERS.fullmatch(text) for text in wordy) * 2 > len(texts)


def _refuse_extra_cells(table: Table, count: int) -> None:
    if len(table.columns) > count:
        row = _first_filled(table.columns[-1])
        raise DataError(
            f"{table.where(row)}: more cells than the {count} columns that have names. Put quotes "
            "around a cell that holds the separator, or give every column's role, as in "
            "columns='path,label,start,end' or columns='path,labels'"
        )


def _by_order(table: Table, order: tuple[str, ...]) -> Positions:
    if order[-1] != "labels":
        _refuse_extra_cells(table, len(order))
    if order.index("path") >= len(table.columns):
        raise DataError(f"{table.where(0)}: fewer cells than columns={','.join(order)!r} names")
    positions: Positions = {}
    for i in range(len(table.columns)):
        role = order[min(i, len(order) - 1)]
        positions.setdefault("label" if role == "labels" else role, []).append(i)
    return positions


def _evident_order(table: Table) -> tuple[str, ...]:
    """The roles of a list with no header, where its cells allow only one reading."""
    paths, *rest = table.columns

    def ask(row: int, doubt: str, *choices: str) -> DataError:
        options = " or ".join(f"columns={choice!r}" for choice in choices)
        return DataError(f"{table.where(row)}: {doubt}. Pass {options}, or add a header")

    if not rest:
        return ("path",)
    if not _holds_files(paths) and any(map(_holds_files, rest)):
        order = ",".join("path" if _holds_files(column) else "-" for column in table.columns)
        raise ask(0, "the path is not the first cell, so say what the others are", order)
    wordy = [column for column in rest if not _NUMBERS.fullmatch(" ".join(column) + " ")]
    words = {cell for cell in set(chain(*wordy)) if cell and not _NUMBERS.fullmatch(cell)}
    if len(rest) == 1:
        if doubtful := {word for word in words if not _ONE_WORD.fullmatch(word)}:
            for row, (path, cell) in enumerate(zip(paths, rest[0], strict=True)):
                if cell in doubtful and fold(cell) != fold(os.path.basename(os.path.dirname(path))):
                    doubt = f"{cell!r:.80} may be a class or a caption"
                    raise ask(row, doubt, "path,label", "path,caption")
        return ("path", "label")
    if not words:
        spaced = table.separator == " "
        later = filter(None, chain(*rest[1:]))
        # A spreadsheet may write a label as 3.0, but nothing that writes spaced lists does.
        timed = any(whole_number(cell) is None or (spaced and "." in cell) for cell in later)
        if timed and len(rest) <= 3 and all(c.lstrip("-").isdigit() for c in set(rest[0]) if c):
            return ("path", "label", "start", "end")
        if not timed and len(rest) > 3 and spaced:
            return ("path", "labels")
    doubt = "the cells after the path may be a label with times in seconds, or several labels"
    choices = ["path,label,start,end", "path,labels"]
    if words:
        doubt, choices = "nothing says what the cells after the path are", ["path,label,caption"]
    raise ask(_first_filled(rest[1]), doubt, *choices)


def _by_name(table: Table, roles: Roles) -> Positions:
    """Follow `columns=`, then the usual names, then what the cells hold."""
    names = [fold(name) for name in table.header]
    header = f"{table.origin} has the columns {', '.join(map(repr, table.header))}"
    positions: Positions = {}
    for role, wanted in roles.named.items():
        positions[role] = []
        for name in wanted:
            if (position := table.find(name)) is None:
                raise DataError(f"{header}, but columns= names {name!r}")
            positions[role].append(position)

    def free() -> list[int]:
        return sorted(set(range(len(names))) - set(chain(*positions.values())))

    def called(*aliases: str) -> list[int]:
        return [i for alias in aliases for i in free() if names[i] == alias]

    def ask(doubt: str, role: str, choices: list[int]) -> DataError:
        example = {role: table.header[choices[0]] if choices else "NAME"}
        return DataError(f"{header}; {doubt}. Pass columns={example}, or the like")

    if "path" not in positions:
        files = [i for i in free() if _holds_files(table.columns[i])]
        choices = [i for i in called(*PATH_NAMES) if i in files][:1] or called("path") or files
        choices = choices or called(*NAMES["path"])[:1]
        if len(choices) != 1:
            raise ask("which holds the paths is not clear", "path", choices)
        positions["path"] = choices
    for role in ("label", "start", "end", "split", "language", "group", "caption"):
        if role not in positions and role in ("label", "caption"):
            series = [i for i in free() if re.fullmatch(rf"{role}s?\d*", names[i])]
            choices = series or called(*NAMES[role])
            if role == "caption" and not series and len(choices) > 1:
                raise ask("several may hold the captions", role, choices)
            positions[role] = series or choices[:1]
            if role == "caption" and not choices:
                spoken = (i for i in free() if column_language(table.header[i]))
                positions[role] = [i for i in spoken if _holds_text(table.columns[i], 1)]
        positions.setdefault(role, called(*NAMES[role])[:1])

    if not positions["start"] and "start" not in roles.named:
        for i in free():
            if re.fullmatch(r"start(frames?|ms|idx|index)|framestart", names[i]):
                raise DataError(
                    f"{header}; spans must be in seconds, and {table.header[i]!r} is not. "
                    "Convert it, or pass columns={'start': None} to take whole videos"
                )
    described = positions["label"] or positions["caption"] or roles.named
    if not described:
        # Hugging Face folders may call their captions anything.
        words = 1 if names[positions["path"][0]] == "filename" and len(free()) == 1 else 3
        texts = [i for i in free() if _holds_text(table.columns[i], words)]
        if len(texts) > 1:
            raise ask("several may hold the captions", "caption", texts)
        if not texts and free() and names[positions["path"][0]] not in NAMES["path"]:
            raise ask("nothing says what they mean", "label", free())
        positions["caption"] = texts
    if names[-1] == "labels":
        positions["label"] += range(len(names), len(table.columns))
    else:
        _refuse_extra_cells(table, len(names))
    return positions
