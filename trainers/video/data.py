"""The loaders that a video run trains and evaluates with."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dali_pipes import VideoPairLoader, presets
from dali_pipes.trainers.distributed import collect, world_size
from dali_pipes.trainers.logs import progress_bar
from dali_pipes.trainers.settings import EmbedSettings
from dali_pipes.trainers.step import autocast
from dali_pipes.trainers.video.settings import VideoSettings


def training_loader(
    settings: VideoSettings, device: torch.device, **keywords: Any
) -> VideoPairLoader:
    """Whole batches of a run's data or, if it is smaller than one batch, all of it at each step."""
    open_loader = partial(
        VideoPairLoader,
        settings.data,
        settings.batch_size,
        root=settings.root,
        split=settings.split,
        frames=settings.frames,
        size=settings.size,
        strides=settings.strides,
        fps=settings.fps,
        single_shot=settings.single_shot,
        seed=settings.seed,
        threads=settings.threads,
        index=settings.index,
        device=device,
        **keywords,
    )
    loader = open_loader(drop_last=False)
    if len(loader.paths) < settings.batch_size * world_size():
        return loader
    return open_loader(drop_last=True)


def evaluation_loader(
    data: Path, trained: VideoSettings, asked: EmbedSettings, device: torch.device, **keywords: Any
) -> VideoPairLoader:
    """Evenly spaced clips of each video, at the size and first stride that the run trained with."""
    return VideoPairLoader(
        data,
        asked.batch_size,
        frames=trained.frames,
        size=trained.size,
        fps=trained.fps,
        threads=asked.threads,
        index=asked.index or trained.index,
        device=device,
        **presets.evaluation(asked.clips, asked.crops, stride=trained.strides[0]),
        **asked.model_dump(include={"root", "split", "classes", "columns", "encoding"}) | keywords,
    )


@torch.no_grad()
def average_over_clips(
    model: Callable[[Tensor], Tensor], loader: VideoPairLoader, precision: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Each readable video's mean output, from all ranks, on the CPU.

    Returns:
        (N,) rising positions in `loader.paths`, and (N, D) float32.
    """
    videos, outputs = [], []
    with loader, progress_bar() as bar:
        task = bar.add_task("embedding", total=len(loader), figures="")
        for batch in loader:
            with autocast(loader.device, precision):
                per_clip = model(batch.clips.flatten(0, 1))
            means = per_clip.float().unflatten(0, batch.clips.shape[:2]).mean(1)
            real = ~batch.filler.cpu()
            videos.append(batch.video.cpu()[real])
            outputs.append(means.cpu()[real])
            bar.advance(task)
    video, output = collect(torch.cat(videos), torch.cat(outputs))
    return video, output
