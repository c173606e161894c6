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
Grouping = Callable[[Dice], NDArray[np.generic]]
"""Gives each listed sample a key for one epoch. Samples with equal or near keys share a batch."""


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
    draws: Ints
    """Rising. Skipped files leave gaps, so a draw marks the same place when more are skipped."""

    def __len__(self) -> int:
        return len(self.samples)

    def place_of(self, draw: int) -> int:
        return int(np.searchsorted(self.draws, draw))

    def picks(self, start: int, batch_size: int, rank: int, world_size: int) -> Picks:
        """A rank's part of the step at `start`. A short last step is shared evenly."""
        size = min(batch_size, -(-(len(self) - start) // world_size))
        places = start + rank * size + np.arange(size)
        within = places % len(self)
        padding = places >= len(self)
        return Picks(self.samples[within], np.where(padding, -places, self.draws[within]), padding)


def each_once(
    listed: int, usable: Ints, repeats: int, shuffle: bool, seed: int, epoch: int
) -> Order:
    """Every usable sample, `repeats` times."""
    count = listed * repeats
    samples = permutation(count, "order", seed, epoch) if shuffle else np.arange(count)
    if repeats > 1:
        samples %= listed
    if len(usable) == listed:
        return Order(samples, np.arange(count))
    is_usable = np.zeros(listed, bool)
    is_usable[usable] = True
    draws = np.flatnonzero(is_usable[samples])
    return Order(samples[draws], draws)


def weighted(
    weights: NDArray[np.float64], usable: Ints, repeats: int, seed: int, epoch: int
) -> Order:
    """As many draws as `each_once` makes, with replacement."""
    count, totals = len(usable) * repeats, np.cumsum(weights[usable])
    luck = np.sort(Dice(np.arange(count), "weights", seed, epoch).uniform("sample"))
    samples = usable[
        np.searchsorted(totals, luck * totals[-1], "right")
    ]  # quick, as luck is sorted
    return Order(samples[permutation(count, "order", seed, epoch)], np.arange(count))


def grouped(
    order: Order, grouping: Grouping, step: int, shuffle: bool, seed: int, epoch: int
) -> Order:
    """Rearrange `order` so that each step of `step` places holds samples that are alike."""
    whole = len(order) // step * step  # the rest stays a random few, for `drop_last` may drop it
    keys = grouping(Dice(np.zeros(1, np.int64), "groups", seed, epoch))
    steps = order.samples[np.argsort(keys[order.samples[:whole]], kind="stable")].reshape(-1, step)
    if shuffle:
        steps = steps[permutation(len(steps), "steps", seed, epoch)]
    return Order(np.concatenate([steps.ravel(), order.samples[whole:]]), np.arange(len(order)))
