"""Writing CSV files that a spreadsheet opens as they are."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from dali_pipes.atomic import replacing


def as_text(cell: str) -> str:
    """A cell that no spreadsheet takes for a formula: such a one gets an apostrophe in front."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Replace `path`. Strings stay text, and the byte-order mark tells Excel that it is UTF-8."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(as_text, header))
        writer.writerows([as_text(c) if isinstance(c, str) else c for c in row] for row in rows)
        text.detach()
