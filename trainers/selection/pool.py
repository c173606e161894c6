"""The samples that pairs are drawn from, and the drawing."""

import hashlib
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dali_pipes.errors import DataError
from dali_pipes.trainers.arrays import Arrays
from dali_pipes.trainers.retrieval.settings import RetrievalSettings, is_arrays
from dali_pipes.trainers.selection.settings import SelectionSettings

_NOT_FEATURES = {"pairs", "spans", "labels"}


@dataclass
class Pool:
    """N samples, each with p ≥ 2 modalities."""

    origin: Path
    features: dict[str, Tensor]
    """(N, D) of each modality, by name."""
    shown: dict[str, list[str]]
    """What tells a person which sample is which, such as "path" and "caption"."""
    names: dict[str, list[str]]
    """What the program knows a sample by. It stays the same when the data moves."""
    pairs: Tensor | None = None
    """(n, 2) the only pairs to choose from, if the user listed them."""

    def __len__(self) -> int:
        return len(next(iter(self.features.values())))

    @property
    def widths(self) -> dict[str, int]:
        """D of each modality."""
        return {name: values.shape[1] for name, values in self.features.items()}

    @cached_property
    def keys(self) -> list[str]:
        """A name for each sample that a spreadsheet leaves alone and that outlives reordering."""
        seen: Counter[tuple[str, ...]] = Counter()
        keys = []
        for cells in zip(*self.names.values(), strict=True):
            seen[cells] += 1
            keys.append("s" + hashlib.sha256(ascii((cells, seen[cells])).encode()).hexdigest()[:16])
        return keys


def read_pool(source: Path, settings: SelectionSettings, device: torch.device) -> Pool:
    """An .npz file with an array for each modality, or captioned videos: a sample for each pair."""
    if is_arrays(source) and "text_features" not in (arrays := Arrays(source)).arrays:
        pool = _of_arrays(arrays)
    else:
        pool = _of_pairs(source, settings, device)
    if len(pool) < 2:
        raise DataError(f"{source} has {len(pool)} samples; a pair takes 2")
    return pool


def _of_arrays(arrays: Arrays) -> Pool:
    names = [k for k, v in arrays.arrays.items() if v.ndim > 1 and k not in _NOT_FEATURES]
    features = {name: arrays.features(name) for name in sorted(names)}
    shapes = {name: tuple(values.shape) for name, values in features.items()}
    if len(features) < 2 or len({shape[0] for shape in shapes.values()}) != 1:
        raise DataError(
            f"{arrays.path} must have two or more arrays (samples, D), one for each modality, "
            f"with the same number of rows; got {shapes}"
        )
    count = len(features[names[0]])
    given = {name: arrays.strings(f"{name}s", count) for name in ("id", "path", "caption")}
    shown = {name: cells for name, cells in given.items() if cells}
    shown = shown or {"row": list(map(str, range(count)))}
    pool = Pool(arrays.path, features, shown, {"id": shown["id"]} if "id" in shown else shown)
    if "pairs" in arrays.arrays:
        pool.pairs = arrays.positions("pairs", (arrays.arrays["pairs"].size // 2, 2), count)
    return pool


def _of_pairs(source: Path, settings: SelectionSettings, device: torch.device) -> Pool:
    # The decoders take time and memory to load, which a pool of arrays can do without.
    from dali_pipes.trainers.retrieval.data import read_pairs
    from dali_pipes.trainers.retrieval.model import Encoders

    shared = {"video_encoder", "text_encoder", "frames", "precision", "threads", "index"}
    retrieval = RetrievalSettings.parse(settings.model_dump(include=shared) | {"data": source})
    options = settings.model_dump(include={"root", "split", "columns"})
    pairs = read_pairs(source, Encoders(retrieval, device), options)
    kept = pairs.readable[pairs.owner]
    owner, text = pairs.owner[kept], pairs.text[kept]
    shown = {
        "path": [pairs.paths[video] for video in owner.tolist()],
        "caption": [pairs.texts[row] for row in text.tolist()],
    }
    if pairs.spans is not None:
        shown["seconds"] = [f"{start:g} to {end:g}" for start, end in pairs.spans[owner].tolist()]
    features = {"text": pairs.features["text"][text], "video": pairs.features["video"][owner]}
    paths = (path.removeprefix(pairs.root) for path in shown["path"])
    return Pool(pairs.origin, features, shown, shown | {"path": list(paths)})


def candidates(
    samples: int, count: int, known: Tensor, rng: np.random.Generator, among: Tensor | None = None
) -> Tensor:
    """(n, 2) up to `count` random pairs: none twice or mirrored, of one sample, or in `known`.

    Args:
        samples: N.
        known: (k, 2) the pairs to leave out.
        among: (m, 2) the pairs to draw from. By default, all.
    """
    taken = _codes(known.numpy(), samples)
    if among is None and math.comb(samples, 2) > 2 * (count + len(taken)):
        codes = np.zeros(0, np.int64)
        while (missing := count - len(codes)) > 0:
            drawn = _codes(rng.integers(samples, size=(missing + missing // 4 + 16, 2)), samples)
            codes = _distinct(np.r_[codes, drawn[~np.isin(drawn, taken)]])
    else:
        every = np.stack(np.triu_indices(samples, 1), 1) if among is None else among.numpy()
        codes = _distinct(_codes(every, samples))
        codes = codes[~np.isin(codes, taken)]
    return torch.from_numpy(np.stack(np.divmod(rng.permutation(codes)[:count], samples), 1))


def _codes(pairs: NDArray[np.int64], samples: int) -> NDArray[np.int64]:
    """One number for a pair and its mirror image, leaving out the pairs of a sample and itself."""
    low, high = np.minimum(*pairs.T), np.maximum(*pairs.T)
    return (low * samples + high)[low != high]


def _distinct(codes: NDArray[np.int64]) -> NDArray[np.int64]:
    codes = np.sort(codes)  # several times quicker than the hashing of `np.unique`
    return codes[np.diff(codes, prepend=-1) > 0]
