"""A plain loop.

python examples/train_plain.py VIDEOS
"""

import sys

import torch
from torch import nn

from dali_pipes import VideoPairLoader
from dali_pipes.trainers import quadruple_loss

loader = VideoPairLoader(sys.argv[1], batch_size=4, frames=8, size=32)
encoder = nn.Sequential(
    nn.Conv3d(3, 32, 3, stride=2),
    nn.ReLU(),
    nn.AdaptiveAvgPool3d(1),
    nn.Flatten(),
    nn.Linear(32, 16),
).to(loader.device)
optimizer = torch.optim.AdamW(encoder.parameters())

for epoch in range(2):
    for batch in loader:
        embeddings = torch.stack([encoder(view) for view in batch], dim=1)
        loss = quadruple_loss(embeddings, valid=batch.valid & ~batch.filler[:, None])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
print(loader.stats())
