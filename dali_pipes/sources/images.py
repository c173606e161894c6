"""The caption files of well-known image data sets, and the folder that their images lie in."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dali_pipes.errors import DataError
from dali_pipes.sources.cells import parse_captions
from dali_pipes.sources.columns import to_entries
from dali_pipes.sources.datasets import Reading, captions_by_id
from dali_pipes.sources.entries import Entries, split_in, split_key
from dali_pipes.sources.folders import list_folder
from dali_pipes.sources.languages import file_language, in_languages, tagged
from dali_pipes.sources.media import IMAGE_SUFFIXES, TOKEN, is_media
from dali_pipes.sources.roles import Roles
from dali_pipes.sources.tables import Table, from_records, numbered_lines, open_text
from dali_pipes.sources.text import read_text

PROBES = 20
"""How many of a list's images are looked for to learn their folder."""

_ALIGNED = re.compile(r"(.+?)(?:\.lc\.norm\.tok)?(\.\d+)?\.([a-z]{2})(?:\.gz)?", re.I)
_IMAGE_LIST = re.compile(r"(.+?)(?:[._]images)?(?:\.txt)?", re.I)


def annotated(document: Any, reading: Reading) -> Entries | None:
    """COCO's `images` and `annotations`, or Karpathy's `images` with `sentences`; else None."""
    if not (isinstance(document, dict) and isinstance(document.get("images"), list)):
        return None
    origin = str(reading.path)
    images = from_records(origin, enumerate(document["images"], 1), "image")
    if isinstance(document.get("annotations"), list) and (ids := images.get("id")):
        entries = reading.entries(images, caption=())
        notes = from_records(origin, enumerate(document["annotations"], 1), "annotation")
        entries.captions = captions_by_id(ids, notes, "image_id")
        return entries
    if not (sentences := images.get("sentences")) or not images.get("filename"):
        return None
    for row, items in enumerate(sentences):
        if isinstance(items, list):
            sentences[row] = [x.get("raw", x) if isinstance(x, dict) else x for x in items]
    entries = reading.entries(images, path=("filename",), caption=("sentences",))
    if folders := images.get("filepath"):
        pairs = zip(folders, entries.paths, strict=True)
        entries.paths = [os.path.join(str(folder or ""), name) for folder, name in pairs]
    # What is left of COCO's validation images is trained on by everyone who uses these splits.
    entries.splits = entries.splits and [
        "train" if name.casefold() == "restval" else name for name in entries.splits
    ]
    return entries


def token_column(table: Table) -> int | None:
    """The column whose cells are like Flickr's `name.jpg#0`, if any."""
    firsts = (column[0] if column else None for column in table.columns)
    return next((i for i, x in enumerate(firsts) if is_media(x) and TOKEN.search(str(x))), None)


def flickr_tokens(table: Table, reading: Reading) -> Entries:
    """`name.jpg#0` and a caption. Flickr8k-CN's `name.jpg#zhc#0` also gives the language."""
    roles, place = reading.roles, token_column(table) or 0
    if len(table.columns) > 1 and not (table.header or roles.order):
        roles = Roles(("caption", "path") if place else ("path", "caption"))
    names = [str(name or "") for name in table.columns[place]]
    tokens = list(map(TOKEN.search, names))
    table.columns[place] = [TOKEN.sub("", name) for name in names]
    entries = to_entries(table, reading.base, roles)
    if entries.captions:
        tags = [token and token[1] for token in tokens]
        languages = {tag: tag and file_language(tag[:2]) for tag in set(tags)}
        entries.captions = list(map(tagged, entries.captions, map(languages.get, tags)))
    return entries


def flickr_comments(table: Table, reading: Reading) -> Entries:
    """`image_name| comment_number| comment`. One row of the usual copy lacks its second bar."""
    numbers, comments = table.get("comment_number") or [], table.get("comment") or []
    for row, (number, comment) in enumerate(zip(numbers, comments, strict=True)):
        if not comment:
            comments[row] = str(number or "").strip().partition(" ")[2]
    return reading.entries(table, caption=("comment",))


def is_aligned(name: str) -> bool:
    """Whether a file is named as Multi30K's are: `train.de`, `train.3.de.gz`."""
    return bool((match := _ALIGNED.fullmatch(name)) and file_language(match[3]))


