"""Users' choices of which videos make an epoch, and of which share a batch."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from dali_pipes import checks
from dali_pipes.index.videos import Videos
from dali_pipes.plan import order
from dali_pipes.plan.order import Order
from dali_pipes.plan.random import Dice, key_of

Trait = Literal["resolution", "length", "frame_rate", "colour", "label"]
GroupBy = Trait | Callable[[Path], Hashable] | Sequence[Hashable]
Weights = Literal["balanced"] | Callable[[Path], float] | Sequence[float]

_COLOUR_CELL = 16  # levels of 255


def digest(*arrays: NDArray[Any] | None) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(b"" if array is None else np.ascontiguousarray(array).view(np.uint8))
    return hasher.hexdigest()[:16]


class Sampling:
    """Gives the `Order` of any epoch."""

    def __init__(
        self,
        *,
        seed: int,
        shuffle: bool,
        repeats: int,
        weights: Weights | None,
        sampler: Iterable[int] | None,
        group_by: GroupBy | None,
    ) -> None:
        self.seed = checks.whole("seed", seed, 0)
        self._shuffle = bool(checks.one_of("shuffle", shuffle, (True, False)))
        self._repeats = checks.whole("repeats", repeats)
        self._given_weights, self.sampler, self._group_by = weights, sampler, group_by
        if isinstance(group_by, str):
            checks.one_of("group_by", group_by, get_args(Trait))
        if isinstance(weights, str):
            checks.one_of("weights", weights, ["balanced"])
        if sampler is not None:
            if not hasattr(sampler, "__len__") or not hasattr(sampler, "__iter__"):
                checks.refuse("sampler", sampler, "an iterable of positions that has a length")
            if weights is not None or repeats > 1:
                checks.refuse("sampler", sampler, "None when `weights` or `repeats` is set")
        self.by_colour = isinstance(group_by, str) and group_by == "colour"
        self.grouped = group_by is not None
        self.self_sharding = hasattr(sampler, "num_replicas")
        """Whether the sampler gives this rank's part alone, as `DistributedSampler` does."""

    def bind(self, videos: Videos) -> None:
        """Work out what depends on the data. Functions of users' are not kept."""
        self._listed, self._usable = len(videos.catalog), videos.usable
        self._weights = (
            None if self._given_weights is None else _weights(self._given_weights, videos)
        )
        self._grouping = None if self._group_by is None else _grouping(self._group_by, videos)
        groups = self._group_by
        if self._grouping and not isinstance(groups, str):
            groups = digest(self._grouping(Dice(np.zeros(1, np.int64))))
        self.facts = {
            "seed": self.seed,
            "shuffle": self._shuffle,
            "repeats": self._repeats,
            "weights": None if self._weights is None else digest(self._weights),
            "sampler": None
            if self.sampler is None
            else f"{type(self.sampler).__name__} of {len(self)}",
            "group_by": groups,
        }
        self._given_weights = self._group_by = None

    def __len__(self) -> int:
        sampler: Any = self.sampler
        return len(self._usable) * self._repeats if sampler is None else len(sampler)

    def order(self, epoch: int, step: int) -> Order:
        """`step` is how many videos all ranks take at once. It matters only to `group_by`."""
        if self.sampler is not None:
            found = self._from_sampler(self.sampler, epoch)
        elif self._weights is not None:
            found = order.weighted(self._weights, self._usable, self._repeats, self.seed, epoch)
        else:
            found = order.each_once(
                self._listed, self._usable, self._repeats, self._shuffle, self.seed, epoch
            )
        if self._grouping is None:
            return found
        return order.grouped(found, self._grouping, step, self._shuffle, self.seed, epoch)

    def _from_sampler(self, sampler: Any, epoch: int) -> Order:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        # Torch's samplers draw from a generator. Every rank, and a resumed run, needs the same draw.
        own = getattr(sampler, "generator", None)
        generator = own if isinstance(own, torch.Generator) else torch.default_generator
        former = generator.get_state()
        generator.manual_seed(int(key_of("sampler", self.seed, epoch)))
        try:
            samples = np.fromiter(sampler, np.int64)
        finally:
            generator.set_state(former)
        if len(samples) != len(self):
            checks.refuse("the sampler's count", len(samples), f"its length, {len(self)}")
        for extreme in (samples.min(), samples.max()):
            checks.whole("a position from the sampler", int(extreme), 0, self._listed - 1)
        return Order(samples, np.arange(len(samples)))


def _for_each_sample(name: str, given: Any, videos: Videos) -> Any:
    listed = len(videos.catalog)
    if callable(given):
        return [given(videos.path(sample)) for sample in range(listed)]
    if isinstance(given, Mapping) or not hasattr(given, "__len__") or len(given) != listed:
        found = f"{len(given)} values" if hasattr(given, "__len__") else given
        checks.refuse(
            name, found, f"a function of the path, or one value for each of {listed} videos"
        )
    return given.tolist() if hasattr(given, "tolist") else given


def _labels(name: str, value: str, videos: Videos) -> NDArray[np.int64]:
    labels = videos.catalog.labels
    if labels is None or labels.ndim > 1:
        checks.refuse(name, value, "something else, for the videos do not have one label each")
    return labels


def _weights(given: Weights, videos: Videos) -> NDArray[np.float64]:
    if isinstance(given, str):
        _, classes, counts = np.unique(
            _labels("weights", given, videos), return_inverse=True, return_counts=True
        )
        return 1 / counts[classes]
    weights = np.array(_for_each_sample("weights", given, videos), np.float64)
    checks.number("the least of the weights", float(weights.min()))
    checks.positive("the sum of the usable videos' weights", float(weights[videos.usable].sum()))
    return weights


def _grouping(given: GroupBy, videos: Videos) -> order.Grouping:
    rows, spans = videos.rows, videos.catalog.spans
    if not isinstance(given, str):
        numbers: dict[Hashable, int] = {}
        keys = _for_each_sample("group_by", given, videos)
        return partial(
            _categories, np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        )
    if given == "label":
        return partial(
            _categories, np.unique(_labels("group_by", given, videos), return_inverse=True)[1]
        )
    if given == "resolution":  # by area first, so that the remainders of like sizes meet
        height = rows["height"].astype(np.int64)
        return partial(_cells, ((height * rows["width"] << 14) + height)[:, None])
    if given == "colour":
        return partial(_cells, np.nan_to_num(rows["colour"]) / _COLOUR_CELL)
    seconds = rows["seconds"].astype(np.float64)
    if given == "frame_rate":
        return partial(_cells, np.round(rows["frames"] / np.maximum(seconds, 1e-6))[:, None])
    if spans is not None:
        seconds = np.minimum(seconds, spans[:, 1]) - spans[:, 0]
    return partial(_cells, np.log(np.maximum(seconds, 1e-3))[:, None] / np.log(1.1))


def _categories(numbers: NDArray[np.int64], dice: Dice) -> NDArray[np.float64]:
    """Groups in a new order each epoch, so that their remainders meet other groups."""
    return dice.uniform("groups", int(numbers.max()) + 1)[0, numbers]


def _cells(values: NDArray[Any], dice: Dice) -> NDArray[np.int64]:
    """Cells of side 1, moved each epoch so that batches vary, numbered along a Z-order curve."""
    cells = np.floor(values + dice.uniform("cells", values.shape[1])).astype(np.int64)
    if values.shape[1] == 1:
        return cells[:, 0]
    keys = np.zeros(len(cells), np.int64)
    for bit in range(int(cells.max()).bit_length()):
        keys |= (cells >> bit & 1) @ (1, 2, 4) << 3 * bit
    return keys
