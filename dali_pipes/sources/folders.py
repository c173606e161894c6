"""Folder trees: the files that they hold, and the splits and classes that their names give."""

import os
from collections.abc import Mapping
from pathlib import Path

from dali_pipes.errors import DataError
from dali_pipes.sources.cells import Label
from dali_pipes.sources.entries import Entries, is_split, split_key
from dali_pipes.sources.media import MEDIA_SUFFIXES

_NEVER_DATA = {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir"}


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """The sorted names of the visible files and folders in `folder`, with no call per file."""
    files: list[str] = []
    folders: list[str] = []
    try:
        with os.scandir(folder) as listing:
            for entry in listing:
                name = entry.name
                if name[0] == "." or name in _NEVER_DATA:
                    continue
                # Following a link costs a call, and a link called x.mp4 leads to no folder.
                follow = entry.is_symlink() and not name.lower().endswith(MEDIA_SUFFIXES)
                is_folder = os.path.isdir(entry) if follow else entry.is_dir(follow_symlinks=False)
                (folders if is_folder else files).append(name)
    except OSError as error:
        raise DataError(f"cannot list {folder}: {error.strerror}") from error
    return sorted(files), sorted(folders)


def walk(root: Path) -> list[str]:
    """Every visible file under `root` as a relative path, and every empty folder as `name/`.

    A folder's files come before its folders, each in the order of their code points. Links are
    followed, except those that lead back to a folder above.
    """
    names: list[str] = []
    real = root.resolve()
    pending = [("", frozenset(map(_identity, real.parents)))]
    while pending:
        prefix, above = pending.pop()
        if (identity := _identity(root / prefix)) in above:
            continue
        files, folders = list_folder(root / prefix)
        names += [prefix + name for name in files] if files or folders else [prefix]
        pending += [(f"{prefix}{name}/", above | {identity}) for name in reversed(folders)]
    return names


def _identity(folder: Path) -> tuple[int, int] | str:
    try:
        status = folder.stat()
    except OSError as error:
        raise DataError(f"cannot list {folder}: {error.strerror}") from error
    # Some object-store mounts give everything inode 0.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(folder)


def read_tree(
    root: Path,
    paths: list[str],
    empty: list[str],
    classes: Mapping[str, int] | None,
    split: str | None,
) -> Entries:
    """Label `paths` by their first folder, below any folders that only wrap or split the data.

    `empty` folders count as classes, so that a split which lacks one numbers the rest alike.
    """
    folders = [path.rpartition("/")[0] for path in paths]
    parts = {folder: folder.split("/") if folder else [] for folder in set(folders)}
    known = classes or {}

    def names_at(depth: int) -> set[str]:
        return {steps[depth] for steps in parts.values() if len(steps) > depth}

    def splitting(name: str) -> bool:
        return name not in known and (is_split(name) or split_key(name) == split_key(split or ""))

    depth, split_depth = 0, None
    while names := names_at(depth):
        count = sum(map(splitting, names))
        # One folder called "train" among others is a class, unless a split is asked for.
        if split_depth is None and count and (split or count > 1 or count == len(names)):
            split_depth = depth
        elif len(names) > 1 or names & known.keys() or min(map(len, parts.values())) < depth + 2:
            break
        depth += 1

    def step(folder: str, depth: int) -> str:
        return parts[folder][depth] if len(parts[folder]) > depth else ""

    entries = Entries(str(root), root, paths, lambda row: str(root / paths[row]))
    if split_depth is not None:
        split_of = {folder: step(folder, split_depth) for folder in parts}
        entries.splits = [split_of[folder] for folder in folders]
    if names:
        label_of: dict[str, tuple[Label, ...]]
        label_of = {folder: (name,) if (name := step(folder, depth)) else () for folder in parts}
        entries.labels = [label_of[folder] for folder in folders]
        parents = {tuple(steps[:depth]) for steps in parts.values() if len(steps) > depth}
        vacant = [name.split("/")[:-1] for name in empty]
        names |= {steps[-1] for steps in vacant if steps and tuple(steps[:-1]) in parents}
        entries.class_names = sorted(names)
    return entries
