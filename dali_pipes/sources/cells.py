"""The value of one cell: labels, captions or a time. Bad ones raise `ValueError` with the cause."""

import ast
import contextlib
import json
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dali_pipes.errors import DataError
from dali_pipes.sources.catalog import Caption

Label = int | str
"""An `int` is a label as it stands. A `str` is text, which may spell a number or a name."""

T = TypeVar("T")

_WHOLE = re.compile(r"([-+]?[0-9]{1,18})(?:\.0*)?")
_EXPONENT = re.compile(r"-?[0-9](?:\.[0-9]+)?[eE]\+0[0-9]")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_QUOTED_LIST = re.compile(rf"\[(?:{_QUOTED}[,\s]*+)*+\]")
_SEVERAL = re.compile(r"\[?[0-9]+(?:[\s,;|]+[0-9]+)*\]?")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:\.\d+)?)")


def parse_column(
    cells: Sequence[Any], parse: Callable[[Any], T], where: Callable[[int], str]
) -> list[T]:
    """Parse each different text once, and name the first row that fails."""
    values: list[T] = []
    seen: dict[str | int, T] = {}
    try:
        for cell in cells:
            if type(cell) is not str and type(cell) is not int:
                values.append(parse(cell))
            elif cell in seen:
                values.append(seen[cell])
            else:
                values.append(value := parse(cell))
                if len(seen) < 65536:
                    seen[cell] = value
    except ValueError as error:
        raise DataError(f"{where(len(values))}: {error}") from error
    return values


def is_blank(cell: Any) -> bool:
    """Whether a cell is empty, as text files, JSON and pandas each write that."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def whole_number(label: Label) -> int | None:
    """The integer that a label spells, if any. pandas may write 3 as 3.0, NumPy as 3.0e+00."""
    if isinstance(label, int):
        return label
    if match := _WHOLE.fullmatch(label):
        return int(match[1])
    return int(float(label)) if _EXPONENT.fullmatch(label) and float(label).is_integer() else None


def parse_labels(cell: Any, several_names: bool = False) -> tuple[Label, ...]:
    """None, one or several labels. Names are split at `;` and `|` only if `several_names`."""
    cell = _plain(cell)
    if is_blank(cell):
        return ()
    if isinstance(cell, list | tuple):
        return tuple(label for item in cell for label in parse_labels(item))
    if isinstance(cell, int | float) and abs(cell) < 2**63 and cell == int(cell):
        return (int(cell),)
    if not isinstance(cell, str):
        raise ValueError(f"the label {cell!r:.80} is neither a whole number nor a name")
    cell = " ".join(unicodedata.normalize("NFC", cell).split())
    if _SEVERAL.fullmatch(cell):
        return tuple(re.findall(r"[0-9]+", cell))
    if several_names:
        return tuple(filter(None, map(str.strip, re.split(r"[;|]", cell))))
    return (cell,)


def parse_captions(cell: Any) -> tuple[str, ...]:
    """None, one or several captions, without the white space around them."""
    if isinstance(cell, Caption):
        text = cell.strip()
        return (Caption(text, cell.language, cell.group, cell.target),) if text else ()
    cell = _plain(cell)
    if isinstance(cell, str):
        return (cell,) if (cell := cell.strip()) else ()
    if is_blank(cell):
        return ()
    if isinstance(cell, list | tuple):
        return tuple(caption for item in cell for caption in parse_captions(item))
    if isinstance(cell, int | float):
        return (str(cell),)
    raise ValueError(f"the caption {cell!r:.80} is not text")


def parse_seconds(cell: Any, absent: float, decimal_comma: bool = False) -> float:
    """Seconds from a number or from `[h:]m:s`. `decimal_comma` settles what 1,234 means."""
    if type(cell) is str and cell.replace(".", "", 1).isdecimal():
        return float(cell)
    if is_blank(cell):
        return absent
    text = str(_plain(cell)).strip()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) and not decimal_comma:
        raise ValueError(f"the time {text!r} can be read in two ways; write it without a comma")
    number = text.replace(",", ".")
    if clock := _CLOCK.fullmatch(number):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3])
    try:
        seconds = float(number)
    except ValueError:
        raise ValueError(f"the time {text!r:.80} is neither seconds nor h:mm:ss") from None
    if seconds < 0:
        raise ValueError(
            f"the time {text} is negative; times count from the first frame, "
            "and an empty end means the last"
        )
    return absent if math.isnan(seconds) else seconds


def _plain(cell: Any) -> Any:
    """Python's own types for arrays and tensors, and for a list that pandas wrote as text."""
    if not isinstance(cell, str):
        return cell.tolist() if hasattr(cell, "tolist") else cell
    if cell.startswith("[") and _QUOTED_LIST.fullmatch(cell):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
        # One at a time, because NumPy prints no commas and Python would join the strings.
        with contextlib.suppress(ValueError, SyntaxError):
            return [ast.literal_eval(text) for text in re.findall(_QUOTED, cell)]
    return cell
