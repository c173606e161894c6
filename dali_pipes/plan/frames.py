"""Which frames each view shows.

Time is counted in ticks. A tick is one frame of the file or, with `fps=`, one frame at that rate.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dali_pipes.index.entry import TIME_SLACK, Entry
from dali_pipes.plan.random import Dice
from dali_pipes.recipe import Recipe

Ints = NDArray[np.int64]


def plan_frames(
    recipe: Recipe, dice: Dice, entries: Sequence[Entry], spans: NDArray[np.float64] | None
) -> tuple[Ints, NDArray[np.bool_], Ints]:
    """Return (B, V, T) frame numbers, (B, V) validity, and each video's (first, end) frame."""
    strides = draw_strides(recipe, dice)
    needed = strides.max(1) * (recipe.frames - 1) + 1
    limits = np.array([(0, each.frame_count) for each in entries])
    if spans is not None:
        limits = np.array([_frames_within(*pair) for pair in zip(entries, spans, strict=True)])

    stretches = limits.copy()
    if recipe.needs_deep_scan:  # what another loader has left in the index must change nothing
        for row, luck in enumerate(dice.uniform("shot")):
            stretches[row] = _pick_stretch(recipe, entries[row], limits[row], needed[row], luck)
    if recipe.fps is None:
        rates, lengths = np.array([each.rate for each in entries]), np.diff(stretches)[:, 0]
    else:
        rates = np.full(len(entries), recipe.fps)
        lengths = np.array([_ticks(recipe, e, *s) for e, s in zip(entries, stretches, strict=True)])

    ticks, valid = plan_ticks(recipe, dice, strides, lengths, rates)
    if recipe.fps is None:
        return stretches[:, :1, None] + ticks, valid, limits
    for row, (entry, (first, end)) in enumerate(zip(entries, stretches, strict=True)):
        found = entry.frame_at(entry.time_of(first) + ticks[row] / recipe.fps)
        ticks[row] = np.clip(found, first, end - 1)
    return ticks, valid, limits


def draw_strides(recipe: Recipe, dice: Dice) -> Ints:
    """(B, 1 + V): the anchor's stride, then each view's. It is 0 where no stride is needed."""
    choices, first = np.array(recipe.strides), recipe.views[0].speed
    if isinstance(first, int):  # then that view is the anchor
        anchor = np.full_like(dice.below("stride", 1), first)
    else:
        anchor = choices[dice.below("stride", len(choices))]
    luck = dice.uniform("other stride", len(choices)) - (choices == anchor[:, None])
    named = {"anchor": anchor, "different": choices[luck.argmax(1)], "spread": 0 * anchor}
    own = [
        named[view.speed] if isinstance(view.speed, str) else np.full_like(anchor, view.speed)
        for view in recipe.views
    ]
    compared = any(view.speed == "different" for view in recipe.views)
    return np.stack([anchor * compared, *own], 1)


def plan_ticks(
    recipe: Recipe, dice: Dice, strides: Ints, lengths: Ints, rates: NDArray[np.float64]
) -> tuple[Ints, NDArray[np.bool_]]:
    """Place the views in sequences of `lengths` ticks: (B, V, T) ticks and (B, V) validity."""
    views, steps, lengths = recipe.views, np.arange(recipe.frames), lengths[:, None]
    strides = _fit(strides, (lengths - 1) // max(recipe.frames - 1, 1))
    anchor, strides = strides[:, :1], strides[:, 1:]
    different = np.array([view.speed == "different" for view in views])
    valid = ~different | ((strides != anchor) & (recipe.frames > 1))

    extent = np.minimum(strides * (recipe.frames - 1) + 1, lengths)
    window = lengths
    if recipe.window is not None:
        asked = np.round(np.minimum(recipe.window * rates[:, None], lengths)).astype(np.int64)
        window = np.maximum(asked, extent.max(1, keepdims=True))
    starts = dice.below("window", lengths - window + 1, 1)
    starts = starts + dice.below("start", window - extent + 1, len(views))
    for place, view in enumerate(views):
        if view.start is not None:
            starts[:, place] = np.round(view.start * (lengths[:, 0] - extent[:, place]))
    ticks = starts[..., None] + strides[..., None] * steps

    for place, view in enumerate(views):
        if view.speed == "spread":
            luck = (
                dice.uniform(f"spread {place}", recipe.frames) if view.start is None else view.start
            )
            edges = np.arange(recipe.frames + 1) * lengths // recipe.frames
            part = np.maximum(np.diff(edges), 1)
            ticks[:, place] = edges[:, :-1] + np.minimum(luck * part, part - 1).astype(np.int64)
    return np.minimum(ticks, lengths[..., None] - 1), valid


def _fit(strides: Ints, largest: Ints) -> Ints:
    """Scale each row's strides down together, keeping their ratios if whole numbers can."""
    top = np.maximum(strides.max(1, keepdims=True), 1)
    common = np.maximum(np.gcd.reduce(strides, 1, keepdims=True), 1)
    factor = np.minimum(largest // np.maximum(top // common, 1), common)
    rounded = np.maximum(strides * largest // top, 1)
    return np.where(factor > 0, strides // common * factor, rounded)


def _frames_within(entry: Entry, span: NDArray[np.float64]) -> tuple[int, int]:
    """The frames that begin within a span of seconds; at least one."""

    def first_from(seconds: float) -> int:
        frame = int(entry.frame_at(min(seconds, entry.seconds)))
        return frame + (entry.time_of(frame) < seconds - TIME_SLACK)

    first, end = first_from(span[0]), first_from(span[1])
    return (first, end) if first < end else (max(end - 1, 0), max(end, 1))


def _ticks(recipe: Recipe, entry: Entry, first: int, end: int) -> int:
    if recipe.fps is None:
        return end - first
    seconds = entry.time_of(end) - entry.time_of(first)
    return max(math.ceil((seconds - TIME_SLACK) * recipe.fps), 1)


def _pick_stretch(
    recipe: Recipe, entry: Entry, limits: Ints, needed: int, luck: float
) -> tuple[int, int]:
    """Undamaged frames, in one shot if asked: one that is long enough, or else the longest."""
    edges = np.concatenate([limits, entry.damaged, entry.cuts if recipe.single_shot else limits])
    edges = np.unique(np.clip(edges, *limits))
    firsts, ends = edges[:-1], edges[1:]
    whole = np.searchsorted(entry.damaged, firsts, "right") % 2 == 0
    lengths = whole * np.array(
        [_ticks(recipe, entry, *each) for each in zip(firsts, ends, strict=True)]
    )
    chances = np.cumsum(lengths * (lengths >= needed))
    choice = (
        np.searchsorted(chances, luck * chances[-1], "right") if chances[-1] else lengths.argmax()
    )
    return firsts[choice], ends[choice]
