"""Optimisers for large batches, with learning-rate scaling and warm-up."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

# Per optimiser: the learning rate and weight decay at 256 samples, and the exponent of the scaling.
_DEFAULTS = {
    "adamw": (2e-3, 0.05, 0.5),
    "lamb": (5e-3, 0.05, 0.5),
    "sgd": (0.1, 1e-4, 1.0),
    "lars": (0.3, 1e-6, 1.0),
}
REFERENCE_BATCH = 256


def build_optimizer(
    model: nn.Module,
    name: str = "adamw",
    *,
    batch_size: int,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    scale: bool = True,
    rate_factors: Mapping[str, float] | None = None,
) -> torch.optim.Optimizer:
    """An optimiser for the trainable parameters of `model`.

    Biases, norms and scalars get no weight decay and, in LARS and LAMB, no layer-wise rate.

    Args:
        name: "adamw", "sgd", "lars" or "lamb". The last two are timm's.
        batch_size: samples in a step, over all ranks.
        learning_rate: the rate at a batch of 256. None: one that suits the optimiser.
        weight_decay: None: one that suits the optimiser.
        scale: scale the rate with the batch: in proportion for SGD and LARS, and by the square
            root for AdamW and LAMB. False uses `learning_rate` as it is.
        rate_factors: multiplies the rate of parameters by the start of their name, as in
            {"model.encoder.": 0.1}. The first match counts.
    """
    if name not in _DEFAULTS:
        raise ValueError(f"the optimizer must be one of {', '.join(_DEFAULTS)}, got {name!r}")
    usual_rate, usual_decay, exponent = _DEFAULTS[name]
    rate = usual_rate if learning_rate is None else learning_rate
    decay = usual_decay if weight_decay is None else weight_decay
    if scale:
        rate *= (batch_size / REFERENCE_BATCH) ** exponent
    groups: list[dict[str, Any]] = [
        {"params": members, "lr": rate * factor, "weight_decay": decay if decays else 0.0}
        for (factor, decays), members in _group(model.named_parameters(), rate_factors or {})
    ]
    if name == "adamw":
        return torch.optim.AdamW(groups, lr=rate)
    if name == "sgd":
        return torch.optim.SGD(groups, lr=rate, momentum=0.9)
    if decay == 0:
        # timm would quietly turn into plain SGD or Adam: it adapts only the groups that decay.
        for group in groups:
            group["always_adapt"] = group["params"][0].ndim > 1
    from timm.optim import Lamb, Lars

    return Lars(groups, lr=rate, momentum=0.9) if name == "lars" else Lamb(groups, lr=rate)


def _group(
    parameters: Iterable[tuple[str, nn.Parameter]], factors: Mapping[str, float]
) -> list[tuple[tuple[float, bool], list[nn.Parameter]]]:
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in parameters:
        if parameter.requires_grad:
            factor = next((f for start, f in factors.items() if name.startswith(start)), 1.0)
            groups.setdefault((factor, parameter.ndim > 1), []).append(parameter)
    return list(groups.items())


def warmup_cosine(progress: float, warmup: float = 0.05) -> float:
    """The learning rate's factor at `progress` (0 to 1): up for the share `warmup`, then to 0."""
    if progress < warmup:
        return progress / warmup
    return 0.5 + 0.5 * math.cos(math.pi * min((progress - warmup) / (1 - warmup), 1))
