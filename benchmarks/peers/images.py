"""Image loaders with open_clip's training transform: a bicubic crop of 90% or more, normalised."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms

from dali_pipes import presets
from dali_pipes.benchmarks.peers.video import data_loader, to_device
from dali_pipes.benchmarks.work import Batches, Turns, Work

_MEAN, _STD = (presets.clip()[name] for name in ("mean", "std"))


class Images(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, work: Work) -> None:
        bicubic = transforms.InterpolationMode.BICUBIC
        self.work, self.crop = (
            work,
            transforms.RandomResizedCrop(work.size, (0.9, 1), interpolation=bicubic),
        )
        self.finish = transforms.Compose([transforms.ToTensor(), transforms.Normalize(_MEAN, _STD)])

    def __getitem__(self, turn: int) -> tuple[torch.Tensor, int]:
        file = turn % len(self.work.paths)
        try:
            return self.finish(self.crop(Image.open(self.work.paths[file])).convert("RGB")), file
        except OSError:
            return torch.zeros(self.work.shape[1:]), ~file


def pillow(work: Work, workers: int, turns: Turns) -> Callable[[], Batches]:
    return to_device(data_loader(Images(work), work, workers, turns), work)


def dali(work: Work, workers: int, turns: Turns) -> Callable[[], Batches]:
    """The pipeline of DALI's own examples, which decodes only the crop."""
    from nvidia.dali import fn, pipeline_def, types

    from dali_pipes.benchmarks.peers.dali import passes

    gpu = work.device != "cpu"

    @pipeline_def(batch_size=work.batch_size, num_threads=workers, prefetch_queue_depth=2)
    def graph() -> Any:
        encoded, _ = fn.readers.file(files=work.paths, name="files")
        image = fn.decoders.image_random_crop(
            encoded, device="mixed" if gpu else "cpu", random_area=(0.9, 1)
        )
        image = fn.resize(
            image, size=[work.size] * 2, interp_type=types.INTERP_CUBIC, antialias=True
        )
        return fn.crop_mirror_normalize(
            image, mean=list(np.multiply(_MEAN, 255)), std=list(np.multiply(_STD, 255))
        )

    return passes(
        [graph(device_id=torch.device(work.device).index or 0 if gpu else None)], work, turns
    )
