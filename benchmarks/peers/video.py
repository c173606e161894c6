"""A video library and torchvision, making the same clips as our loader.

*Stock* uses torchvision's v2 transforms as its documentation shows them. *Tuned* is an expert's
version, with colour and blur as matrix products. Both decode each video once.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torchvision.transforms.v2.functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from dali_pipes.benchmarks.peers.readers import reader
from dali_pipes.benchmarks.work import Batches, Turns, Work

Decoded = tuple[torch.Tensor, np.ndarray, int]
"""Unique frames, each view's places among them, and the file's position."""


class Frames(Dataset[Decoded]):
    """Draws each view's frames, and decodes them."""

    def __init__(self, work: Work, library: str, device: str = "cpu") -> None:
        self.work, self.read, self.device = work, reader(library), device

    def __getitem__(self, turn: int) -> Decoded:
        file, views = turn % len(self.work.paths), np.zeros(0)

        def choose(count: int) -> list[int]:
            nonlocal views
            views = self._draw(np.random.default_rng(turn), max(1, count - 3))  # headers overstate
            return np.unique(views).tolist()

        try:
            frames = self.read(self.work.paths[file], choose, self.device)
        except Exception:
            nothing = torch.zeros(1, 3, 8, 8, dtype=torch.uint8, device=self.device)
            return nothing, np.zeros((self.work.shape[1], self.work.frames), int), ~file
        return frames, np.searchsorted(np.unique(views), views), file

    def _draw(self, random: np.random.Generator, count: int) -> np.ndarray:
        steps, last = np.arange(self.work.frames), self.work.frames - 1
        if self.work.kind == "video-text":
            return ((steps + random.random((1, len(steps)))) * count / len(steps)).astype(int)
        own, other = random.permutation([2, 4] if count > 4 * last else [1, 2])
        strides = (own, own, other, other) if self.work.kind == "quadruple" else [max(own, other)]
        views = [random.integers(max(1, count - each * last)) + each * steps for each in strides]
        return np.minimum(views, count - 1)


class Augmentation:
    """Turns one video's frames into its views, on the device that they are on."""

    def __init__(self, size: int, style: str) -> None:
        self.size, self.tuned = size, style == "tuned"
        self.crop = v2.RandomResizedCrop(size, scale=(0.3, 1.0), antialias=True)
        self.flip = v2.RandomHorizontalFlip()
        jitter = v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
        self.colour = v2.Compose([jitter, v2.RandomGrayscale(0.2)])
        self.blur = v2.RandomApply([v2.GaussianBlur(size // 20 * 2 + 1, (0.1, 2.0))], 0.5)
        self.donor = torch.zeros(3, 64, 64, dtype=torch.uint8)

    def __call__(self, decoded: Decoded) -> tuple[torch.Tensor, int]:
        frames, views, file = decoded
        clips = [self.view(frames[places], noisy=j % 2) for j, places in enumerate(views)]
        self.donor = frames[0]  # the previous video donates, so nothing more is decoded
        return torch.stack(clips), file

    def view(self, clip: torch.Tensor, noisy: int) -> torch.Tensor:
        clip = self.flip(self.crop(clip))
        clip = self.fast_colour(clip) if self.tuned else self.blur(self.colour(clip)).float()
        if noisy:
            tile = F.resize(self.donor.to(clip.device), [-(-self.size // 3)] * 2, antialias=True)
            clip.lerp_(tile.repeat(1, 3, 3)[:, : self.size, : self.size].float(), 0.3)
        return clip.sub_(114.75).div_(57.375).permute(1, 0, 2, 3)

    def fast_colour(self, clip: torch.Tensor) -> torch.Tensor:
        device = clip.device
        matrix = torch.eye(3, device=device) + 0.1 * torch.randn(3, 3, device=device)
        clip = (
            (matrix @ clip.contiguous().flatten(2).float()).add_(1).clamp_(0, 255).view(clip.shape)
        )
        if torch.rand(()) < 0.5:  # a separable blur, as two banded matrix products
            at, sigma = torch.arange(self.size, device=device), 0.1 + 1.9 * float(torch.rand(()))
            band = torch.softmax(-0.5 * ((at[:, None] - at) / sigma) ** 2, 1)
            band.masked_fill_(band < 1e-4, 0)
            clip = band @ (clip @ band.T)
        return clip


class Clips(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, frames: Frames, augment: Augmentation) -> None:
        self.frames, self.augment = frames, augment

    def __getitem__(self, turn: int) -> tuple[torch.Tensor, int]:
        return self.augment(self.frames[turn])


def data_loader(dataset: Any, work: Work, workers: int, turns: Turns, **options: Any) -> Any:
    options = {"batch_size": work.batch_size, "pin_memory": work.device != "cpu"} | options
    return DataLoader(
        dataset, sampler=turns, num_workers=workers, persistent_workers=True, **options
    )


def to_device(loader: Any, work: Work) -> Callable[[], Batches]:
    def one_pass() -> Batches:
        for pixels, files in loader:
            yield pixels.to(work.device, non_blocking=True), files.tolist()
            del pixels

    return one_pass


def in_data_loader(
    library: str, style: str, work: Work, workers: int, turns: Turns
) -> Callable[[], Batches]:
    """Everything in worker processes."""
    clips = Clips(Frames(work, library), Augmentation(work.size, style))
    return to_device(data_loader(clips, work, workers, turns), work)


def _batched(samples: Any, batch_size: int) -> Batches:
    for batch in zip(*[iter(samples)] * batch_size, strict=True):
        clips, files = zip(*batch, strict=True)
        yield torch.stack(clips), list(files)


def augmenting_on_device(work: Work, workers: int, turns: Turns) -> Callable[[], Batches]:
    """Worker processes decode, and the device augments."""
    loader = data_loader(Frames(work, "torchcodec"), work, workers, turns, batch_size=None)
    augment = Augmentation(work.size, "tuned")
    return lambda: _batched(
        (
            augment((frames.to(work.device, non_blocking=True), views.numpy(), file))
            for frames, views, file in loader
        ),
        work.batch_size,
    )


def in_threads(library: str, work: Work, workers: int, turns: Turns) -> Callable[[], Batches]:
    """Threads decode and augment on the device."""
    clips = Clips(Frames(work, library, work.device), Augmentation(work.size, "tuned"))
    pool = ThreadPoolExecutor(workers)

    def samples() -> Any:
        ahead: deque[Any] = deque()
        for turn in turns:
            ahead.append(pool.submit(clips.__getitem__, turn))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        yield from (each.result() for each in ahead)

    return lambda: _batched(samples(), work.batch_size)
