"""SlowFast's shape of batch, with a slow and a fast pathway and one folder for each class.

python examples/train_slowfast.py VIDEOS
"""

import sys

import torch
from torch import nn

from dali_pipes import VideoPairLoader, presets
from dali_pipes.adapters import for_slowfast

loader = VideoPairLoader(sys.argv[1], batch_size=4, frames=16, size=32, **presets.kinetics(2))
loader = for_slowfast(loader, alpha=4)
pathways = nn.ModuleList([nn.Conv3d(3, 32, (1, 3, 3)), nn.Conv3d(3, 4, (5, 3, 3))])
head = nn.Linear(36, len(loader.classes))
optimizer = torch.optim.AdamW(nn.ModuleList([pathways, head]).to(loader.device).parameters())

for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for inputs, labels, _index, _time, _meta in loader:
        features = [
            pathway(clips).relu().mean((2, 3, 4))
            for pathway, clips in zip(pathways, inputs, strict=True)
        ]
        loss = nn.functional.cross_entropy(head(torch.cat(features, dim=1)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
