"""SimCLR on clips, with Lightly's head and loss.

python examples/train_lightly.py VIDEOS
"""

import sys

import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from torch import nn

from dali_pipes import VideoPairLoader, presets
from dali_pipes.adapters import for_lightly

loader = for_lightly(
    VideoPairLoader(sys.argv[1], batch_size=4, frames=8, size=32, views=presets.TWO_VIEWS)
)
backbone = nn.Sequential(nn.Conv3d(3, 32, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool3d(1))
model = nn.Sequential(backbone, nn.Flatten(), SimCLRProjectionHead(32, 32, 16)).to(loader.device)
criterion, optimizer = NTXentLoss(), torch.optim.AdamW(model.parameters())

for epoch in range(2):
    for (first, second), _labels, _names in loader:
        loss = criterion(model(first), model(second))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
