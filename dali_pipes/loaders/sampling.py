"""Users' choices of which videos make an epoch, and of which share a batch."""

import hashlib
import operator
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from dali_pipes import checks
from dali_pipes.index.videos import Videos
from dali_pipes.plan import order
from dali_pipes.plan.order import Order
from dali_pipes.plan.random import Dice, key_of

Trait = Literal["resolution", "length", "frame_rate", "colour", "label"]
GroupBy = Trait | Callable[[Path], Hashable] | Sequence[Hashable]
Weights = Literal["balanced"] | Callable[[Path], float] | Sequence[float]

_COLOUR_CELL = 16  # levels of 255
_LENGTH_CELL = 1.1  # the ratio of the longest to the shortest


def digest(*arrays: NDArray[Any] | None) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(b"" if array is None else np.ascontiguousarray(array).data)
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
        self._sampler_epoch = 0

    def bind(self, videos: Videos) -> None:
        """Work out what depends on the data. Users' functions are not kept, so this pickles."""
        self._listed, self._usable = len(videos.catalog), videos.usable
        weights, groups = self._given_weights, self._group_by
        self._weights = None if weights is None else _weights(weights, videos)
        self._grouping = None if groups is None else _grouping(groups, videos)
        if self._weights is not None and not isinstance(weights, str):
            weights = digest(self._weights)  # type: ignore[assignment]
        if self._grouping and not isinstance(groups, str):
            groups = digest(self._grouping(Dice(np.zeros(1, np.int64))))
        sampler = None if self.sampler is None else f"{type(self.sampler).__name__} of {len(self)}"
        self.facts = self.settings | {"weights": weights, "sampler": sampler, "group_by": groups}
        """What decides the order, in JSON's types."""
        if self.self_sharding:
            self.facts["the sampler's num_replicas"] = int(cast(Any, self.sampler).num_replicas)
        self._given_weights = self._group_by = None

    @property
    def settings(self) -> dict[str, Any]:
        """The part of `facts` that is known before `bind`."""
        return {"seed": self.seed, "shuffle": self._shuffle, "repeats": self._repeats}

    def __len__(self) -> int:
        sampler: Any = self.sampler
        return len(self._usable) * self._repeats if sampler is None else len(sampler)

    def epoch_asked_of_sampler(self) -> int | None:
        """The epoch, if the user has called their own sampler's `set_epoch` since we last did."""
        epoch = getattr(self.sampler, "epoch", None) if hasattr(self.sampler, "set_epoch") else None
        if not isinstance(epoch, int) or epoch == self._sampler_epoch:
            return None
        self._sampler_epoch = epoch
        return epoch

    def order(self, epoch: int, step: int) -> Order:
        """`step` is how many videos all ranks take at once, or 0 to leave out `group_by`."""
        if self.sampler is not None:
            found = self._from_sampler(self.sampler, epoch)
        elif self._weights is not None:
            found = order.weighted(self._weights, self._usable, self._repeats, self.seed, epoch)
        else:
            found = order.each_once(
                self._listed, self._usable, self._repeats, self._shuffle, self.seed, epoch
            )
        if self._grouping is None or not step:
            return found
        return order.grouped(found, self._grouping, step, self._shuffle, self.seed, epoch)

    def _from_sampler(self, sampler: Any, epoch: int) -> Order:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        with _seeded(int(key_of("sampler", self.seed, epoch)), getattr(sampler, "generator", None)):
            given = list(sampler)
        self.epoch_asked_of_sampler()  # that was us
        try:
            samples = np.fromiter(map(operator.index, given), np.int64)
        except TypeError:
            checks.refuse("what the sampler gives", given[0], "single whole numbers")
        if len(samples) != len(self):
            checks.refuse("the sampler's count", len(samples), f"its length, {len(self)}")
        for extreme in (samples.min(), samples.max()):
            checks.whole("a position from the sampler", int(extreme), 0, self._listed - 1)
        padding = 0
        if type(sampler).__iter__ is DistributedSampler.__iter__:
            own = range(sampler.rank, len(sampler.dataset), sampler.num_replicas)
            padding = max(len(samples) - len(own), 0)
        return Order(samples, padding=padding)


