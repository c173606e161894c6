"""Stock DALI: its own reader and operators, with one pipeline for each worker.

The reader gives windows on a fixed grid, so the four views are cut from one window of every other
frame. That is less to decode than the other contenders have.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from nvidia.dali import fn, pipeline_def, types

from dali_pipes.benchmarks.work import Batches, Turns, Work


def _sometimes(probability: float, low: float, high: float, otherwise: float) -> Any:
    chosen = fn.cast(fn.random.coin_flip(probability=probability), dtype=types.FLOAT)
    return chosen * fn.random.uniform(range=(low, high)) + (1 - chosen) * otherwise


def view(clip: Any, donor: Any, size: int) -> Any:
    clip = fn.random_resized_crop(clip, size=size, random_area=(0.3, 1))
    clip = fn.color_twist(
        clip,
        brightness=_sometimes(0.8, 0.6, 1.4, 1),
        contrast=_sometimes(0.8, 0.6, 1.4, 1),
        saturation=_sometimes(0.8, 0.6, 1.4, 1) * fn.random.coin_flip(probability=0.8),
        hue=_sometimes(0.8, -36, 36, 0),
    )
    clip = fn.gaussian_blur(clip, sigma=_sometimes(0.5, 0.1, 2, 0.1))
    if donor is not None:
        clip = fn.reshape(0.7 * clip + 0.3 * donor, layout="FHWC")
    return fn.crop_mirror_normalize(
        clip, mean=114.75, std=57.375, mirror=fn.random.coin_flip(), output_layout="CFHW"
    )


@pipeline_def
def _quadruples(work: Work) -> Any:
    frames, size, gpu = work.frames, work.size, work.device != "cpu"
    read = fn.readers.video if gpu else fn.experimental.readers.video
    video, _ = read(
        device="gpu" if gpu else "cpu",
        filenames=work.paths,
        labels=list(range(len(work.paths))),
        sequence_length=2 * frames,
        stride=2,
        random_shuffle=True,
        initial_fill=work.batch_size,
    )
    tile = fn.resize(video[:1], size=[-(-size // 3)] * 2)
    row = fn.cat(tile, tile, tile, axis=2)
    donors = fn.cat(row, row, row, axis=1)[:, :size, :size]
    donors = fn.permute_batch(
        donors, indices=fn.batch_permutation(no_fixed_points=work.batch_size > 1)
    )
    clips = (video[:frames], video[frames:], video[::2], video[1::2])
    views = [view(clip, donors if j % 2 else None, size) for j, clip in enumerate(clips)]
    return fn.stack(*views)


def videos(work: Work, workers: int, turns: Turns) -> Callable[[], Batches]:
    gpu = None if work.device == "cpu" else torch.device(work.device).index or 0
    pipelines = [
        _quadruples(work, batch_size=work.batch_size, num_threads=2, device_id=gpu, seed=seed + 1)
        for seed in range(workers)
    ]
    return passes(pipelines, work, turns)


def passes(pipelines: list[Any], work: Work, turns: Turns) -> Callable[[], Batches]:
    """Take batches from each pipeline in turn."""

    def one_pass() -> Batches:
        for pipeline in pipelines:  # what they made ahead between passes is not free
            for _ in range(pipeline.prefetch_queue_depth):
                pipeline.run()
        order = itertools.islice(itertools.cycle(pipelines), turns.count // work.batch_size)
        return ((torch.from_dlpack(pipeline.run()[0].as_tensor()), []) for pipeline in order)

    return one_pass
