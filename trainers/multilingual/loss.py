"""Losses over an anchor's candidates, which all share the anchor's image."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipes import checks
from dali_pipes.trainers.distributed import mean_over_ranks


def weak_pair_loss(
    joint: Tensor,
    text: Tensor,
    *,
    kl_weight: float = 1.0,
    temperature: float | None = None,
    valid: Tensor | None = None,
) -> Tensor:
    """The mean of the contrastive loss and `kl_weight` × KL. See `candidate_losses`.

    Across ranks, all must call this together; DDP's average is the whole batch's gradient.
    """
    contrastive, divergence, _ = candidate_losses(joint, text, temperature, valid)
    losses = contrastive + checks.number("kl_weight", kl_weight) * divergence
    return mean_over_ranks(losses, None if valid is None else valid[:, :2].all(1).to(joint.device))


def candidate_losses(
    joint: Tensor, text: Tensor, temperature: float | None = None, valid: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's contrastive loss, KL(joint ‖ text) and text-only loss: (B,), float32 or wider.

    The divergence sends no gradient to `text`.

    Args:
        joint: (B, 2 + K, D) of one image with the anchor, the positive and K negative captions.
        text: (B, 2 + K, D) of those captions alone.
        temperature: None scores candidates by −distance, and a number by cosine / temperature.
        valid: (B, 2 + K). False leaves out a negative or, for the first two, the whole row.
    """
    if joint.ndim != 3 or text.ndim != 3 or joint.shape[:2] != text.shape[:2] or joint.shape[1] < 2:
        shapes = tuple(joint.shape), tuple(text.shape)
        checks.refuse("the shapes of joint and text", shapes, "(B, 2 + K, D) twice")
    if valid is None:
        valid = torch.ones(joint.shape[:2], dtype=torch.bool)
    if valid.shape != joint.shape[:2]:
        checks.refuse("the shape of valid", tuple(valid.shape), str(tuple(joint.shape[:2])))
    valid = valid.to(joint.device, torch.bool)
    valid = valid & valid[:, :2].all(1, keepdim=True)
    with torch.autocast(joint.device.type, enabled=False):
        fused, alone = (log_probabilities(each, temperature, valid) for each in (joint, text))
        ratio = torch.where(valid[:, 1:], fused - alone.detach(), 0)
        return -fused[:, 0], (fused.exp() * ratio).sum(1), -alone[:, 0]


def log_probabilities(embeddings: Tensor, temperature: float | None, valid: Tensor) -> Tensor:
    """(B, 1 + K) over the candidates of `embeddings` (B, 2 + K, D), the positive first."""
    wide = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
    wide = torch.where(valid[..., None], wide, 0)
    if temperature is None:
        # Unlike a written-out square root, this has a gradient of 0 at distance 0.
        logits = -torch.linalg.vector_norm(wide[:, :1] - wide[:, 1:], dim=-1)
    else:
        unit = F.normalize(wide, dim=-1)
        logits = (unit[:, :1] * unit[:, 1:]).sum(-1) / checks.positive("temperature", temperature)
    negatives = logits[:, 1:].masked_fill(~valid[:, 2:], -math.inf)
    return torch.cat([logits[:, :1], negatives], 1).log_softmax(1)
