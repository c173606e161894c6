"""What a loader yields."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch


@dataclass(repr=False, eq=False)
class PairBatch:
    """Every view of B videos. All tensors are on the loader's device, and the caller's to keep."""

    clips: torch.Tensor
    """(B, V, 3, T, H, W), or with the last four as `layout` orders them."""
    views: tuple[str, ...]
    """The name of each of the V views."""
    video: torch.Tensor
    """(B,) positions in `loader.paths`."""
    label: torch.Tensor | None
    """(B,) or (B, K), with -100 where one is missing; None for unlabelled data."""
    filler: torch.Tensor
    """(B,) True for padding and for stand-ins of damaged videos. Leave these out of metrics."""
    frame_index: torch.Tensor
    """(B, V, T) frame numbers, in the order a player shows them."""
    valid: torch.Tensor
    """(B, V) False where a view could not be made as asked."""
    noise_weight: torch.Tensor
    """(B, V) λ, or 0."""
    donor_video: torch.Tensor
    """(B, V) positions in `loader.paths`, or -1."""
    donor_frame: torch.Tensor
    """(B, V) frame numbers in the donor, or -1."""

    def __getitem__(self, view: str) -> torch.Tensor:
        """One view's clips: (B, 3, T, H, W)."""
        if view not in self.views:
            raise KeyError(f"no view is named {view!r}; the views are {', '.join(self.views)}")
        return self.clips[:, self.views.index(view)]

    def __iter__(self) -> Iterator[torch.Tensor]:
        """The views in turn, so that `anchor, positive = batch` works."""
        return iter(self.clips.unbind(1))

    def __contains__(self, view: object) -> bool:
        return view in self.views

    def __len__(self) -> int:
        return len(self.clips)

    def tensors(self) -> dict[str, torch.Tensor]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    def all_tensors(self) -> list[torch.Tensor]:
        """Including any that a subclass holds inside other fields."""
        return list(self.tensors().values())

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As `Tensor.to`. A dtype applies to the clips alone."""
        clips = self.clips.to(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", False)
        moved: dict[str, Any] = {
            name: clips if name == "clips" else tensor.to(clips.device, non_blocking=non_blocking)
            for name, tensor in self.tensors().items()
        }
        return replace(self, **moved)

    def __repr__(self) -> str:
        clips = f"clips={tuple(self.clips.shape)} {self.clips.dtype} on {self.clips.device}"
        return f"{type(self).__name__}({clips}, views={self.views})"
