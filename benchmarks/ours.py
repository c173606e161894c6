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
    }
    source: list[Any] = work.paths
    make: Any = dali_pipes.VideoPairLoader
    if work.kind.endswith("text"):
        source = [dali_pipes.Record(path, caption=f"file {n}") for n, path in enumerate(source)]
        make = dali_pipes.VideoTextLoader
    if work.kind == "image-text":
        make, settings = dali_pipes.ImageTextLoader, settings | dali_pipes.presets.clip()
    else:  # as the peers draw: each view anywhere in the video
        settings |= {"frames": work.frames, "window": None}
    if work.kind == "clip":
        settings["views"] = [View("clip", speed=4)]
    made = make(source, work.batch_size, **settings | changes)

    def one_pass() -> Batches:
        for batch in made:
            views = batch.clips.squeeze(1) if work.kind == "image-text" else batch.clips
            yield views, batch.video.tolist()
            del batch, views  # as a training step would have, before it asks for the next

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
