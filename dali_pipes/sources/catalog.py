"""What a source lists: the plain data that every reader hands to the index."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

NO_LABEL = -100
"""Stands where a label is missing. It is the value that torch's cross-entropy ignores."""


class Caption(str):
    """A caption that knows its language. It compares and hashes as its text alone."""

    __slots__ = ("group", "language", "target")
    language: str | None
    """A code such as "de"."""
    group: int | None
    """Captions of one sample that have the same group translate each other."""
    target: str | None
    """What a head should predict for this caption with its sample, as the list writes it."""

    def __new__(
        cls,
        text: str,
        language: str | None = None,
        group: int | None = None,
        target: str | None = None,
    ) -> "Caption":
        caption = super().__new__(cls, text)
        caption.language, caption.group, caption.target = language, group, target
        return caption


@dataclass(frozen=True)
class Catalog:
    """N samples, in a fixed order. Nothing here says that their files exist."""

    root: Path
    """An absolute folder."""
    names: list[str]
    """Paths relative to `root`, or absolute if outside it. A tar's member is `a.tar/key.mp4`."""
    archives: list[str] | None = None
    """The tar that holds each sample, written as `names` are; "" for a plain file."""
    extents: NDArray[np.int64] | None = None
    """(N, 2) offset and size of each sample in its tar, in bytes."""
    spans: NDArray[np.float64] | None = None
    """(N, 2) start and end in seconds from the first frame; (0, inf) is the whole video."""
    labels: NDArray[np.int64] | None = None
    """(N,) or, with several labels a sample, (N, K) padded with `NO_LABEL`."""
    classes: list[str] | None = None
    """The name of each label, where the source has names."""
    captions: list[tuple[str, ...]] | None = None
    """The captions of each sample: a `Caption` where the language is known."""

    def __len__(self) -> int:
        return len(self.names)
