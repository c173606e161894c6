"""The contrastive loss over the views of a batch of videos."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipes.trainers.distributed import gather, mean_over_ranks


def quadruple_loss(
    embeddings: Tensor,
    temperature: float | Tensor = 0.1,
    video: Tensor | None = None,
    valid: Tensor | None = None,
    hard_weight: float = 1.0,
    hard_fraction: float = 0.0,
    *,
    across_ranks: bool = True,
) -> Tensor:
    """InfoNCE in which an anchor's negatives are its own later views and all views of other videos.

    Args:
        embeddings: (B, V, D), normalised here. View 0 is the anchor, view 1 its positive, and any
            further views are negatives of that anchor.
        temperature: divides the cosine similarities.
        video: (B,) ids. Rows with the same id are not each other's negatives.
        valid: (B, V). A view marked False takes no part. A row without its anchor or positive is
            left out of the mean. For a loader's batch: `batch.valid & ~batch.filler[:, None]`.
        hard_weight: multiplies the terms of the anchor's own negatives and of the hardest others.
        hard_fraction: the share of other videos' views that count as hardest.
        across_ranks: in a process group, score this rank's anchors against every rank's views. All
            ranks must then call this together.

    Returns:
        The mean loss, in float32 or wider. Across ranks, the average of their results is the whole
        batch's loss, and so is the gradient that DDP makes of them.
    """
    _check(embeddings, temperature, video, valid, hard_weight, hard_fraction)
    count, views, _ = embeddings.shape
    device = embeddings.device
    if valid is None:
        valid = torch.ones(count, views, dtype=torch.bool)
    valid = valid.to(device, torch.bool)
    with torch.autocast(device.type, enabled=False):
        wide = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
        unit = F.normalize(torch.where(valid[..., None], wide, 0), dim=-1)
        shared = [unit, valid] if video is None else [unit, valid, video.to(device)]
        local, shared = gather(*shared) if across_ranks else (slice(0, count), shared)
        all_units, all_valid = shared[:2]
        ids = torch.arange(len(all_units), device=device) if video is None else shared[2]

        anchors = unit[:, 0] / temperature
        positive = (anchors * unit[:, 1]).sum(-1)
        own = torch.einsum("bd,bvd->bv", anchors, unit[:, 2:]).masked_fill(~valid[:, 2:], -math.inf)
        usable = (ids[local, None] != ids)[..., None] & all_valid
        others = (anchors @ all_units.flatten(0, 1).T).masked_fill(~usable.flatten(1), -math.inf)

        if hard_weight != 1:
            # Padding rows must not change how many terms are hard. 1e-9: 0.29 × 100 is 28.99…
            other_rows = max(int(all_valid.any(1).sum()) - 1, 0)
            hardest = others.topk(int(hard_fraction * views * other_rows + 1e-9)).indices
            others = others + torch.zeros_like(others).scatter(1, hardest, math.log(hard_weight))
            own = own + math.log(hard_weight)

        losses = torch.cat([positive[:, None], own, others], dim=1).logsumexp(1) - positive
        counted = valid[:, 0] & valid[:, 1]
        if across_ranks:
            return mean_over_ranks(losses, counted)
        return losses[counted].sum() / counted.sum().clamp(min=1)


def _check(
    embeddings: Tensor,
    temperature: float | Tensor,
    video: Tensor | None,
    valid: Tensor | None,
    hard_weight: float,
    hard_fraction: float,
) -> None:
    shape = tuple(embeddings.shape)
    if len(shape) != 3 or shape[1] < 2:
        raise ValueError(f"embeddings must be (B, V, D) with at least 2 views, got {shape}")
    if video is not None and video.shape != shape[:1]:
        raise ValueError(f"video must have shape {shape[:1]}, got {tuple(video.shape)}")
    if valid is not None and valid.shape != shape[:2]:
        raise ValueError(f"valid must have shape {shape[:2]}, got {tuple(valid.shape)}")
    if not isinstance(temperature, Tensor) and not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")
    if not hard_weight > 0:
        raise ValueError(f"hard_weight must be above 0, got {hard_weight}")
    if not 0 <= hard_fraction <= 1:
        raise ValueError(f"hard_fraction must be from 0 to 1, got {hard_fraction}")
