"""The same views from audio and sensor series. A frame is a window of samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.signal import firwin, kaiserord, upfirdn

from dali_pipes import checks
from dali_pipes.errors import DataError
from dali_pipes.loaders.batch import PairBatch
from dali_pipes.loaders.epochs import Epochs, Position
from dali_pipes.loaders.ranks import Ranks
from dali_pipes.loaders.sampling import Sampling, digest
from dali_pipes.ops.planning import plan_sequences
from dali_pipes.ops.tensors import disturb
from dali_pipes.plan.order import Picks
from dali_pipes.plan.random import Dice
from dali_pipes.presets import QUADRUPLE
from dali_pipes.recipe import Recipe, View

Samples = NDArray[Any]

PASS_BAND = 0.8
"""The share of a view's Nyquist frequency that the filter leaves alone."""
STOP_DECIBELS = 80
"""By how much it lowers all that lies above that frequency."""


class SignalPairLoader:
    """Yields a `PairBatch` on the CPU, whose clips are (B, V, channels, frames × size).

    A view at stride n is the signal played n times faster: low-pass filtered, every nth sample.
    Its noise is one frame of another signal, shrunk and tiled, and the same in each of its frames.
    Values keep their scale. In the batch, `video` and `donor_video` are positions in `signals`, and
    `frame_index` and `donor_frame` hold each frame's first sample.

    Args:
        signals: NumPy arrays, memory maps or CPU tensors of (channels, samples) or (samples,), all
            at one sampling rate. Lengths may differ. Only the samples that a view needs are read.
        frames: Frames in a clip.
        size: Samples in a frame.
        window: Samples that hold all views of a signal, or more if the strides need it. None lets
            them lie anywhere.
        labels: A whole number for each signal.
        dtype: float32 or float64.

    The other keywords are `VideoPairLoader`'s.
    """

    def __init__(
        self,
        signals: Sequence[Any] | Samples | torch.Tensor,
        batch_size: int = 64,
        *,
        frames: int = 16,
        size: int = 256,
        strides: int | Sequence[int] = (2, 4),
        window: int | None = None,
        views: Sequence[View] = QUADRUPLE,
        labels: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = True,
        repeats: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.batch_size = checks.whole("batch_size", batch_size)
        self._size = checks.whole("size", size)
        recipe = Recipe.checked(
            frames=frames,
            size=1,
            strides=strides,
            fps=None,
            window=None if window is None else checks.whole("window", window),
            views=views,
            augment=None,
            interpolation="bilinear",
            single_shot=False,
        )
        for view in recipe.views:
            if view.speed == "spread" or view.crop is not None:
                checks.refuse("a signal's view", view, "evenly spaced, and without a crop")
        self._recipe = replace(recipe, frames=recipe.frames * self._size)  # a tick is a sample
        dtypes = {torch.float32: np.float32, torch.float64: np.float64}
        self._dtype = dtypes[checks.one_of("dtype", dtype, dtypes)]
        drop_last = bool(checks.one_of("drop_last", drop_last, (True, False)))
        self._sampling = Sampling(
            seed=seed, shuffle=shuffle, repeats=repeats, weights=None, sampler=None, group_by=None
        )

        self._signals = _checked(signals, self._recipe.frames)
        count = len(self._signals)
        if count < 1 + bool(recipe.noises):
            checks.refuse("the number of signals", count, "1 or more; 2 if a view has noise")
        self._lengths = np.array([each.shape[1] for each in self._signals])
        self._labels = None if labels is None else np.asarray(labels)
        if self._labels is not None and (
            self._labels.dtype.kind not in "iub" or self._labels.shape[:1] != (count,)
        ):
            found = f"{self._labels.dtype} of shape {self._labels.shape}"
            checks.refuse("labels", found, f"a whole number for each of {count} signals")
        self._levels = _levels(self._signals) if recipe.needs_deep_scan else np.zeros((count, 1))

        everyone: Any = SimpleNamespace(catalog=self._signals, usable=np.arange(count))
        self._sampling.bind(everyone)
        self._epochs, ranks = (
            Epochs(self._sampling, self.batch_size, drop_last),
            Ranks(rank, world_size),
        )
        self._epochs.place(ranks.rank, ranks.world_size)
        if not len(self):
            most = len(self._sampling) // ranks.world_size
            checks.refuse("batch_size", batch_size, f"at most {most}, unless drop_last=False")

    def __len__(self) -> int:
        return len(self._epochs)

    def __iter__(self) -> Iterator[PairBatch]:
        """A pass over the epoch. After a `break` the next pass repeats it."""
        epochs = self._epochs
        epochs.rewind()
        first, moves = epochs.start, epochs.moves
        for step in epochs.rest(first):
            batch = self._make(epochs.picks(step), step.epoch)
            if moves == epochs.moves:
                epochs.reach(epochs.after(step))
            yield batch
        if moves == epochs.moves:  # also when resumed with less than a batch to go
            epochs.reach(Position(first.epoch + 1))
            epochs.ending = False

    def set_epoch(self, epoch: int) -> None:
        self._epochs.set_epoch(checks.whole("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        return self._epochs.state(self._facts(), "")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._epochs.load(state, self._facts(), "")

    def _facts(self) -> dict[str, Any]:
        recipe = {name: repr(value) for name, value in asdict(self._recipe).items()}
        return (
            self._sampling.facts | recipe | {"size": self._size, "lengths": digest(self._lengths)}
        )

    def _make(self, picks: Picks, epoch: int) -> PairBatch:
        recipe, size, count = self._recipe, self._size, len(picks.samples)
        samples, draws = picks.samples, picks.draws
        if recipe.noises and len(set(samples.tolist())) == 1:  # one more row, only to donate
            luck = Dice(draws[:1], self._sampling.seed, epoch).below(
                "spare", len(self._signals) - 1
            )
            samples = np.append(samples, (samples[0] + 1 + luck) % len(self._signals))
            draws = np.append(draws, draws[0] ^ 1 << 62)
        dice, lengths = Dice(draws, self._sampling.seed, epoch), self._lengths[samples]
        levels = self._levels[samples]
        ticks, valid, donors = plan_sequences(recipe, dice, samples, lengths, levels, size)

        channels = len(self._signals[0])
        clips = np.empty((count, len(recipe.views), channels, recipe.frames), self._dtype)
        for row, view in np.ndindex(clips.shape[:2]):
            start, second = ticks[row, view, [0, min(1, recipe.frames - 1)]].tolist()
            clips[row, view] = self._read(
                samples[row], start, max(second - start, 1), recipe.frames
            )
        for view, noise in recipe.noises.items():
            sources = zip(donors.row[:count, view], donors.frame[:count, view], strict=True)
            frame = np.stack([self._read(samples[row], at, 1, size) for row, at in sources])
            clip = clips[:, view].reshape(count, channels, -1, 1, size)
            weight = donors.weight[:count, view]
            mixed = disturb(clip, frame[:, :, None], 1, clip.shape[2], 0, noise.tiles, weight)
            clips[:, view] = mixed.reshape(count, channels, -1)

        arrays = {
            "clips": clips,
            "video": samples,
            "filler": picks.padding,
            "frame_index": ticks[..., ::size].copy(),
            "valid": valid,
            "noise_weight": donors.weight,
            "donor_video": np.where(donors.row < 0, -1, samples[donors.row]),
            "donor_frame": donors.frame,
        }
        arrays |= {} if self._labels is None else {"label": self._labels[samples].astype(np.int64)}
        values: dict[str, Any] = {"label": None, "views": tuple(v.name for v in recipe.views)}
        values |= {name: torch.from_numpy(array[:count]) for name, array in arrays.items()}
        return PairBatch(**values)

    def _read(self, number: Any, start: int, stride: int, count: int) -> Samples:
        """(channels, count): the band-limited signal at `start + j·stride`."""
        signal, taps = self._signals[number], _low_pass(stride).astype(self._dtype)
        reach = len(taps) // 2
        first, end = start - reach, start + (count - 1) * stride + 1 + reach
        piece = np.asarray(signal[:, max(first, 0) : end], self._dtype)
        if not np.isfinite(piece).all():  # as noise, it would spread to other signals
            channel, place = np.argwhere(~np.isfinite(piece))[0].tolist()
            raise DataError(
                f"signal {number} has {piece[channel, place]} at sample {max(first, 0) + place} of "
                f"channel {channel}; fill such gaps, or split the signal there"
            )
        margins = (0, 0), (max(-first, 0), max(end - signal.shape[1], 0))
        if stride == 1:
            return np.pad(piece, margins, "edge") if any(margins[1]) else piece
        if any(margins[1]):  # this continues the level and the slope, so the ends do not ring
            piece = np.pad(piece, margins, "reflect", reflect_type="odd")
        return upfirdn(taps, piece, down=stride)[:, 2 * reach // stride :][:, :count]


@cache
def _low_pass(stride: int) -> NDArray[np.float64]:
    """Symmetric taps that reach a whole number of strides each way, and sum to 1."""
    if stride == 1:
        return np.ones(1)
    count, shape = kaiserord(STOP_DECIBELS + 1, (1 - PASS_BAND) / stride)  # it is an estimate
    reach = -(-count // (2 * stride)) * stride
    return firwin(2 * reach + 1, (1 + PASS_BAND) / (2 * stride), window=("kaiser", shape))


def _checked(signals: Any, needed: int) -> list[Samples]:
    """Each signal as (channels, samples), without copying or reading it."""
    if isinstance(signals, str | Mapping) or not hasattr(signals, "__len__"):
        checks.refuse("signals", type(signals), "a sequence of arrays")
    arrays: list[Samples] = []
    for number, given in enumerate(signals):
        array = np.asarray(given)
        if array.dtype.kind not in "iufb" or array.ndim not in (1, 2) or not array.size:
            raise DataError(
                f"signal {number} is {array.dtype} of shape {array.shape}; "
                "a signal is real numbers of shape (channels, samples) or (samples,)"
            )
        array = np.atleast_2d(array)
        if array.shape[1] < min(len(array), needed):
            raise DataError(
                f"signal {number} has {len(array)} channels of {array.shape[1]} samples; "
                "if it is (samples, channels), transpose it"
            )
        if arrays and len(array) != len(arrays[0]):
            raise DataError(
                f"signal {number} has {len(array)} channels, and signal 0 has {len(arrays[0])}"
            )
        arrays.append(array)
    return arrays


def _levels(signals: list[Samples]) -> NDArray[np.float64]:
    """A signal's colour: each channel's mean, as a share of its range over all signals."""
    means = np.array([each.mean(1, dtype=np.float64) for each in signals])
    for number in np.flatnonzero(~np.isfinite(means).all(1)):
        raise DataError(f"signal {number} has values that are not finite; fill such gaps")
    low = np.min([each.min(1) for each in signals], 0).astype(np.float64)
    spread = np.max([each.max(1) for each in signals], 0) - low
    return (means - low) / np.where(spread > 0, spread, 1)
