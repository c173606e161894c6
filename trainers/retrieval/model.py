"""The two retrieval models: for each, a video tower and a text tower."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipes.trainers.pretrained import ImageEncoder, Preprocessing, TextEncoder, weights_digest
from dali_pipes.trainers.retrieval.settings import RetrievalSettings
from dali_pipes.trainers.video.encoders import ENCODERS, build_encoder

SIDES = ("video", "text")
_CLIPS = Preprocessing(112, (0.45,) * 3, (0.225,) * 3, "bilinear")  # as in `train video`


class VideoEncoder(nn.Module):
    """(N, 3, T, H, W) clips to (N, T, D) features, or to (N, 1, D) if it takes whole clips."""

    def __init__(self, settings: RetrievalSettings) -> None:
        super().__init__()
        name = settings.video_encoder
        self.by_frame = settings.pooling != "none" and name not in ENCODERS
        self.network: nn.Module
        if self.by_frame:
            if settings.weights is not None:
                raise ValueError(f"--weights is for clip encoders; {name} loads its own")
            self.network = ImageEncoder(name, settings.size)
            self.preprocessing = self.network.preprocessing
            return
        if name in ENCODERS and settings.weights is None and not settings.trains("video"):
            raise ValueError(f"{name} is untrained: give --weights, or --finetune video")
        self.network = build_encoder(name, settings.weights)
        usual = replace(_CLIPS, **getattr(self.network, "preprocessing", {}))
        self.preprocessing = replace(usual, size=settings.size or usual.size)

    def forward(self, clips: Tensor) -> Tensor:
        if not self.by_frame:
            return self.network(clips)[:, None]
        return self.network(clips.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(clips), -1))


def new_encoder(side: str, settings: RetrievalSettings) -> Any:
    """A `VideoEncoder` or a `TextEncoder`."""
    if side == "video":
        return VideoEncoder(settings)
    return TextEncoder(settings.text_encoder, settings.max_tokens)


class Encoders:
    """A run's encoders before any training: they say how to prepare input, and may be frozen."""

    def __init__(self, settings: RetrievalSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device

    @cached_property
    def video(self) -> VideoEncoder:
        return self._build("video")

    @cached_property
    def text(self) -> TextEncoder:
        return self._build("text")

    @cached_property
    def frozen(self) -> dict[str, str]:
        """The digest of each frozen encoder's weights, by side."""
        sides = [] if self.settings.from_arrays else SIDES
        return {s: weights_digest(getattr(self, s)) for s in sides if not self.settings.trains(s)}

    def width(self, side: str) -> int:
        """D of one side's features, from a trial input."""
        if side == "text":
            tokens = self.text.tokenize(["a"])
            return self.text(**{k: v.to(self.device) for k, v in tokens.items()}).shape[-1]
        size = self.video.preprocessing.size
        frames = 1 if self.video.by_frame else self.settings.frames
        return self.video(torch.zeros(1, 3, frames, size, size, device=self.device)).shape[-1]

    def _build(self, side: str) -> Any:
        # A user's encoder may start at random; frozen, it must be the same one every time.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            encoder = new_encoder(side, self.settings)
        return encoder.to(self.device).eval().requires_grad_(False)


class Tower(nn.Module):
    """Features (N, T, D) or (N, D), or the input of its own encoder, to (N, width) unit vectors."""

    centre: Tensor

    def __init__(self, side: str, features: int, settings: RetrievalSettings) -> None:
        super().__init__()
        self.encoder = new_encoder(side, settings) if settings.trains(side) else None
        self.pooling, self.dropout = settings.pooling, settings.dropout
        self.register_buffer("centre", torch.zeros(features))
        self.project = nn.Linear(features, settings.width, bias=False)
        self.order = None
        if side == "video" and settings.pooling == "sequence":
            self.order = nn.Sequential(
                nn.Conv1d(features, settings.width, 3, padding=1, padding_mode="replicate"),
                nn.GELU(),
                nn.Conv1d(settings.width, settings.width, 1),
            )

    def forward(self, given: Tensor | Mapping[str, Tensor]) -> Tensor:
        if isinstance(given, Mapping):
            assert self.encoder is not None
            features = self.encoder(**given)
        else:
            features = given if self.encoder is None else self.encoder(given)
        if self.order is None:
            return F.normalize(self.project(self._prepare(pool(features, self.pooling))), dim=-1)
        frames = self._prepare(features)
        return F.normalize(self.project(frames.mean(1)) + self.order(frames.mT).mean(2), dim=-1)

    def _prepare(self, features: Tensor) -> Tensor:
        features = F.layer_norm(features - self.centre, self.centre.shape, eps=1e-12)
        if not self.training or not self.dropout:
            return features
        # One mask for all frames, or pooling would undo it.
        shape = (len(features), *[1] * (features.ndim - 2), features.shape[-1])
        kept = torch.rand(shape, device=features.device) >= self.dropout
        return features * kept / (1 - self.dropout)


def pool(features: Tensor, pooling: str) -> Tensor:
    """(N, T, D) to (N, D), unless the pooling is learnt or there is no T."""
    if features.ndim == 2 or pooling == "sequence":
        return features
    return features.amax(1) if pooling == "max" else features.mean(1)


class Twins(nn.Module):
    """Two models of one architecture. `video` and `text` each hold a tower of both."""

    def __init__(self, widths: Mapping[str, int], settings: RetrievalSettings) -> None:
        super().__init__()
        self.video, self.text = (
            nn.ModuleList(Tower(side, widths[side], settings) for _ in range(2)) for side in SIDES
        )
        if settings.video_encoder == settings.text_encoder and not settings.from_arrays:
            # Both towers of a CLIP: one projection for both keeps the space that they share.
            for video, text in zip(self.video, self.text, strict=True):
                text.get_submodule("project").load_state_dict(
                    video.get_submodule("project").state_dict()
                )

    def forward(self, side: str, given: Tensor | Mapping[str, Tensor]) -> Tensor:
        """(N, 2, width): both models' embeddings of one side."""
        return torch.stack([tower(given) for tower in getattr(self, side)], dim=1)


def joined(embeddings: Tensor) -> Tensor:
    """(N, 2, width) to unit vectors whose dot product is the mean of the two models' scores."""
    return embeddings.flatten(1) / embeddings.shape[1] ** 0.5
