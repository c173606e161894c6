"""Folder trees: the files that they hold."""

import os
from pathlib import Path

VIDEO_SUFFIXES = (
    ".avi",
    ".flv",
    ".gif",
    ".m2ts",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".mts",
    ".ogv",
    ".ts",
    ".webm",
    ".wmv",
    ".3gp",
    ".mxf",
    ".y4m",
)


def walk(root: Path) -> list[str]:
    """Every visible file under `root`, as sorted relative paths."""
    names: list[str] = []

    def visit(prefix: str, above: frozenset[tuple[int, int]]) -> None:
        status = os.stat(root / prefix)
        if (identity := (status.st_dev, status.st_ino)) in above:
            return
        with os.scandir(root / prefix) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                visit(f"{prefix}{entry.name}/", above | {identity})
            else:
                names.append(prefix + entry.name)

    visit("", frozenset())
    return names
