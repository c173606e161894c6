"""Video contrast: an encoder learns to tell how things move from how they look.

Each video gives four clips. The positive moves like the anchor, but its look is disturbed by
another video's frame. The two negatives look like those two, but play at another speed. Other
videos' clips are negatives as well. The loader makes the views; this file is the rest.
"""

from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dali_pipes import PairBatch, VideoPairLoader, presets
from dali_pipes.trainers.method import Encode, Method
from dali_pipes.trainers.video.data import training_loader
from dali_pipes.trainers.video.encoders import build_encoder, feature_width, projection_head
from dali_pipes.trainers.video.loss import quadruple_loss
from dali_pipes.trainers.video.settings import VideoSettings

VIEWS = {
    "quadruple": presets.QUADRUPLE,
    "speed_negative": presets.SPEED_NEGATIVE,
    "noisy_positive": presets.NOISY_POSITIVE,
    "two_views": presets.TWO_VIEWS,
}


class VideoContrast(Method):
    """An encoder and a projection head, trained with `quadruple_loss`."""

    def __init__(self, settings: VideoSettings, device: torch.device) -> None:
        super().__init__()
        self.settings = settings
        encoder = build_encoder(settings.encoder, settings.weights)
        width = feature_width(encoder, settings.frames, settings.size)
        head = projection_head(width, settings.projection)
        self.model = nn.Sequential(OrderedDict(encoder=encoder, head=head))

        self.main_loader = training_loader(settings, device, views=VIEWS[settings.views])
        # In the warm-up, two speeds of one video are the positive pair: an easier first task.
        self.warmup_epochs = round(settings.speed_warmup * settings.epochs)
        self.warmup_loader = None
        if self.warmup_epochs:
            self.warmup_loader = training_loader(settings, device, views=presets.TWO_SPEEDS)

    def loader(self, epoch: int) -> VideoPairLoader:
        if self.warmup_loader is not None and epoch < self.warmup_epochs:
            return self.warmup_loader
        return self.main_loader

    def loss(self, batch: PairBatch, encode: Encode) -> Tensor:
        # All views pass together, or BatchNorm's statistics would give their roles away.
        embeddings = encode(batch.clips.flatten(0, 1)).unflatten(0, batch.clips.shape[:2])
        return quadruple_loss(
            embeddings,
            self.settings.temperature,
            video=batch.video,
            valid=batch.valid & ~batch.filler[:, None],
            hard_weight=self.settings.hard_weight,
            hard_fraction=self.settings.hard_fraction,
        )

    def exports(self) -> Mapping[str, nn.Module]:
        return {"encoder": self.model.get_submodule("encoder")}

    def close(self) -> None:
        self.main_loader.close()
        if self.warmup_loader is not None:
            self.warmup_loader.close()
