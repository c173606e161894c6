"""Every random choice for a batch, as a pure function of the seed, the epoch and its videos."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dali_pipes.index.entry import Entry
from dali_pipes.plan.donors import Donors, plan_donors
from dali_pipes.plan.frames import plan_frames
from dali_pipes.plan.looks import plan_looks
from dali_pipes.plan.random import Dice
from dali_pipes.recipe import Recipe


@dataclass(frozen=True)
class Plan:
    """For B videos, V views and T frames."""

    frame_index: NDArray[np.int64]
    """(B, V, T)"""
    valid: NDArray[np.bool_]
    """(B, V)"""
    looks: NDArray[np.void]
    """(B, V) of `LOOK`."""
    donors: Donors


def make_plan(
    recipe: Recipe,
    dice: Dice,
    videos: NDArray[np.integer],
    entries: Sequence[Entry],
    spans: NDArray[np.float64] | None,
) -> Plan:
    """Plan one row for each of `dice`'s. `videos` holds the same number for the same video."""
    frame_index, valid, limits = plan_frames(recipe, dice, entries, spans)
    shapes = np.array([(*each.stream.size, each.stream.pixel_aspect) for each in entries])
    looks = plan_looks(recipe.augment, recipe.views, recipe.size, dice, shapes)
    colours = np.array([each.colour or (0, 0, 0) for each in entries]) / 255
    damaged = [each.damaged for each in entries] if recipe.needs_deep_scan else []
    donors = plan_donors(recipe, dice, videos, colours, frame_index, limits, damaged)
    return Plan(frame_index, valid, looks, donors)
