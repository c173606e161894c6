"""Makes one batch on worker threads: plan, decode in chunks, render straight into its tensor.

No thread waits for another. A decoded video first makes the tiles that others want from it. It is
rendered at once if its own tiles are ready, or else parked for whoever makes the last of them.

A video that fails is replaced by a stand-in, or indexed again if it has changed. The batch is then
planned anew, and another round makes the rows that are still missing.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from dali_pipes.decode.packets import StaleEntry
from dali_pipes.decode.pictures import Pictures
from dali_pipes.errors import DataError
from dali_pipes.index.build import describe
from dali_pipes.index.entry import Entry
from dali_pipes.index.videos import Videos
from dali_pipes.kernels.launch import JOB
from dali_pipes.loaders.batch import PairBatch
from dali_pipes.loaders.routing import FILE_ERRORS, Decoders, Wanted
from dali_pipes.loaders.stats import Meter
from dali_pipes.loaders.workers import Workers
from dali_pipes.plan import make_plan
from dali_pipes.plan.looks import whole_frame
from dali_pipes.plan.order import Picks
from dali_pipes.plan.random import Dice
from dali_pipes.recipe import Recipe
from dali_pipes.render.devices import Renderer
from dali_pipes.render.jobs import TILES, Clips, Output, add_noise, pack

Finish = Callable[[PairBatch, np.ndarray, Dice], PairBatch]
"""Adds to a batch on a worker thread, given its samples and the dice that planned it."""


@dataclass(frozen=True)
class Workshop:
    """What all batches of a loader share. It does not refer to the loader, which may be dropped."""

    videos: Videos
    recipe: Recipe
    output: Output
    router: Decoders
    renderer: Renderer
    workers: Workers
    meter: Meter
    chunk_bytes: int
    finish: Finish | None


class Assembly:
    """One batch in the making. Rows past the batch's size are there only to donate."""

    def __init__(self, shop: Workshop, picks: Picks, key: tuple[int, ...], priority: int) -> None:
        self.result: Future[PairBatch] = Future()
        self._shop, self._picks, self._key, self._priority = shop, picks, key, priority
        self._size = len(picks.samples)
        self._samples, self._filler = picks.samples.copy(), picks.padding.copy()
        self._missing = np.ones(self._size, bool)
        self._facts: dict[str, np.ndarray] = {}
        self._bad = set(picks.samples[~shop.videos.is_usable(picks.samples)].tolist())
        self._round = 0
        self._stale_in: defaultdict[int, set[int]] = defaultdict(set)
        self._lock = threading.Lock()
        self._parked: dict[int, tuple[Pictures, int]] = {}
        self._submit(self._begin)

    def cancel(self) -> None:
        self.result.cancel()
        self._drop_parked()

    def _submit(
        self,
        work: Callable[[], None],
        rows: Sequence[int] = (),
        cost: int = 0,
        on_heap: bool = False,
    ) -> None:
        def task() -> None:
            try:
                if not self.result.done():
                    self._shop.renderer.enter_thread()
                    work()
            except BaseException as error:
                if rows:
                    names = ", ".join(
                        repr(str(self._shop.videos.path(self._wanted[row].sample))) for row in rows
                    )
                    cause, error = error, RuntimeError(f"loading {names} failed: {error!r}")
                    error.__cause__ = cause
                with suppress(Exception):  # it may be cancelled, or have failed already
                    self.result.set_exception(error)
            if self.result.done():
                self._drop_parked()

        self._shop.workers.submit(self._priority, cost, on_heap, task)

    def _drop_parked(self) -> None:
        with self._lock:
            parked, self._parked = self._parked, {}
        self._shop.workers.unpark(sum(cost for _, cost in parked.values()))

    # Planning a round

    def _begin(self) -> None:
        shop, recipe = self._shop, self._shop.recipe
        self._clips: torch.Tensor | None = None
        self._tile_jobs = np.zeros((self._size, len(recipe.views)), JOB)
        self._tiles = []
        for view, noise in recipe.noises.items():
            shape = (self._size, *TILES.shape(1, noise.tile_size(recipe.size)))
            self._tiles.append(torch.empty(shape, dtype=TILES.dtype, device=shop.renderer.device))
            self._tile_jobs[:, view] = TILES.jobs_for(self._tiles[-1])
        self._start_round()

    def _start_round(self) -> None:
        self._round += 1
        with self._shop.meter.timing("plan"):
            self._plan_round()
        chunks = list(self._chunks())
        self._tiled: set[int] = set()
        self._chunks_left = len(chunks)
        for rows, cost, use_dali in chunks:
            on_heap = not use_dali or self._shop.renderer.device.type == "cpu"
            self._submit(partial(self._make, rows, use_dali), rows, cost, on_heap)

    def _plan_round(self) -> None:
        shop, size, missing = self._shop, self._size, self._missing
        samples, entries = self._cast()
        draws = np.resize(self._picks.draws, len(samples))
        draws[size:] ^= 1 << 62
        spans = shop.videos.catalog.spans
        dice = Dice(draws, *self._key)
        plan = make_plan(
            shop.recipe,
            dice,
            shop.videos.keys[samples],
            entries,
            None if spans is None else spans[samples],
        )
        self._plan, donors = plan, plan.donors

        positions = np.searchsorted(shop.videos.usable, samples)
        facts = {
            "video": positions,
            "frame_index": plan.frame_index,
            "valid": plan.valid,
            "noise_weight": donors.weight,
            "donor_video": np.where(donors.row < 0, -1, positions[donors.row]),
            "donor_frame": donors.frame,
        }
        for name, values in facts.items():
            self._facts.setdefault(name, values[:size].copy())[missing] = values[:size][missing]

        # The donor's row for each tile that is still needed, else -1.
        self._donor_rows = np.where(missing[:, None], donors.row[:size], -1)
        self._gifts: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for row, view in np.argwhere(self._donor_rows >= 0).tolist():
            self._gifts[int(donors.row[row, view])].append((row, view))
        own = plan.frame_index.reshape(len(samples), -1).tolist()
        lucks, self._wanted = dice.below("decoding", 1 << 52).tolist(), {}
        for row, (sample, entry) in enumerate(zip(samples.tolist(), entries, strict=True)):
            frames = self._donated(row) + (own[row] if row < size and missing[row] else [])
            if frames:
                self._wanted[row] = Wanted(sample, entry, np.array(sorted(set(frames))), lucks[row])

    def _donated(self, row: int) -> list[int]:
        """The frame for each tile that a row donates."""
        return [int(self._plan.donors.frame[place]) for place in self._gifts.get(row, ())]

    def _cast(self) -> tuple[np.ndarray, list[Entry]]:
        """The sample and entry of each row, with stand-ins for bad videos."""
        keys = self._shop.videos.keys
        while True:
            bad = np.isin(self._samples, list(self._bad)) & self._missing
            good = self._samples[~np.isin(self._samples, list(self._bad))]
            if bad.any():
                stand_ins = good if len(good) else np.array([self._spare()])
                self._samples[bad] = stand_ins[np.flatnonzero(bad) % len(stand_ins)]
                self._filler |= bad
                continue
            # A row that is made but has since proved bad keeps its pixels, and donates no more.
            samples = np.where(np.isin(self._samples, list(self._bad)), good[0], self._samples)
            if self._shop.recipe.noises and not np.ptp(keys[samples]):
                samples = np.append(samples, self._spare(unlike=keys[samples[0]]))
            entries = []
            try:
                for sample in samples.tolist():
                    entries.append(self._shop.videos.entry(sample))
            except FILE_ERRORS as error:
                self._fail(sample, error)
            else:
                return samples, entries

    def _spare(self, unlike: int | None = None) -> int:
        """A video from outside the batch, whose file's key is not `unlike`."""
        usable = self._shop.videos.usable
        start = int(Dice(self._picks.draws[:1], *self._key).below("spare", len(usable))[0])
        for step in range(len(usable)):
            sample = int(usable[(start + step) % len(usable)])
            if sample not in self._bad and self._shop.videos.keys[sample] != unlike:
                return sample
        self._shop.videos.report_bad()
        reasons = self._shop.videos.reasons
        sample = min(self._bad)
        path = str(self._shop.videos.path(sample))
        raise DataError(f"too few videos are left for a batch; {path!r}: {reasons[sample]}")

    def _fail(self, sample: int, error: Exception, entry: Entry | None = None) -> None:
        videos = self._shop.videos
        rounds = self._stale_in[sample]
        rounds.add(self._round)
        if isinstance(error, StaleEntry) and len(rounds) <= 2:
            with suppress(*FILE_ERRORS):  # the next read will meet the same error
                videos.rescan(sample, entry, decode=len(rounds) == 2)  # its times may be the lie
            return
        self._bad.add(sample)
        videos.reasons[sample] = describe(error)

    def _chunks(self) -> Iterator[tuple[list[int], int, bool]]:
        """Rows to decode together, their bytes, and whether DALI decodes them."""
        router, total = self._shop.router, 0
        rows: list[int] = []
        for row, wanted in self._wanted.items():
            use_dali = router.uses_dali(wanted.sample, wanted.entry)
            cost = router.cost(wanted, use_dali)
            if not use_dali:
                yield [row], cost, False
                continue
            if rows and (len(rows) == router.most_at_once or total + cost > self._shop.chunk_bytes):
                yield rows, total, True
                rows, total = [], 0
            rows, total = [*rows, row], total + cost
        if rows:
            yield rows, total, True

    # Making a chunk

    def _make(self, rows: list[int], use_dali: bool) -> None:
        shop = self._shop
        decoded = self._decode({row: self._wanted[row] for row in rows}, use_dali)
        ready, stranded = {}, {}
        with self._lock:
            for row, pictures in decoded.items():
                if row < self._size and self._missing[row]:
                    cost = shop.router.cost(self._wanted[row], use_dali)
                    if not self._lacks(row):
                        ready[row] = pictures
                    elif shop.workers.park(cost):
                        self._parked[row] = pictures, cost
                    else:
                        stranded[row] = pictures
        for row, pictures in stranded.items():  # no room to wait, so fetch the donors' frames again
            for donor in self._lacks(row):
                wanted = self._wanted[donor]._replace(frames=np.unique(self._donated(donor)))
                self._decode({donor: wanted}, shop.router.uses_dali(wanted.sample, wanted.entry))
            if not self._lacks(row):
                ready[row] = pictures
        with self._lock:
            woken = {
                row: self._parked.pop(row) for row in list(self._parked) if not self._lacks(row)
            }
        try:
            self._render(ready | {row: pictures for row, (pictures, _) in woken.items()})
        finally:
            shop.workers.unpark(sum(cost for _, cost in woken.values()))

        with self._lock:
            self._chunks_left -= 1
            last = not self._chunks_left
        if last:
            self._drop_parked()
            self._submit(self._start_round if self._missing.any() else self._finish)

    def _lacks(self, row: int) -> set[int]:
        """The donors whose tiles for `row` are not made yet."""
        return set(self._donor_rows[row].tolist()) - self._tiled - {-1}

    def _decode(self, wanted: dict[int, Wanted], use_dali: bool) -> dict[int, Pictures]:
        """Decode some rows, and make the tiles that they donate."""
        outcomes = self._shop.router.decode(list(wanted.values()), use_dali)
        decoded, tiles = {}, []
        for row, outcome in zip(wanted, outcomes, strict=True):
            if isinstance(outcome, Exception):
                self._fail(wanted[row].sample, outcome, wanted[row].entry)
                continue
            decoded[row] = outcome
            if row in self._gifts:
                jobs = self._tile_jobs[tuple(zip(*self._gifts[row], strict=True))]
                frames = np.array(self._donated(row))[:, None]
                tiles.append(Clips(outcome, jobs, whole_frame(*outcome.stream.size), frames))
        self._launch(tiles, cubic=False)
        with self._lock:
            self._tiled.update(decoded)
        return decoded

    def _render(self, ready: dict[int, Pictures]) -> None:
        if not ready:
            return
        plan, clips, rows = self._plan, [], list(ready)
        jobs = self._clip_jobs()[rows]
        add_noise(jobs, self._tile_jobs[rows], plan.donors.weight[rows])
        for own, (row, pictures) in zip(jobs, ready.items(), strict=True):
            # A still that was altered for each view on its own comes as one frame a view.
            altered = len(pictures.frames) > len(self._wanted[row].frames)
            frames = pictures.frames[:, None] if altered else plan.frame_index[row]
            clips.append(Clips(pictures, own, plan.looks[row], frames))
        self._launch(clips, cubic=self._shop.recipe.interpolation == "bicubic")
        self._missing[rows] = False

    def _clip_jobs(self) -> np.ndarray:
        """The tensor is made as late as can be: by then the caller may have dropped another."""
        shop, recipe = self._shop, self._shop.recipe
        with self._lock:
            if self._clips is None:
                clip = shop.output.shape(recipe.frames, recipe.size)
                self._clips = shop.renderer.new_clips(
                    (*self._tile_jobs.shape, *clip), shop.output.dtype
                )
                self._jobs = shop.output.jobs_for(self._clips)
        return self._jobs

    def _launch(self, clips: list[Clips], *, cubic: bool) -> None:
        """Returns when the kernel has finished, so the decoded frames may then be freed."""
        if clips:
            with self._shop.meter.timing("render"):
                self._shop.renderer.run(pack(clips, cubic=cubic))

    def _finish(self) -> None:
        shop, labels = self._shop, self._shop.videos.catalog.labels
        arrays = self._facts | {"filler": self._filler}
        arrays |= {} if labels is None else {"label": labels[self._samples]}
        values: dict[str, Any] = {"label": None, "views": tuple(v.name for v in shop.recipe.views)}
        values["clips"] = self._clips
        values |= {name: torch.from_numpy(a).to(shop.renderer.device) for name, a in arrays.items()}
        batch = PairBatch(**values)
        if shop.finish:
            batch = shop.finish(batch, self._samples, Dice(self._picks.draws, *self._key))
        del self._clips, self._tiles, self._wanted
        self.result.set_result(batch)
