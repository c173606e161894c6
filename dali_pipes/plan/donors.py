"""Where each noisy view's noise comes from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_pipes.plan.random import Dice
from dali_pipes.recipe import Recipe

Ints = NDArray[np.int64]

_NEARBY = 8


class Donors(NamedTuple):
    """Each is (B, V). Without noise they hold -1, -1 and 0."""

    row: Ints
    frame: Ints
    weight: NDArray[np.float32]


def plan_donors(
    recipe: Recipe,
    dice: Dice,
    videos: NDArray[np.integer],
    colours: NDArray[np.float64],
    frame_index: Ints,
    limits: Ints,
    damaged: Sequence[NDArray[np.int32]] = (),
) -> Donors:
    """If any view is noisy, `videos` must hold at least two different ones.

    Each row has a mean colour in 0..1, a first and an end frame, and ranges of damaged frames.
    """
    shape = frame_index.shape[:2]
    donors = Donors(np.full(shape, -1), np.full(shape, -1), np.zeros(shape, np.float32))
    decoded = frame_index.reshape(len(videos), -1)
    for view, noise in recipe.noises.items():
        distance = -1 if noise.colour_distance is None else noise.colour_distance
        rows = pick_rows(dice.uniform(f"donor {view}"), videos, colours, distance)
        first, end = limits[rows].T
        donors.row[:, view] = rows
        donors.frame[:, view] = {
            "random": decoded[rows, dice.below(f"donor frame {view}", decoded.shape[1])],
            "first": first,
            "middle": (first + end) // 2,
            "last": end - 1,
        }[noise.frame]
        if damaged:  # where that frame is known to be damaged, any whole one will do
            for place, row in enumerate(rows.tolist()):
                if np.searchsorted(damaged[row], donors.frame[place, view], "right") % 2:
                    donors.frame[place, view] = decoded[row, 0]
        donors.weight[:, view] = dice.uniform(f"weight {view}", within=noise.weight)
    return donors


def pick_rows(
    luck: NDArray[np.float64],
    videos: NDArray[np.integer],
    colours: NDArray[np.float64],
    distance: float,
) -> Ints:
    """For each row, one of another video whose colour is farther than `distance`, or the farthest.

    Rows just before come first: the batch is in random order, and they are decoded by then.
    """

    def distances(rows: Ints | int, others: Ints) -> NDArray[np.float64]:
        apart = np.linalg.norm(colours[others] - colours[rows], axis=-1)
        return np.where(videos[others] == videos[rows], -np.inf, apart)

    everyone = np.arange(len(videos))
    before = everyone[:, None] - np.arange(1, _NEARBY + 1)
    passes = (before >= 0) & (distances(everyone[:, None], np.maximum(before, 0)) > distance)
    counts = passes.cumsum(1)
    chosen = before[everyone, (counts > luck[:, None] * counts[:, -1:]).argmax(1)]
    for row in np.flatnonzero(counts[:, -1] == 0).tolist():
        apart = distances(row, everyone)
        passing = np.flatnonzero(apart > distance)
        earlier = passing[passing < row]
        chosen[row] = (
            earlier[-1] if len(earlier) else passing[0] if len(passing) else apart.argmax()
        )
    return chosen
