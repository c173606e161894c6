"""Evaluation by training the whole encoder, and a classifier, on labelled clips."""

from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipes import PairBatch, VideoPairLoader, presets
from dali_pipes.trainers.distributed import mean_over_ranks
from dali_pipes.trainers.method import Encode, Method
from dali_pipes.trainers.settings import Location
from dali_pipes.trainers.video.data import training_loader
from dali_pipes.trainers.video.encoders import feature_width
from dali_pipes.trainers.video.settings import VideoSettings


class FineTuneSettings(VideoSettings):
    """The pre-trained run's clips and encoder, with labelled data and a schedule of its own."""

    trainer: ClassVar[str] = "video-finetune"

    classes: Location | None = None
    flip: bool = True
    pretrained_steps: int
    """A run that has trained on since must not resume the fine-tuning of its earlier weights."""


class FineTune(Method):
    """Cross-entropy on one clip of each video."""

    def __init__(
        self, settings: FineTuneSettings, device: torch.device, encoder: nn.Module, classes: int
    ) -> None:
        super().__init__()
        width = feature_width(encoder, settings.frames, settings.size)
        self.model = nn.Sequential(encoder, nn.Dropout(0.5), nn.Linear(width, classes))
        recipe = presets.kinetics(stride=settings.strides[0])
        if not settings.flip:
            recipe["augment"] = replace(recipe["augment"], flip=0)
        self.clips = training_loader(settings, device, classes=settings.classes, **recipe)

    def loader(self, epoch: int) -> VideoPairLoader:
        return self.clips

    def loss(self, batch: PairBatch, encode: Encode) -> Tensor:
        assert batch.label is not None  # `evaluate` refuses unlabelled data
        logits = encode(batch["clip"]).float()
        losses = F.cross_entropy(logits, batch.label, reduction="none")
        return mean_over_ranks(losses, (batch.label >= 0) & ~batch.filler)

    def close(self) -> None:
        self.clips.close()