@contextmanager
def _seeded(seed: int, generator: object) -> Iterator[None]:
    """Every rank, and a resumed run, needs the same draw. The user's streams are left unmoved."""
    generators = [torch.default_generator]
    generators += [generator] if isinstance(generator, torch.Generator) else []
    states = [each.get_state() for each in generators]
    python, numpy = random.getstate(), np.random.get_state()
    for each in generators:
        each.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        for each, state in zip(generators, states, strict=True):
            each.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)


def _for_each_sample(name: str, given: Any, videos: Videos) -> Any:
    listed = len(videos.catalog)
    if callable(given):
        return [given(videos.path(sample)) for sample in range(listed)]
    if isinstance(given, Mapping) or not hasattr(given, "__len__") or len(given) != listed:
        found = f"{len(given)} values" if hasattr(given, "__len__") else given
        checks.refuse(
            name, found, f"a function of the path, or one value for each of {listed} videos"
        )
    return given.tolist() if hasattr(given, "tolist") else list(given)


def _labels(name: str, value: str, videos: Videos) -> NDArray[np.int64]:
    labels = videos.catalog.labels
    if labels is None or labels.ndim > 1:
        checks.refuse(name, value, "something else, for the videos do not have one label each")
    return labels


def _weights(given: Weights, videos: Videos) -> NDArray[np.float64]:
    if isinstance(given, str):
        classes = np.unique(_labels("weights", given, videos), return_inverse=True)[1]
        counts = np.bincount(classes[videos.usable], minlength=classes.max() + 1)
        return 1 / np.maximum(counts, 1)[classes]
    weights = np.array(_for_each_sample("weights", given, videos))
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        checks.refuse("each of the weights", weights.tolist()[0], "one number")
    checks.number("the least of the weights", float(weights.min()))
    checks.positive("the sum of the usable videos' weights", float(weights[videos.usable].sum()))
    return weights.astype(np.float64)


def _grouping(given: GroupBy, videos: Videos) -> order.Grouping:
    rows, spans = videos.rows, videos.catalog.spans
    if not isinstance(given, str):
        numbers: dict[Hashable, int] = {}
        keys = _for_each_sample("group_by", given, videos)
        try:
            kinds = [numbers.setdefault(key, len(numbers)) for key in keys]
        except TypeError:
            checks.refuse("each key of group_by", keys[0], "hashable, as text and tuples are")
        return partial(_categories, np.array(kinds))
    if given == "label":
        return partial(_categories, _ranked(_labels("group_by", given, videos)))
    if given == "resolution":  # by area first, so that the remainders of like sizes meet
        height = rows["height"].astype(np.int64)
        return partial(_fixed, _ranked((height * rows["width"] << 16) + height))
    if given == "colour":
        return partial(_cells, np.nan_to_num(rows["colour"].T, copy=True) / _COLOUR_CELL)
    seconds = rows["seconds"]
    if given == "frame_rate":
        return partial(_fixed, _ranked(np.round(rows["frames"] / np.maximum(seconds, 1e-6))))
    if spans is not None:
        seconds = np.minimum(seconds, spans[:, 1]) - spans[:, 0]
    return partial(_cells, np.log(np.maximum(seconds * 1000, 1))[None] / np.log(_LENGTH_CELL))


def _ranked(values: NDArray[Any]) -> NDArray[np.uint32]:
    return np.unique(values, return_inverse=True)[1].astype(np.uint32)


def _fixed(keys: NDArray[np.uint32], dice: Dice) -> NDArray[np.uint32]:
    return keys


def _categories(numbers: NDArray[Any], dice: Dice) -> NDArray[np.uint32]:
    """Groups in a new order each epoch, so that their remainders meet other groups."""
    places = np.argsort(dice.uniform("groups", int(numbers.max()) + 1)[0])
    return places.astype(np.uint32)[numbers]


def _cells(values: NDArray[Any], dice: Dice) -> NDArray[np.uint32]:
    """For (axes, N) values from 0 to 1023: cells of side 1, numbered along a Z-order curve.

    The cells move each epoch, so that batches vary.
    """
    bits = np.arange(10)
    spread = ((np.arange(1024)[:, None] >> bits & 1) << len(values) * bits).sum(1).astype(np.uint32)
    keys = np.zeros(values.shape[1], np.uint32)
    for axis, shift in enumerate(dice.uniform("cells", len(values))[0].tolist()):
        keys |= (spread << axis)[(values[axis] + shift).astype(np.uint16)]
    return keys
