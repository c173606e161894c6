"""`VideoPairLoader`: videos in, contrastive batches out."""

import json
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Self, Unpack, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from dali_pipes import checks
from dali_pipes.errors import DataError
from dali_pipes.index.videos import MAX_BAD, Videos, cache_folder
from dali_pipes.loaders.assembly import Finish
from dali_pipes.loaders.epochs import Epochs, Position
from dali_pipes.loaders.prefetch import Prefetcher, Speed
from dali_pipes.loaders.ranks import Ranks
from dali_pipes.loaders.routing import Decoder, Decoders, Router
from dali_pipes.loaders.sampling import GroupBy, Sampling, Weights, digest
from dali_pipes.loaders.startup import Startup
from dali_pipes.loaders.stats import Meter, Stats
from dali_pipes.presets import QUADRUPLE
from dali_pipes.recipe import Augment, Interpolation, Recipe, View
from dali_pipes.render.devices import Renderer, choose_device, renderer_for
from dali_pipes.render.jobs import Layout, Output
from dali_pipes.sources import ListOptions, Source, read_catalog

_AUGMENT = Augment()


class VideoPairLoader:
    """Yields a `PairBatch` of `batch_size` videos, decoding each once for all its views.

    Args:
        source: A folder, a list or annotation file, tar shards, or a list of paths or records.
        batch_size: Videos on each rank.
        frames: Frames in a clip.
        size: Of a frame: one number, or (height, width).
        strides: For each video one is drawn for the anchor, and another for the speed negatives.
        fps: If given, strides count frames at this rate, whatever the file's own.
        window: Seconds that hold all views of a video, or more if the strides need it. None lets
            them lie anywhere.
        views: The clips to make of each video; see `dali_pipes.presets`.
        augment: None stretches the whole upright frame to `size`, with its colours untouched.
        interpolation: The antialiased filter that resizes.
        single_shot: No clip crosses a cut. This decodes every video once, on first use.
        mean, std: On a scale of 0..1; one number or three. `uint8` clips are not normalised.
        dtype: float32, float16, bfloat16 or uint8.
        layout: The order of a clip's axes.
        transform: Called on each finished batch, in the caller's thread. Its result is yielded.
        device: "auto" is this rank's GPU if there is one.
        decoder: "auto" uses DALI on a GPU where it is exact. "dali" uses it wherever it can.
        ffmpeg_share: The share of DALI's files that FFmpeg takes, so that idle cores help.
        drop_last: Otherwise the last step is short, and made equal on all ranks with filler.
        repeats: Times that each video comes in an epoch, each with its own clips.
        weights: Draw with replacement: "balanced" classes, a function of the path, or a weight for
            each video that `source` lists.
        sampler: Gives positions among the videos that `source` lists. It is sharded for you, unless
            it has `num_replicas`, as `DistributedSampler` does.
        group_by: Who shares a batch: a trait's name, a function of the path, or a key per video.
        rank, world_size: By default from torch.distributed or torchrun.
        threads: By default this rank's share of the cores.
        prefetch: Batches in the making. By default 2, or more if they are small.
        memory: Bytes of decoded frames held at once. One video may exceed it alone.
        index: The folder for the index. By default it is in the user's cache.
        max_bad: The share of unusable files above which loading is an error.
        options: How to read a list: `root`, `classes`, `split` and others; see docs/lists.md.
    """

    batch_sampler = None  # Lightning reads this of anything that has a `sampler`

    def __init__(
        self,
        source: Source,
        batch_size: int = 64,
        *,
        frames: int = 16,
        size: int | tuple[int, int] = 112,
        strides: int | Sequence[int] = (2, 4),
        fps: float | None = None,
        window: float | None = 10.0,
        views: Sequence[View] = QUADRUPLE,
        augment: Augment | None = _AUGMENT,
        interpolation: Interpolation = "bilinear",
        single_shot: bool = False,
        mean: float | Sequence[float] = 0.45,
        std: float | Sequence[float] = 0.225,
        dtype: torch.dtype = torch.float32,
        layout: Layout = "CTHW",
        transform: Callable[[Any], Any] | None = None,
        device: str | torch.device = "auto",
        decoder: Decoder = "auto",
        ffmpeg_share: float = 0,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = True,
        repeats: int = 1,
        weights: Weights | None = None,
        sampler: Iterable[int] | None = None,
        group_by: GroupBy | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        threads: int | None = None,
        prefetch: int | None = None,
        memory: int = 2 * 10**9,
        index: str | os.PathLike[str] | None = None,
        max_bad: float = MAX_BAD,
        **options: Unpack[ListOptions],
    ) -> None:
        self.batch_size = checks.whole("batch_size", batch_size)
        self.drop_last = bool(checks.one_of("drop_last", drop_last, (True, False)))
        self.recipe = Recipe.checked(
            frames=frames,
            size=size,
            strides=strides,
            fps=fps,
            window=window,
            views=views,
            augment=augment,
            interpolation=interpolation,
            single_shot=single_shot,
        )
        self.output = Output.checked(mean, std, dtype, layout)
        self._sampling = Sampling(
            seed=seed,
            shuffle=shuffle,
            repeats=repeats,
            weights=weights,
            sampler=sampler,
            group_by=group_by,
        )
        if transform is not None and not callable(transform):
            checks.refuse("transform", transform, "a function of the batch, or None")
        choose_device(device)
        self._transform, self._device = transform, device
        self._decoder = checks.one_of("decoder", decoder, get_args(Decoder))
        self._ffmpeg_share = checks.number("ffmpeg_share", ffmpeg_share, 0, 1)
        self._threads = None if threads is None else checks.whole("threads", threads)
        self._prefetch = None if prefetch is None else checks.whole("prefetch", prefetch)
        self._memory = int(checks.number("memory", memory, 1 << 20))
        max_bad = checks.number("max_bad", max_bad, 0, 1)
        self._meter, self._closings = Meter(), 0
        self._running: tuple[Prefetcher, weakref.finalize] | None = None
        self._epochs = Epochs(self._sampling, self.batch_size, self.drop_last)
        self._startup = Startup(Ranks(rank, world_size))

        with self._startup.working():
            folder = None if index is None else Path(index).expanduser().absolute()
            deep = self.recipe.needs_deep_scan or self._sampling.by_colour
            self._videos = self._open(source, options, folder, deep=deep, max_bad=max_bad)
            self._startup.compare_settings(self._videos, self._shared_settings())
            self._startup.build_index(self._videos, self._threads)
            self._videos.report_bad()
            self._sampling.bind(self._videos)
            self._check_counts()
            self._follow_sampler()
            self._startup.compare_usable(self._videos, self._shared_sampling)

    # What it holds

    @cached_property
    def paths(self) -> list[Path]:
        """The usable videos. Damage met later does not change this list."""
        return [self._videos.path(sample) for sample in self._listed.tolist()]

    def name_of(self, video: int) -> str:
        """`paths[video]` as the source names it: relative to its root, if it lies inside."""
        return self._videos.catalog.names[self._listed[video]]

    @property
    def num_videos(self) -> int:
        """`len(paths)`, without making them."""
        return len(self._listed)

    @property
    def labels(self) -> torch.Tensor | None:
        """The label of each of `paths`."""
        labels = self._videos.catalog.labels
        return None if labels is None else torch.from_numpy(labels[self._listed])

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, if the source has names."""
        return self._videos.catalog.classes

    @property
    def skipped(self) -> dict[Path, str]:
        """Why each bad video is bad, including those whose damage was met while loading."""
        reasons = sorted(self._videos.reasons.copy().items())
        return {self._videos.path(sample): reason for sample, reason in reasons}

    @property
    def device(self) -> torch.device:
        return choose_device(self._device)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._epochs.start.epoch

    @property
    def rank(self) -> int:
        self._follow_job()
        return self._startup.ranks.rank

    @property
    def world_size(self) -> int:
        self._follow_job()
        return self._startup.ranks.world_size

    @property
    def sampler(self) -> Self:
        """For trainers that call `loader.sampler.set_epoch`."""
        return self

    def stats(self) -> Stats:
        """Time in each stage, how long the caller waited, and files by decoder."""
        return self._meter.read(self._speed().threads)

    # Iterating

    def __len__(self) -> int:
        """Batches in a whole epoch. It is the same on every rank."""
        self._follow_job()
        return len(self._epochs)

    def __iter__(self) -> Iterator[Any]:
        """A pass over the epoch. After a `break` the next pass repeats it."""
        self._epochs.rewind()
        return self._batches(self._closings)

    def _batches(self, closings: int) -> Iterator[Any]:
        # This starts at the first `next`, which matters: Lightning sets the epoch after `iter`.
        asked_at = time.perf_counter()
        self._follow_job()
        self._follow_sampler()
        epochs, sampling = self._epochs, self._sampling
        first = at = epochs.start
        moves = epochs.moves
        # A sampler that shards itself numbers its draws from 0 on every rank.
        key = (sampling.seed, self._startup.ranks.rank * sampling.self_sharding)
        for step in epochs.rest(first):
            if closings != self._closings:
                raise RuntimeError("the loader was closed during this pass; begin a new one")
            following = epochs.after(step)
            ends = following.epoch != step.epoch
            self._startup.confirm(insist=ends or at != first)
            prefetcher = self._prefetcher()
            prefetcher.expect(epochs.upcoming(at), epochs.picks, key)
            held = [prefetcher.take(step)]
            self._videos.report_bad()
            at = following
            if not ends or sampling.sampler is None:  # a sampler may change between epochs
                prefetcher.expect(epochs.upcoming(at), epochs.picks, key)
            if ends:
                self._videos.save()
            self._meter.count_batch(len(held[0]), asked_at)
            if moves == epochs.moves:
                epochs.reach(at)
            # No name holds the batch, so its memory is free as soon as the caller drops it.
            yield self._transform(held.pop()) if self._transform else held.pop()
            asked_at = time.perf_counter()
        if moves == epochs.moves:
            if at == first:  # resumed with less than a batch to go
                epochs.reach(Position(first.epoch + 1))
            epochs.ending = False

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the current one keeps a loaded position."""
        self._epochs.set_epoch(checks.whole("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed over, as plain data. All ranks have the same."""
        self._follow_job()
        return self._epochs.state(self._facts(), self._usable_digest)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`. A state from other data or settings is refused."""
        self._follow_job()
        self._epochs.load(state, self._facts(), self._usable_digest)

    def close(self) -> None:
        """Stop the threads and free what was prefetched. Iterating again restarts them."""
        self._closings += 1
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_running": None}

    def __repr__(self) -> str:
        views = ", ".join(view.name for view in self.recipe.views)
        return f"{type(self).__name__}({self.num_videos} videos, views: {views})"

    # Inside

    @cached_property
    def _listed(self) -> NDArray[np.int64]:
        """The sample of each of `paths`."""
        return self._videos.usable

    def _open(
        self, source: Source, options: ListOptions, folder: Path | None, **how: Any
    ) -> Videos:
        return Videos(
            read_catalog(source, cache=folder or cache_folder(), **options), folder, **how
        )

    def _decoders(self, renderer: Renderer) -> Decoders:
        return Router(self._videos, self._decoder, self._ffmpeg_share, renderer, self._meter)

    def _finish(self) -> Finish | None:
        """What a subclass adds to each batch. It must not refer to the loader."""
        return None

    def _stop(self) -> None:
        if self._running:
            self._running[1]()
            self._running = None

    def _speed(self) -> Speed:
        threads = self._threads or self._startup.ranks.cores
        return Speed(
            threads, self._prefetch or max(2, -(-2 * threads // self.batch_size)), self._memory
        )

    def _prefetcher(self) -> Prefetcher:
        if not self._running or self._running[0].process != os.getpid():
            parts = (self._videos, self.recipe, self.output, self._finish(), self._meter)
            renderer = renderer_for(self.device)
            running = Prefetcher(*parts, renderer, self._decoders(renderer), self._speed())
            self._running = running, weakref.finalize(self, running.close)
        return self._running[0]

    def _follow_job(self) -> None:
        ranks = self._startup.ranks
        if ranks.outdated:
            self._stop()
            self._startup = Startup(ranks.renewed())
            self._startup.rejoin(self._videos, self._shared_settings(), self._shared_sampling)
            self._check_counts()

    def _follow_sampler(self) -> None:
        if (epoch := self._sampling.epoch_asked_of_sampler()) is not None:
            self.set_epoch(epoch)

    def _check_counts(self) -> None:
        self._epochs.place(self._startup.ranks.rank, self._startup.ranks.world_size)
        if self.recipe.noises and not self._videos.several_files:
            name = str(self.paths[0])
            raise DataError(f"noise comes from another video, but {name!r} is the only usable one")
        if not len(self._epochs):
            raise DataError(
                f"{len(self._sampling)} videos do not fill one batch of {self.batch_size} on each "
                f"of {self._epochs.world_size} ranks; lower batch_size, or pass drop_last=False"
            )

    @cached_property
    def _usable_digest(self) -> str:
        return digest(self._videos.usable)

    @cached_property
    def _data_facts(self) -> dict[str, Any]:
        """The data and the recipe, in JSON's types."""
        catalog, recipe = self._videos.catalog, asdict(self.recipe)
        recipe["views"] = {
            f"{place}: {view.pop('name')}": view for place, view in enumerate(recipe["views"])
        }
        facts = {
            "the number of files": len(catalog),
            "the checksum of the files' names": digest(self._videos.keys, catalog.spans),
            **recipe,
        }
        return json.loads(json.dumps(facts))

    def _facts(self) -> dict[str, Any]:
        """What must be the same for a saved position to mean the same."""
        return self._data_facts | self._sampling.facts

    def _shared_settings(self) -> dict[str, Any]:
        """What all ranks must agree on, of what is known before indexing."""
        output = asdict(self.output) | {"dtype": str(self.output.dtype)}
        own = {"batch_size": self.batch_size, "drop_last": self.drop_last}
        labels = {"the checksum of the labels": digest(self._videos.catalog.labels)}
        return self._data_facts | self._sampling.settings | output | own | labels

    @cached_property
    def _shared_sampling(self) -> dict[str, Any]:
        """The rest of what they must agree on. Working it out also tries the user's sampler."""
        sampling = self._sampling
        if sampling.sampler is None:
            return sampling.facts
        order = self._epochs.order(self.epoch, 0)
        drawn = None if sampling.self_sharding else digest(order.samples)
        return sampling.facts | {"the checksum of the sampler's first epoch": drawn}