def multi30k(readings: Sequence[Reading]) -> tuple[list[Entries], list[Reading]]:
    """The entries of the line-aligned files among `readings`, and the readings that are not such.

    Files in a language find their list of images among the others, or near themselves. A list in
    `image_splits` that is given without any finds all of them in `raw`.
    """
    texts = [reading for reading in readings if is_aligned(reading.path.name)]
    others = [reading for reading in readings if not is_aligned(reading.path.name)]
    for reading in others if not texts else ():
        raw = reading.path.parent.parent / "raw"
        if reading.path.parent.name == "image_splits" and raw.is_dir():
            names = filter(is_aligned, list_folder(raw)[0])
            # A file that was unpacked beside its archive counts once.
            own = {n.removesuffix(".gz"): n for n in names if _stem(n) == _stem(reading.path.name)}
            texts += [replace(reading, path=raw / name) for name in own.values()]
    sets: dict[Path, list[Reading]] = {}
    for text in texts:
        sets.setdefault(_image_list(text.path, [other.path for other in others]), []).append(text)
    parts = [_aligned(replace(files[0], path=images), files) for images, files in sets.items()]
    return parts, [other for other in others if other.path not in sets]


def _stem(name: str) -> str:
    match = (_ALIGNED if is_aligned(name) else _IMAGE_LIST).fullmatch(name)
    return match[1].casefold() if match else name


def _image_list(text: Path, given: list[Path]) -> Path:
    folders = [f for f in (text.parent, text.parent.parent / "image_splits") if f.is_dir()]
    near = [folder / name for folder in folders for name in list_folder(folder)[0]]
    stem = _stem(text.name)
    named = [p for p in near + given if not is_aligned(p.name) and _stem(p.name) == stem]
    if found := [p for p in named if p in given] or named or given[: len(given) == 1]:
        return found[0]
    raise DataError(
        f"{text} has a caption on each line, but nothing says of which images; put {stem}.txt, "
        "with an image's name on each line, beside it or in ../image_splits"
    )


def _aligned(images: Reading, files: list[Reading]) -> Entries:
    table = read_text(images.path, Roles(("path",)), images.encoding)
    entries = flickr_tokens(table, replace(images, roles=Roles(("path",))))
    count, columns = len(entries.paths), []
    for text in files:
        with open_text(text.path, text.encoding) as file:
            lines = [parse_captions(line) for _, line in numbered_lines(file)]
        if len(lines) < count or any(lines[count:]):
            raise DataError(
                f"{text.path} has {len(lines):,} lines, but {images.path} lists {count:,} images; "
                "they are joined by position, so the numbers must be equal"
            )
        columns.append(lines[:count])
    names = [match for text in files if (match := _ALIGNED.fullmatch(text.path.name))]
    languages = [file_language(name[3]) for name in names]
    # Numbered files are descriptions that were written apart, in each language.
    translated = not any(name[2] for name in names)
    entries.captions = [in_languages(r, languages, translated) for r in zip(*columns, strict=True)]
    entries.splits = [split_in(images.path.name)] * count
    return with_image_folder(entries, images)


def with_image_folder(entries: Entries, reading: Reading) -> Entries:
    """Find the folder that a list's paths start from, which caption files seldom say."""
    probes = entries.paths[:: len(entries.paths) // PROBES + 1]
    if not (probes and probes[0].lower().endswith(IMAGE_SUFFIXES)) or os.path.isabs(probes[0]):
        return entries
    split = split_key(split_in(reading.path.name))
    for nearness, folders in enumerate(_near(reading)):
        found = {f.resolve(): f for f in folders if any(os.path.lexists(f / p) for p in probes)}
        holders = list(found.values())
        if nearness > 1 and split:  # Splits may name their images alike.
            holders = [f for f in holders if split_key(split_in(f.name)) in ("", split)]
        named = [f for f in holders if f.name in reading.path.stem]
        if len(holders) == 1 or len(named) == 1:
            return replace(entries, base=(named or holders)[0])
        if holders:
            raise DataError(
                f"the images of {reading.path} may be those in {holders[0]} or in {holders[1]}; "
                "pass the folder as root="
            )
    return entries


def _near(reading: Reading) -> Iterator[list[Path]]:
    """Folders that may hold a list's images, the likeliest first."""

    def inside(folders: list[Path]) -> list[Path]:
        readable = [folder for folder in folders if os.access(folder, os.R_OK)]
        return [folder / name for folder in readable for name in list_folder(folder)[1]]

    yield [reading.base]
    yield [reading.path.parent]
    tops = [reading.base]
    if reading.base.name.lower() in ("annotations", "captions", "flickr8k_text"):
        tops.append(reading.base.parent)
        yield tops[1:]
    yield (folders := inside(tops))
    yield inside([folder for folder in folders if "image" in folder.name.lower()])
    yield [Path.cwd()]  # as open_clip reads them
