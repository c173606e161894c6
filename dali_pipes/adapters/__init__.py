"""For trainers that want more than an iterable, or another shape of batch.

A plain loop, Lightning's `Trainer` and Accelerate take a loader as it is. Hugging Face's `Trainer`
is in `dali_pipes.adapters.huggingface`. Nothing here imports a trainer.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.dataloader import _DatasetKind

from dali_pipes import checks
from dali_pipes.loaders.pair import VideoPairLoader

__all__ = ["Adapted", "for_fabric", "for_lightly", "for_slowfast", "in_layout"]


class _EpochSetter(DistributedSampler[int]):
    """Trainers set the epoch through a sampler, and SlowFast only through one of this type."""

    def __init__(self, loader: VideoPairLoader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


class _Count:
    """Stands where trainers look for a dataset, of which they want only the size."""

    def __init__(self, count: int) -> None:
        self.num_videos = count

    def __len__(self) -> int:
        return self.num_videos


class Adapted:
    """A loader whose batches pass through `convert`. Its other attributes are the loader's."""

    _dataset_kind = _DatasetKind.Map

    def __init__(
        self, loader: VideoPairLoader, convert: Callable[[Any], Any], rows_per_video: int = 1
    ) -> None:
        self.loader, self._convert = loader, convert
        self.sampler = _EpochSetter(loader)
        self.dataset = _Count(loader.num_videos * rows_per_video)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return map(self._convert, self.loader)

    # Trainers look for these two on the class, where `__getattr__` does not help.

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":  # as while unpickling
            raise AttributeError(name)
        return getattr(self.loader, name)


def in_layout(clips: torch.Tensor, layout: str, wanted: str) -> torch.Tensor:
    """A view of `clips`, whose last axes are as in `layout`, with those axes as in `wanted`."""
    axes = [layout.index(axis) - len(layout) for axis in wanted]
    return clips.movedim(axes, list(range(-len(layout), 0)))


def _labels(batch: Any) -> torch.Tensor:
    return torch.zeros_like(batch.video) if batch.label is None else batch.label


def for_lightly(loader: VideoPairLoader) -> Adapted:
    """Batches of `(list of views, labels, file names)`. Without labels, all are 0."""
    return Adapted(loader, partial(_lightly_batch, loader))


def _lightly_batch(loader: VideoPairLoader, batch: Any) -> tuple[Any, ...]:
    return list(batch), _labels(batch), [loader.name_of(video) for video in batch.video.tolist()]


def for_slowfast(
    loader: VideoPairLoader, *, alpha: int | None = None, views_as_rows: bool = False
) -> Adapted:
    """Batches of `(inputs, labels, index, time, meta)`.

    `inputs` is a list of pathways, each (B, C, T, H, W); with several views, a list of such lists.
    `time` is (B, V, 2): each clip's first and last frame. `meta` holds "filler" and "valid".

    Args:
        alpha: Put a slow pathway, with 1/alpha of the frames, before the fast one.
        views_as_rows: For testing: B × V rows of one view, numbered `video * V + view`.
    """
    if alpha is not None:
        checks.whole("alpha", alpha, 1, loader.recipe.frames)
    convert = partial(_slowfast_batch, loader.output.layout, alpha, views_as_rows)
    return Adapted(loader, convert, len(loader.recipe.views) if views_as_rows else 1)


def _slowfast_batch(layout: str, alpha: int | None, as_rows: bool, batch: Any) -> tuple[Any, ...]:
    clips, labels, index = in_layout(batch.clips, layout, "CTHW"), _labels(batch), batch.video
    time, filler, valid = batch.frame_index[..., [0, -1]], batch.filler, batch.valid
    if as_rows:
        count = clips.shape[1]
        index = (index[:, None] * count + torch.arange(count, device=index.device)).flatten()
        labels, filler = (each.repeat_interleave(count, 0) for each in (labels, filler))
        clips, time, valid = (each.flatten(0, 1)[:, None] for each in (clips, time, valid))
    views = [[view] for view in clips.unbind(1)]
    if alpha is not None:
        frames = clips.shape[3]
        slow = torch.linspace(0, frames - 1, frames // alpha).long().to(clips.device)
        views = [[fast.index_select(2, slow), fast] for (fast,) in views]
    inputs = views if len(views) > 1 else views[0]
    return inputs, labels, index, time, {"filler": filler, "valid": valid}


class _Unshardable(IterableDataset[Any]):
    """Fabric leaves an iterable dataset's sharding alone. Accelerate would shard it again."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "the result of for_fabric was rebuilt from its dataset, which would shard it twice; "
            "give other trainers the loader itself"
        )


class _ForFabric(DataLoader[Any]):
    # Its sampler has no `set_epoch`: Fabric counts epochs from 0 even in a resumed run.

    def __init__(self, loader: VideoPairLoader | Adapted) -> None:
        super().__init__(_Unshardable(loader.num_videos), batch_size=loader.batch_size)
        self.loader = loader
        # Fabric's wrapper takes over an instance's attributes, but not its class's.
        for name in ("set_epoch", "state_dict", "load_state_dict", "stats", "close"):
            setattr(self, name, getattr(loader, name))

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Any:
        return iter(self.loader)


def for_fabric(loader: VideoPairLoader | Adapted) -> DataLoader[Any]:
    """A real `DataLoader`, which `Fabric.setup_dataloaders` insists on."""
    return _ForFabric(loader)
