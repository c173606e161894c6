"""The order of an epoch, and each rank's batches of it.

All ranks work out one order. Each step takes the next `world_size × batch_size` places of it, so a
position in an epoch does not depend on either number.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_pipes.plan.random import Dice, permutation

Ints = NDArray[np.int64]
Grouping = Callable[[Dice], NDArray[np.uint32]]
"""Gives each listed sample a key for one epoch. Samples with equal or near keys share a batch."""

_PIECE = 1 << 14  # draws that stay in the cache


class Picks(NamedTuple):
    """One rank's batch."""

    samples: Ints
    draws: Ints
    """What each sample's random choices are keyed by."""
    padding: NDArray[np.bool_]


@dataclass(frozen=True)
class Order:
    """The samples of one epoch."""

    samples: Ints
    draws: Ints | None = None
    """The places that the samples would have if no file were skipped; None if they have them.
    So a draw marks the same point in the epoch when more files are skipped."""
    padding: int = 0
    """How many of the last samples are there only to make ranks equal."""

    def __len__(self) -> int:
        return len(self.samples)

    def place_of(self, draw: int) -> int:
        return draw if self.draws is None else int(np.searchsorted(self.draws, draw))

    def draw_at(self, place: int) -> int:
        return place if self.draws is None else int(self.draws[place])

    def picks(self, start: int, batch_size: int, rank: int, world_size: int) -> Picks:
        """A rank's part of the step at `start`. A short last step is shared evenly."""
        size = min(batch_size, -(-(len(self) - start) // world_size))
        places = start + rank * size + np.arange(size)
        within = places % len(self)
        padding = places >= len(self) - self.padding
        draws = within if self.draws is None else self.draws[within]
        return Picks(self.samples[within], np.where(padding, -places, draws), padding)


def each_once(
    listed: int, usable: Ints, repeats: int, shuffle: bool, seed: int, epoch: int
) -> Order:
    """Every usable sample, `repeats` times."""
    count = listed * repeats
    samples = permutation(count, "order", seed, epoch) if shuffle else np.arange(count)
    if repeats > 1:
        samples %= listed
    if len(usable) == listed:
        return Order(samples)
    is_usable = np.zeros(listed, bool)
    is_usable[usable] = True
    draws = np.flatnonzero(is_usable[samples])
    return Order(samples[draws], draws)


def weighted(
    weights: NDArray[np.float64], usable: Ints, repeats: int, seed: int, epoch: int
) -> Order:
    """As many draws as `each_once` makes, with replacement."""
    count, totals = len(usable) * repeats, np.cumsum(weights[usable])
    luck = np.empty(count)
    for start in range(0, count, _PIECE):
        draws = np.arange(start, min(start + _PIECE, count))
        luck[draws] = Dice(draws, "weights", seed, epoch).uniform("sample", within=(0, totals[-1]))
    luck.sort()  # each piece then searches a short stretch of `totals`
    samples = np.empty(count, np.int64)
    for start in range(0, count, _PIECE):
        part = luck[start : start + _PIECE]
        low, high = np.searchsorted(totals[:-1], part[[0, -1]], "right")
        found = low + np.searchsorted(totals[low:high], part, "right")
        samples[start : start + _PIECE] = usable[found]
    return Order(samples[permutation(count, "order", seed, epoch)])


def grouped(
    order: Order, grouping: Grouping, step: int, shuffle: bool, seed: int, epoch: int
) -> Order:
    """Rearrange `order` so that each step of `step` places holds samples that are alike."""
    # The rest stays a random few, so that `drop_last` does not always drop the rare kinds.
    whole = (len(order) - order.padding) // step * step
    keys = grouping(Dice(np.zeros(1, np.int64), "groups", seed, epoch if shuffle else 0))
    packed = keys[order.samples[:whole]].astype(np.uint64)  # a stable argsort, but quicker
    packed <<= 32
    packed |= np.arange(whole, dtype=np.uint32)
    packed.sort()
    packed &= 0xFFFFFFFF
    places = packed.view(np.int64).reshape(-1, step)
    if shuffle:
        places = places[permutation(len(places), "steps", seed, epoch)]
    samples = order.samples.copy()
    samples[:whole] = order.samples[places.ravel()]
    return Order(samples, padding=order.padding)
