"""`VideoTextLoader`: clips with their captions."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from dali_pipes import checks
from dali_pipes.errors import DataError
from dali_pipes.index.videos import Videos, cache_folder
from dali_pipes.loaders.assembly import Finish
from dali_pipes.loaders.batch import PairBatch
from dali_pipes.loaders.pair import VideoPairLoader
from dali_pipes.plan.random import Dice
from dali_pipes.recipe import View
from dali_pipes.sources import Catalog, ListOptions, Source, read_catalog

Captions = Literal["random", "each", "first"]
Tokenizer = Callable[[list[str]], Any]

_CLIP = (View("clip", speed="spread"),)
_tokenizing = threading.Lock()  # Hugging Face's tokenizers fail when two threads share one


def _move(tokens: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tokens, Mapping):
        return {name: _move(each, *args, **kwargs) for name, each in tokens.items()}
    return tokens.to(*args, **kwargs) if isinstance(tokens, torch.Tensor) else tokens


@dataclass(repr=False, eq=False)
class TextBatch(PairBatch):
    """A `PairBatch` with a caption for each row."""

    pair: torch.Tensor
    """(B,) stable ids of the pairs; -1 with `captions=None`."""
    caption: list[str]
    tokens: Any
    """What the tokenizer made of `caption`. A tensor, or a mapping's tensors, are on the device."""

    def all_tensors(self) -> list[torch.Tensor]:
        inside = self.tokens.values() if isinstance(self.tokens, Mapping) else ()
        return [*super().all_tensors(), *(each for each in inside if torch.is_tensor(each))]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        moved = super().to(*args, **kwargs)
        moved.tokens = _move(moved.tokens, moved.clips.device)
        return moved


@dataclass(frozen=True)
class _Pairs:
    """The captions of a source. With `captions="each"`, the loader has a sample for every pair."""

    mode: Captions | None
    texts: list[tuple[str, ...]]
    """Of each listed file."""
    offsets: NDArray[np.int64]
    """Each listed file's first pair id, and then the number of pairs."""
    owners: NDArray[np.int64]
    """The listed file of each sample."""

    def choose(self, samples: NDArray[np.int64], dice: Dice) -> NDArray[np.int64]:
        """Which of its file's captions each sample takes."""
        owners = self.owners[samples]
        if self.mode == "each":
            return samples - np.searchsorted(self.owners, owners)
        counts = self.offsets[owners + 1] - self.offsets[owners]
        return dice.below("caption", counts * (self.mode == "random"))


class VideoTextLoader(VideoPairLoader):
    """Yields a `TextBatch`. It takes all of `VideoPairLoader`'s keywords, and these.

    Args:
        captions: "random" gives each video once an epoch, with one of its captions, and "first"
            with its first. "each" gives every pair once; `weights`, `sampler` and `group_by` then
            count pairs. None needs no captions.
        tokenizer: Called on a batch's captions on a worker thread, ahead of the step.
        views: By default one clip, spread over the whole video.
    """

    _media: ClassVar[Literal["video", "image"]] = "video"

    def __init__(
        self,
        source: Source,
        batch_size: int = 64,
        *,
        captions: Captions | None = "random",
        tokenizer: Tokenizer | None = None,
        views: Sequence[View] = _CLIP,
        **settings: Any,
    ) -> None:
        self._mode = checks.one_of("captions", captions, (*get_args(Captions), None))
        if tokenizer is not None and not (callable(tokenizer) and captions):
            checks.refuse("tokenizer", tokenizer, "a function of a list of captions, if any")
        self._tokenizer = tokenizer
        super().__init__(source, batch_size, views=views, **settings)

    @cached_property
    def captions(self) -> list[tuple[str, ...]]:
        """The captions of each of `paths`."""
        return [self._pairs.texts[owner] for owner in self._pairs.owners[self._listed].tolist()]

    @cached_property
    def pair_ids(self) -> list[range]:
        """The ids of each of `captions`. They count the source as listed, whatever is skipped."""
        offsets, owners = self._pairs.offsets, self._pairs.owners[self._listed]
        return list(map(range, offsets[owners].tolist(), offsets[owners + 1].tolist()))

    @property
    def pair_count(self) -> int:
        """All ids are below this."""
        return int(self._pairs.offsets[-1])

    @cached_property
    def _listed(self) -> NDArray[np.int64]:
        """The first sample of each usable file, so that `paths` has each once."""
        usable = self._videos.usable
        return usable[np.diff(self._pairs.owners[usable], prepend=-1) > 0]

    def _open(
        self, source: Source, options: ListOptions, folder: Path | None, **how: Any
    ) -> Videos:
        catalog = read_catalog(source, media=self._media, cache=folder or cache_folder(), **options)
        texts = catalog.captions or [()] * len(catalog)
        counts = np.fromiter(map(len, texts), np.int64, len(texts))
        if self._mode and not counts.any():
            raise DataError(
                f"no captions were found for the files in {catalog.root}; name their column with "
                "columns=, or pass captions=None"
            )
        owners = np.arange(len(catalog))
        if self._mode == "each":
            owners = owners.repeat(np.maximum(counts, 1))
            catalog = _taken(catalog, owners)
        self._pairs = _Pairs(self._mode, texts, np.r_[0, counts.cumsum()], owners)
        silent = np.flatnonzero(counts[owners] == 0).tolist() if self._mode else []
        excluded, images = dict.fromkeys(silent, "it has no caption"), self._media == "image"
        return Videos(catalog, folder, images=images, excluded=excluded, **how)

    def _finish(self) -> Finish:
        pairs, tokenizer = self._pairs, self._tokenizer
        usable, firsts = self._videos.usable, self._listed
        positions = (
            np.searchsorted(firsts, usable, "right") - 1
        )  # in `paths`, of each usable sample
        positions = np.append(positions, -1)  # for the donor of a view with no noise

        def finish(batch: PairBatch, samples: NDArray[np.int64], dice: Dice) -> TextBatch:
            device, owners = batch.clips.device, pairs.owners[samples]
            ids, texts, tokens = np.full(len(samples), -1), [""] * len(samples), None
            if pairs.mode:
                choices = pairs.choose(samples, dice)
                ids = pairs.offsets[owners] + choices
                texts = [
                    pairs.texts[owner][choice]
                    for owner, choice in zip(owners, choices, strict=True)
                ]
            if tokenizer:
                with _tokenizing:
                    tokens = _move(tokenizer(list(texts)), device)
            values = {each.name: getattr(batch, each.name) for each in fields(batch)}
            for name in ("video", "donor_video") if len(firsts) < len(usable) else ():
                values[name] = torch.from_numpy(positions[values[name].cpu().numpy()]).to(device)
            return TextBatch(
                **values, pair=torch.from_numpy(ids).to(device), caption=texts, tokens=tokens
            )

        return finish

    @cached_property
    def _data_facts(self) -> dict[str, Any]:
        own = {"captions": self._mode, "the number of captions": self.pair_count}
        return super()._data_facts | own


def _taken(catalog: Catalog, samples: NDArray[np.int64]) -> Catalog:
    columns: dict[str, Any] = {"captions": None}
    for name in ("names", "archives"):
        if (values := getattr(catalog, name)) is not None:
            columns[name] = [values[sample] for sample in samples.tolist()]
    for name in ("extents", "spans", "labels"):
        if (values := getattr(catalog, name)) is not None:
            columns[name] = values[samples]
    return replace(catalog, **columns)
