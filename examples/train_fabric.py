"""Fabric wants a real DataLoader, which `for_fabric` gives.

python examples/train_fabric.py VIDEOS
"""

import sys

import torch
from lightning import Fabric
from torch import nn

from dali_pipes import VideoPairLoader
from dali_pipes.adapters import for_fabric
from dali_pipes.trainers import quadruple_loss

fabric = Fabric()
fabric.launch()
loader = VideoPairLoader(sys.argv[1], batch_size=4, frames=8, size=32)
loader = fabric.setup_dataloaders(for_fabric(loader))
encoder = nn.Sequential(
    nn.Conv3d(3, 32, 3, stride=2),
    nn.ReLU(),
    nn.AdaptiveAvgPool3d(1),
    nn.Flatten(),
    nn.Linear(32, 16),
)
encoder, optimizer = fabric.setup(encoder, torch.optim.AdamW(encoder.parameters()))

for epoch in range(2):
    for batch in loader:
        embeddings = encoder(batch.clips.flatten(0, 1)).unflatten(0, batch.valid.shape)
        loss = quadruple_loss(embeddings, valid=batch.valid & ~batch.filler[:, None])
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
    fabric.print(f"epoch {epoch}: loss {loss.item():.3f}")
