"""Clip encoders: (N, 3, T, H, W) in, (N, D) out."""

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dali_pipes.errors import DataError
from dali_pipes.trainers.run import load_tensors

ENCODERS = ("r3d_18", "r2plus1d_18", "s3d", "tiny")


class TinyEncoder(nn.Sequential):
    """Three 3-D convolutions and a mean: small enough to train on a CPU."""

    def __init__(self, width: int = 16) -> None:
        layers: list[nn.Module] = []
        channels = [3, width, 2 * width, 4 * width]
        for stage, stride in enumerate([(1, 2, 2), (2, 2, 2), (1, 2, 2)]):
            convolution = nn.Conv3d(channels[stage], channels[stage + 1], 3, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm3d(channels[stage + 1]), nn.ReLU(inplace=True)]
        super().__init__(*layers)

    def forward(self, clips: Tensor) -> Tensor:
        return super().forward(clips).mean((2, 3, 4))


def build_encoder(name: str, weights: Path | None = None) -> nn.Module:
    """An encoder without a classifier, with new weights or those of a file.

    Args:
        name: one of `ENCODERS`, or "module:function" for a function without arguments.
        weights: an encoder's state dict, or a video run's checkpoint.
    """
    encoder = _import_encoder(name) if ":" in name else _known_encoder(name)
    if weights is not None:
        state = load_tensors(weights)
        if not isinstance(state, Mapping):
            raise DataError(f"{weights} is not a state dict")
        if state.get("trainer") == "video":
            state = encoder_weights(state)
        wanted = encoder.state_dict()
        # What is left over, such as a classifier, is of no use here.
        for key, ours in wanted.items():
            if key not in state or getattr(state[key], "shape", ()) != getattr(ours, "shape", ()):
                raise DataError(f"{weights} does not fit {name}: {key} is missing or another shape")
        encoder.load_state_dict({key: state[key] for key in wanted})
    return encoder


def encoder_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The encoder's state dict within a video run's checkpoint."""
    prefix, state = "model.encoder.", checkpoint["method"]
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def _known_encoder(name: str) -> nn.Module:
    if name not in ENCODERS:
        raise ValueError(f"encoder must be {', '.join(ENCODERS)} or module:function, got {name!r}")
    if name == "tiny":
        return TinyEncoder()
    from torchvision.models import get_model

    encoder = get_model(name)
    if name == "s3d":
        # Its own pooling takes nothing smaller than 224×224.
        encoder.avgpool, encoder.classifier = nn.AdaptiveAvgPool3d(1), nn.Identity()
    else:
        encoder.fc = nn.Identity()
    return encoder


def _import_encoder(name: str) -> nn.Module:
    module, _, function = name.partition(":")
    # An installed command, unlike `python -m`, does not look in the working folder.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        build = getattr(import_module(module), function)
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"cannot load the encoder {name!r}: {error}") from error
    encoder = build()
    if not isinstance(encoder, nn.Module):
        raise ValueError(f"{name} must return a torch.nn.Module, got {type(encoder).__name__}")
    return encoder


def feature_width(encoder: nn.Module, frames: int, size: int) -> int:
    """D, from a trial clip. Also finds out, before any data is read, whether clips fit."""
    shape, training = (1, 3, frames, size, size), encoder.training
    device = next(encoder.parameters(), torch.empty(0)).device
    try:
        with torch.no_grad():
            features = encoder.eval()(torch.zeros(shape, device=device))
    except RuntimeError as error:
        raise ValueError(f"the encoder cannot take clips of shape {shape}: {error}") from error
    finally:
        encoder.train(training)
    if not isinstance(features, Tensor) or features.ndim != 2:
        got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise ValueError(f"the encoder must turn clips {shape} into features (1, D), got {got}")
    return features.shape[1]


def projection_head(width: int, out: int) -> nn.Module:
    """(N, width) to (N, out). The loss sees its output; evaluation and export drop it."""
    hidden = max(width, out)
    return nn.Sequential(
        nn.Linear(width, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, out),
    )
