"""From the ids in an annotation file to paths, learning the layout from a few listings."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from dali_pipes.sources.entries import split_key
from dali_pipes.sources.folders import list_folder
from dali_pipes.sources.media import MEDIA_SUFFIXES, VIDEO_SUFFIXES
from dali_pipes.sources.roles import fold

_MEDIA_FOLDERS = {
    *("videos", "video", "all", "clips", "trainvalvideo", "testvideo", "msrvttvideos"),
    *("youtubeclips", "20bnsomethingsomethingv2"),
}
"""Where data sets unpack their videos, as `fold` writes the names."""


def locate(
    base: Path,
    ids: Sequence[str],
    groups: Sequence[str] | None = None,
    splits: Sequence[str] | None = None,
    suffix: str = ".mp4",
    shorten: Callable[[str], str] | None = None,
) -> list[str]:
    """The path of each id under `base`; where no file is seen, the path that it would have.

    Files may lie in `base`, in a folder such as `videos`, or in one named after their split, and
    in any of those either directly or in a folder for their group (a class, a page).
    `shorten` gives another name that an id's file may go by.
    """
    places = _places(base, "", {split_key(split) for split in set(splits or ())})
    paths = [""] * len(ids)
    for split in dict.fromkeys(splits or [""]):
        rows = [i for i, own in enumerate(splits) if own == split] if splits else range(len(ids))
        # A split's own folder comes first, and another split's is never used.
        own = [place for place in places if place[1] == split_key(split)]
        usable = [(p[0], p[2], p[3]) for p in own + [p for p in places if not p[1]]]
        folder_of: dict[str, str] = {}
        if groups:
            wanted = dict.fromkeys(groups[row] for row in rows)
            for prefix, _, folders in usable:
                spelled = {fold(name): name for name in folders} | {name: name for name in folders}
                found = {g: spelled.get(g) or spelled.get(fold(g)) for g in wanted}
                if any(found.values()):
                    folder_of = {g: f"{prefix}{found[g] or g}/" if g else prefix for g in wanted}
                    listings = (
                        (folder_of[g], list_folder(base / folder_of[g])[0], folders)
                        for g in wanted
                        if found[g]
                    )
                    usable = [next((item for item in listings if item[1]), (prefix, [], []))]
                    break
        seen: dict[str, tuple[str, str]] = {}
        for prefix, files, _ in reversed(usable):
            _note_files(seen, prefix, files)
        short = shorten and not any(ids[row] in seen for row in rows)
        short = short and shorten and any(shorten(ids[row]) in seen for row in rows)
        stems = (shorten(ids[row]) if short and shorten else ids[row] for row in rows)
        kinds = Counter(kind for kind in seen.values() if kind[1])
        usual = kinds.most_common(1)[0][0] if kinds else ("", suffix)
        for row, stem in zip(rows, stems, strict=True):
            prefix, ending = seen.get(stem, usual)
            if folder_of and groups:
                prefix = folder_of[groups[row]]
            paths[row] = prefix + stem + ending
    return paths


def _places(
    base: Path, prefix: str, splits: set[str], split: str = ""
) -> list[tuple[str, str, list[str], list[str]]]:
    """The prefix, split, files and folders of each folder that may hold the media."""
    files, folders = list_folder(base / prefix)
    places = [(prefix, split, files, folders)]
    for name in folders if prefix.count("/") < 2 else ():
        if fold(name) in _MEDIA_FOLDERS:
            places += _places(base, f"{prefix}{name}/", splits, split)
        elif not split and split_key(name) in splits:
            places += _places(base, f"{prefix}{name}/", splits, split_key(name))
    return places


def _note_files(seen: dict[str, tuple[str, str]], prefix: str, files: list[str]) -> None:
    """Record the folder and suffix of each stem. A video wins over its thumbnail."""
    kinds: dict[str, tuple[str, str]] = {}
    for name in files:
        stem, dot, ending = name.rpartition(".")
        stem, ending = (stem, dot + ending) if dot else (name, "")
        lower = ending.lower()
        if lower in VIDEO_SUFFIXES or (stem not in seen and lower in ("", *MEDIA_SUFFIXES)):
            seen[stem] = kinds.setdefault(ending, (prefix, ending))


def are_ids(paths: Sequence[str]) -> bool:
    """Whether a list names its files without their suffixes."""
    return not any(os.path.isabs(p) or p.lower().endswith(MEDIA_SUFFIXES) for p in paths) and any(
        not 1 < len(os.path.splitext(path)[1]) < 7 for path in paths
    )
