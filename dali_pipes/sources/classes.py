"""Class names, and the step from labels as written to integers."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_pipes.errors import DataError
from dali_pipes.sources.catalog import NO_LABEL
from dali_pipes.sources.cells import Label, whole_number
from dali_pipes.sources.options import Classes
from dali_pipes.sources.roles import ID_NAMES, NAMES, fold
from dali_pipes.sources.tables import numbered_lines, open_text, read_json
from dali_pipes.sources.text import SEPARATORS, split_line

MAX_CLASSES = 10_000_000
MAX_LABELS_PER_SAMPLE = 1_000

_NUMBER_FIRST = re.compile(r'"?(?P<label>\d+)"?[\s,;|:]+(?P<name>.+)')
_NUMBER_LAST = re.compile(r'(?P<name>.*[^\s,;|:])[\s,;|:]+"?(?P<label>\d+)"?')
_HEADINGS = {*NAMES["label"], *ID_NAMES, "name", "index", "idx"}


def read_classes(classes: Classes, encoding: str | None = None) -> dict[str, int]:
    """The label of each name, from a list, a mapping or a file of either."""
    if not isinstance(classes, str | os.PathLike):
        return _numbered(classes, "classes=")
    path = Path(classes)
    if path.suffix.lower() == ".json":
        return _numbered(read_json(path, encoding), str(path))
    with open_text(path, encoding) as file:
        lines = [text for _, line in numbered_lines(file) if (text := line.strip().rstrip(",;|"))]
    lines = [line for line in lines if not line.startswith(("# ", "```"))]
    spaced = lines[0].split(" ") if lines and set(lines[0]).isdisjoint(SEPARATORS) else []
    if len(spaced) > 1 and _HEADINGS.issuperset(map(fold, spaced)):
        del lines[0]
    if pairs := _headed_table(lines, path):
        return _checked(pairs, str(path))
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        found = [pattern.fullmatch(line) for line in lines]
        pairs = [(_unquote(match["name"]), int(match["label"])) for match in found if match]
        if pairs and len(pairs) == len(lines):
            # UCF101 alone counts from 1, and everyone who uses it subtracts that.
            less = path.stem.lower() == "classind" and min(label for _, label in pairs) == 1
            return _checked([(name, label - less) for name, label in pairs], str(path))
        if len(pairs) > len(lines) / 2:
            odd = lines[found.index(None)]
            raise DataError(f"{path}: the line {odd!r:.80} has no number, though the others do")
    return _numbered(list(map(_unquote, lines)), str(path))


def _headed_table(lines: list[str], path: Path) -> list[tuple[Any, Any]]:
    """Each name and label of a table with a header such as `id,name`; empty for other files."""
    for position, line in enumerate(lines[:10]):
        separator = next((s for s in SEPARATORS if s in line), " ")
        header = [fold(cell) for cell in split_line(line, separator)]
        known = [i for i, name in enumerate(header) if name in _HEADINGS]
        if separator == " " or len(known) < 2:
            if header in (["name"], ["label"]) and not position:
                return [(_unquote(name), label) for label, name in enumerate(lines[1:])]
            continue
        rows = [split_line(row, separator) + [""] * len(header) for row in lines[position + 1 :]]
        columns = [[row[i].strip() for row in rows] for i in known]
        numbered = [c for c in columns if c and whole_number(c[0]) is not None]
        named = [c for c in columns if c not in numbered and all(c)]
        if not (numbered and named):
            raise DataError(f"{path} needs a column of labels and a column of names, both full")
        return list(zip(named[0], numbered[0], strict=True))
    return []


def _unquote(name: str) -> str:
    return name[1:-1].replace('""', '"') if name[0] == name[-1] == '"' else name


def _numbered(classes: Any, origin: str) -> dict[str, int]:
    if isinstance(classes, Mapping):
        pairs = list(classes.items())
        if all(isinstance(name, str) and whole_number(name) is None for name in classes.values()):
            pairs = [(name, label) for label, name in pairs]  # Hugging Face's id2label.
        return _checked(pairs, origin)
    if isinstance(classes, set | frozenset) or not isinstance(classes, Iterable):
        raise DataError(f"{origin} must be a list of names in label order, or map names to labels")
    return _checked([(name, label) for label, name in enumerate(classes)], origin)


def _checked(pairs: list[tuple[Any, Any]], origin: str) -> dict[str, int]:
    labels: dict[str, int] = {}
    for name, written in pairs:
        label = whole_number(str(written))
        if label is None or not 0 <= label < MAX_CLASSES or isinstance(name, dict | list):
            raise DataError(
                f"{origin} gives {name!r:.80} the label {written!r:.80}; "
                f"it must give names whole numbers from 0 to {MAX_CLASSES - 1:,}"
            )
        if labels.setdefault(str(name), label) != label:
            raise DataError(f"{origin} has the class {name!r} twice")
    if not labels:
        raise DataError(f"{origin} names no classes")
    return labels


def _respelled(name: str) -> str:
    """What stays of a class name through typing, and through scripts that make folders of it."""
    return re.sub(r"[\s_()'\"]+|(?<!^)-|\.$", "", unicodedata.normalize("NFKC", name)).casefold()


def class_finder(classes: Mapping[str, int]) -> Callable[[str], int | None]:
    """Look names up as written or, where only one class fits, in another spelling."""
    loose: dict[str, int | None] = {}
    for name, label in classes.items():
        key = _respelled(name)
        loose[key] = label if loose.get(key, label) == label else None
    return lambda name: classes.get(name, loose.get(_respelled(name)))


def number_labels(
    rows: Sequence[tuple[Label, ...]],
    classes: Mapping[str, int] | None,
    names: Sequence[str],
    where: Callable[[int], str],
) -> tuple[dict[Label, int], list[str] | None]:
    """The integer for each label in `rows`, and the name of each integer.

    Without `classes`, names are numbered in sorted order. `names` are those that the source has
    whether or not these rows use them, such as the classes of its other splits.
    """
    used = list(dict.fromkeys(chain.from_iterable(rows)))

    def refuse(label: Label, cause: str) -> DataError:
        row = next(i for i, labels in enumerate(rows) if label in labels)
        return DataError(f"{where(row)}: the label {label!r:.80} {cause}")

    if classes is None:
        words = [label for label in (*used, *names) if whole_number(label) is None]
        if not words:
            return {label: whole_number(label) or 0 for label in used}, None
        # Folders are names whatever they spell. In a list, numbering "3" anew would change it.
        known = set(names)
        spellings: dict[str, Label] = {}
        for label in used:
            other = spellings.setdefault(_respelled(str(label)), label)
            if other != label and not {other, label} <= known:
                raise refuse(
                    label, f"may be another spelling of {other!r}. Mend it, or pass classes="
                )
            if label not in known and re.fullmatch(r"-?\d*\.\d*[1-9]\d*", str(label)):
                raise refuse(label, "is not a whole number; pass classes= if it is a name")
            if label not in known and whole_number(label) is not None:
                odd = next((word for word in used if whole_number(word) is None), label)
                raise refuse(
                    odd,
                    f"is not a whole number, though {label!r} is. Mend it, or pass classes= "
                    "if all are names",
                )
        classes = {name: i for i, name in enumerate(sorted({*map(str, used), *names}))}

    by_label = {label: name for name, label in reversed(list(classes.items()))}
    count = max(by_label) + 1
    find = class_finder(classes)
    as_names = all(isinstance(label, int) or find(label) is not None for label in used)
    numbers: dict[Label, int] = {}
    for label in used:
        number = None if as_names and isinstance(label, str) else whole_number(label)
        if number is None and (number := find(str(label))) is None:
            raise refuse(label, f"is not among the {len(classes)} classes; see classes=")
        if number >= count:
            raise refuse(label, f"is past the last class, {count - 1}; see classes=")
        numbers[label] = number
    return numbers, [by_label.get(label, str(label)) for label in range(count)]


def label_array(
    rows: Sequence[tuple[Label, ...]], numbers: Mapping[Label, int], where: Callable[[int], str]
) -> NDArray[np.int64]:
    """(N,) labels or, if a row has several, (N, K); `NO_LABEL` fills the gaps."""
    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    if counts.max() > MAX_LABELS_PER_SAMPLE:
        raise DataError(
            f"{where(int(counts.argmax()))}: over the limit of {MAX_LABELS_PER_SAMPLE:,} labels"
        )
    labels = np.full((len(rows), counts.max()), NO_LABEL, np.int64)
    values = np.fromiter(map(numbers.__getitem__, chain.from_iterable(rows)), np.int64)
    labels[np.arange(labels.shape[1]) < counts[:, None]] = values
    return labels[:, 0] if labels.shape[1] == 1 else labels
