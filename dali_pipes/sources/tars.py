"""WebDataset shards, listed so that their members can be read in place by offset."""

import contextlib
import gzip
import hashlib
import json
import os
import posixpath
import tarfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dali_pipes.atomic import replacing
from dali_pipes.errors import DataError
from dali_pipes.sources.cells import parse_captions, parse_column, parse_labels
from dali_pipes.sources.entries import Entries
from dali_pipes.sources.languages import language_code, tagged
from dali_pipes.sources.roles import Roles

LISTING_VERSION = 2
MAX_SIDECAR_BYTES = 16 << 20

Listing = list[list[Any]]
"""For each sample: its member's name, offset and size, and its label, caption and language."""


def read_tars(
    base: Path, paths: list[str], suffixes: tuple[str, ...], roles: Roles, cache: Path | None
) -> Entries:
    """One row for each member that ends in one of `suffixes`, in the order of the shards."""
    fields: dict[str, list[str]]
    fields = {
        role: list(roles.named[role])
        for role in ("label", "caption", "language")
        if role in roles.named
    }
    # Threads overlap the waits of a network file system.
    pool = ThreadPoolExecutor(8)
    try:
        listings = list(pool.map(lambda p: _listing(base / p, suffixes, fields, cache), paths))
    finally:
        pool.shutdown(cancel_futures=True)
    shards = [path for path, listing in zip(paths, listings, strict=True) for _ in listing]
    members: list[Any] = []
    labels: list[Any] = []
    captions: list[Any] = []
    languages: list[str | None] = []
    for listing in listings:
        members += (tuple(row[:3]) for row in listing)
        labels += (row[3] for row in listing)
        captions += (row[4] for row in listing)
        languages += (row[5] for row in listing)
        listing.clear()  # Otherwise every sample is held twice.

    def where(row: int) -> str:
        return f"{base / shards[row]}, member {members[row][0]}"

    origin = str(base / paths[0]) + (" and the other shards" if len(paths) > 1 else "")
    labels = parse_column(labels, parse_labels, where)
    captions = list(map(tagged, parse_column(captions, parse_captions, where), languages))
    for role, values in (("label", labels), ("caption", captions)):
        if fields.get(role) and not any(values):
            raise DataError(
                f"no .json member of {origin} has the {role} {fields[role]} of columns="
            )
    return Entries(
        origin, base, shards, where, labels, captions if any(captions) else None, members=members
    )


def _listing(
    path: Path, suffixes: tuple[str, ...], fields: dict[str, list[str]], cache: Path | None
) -> Listing:
    """The stored listing of a tar if it still holds, and otherwise a new one."""
    try:
        status = path.stat()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    if cache is None:
        return _scan(path, suffixes, fields)
    # Tars are padded to 10 KiB and copies may keep their times, so the inode's time counts too.
    stamp = [LISTING_VERSION, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    key = hashlib.sha256(json.dumps([str(path), suffixes, fields]).encode()).hexdigest()[:32]
    stored = cache / f"tar-{key}.json.gz"  # gzip brings a checksum.
    with contextlib.suppress(OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):
        content = json.loads(gzip.decompress(stored.read_bytes()))
        if content["stamp"] == stamp:
            return content["samples"]
    listing = _scan(path, suffixes, fields)
    with contextlib.suppress(OSError):  # A full or read-only cache costs only time.
        cache.mkdir(parents=True, exist_ok=True)
        with replacing(stored) as file:
            text = json.dumps({"stamp": stamp, "samples": listing})
            file.write(gzip.compress(text.encode(), compresslevel=1))
    return listing


def _scan(path: Path, suffixes: tuple[str, ...], fields: dict[str, list[str]]) -> Listing:
    try:
        with open(path, "rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            # Of two members with one name the later counts, as when a tar is unpacked.
            members = {posixpath.normpath(m.name).lstrip("/"): m for m in tar if not m.isdir()}
            # tarfile stops without a word at a damaged or missing header.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no header or end mark at byte {tar.offset:,}")
            while block := file.read(1 << 20):
                if block.strip(b"\0"):
                    raise tarfile.ReadError(f"data after the end mark at byte {tar.offset:,}")

            def extent(member: tarfile.TarInfo) -> tuple[int, int]:
                if member.islnk():
                    member = members.get(posixpath.normpath(member.linkname), member)
                # Links out of the tar and sparse members have no bytes to read in place.
                whole = member.isreg() and not member.issparse()
                return member.offset_data, member.size if whole else 0

            sidecars = {_split_suffix(name): name for name in members}

            def sidecar(name: str, suffix: str) -> str | None:
                folder, slash, own = name.rpartition("/")
                # WebDataset's key ends at the first dot; other tools' ends at the last.
                for key in (_split_suffix(name)[0], folder + slash + own.partition(".")[0]):
                    if found := sidecars.get((key, suffix)):
                        offset, size = extent(members[found])
                        if size > MAX_SIDECAR_BYTES:
                            raise ValueError(f"its .{suffix} is over the limit of 16 MiB")
                        return os.pread(file.fileno(), size, offset).decode("utf-8-sig")
                return None

            listing = []
            for name, member in members.items():
                if name.lower().endswith(suffixes) and not posixpath.basename(name).startswith("."):
                    try:
                        texts = [sidecar(name, suffix) for suffix in ("cls", "txt", "json")]
                        listing.append([name, *extent(member), *_describe(texts, fields)])
                    except (ValueError, RecursionError) as error:
                        raise DataError(
                            f"{path}: cannot read the text that goes with {name!r}: {error}"
                        ) from error
            return listing
    except tarfile.TarError as error:
        raise DataError(
            f"{path} is cut short, damaged or compressed ({error}); shards must be plain tars"
        ) from error
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def _split_suffix(name: str) -> tuple[str, str]:
    stem, _, suffix = name.rpartition(".")
    return stem, suffix.lower()


def _describe(texts: list[str | None], fields: dict[str, list[str]]) -> list[Any]:
    """A sample's label, caption and language, from the text of its `.cls`, `.txt` and `.json`."""
    label, caption, document = (text and text.strip() for text in texts)
    record = json.loads(document) if document else {}
    if not isinstance(record, dict):
        record = {}
    found: dict[str, Any] = {
        "label": label or record.get("label", record.get("labels")),
        "caption": record.get("captions") or caption or record.get("caption"),
        "language": [record.get(name) for name in ("language", "lang", "LANGUAGE")],
    }
    found |= {role: [record.get(name) for name in names] for role, names in fields.items()}
    language = next((name for name in found["language"] if isinstance(name, str)), "")
    return [found["label"], found["caption"], language_code(language)]
