"""The Flickr8k sample, split by image, for the image-text experiments."""

import json
import os
import random
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path

from dali_pipes.sources import read_catalog

SPLITS = {"train": 600, "val": 150, "test": 250}
ENGLISH = "flickr8kenc.caption.txt"
EVERY_LANGUAGE = (ENGLISH, "flickr8kzhc.caption.txt", "translations.jsonl")


def write_splits(files: Sequence[str], out: Path) -> Path:
    """One list of the captions in `files`, with a split for each image. It is always the same."""
    if not os.environ.get("DALI_PIPES_SAMPLES"):
        raise SystemExit("Set DALI_PIPES_SAMPLES to the folder that holds flickr8k_1000.")
    folder = Path(os.environ["DALI_PIPES_SAMPLES"]) / "flickr8k_1000"
    catalog = read_catalog([folder / name for name in files], media="image")
    paths = [str(catalog.root / name) for name in catalog.names]
    names = [name for name, count in SPLITS.items() for _ in range(count)]
    random.Random(0).shuffle(names)
    images = sorted(zip(paths, catalog.captions or (), strict=True))
    rows = (
        {"path": path, "split": split, "caption": caption}
        | {"language": getattr(caption, "language", None)}
        | {"translation_id": getattr(caption, "group", None)}
        for (path, captions), split in zip(images, names, strict=True)
        for caption in captions
    )
    out.mkdir(parents=True, exist_ok=True)
    (listed := out / "captions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return listed


def spread(values: Collection[float], digits: int = 1) -> str:
    """The mean and the sample deviation over seeds."""
    mean = f"{statistics.mean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean
