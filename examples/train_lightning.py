"""Lightning takes the loader as it is, and keeps its position in checkpoints.

python examples/train_lightning.py VIDEOS
"""

import sys

import lightning
import torch
from torch import nn

from dali_pipes import PairBatch, VideoPairLoader
from dali_pipes.trainers import quadruple_loss


class Contrastive(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv3d(3, 32, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool3d(1),
            nn.Flatten(),
            nn.Linear(32, 16),
        )

    def training_step(self, batch: PairBatch) -> torch.Tensor:
        embeddings = torch.stack([self.encoder(view) for view in batch], dim=1)
        loss = quadruple_loss(embeddings, valid=batch.valid & ~batch.filler[:, None])
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    loader = VideoPairLoader(sys.argv[1], batch_size=4, frames=8, size=32)
    lightning.Trainer(max_epochs=2, logger=False).fit(Contrastive(), loader)
