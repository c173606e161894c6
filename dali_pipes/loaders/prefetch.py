"""The running part of a loader: its threads, and the batches that they make ahead."""

import itertools
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dali_pipes.index.videos import Videos
from dali_pipes.loaders.assembly import Assembly, Finish, Workshop
from dali_pipes.loaders.batch import PairBatch
from dali_pipes.loaders.epochs import Step
from dali_pipes.loaders.routing import Decoders
from dali_pipes.loaders.stats import Meter
from dali_pipes.loaders.workers import Workers
from dali_pipes.plan.order import Picks
from dali_pipes.recipe import Recipe
from dali_pipes.render.devices import Renderer
from dali_pipes.render.jobs import Output


class Speed(NamedTuple):
    """The settings that change no output."""

    threads: int
    prefetch: int
    memory: int


class Prefetcher:
    def __init__(
        self,
        videos: Videos,
        recipe: Recipe,
        output: Output,
        finish: Finish | None,
        meter: Meter,
        renderer: Renderer,
        router: Decoders,
        speed: Speed,
    ) -> None:
        self.process = os.getpid()
        workers = Workers(speed.threads, speed.memory)
        chunk = speed.memory // 8
        self._shop = Workshop(
            videos, recipe, output, router, renderer, workers, meter, chunk, finish
        )
        self._depth = speed.prefetch
        self._ahead: dict[Step, Assembly] = {}
        self._priorities = itertools.count()

    def expect(
        self, steps: Iterable[Step], picks: Callable[[Step], Picks], key: tuple[int, ...]
    ) -> None:
        """Work on the first few of `steps`, and drop any other batch."""
        wanted = list(itertools.islice(steps, self._depth))
        for step in self._ahead.keys() - wanted:
            self._ahead.pop(step).cancel()
        for step in wanted:
            if step not in self._ahead:
                priority = next(self._priorities)
                self._ahead[step] = Assembly(self._shop, picks(step), (*key, step.epoch), priority)

    def take(self, step: Step) -> PairBatch:
        """Wait for an expected batch."""
        assembly = self._ahead[step]
        assembly.result.exception()  # an interrupt here leaves the batch for the next pass
        del self._ahead[step]
        batch = assembly.result.result()
        self._shop.renderer.hand_over(batch.all_tensors())
        self._shop.router.warn()
        return batch

    def close(self) -> None:
        if self.process == os.getpid():  # a forked child has none of the threads
            while self._ahead:
                self._ahead.popitem()[1].cancel()
            self._shop.workers.close()
            self._shop.videos.save()
