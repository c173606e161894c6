"""Where prepared files go, and the metadata beside them."""

import json
import os
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dali_pipes.atomic import replacing
from dali_pipes.errors import DataError
from dali_pipes.index.videos import keys_of
from dali_pipes.sources import NO_LABEL, Catalog


def check_apart(catalog: Catalog, folder: Path) -> None:
    """Nothing may be written where the source's videos are, whatever links lead there."""
    real = folder.resolve()
    parents = {os.path.dirname(name) for name in catalog.names}
    for held in {catalog.root.resolve(), *((catalog.root / each).resolve() for each in parents)}:
        if real.is_relative_to(held) or held.is_relative_to(real):
            raise DataError(
                f"the destination {folder} overlaps the source {held}; choose one apart"
            )


def prepared_names(catalog: Catalog) -> list[str]:
    """The same relative paths as MP4s. Names that would then collide keep their old suffix too."""

    def inside(name: str) -> PurePosixPath:
        *folders, file = (part for part in PurePosixPath(name).parts if part not in ("/", ".."))
        return PurePosixPath(*(each.removesuffix(".tar") for each in folders), file)

    names = {name: str(inside(name).with_suffix(".mp4")) for name in catalog.names}
    uses = Counter(each.casefold() for each in names.values())
    for (name, new), key in zip(names.items(), keys_of(list(names)).tolist(), strict=True):
        if uses[new.casefold()] > 1:
            names[name] = f"{inside(name)}.{key:016x}.mp4"
    return [names[name] for name in catalog.names]


def write_metadata(catalog: Catalog, names: list[str], folder: Path) -> None:
    """List every sample, as a Hugging Face folder does. Broken ones stay listed, so ids hold."""
    with replacing(folder / "metadata.jsonl") as file:
        for sample, name in enumerate(names):
            row: dict[str, Any] = {"file_name": name}
            if catalog.labels is not None:
                labels = [
                    each
                    for each in np.atleast_1d(catalog.labels[sample]).tolist()
                    if each != NO_LABEL
                ]
                row["label"] = labels if catalog.labels.ndim > 1 else next(iter(labels), None)
            if catalog.captions is not None:
                row["caption"] = catalog.captions[sample]
            if catalog.spans is not None:
                start, end = catalog.spans[sample].tolist()
                row |= {"start": start, "end": end if np.isfinite(end) else None}
            file.write(json.dumps(row).encode() + b"\n")
    if catalog.classes:
        with replacing(folder / "classes.json") as file:
            file.write(json.dumps(catalog.classes).encode())
