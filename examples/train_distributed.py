"""A plain loop on many ranks. Started again, on any number of them, it goes on where it saved.

torchrun --nproc-per-node 2 examples/train_distributed.py VIDEOS CHECKPOINT [EPOCHS]
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from dali_pipes import VideoPairLoader
from dali_pipes.trainers import quadruple_loss

SAVE_EVERY = 100  # steps
checkpoint, epochs = Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 2

dist.init_process_group()
loader = VideoPairLoader(sys.argv[1], batch_size=2, frames=8, size=32)
if loader.device.type == "cuda":
    torch.cuda.set_device(loader.device)
encoder = nn.Sequential(
    nn.Conv3d(3, 32, 3, stride=2),
    nn.ReLU(),
    nn.AdaptiveAvgPool3d(1),
    nn.Flatten(),
    nn.Linear(32, 16),
).to(loader.device)
model = nn.parallel.DistributedDataParallel(encoder)
optimizer = torch.optim.AdamW(model.parameters())

parts = {"encoder": encoder, "optimizer": optimizer, "loader": loader}
if checkpoint.exists():
    for name, state in torch.load(checkpoint, map_location="cpu").items():
        parts[name].load_state_dict(state)


def save() -> None:
    """Every rank has the same state. The rename means that a kill never leaves half a file."""
    if loader.rank == 0:
        partial = checkpoint.with_suffix(".part")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(checkpoint)


for epoch in range(loader.epoch, epochs):
    for step, batch in enumerate(loader, 1):
        embeddings = model(batch.clips.flatten(0, 1)).unflatten(0, batch.valid.shape)
        loss = quadruple_loss(embeddings, valid=batch.valid & ~batch.filler[:, None])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % SAVE_EVERY == 0:
            save()
    save()
    if loader.rank == 0:
        print(f"epoch {epoch} is done")
dist.destroy_process_group()
