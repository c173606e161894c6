"""Our loaders as contenders, and the two floors."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

import dali_pipes
from dali_pipes import Augment, View
from dali_pipes.benchmarks.work import Batches, Turns, Work


class _Files:
    """`Turns` as positions among the files. With a sampler, nothing is prefetched past a pass."""

    def __init__(self, turns: Turns, files: int) -> None:
        self._turns, self._files = turns, files

    def __len__(self) -> int:
        return len(self._turns)

    def __iter__(self) -> Iterator[int]:
        return (turn % self._files for turn in self._turns)


def loader(work: Work, workers: int, turns: Turns, **changes: Any) -> Callable[[], Batches]:
    settings: dict[str, Any] = {
        "size": work.size,
        "device": work.device,
        "threads": workers,
        "sampler": _Files(turns, len(work.paths)),
        "frames": work.frames,
        "window": None,  # as the peers draw: each view anywhere in the video
    }
    if work.kind != "quadruple":
        settings["views"] = [View("clip", speed=4 if work.kind == "clip" else "spread")]
    made = dali_pipes.VideoPairLoader(work.paths, work.batch_size, **settings | changes)

    def one_pass() -> Batches:
        for batch in made:
            yield batch.clips, batch.video.tolist()
            del batch  # as a training step would have, before it asks for the next

    return one_pass


def decoding_alone(work: Work, workers: int, turns: Turns) -> Callable[[], Batches]:
    """The same frames, of which only a speck is rendered."""
    return loader(work, workers, turns, size=1, augment=Augment.only(area=0.001))


def writing_alone(work: Work, workers: int, turns: Turns) -> Callable[[], Batches]:
    """Filling a batch that is allocated already."""
    torch.set_num_threads(workers)
    clips = torch.empty(work.shape, device=work.device)

    def one_pass() -> Batches:
        for _ in range(turns.count // work.batch_size):
            yield clips.fill_(1), []

    return one_pass
