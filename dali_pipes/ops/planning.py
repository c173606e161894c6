"""The loader's plan, for sequences that are in memory and have no index entry."""

import numpy as np
from numpy.typing import NDArray

from dali_pipes.plan.donors import Donors, plan_donors
from dali_pipes.plan.frames import draw_strides, plan_ticks
from dali_pipes.plan.random import Dice
from dali_pipes.recipe import Recipe

Ints = NDArray[np.int64]


def plan_sequences(
    recipe: Recipe,
    dice: Dice,
    ids: Ints,
    lengths: Ints,
    colours: NDArray[np.float64],
    frame_ticks: int = 1,
) -> tuple[Ints, NDArray[np.bool_], Donors]:
    """(B, V, T) ticks, (B, V) validity, and donors with the first tick of each one's frame.

    `ids` holds the same number for the same sequence, and `colours` is (B, channels) in 0..1. The
    recipe's window counts ticks. With one sequence alone, noisy views get no noise and are invalid.
    """
    strides = draw_strides(recipe, dice)
    ticks, valid = plan_ticks(recipe, dice, strides, lengths, np.ones(len(ids)))
    if (ids == ids[0]).all():
        valid[:, list(recipe.noises)] = False
        none = np.full(valid.shape, -1)
        return ticks, valid, Donors(none, none.copy(), np.zeros(valid.shape, np.float32))

    counts = np.maximum(lengths // frame_ticks, 1)[:, None]
    shown = np.minimum(ticks[..., ::frame_ticks] // frame_ticks, counts[..., None] - 1)
    donors = plan_donors(recipe, dice, ids, colours, shown, np.hstack([0 * counts, counts]))
    donors.frame[donors.row >= 0] *= frame_ticks
    return ticks, valid, donors
