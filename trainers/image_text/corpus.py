"""Images with their captions, as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from dali_pipes.trainers.pretrained import texts_digest
from dali_pipes.trainers.rows import RowLoader
from dali_pipes.trainers.settings import TrainSettings

UNKNOWN = "und"
"""The language of a caption that states none."""


def language_of(caption: str) -> str:
    """A code such as "de", or `UNKNOWN`."""
    return getattr(caption, "language", None) or UNKNOWN


@dataclass(frozen=True)
class Corpus:
    """N images and their M captions."""

    paths: Sequence[Path]
    captions: Sequence[tuple[str, ...]]
    features: Tensor
    """(N, F) from the image encoder, on the CPU; (N, 0) where it is run at every step."""
    labels: Sequence[str | None] = ()
    """Each image's class or number, if the source has one label an image."""
    skipped: Sequence[Path] = ()

    @cached_property
    def texts(self) -> list[str]:
        """The M captions, image by image."""
        return list(chain.from_iterable(self.captions))

    @cached_property
    def counts(self) -> Tensor:
        """(N,) captions of each image."""
        return torch.tensor(list(map(len, self.captions)), dtype=torch.int64)

    @cached_property
    def firsts(self) -> Tensor:
        """(N,) where each image's captions start in `texts`."""
        return self.counts.cumsum(0) - self.counts

    @cached_property
    def owner(self) -> Tensor:
        """(M,) the image of each of `texts`."""
        return torch.repeat_interleave(self.counts)

    @cached_property
    def text_ids(self) -> Tensor:
        """(M,) equal for captions that differ at most in case and spacing."""
        ids: dict[str, int] = {}
        keys = ("".join(text.casefold().split()) for text in self.texts)
        return torch.tensor([ids.setdefault(key, len(ids)) for key in keys], dtype=torch.int64)

    @cached_property
    def languages(self) -> dict[str, Tensor]:
        """The positions in `texts` of each language's captions."""
        rows: dict[str, list[int]] = {}
        for row, text in enumerate(self.texts):
            rows.setdefault(language_of(text), []).append(row)
        return {language: torch.tensor(rows[language]) for language in sorted(rows)}

    def texts_at(self, rows: Tensor) -> list[str]:
        """Some of `texts`."""
        return [self.texts[row] for row in rows.tolist()]

    def rows(self, images: Tensor, settings: TrainSettings) -> RowLoader:
        """Batches whose "image" is some of `images`, on the CPU. Other data will not resume."""
        digest = texts_digest([*(path.name for path in self.paths), *self.texts])
        columns = {"image": images, "data": torch.full_like(images, int(digest[:15], 16))}
        return RowLoader(columns, batch_size=settings.batch_size, seed=settings.seed)
