"""Accelerate leaves the loader as it is, and can keep its position in checkpoints.

python examples/train_accelerate.py VIDEOS
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn

from dali_pipes import VideoPairLoader
from dali_pipes.trainers import quadruple_loss

accelerator = Accelerator()
loader = VideoPairLoader(sys.argv[1], batch_size=4, frames=8, size=32)
encoder = nn.Sequential(
    nn.Conv3d(3, 32, 3, stride=2),
    nn.ReLU(),
    nn.AdaptiveAvgPool3d(1),
    nn.Flatten(),
    nn.Linear(32, 16),
)
optimizer = torch.optim.AdamW(encoder.parameters())
encoder, optimizer, loader = accelerator.prepare(encoder, optimizer, loader)
accelerator.register_for_checkpointing(loader)  # for save_state and load_state

for epoch in range(loader.epoch, 2):
    for batch in loader:
        embeddings = encoder(batch.clips.flatten(0, 1)).unflatten(0, batch.valid.shape)
        loss = quadruple_loss(embeddings, valid=batch.valid & ~batch.filler[:, None])
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")
