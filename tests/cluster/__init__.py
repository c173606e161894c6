"""What the tests of sharding, resuming and trainers share, and the scripts that they launch."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from dali_pipes import VideoPairLoader
from dali_pipes.synthetic import write_video

ROOT = Path(__file__).parents[2]
OFFLINE = {
    "LIGHTLY_DID_VERSION_CHECK": "True",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "OMP_NUM_THREADS": "1",
}


def write_clip(path, seed, frames=12, size=(16, 16), fps=25, colour=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (frames, *size, 3), np.uint8)
    pixels = pixels if colour is None else pixels // 32 + np.uint8(colour)
    write_video(path, pixels, fps, preset="ultrafast", threads=1)
    return path


def write_clips(folder, count):
    """Tiny videos in two class folders. Their numbers are their positions in `loader.paths`."""
    for number in range(count):
        write_clip(folder / "ab"[number >= count // 2] / f"{number:03}.mp4", number)
    return folder


def tiny_loader(source, batch_size=2, **settings):
    defaults = {"frames": 2, "size": 8, "threads": 1, "device": "cpu"}
    return VideoPairLoader(source, batch_size, **defaults | settings)


def checksum(batch):
    """Of every byte of a batch."""
    parts = (tensor.contiguous().numpy().tobytes() for tensor in batch.tensors().values())
    return hashlib.sha256(b"".join(parts)).hexdigest()


def real(batches):
    """The videos of some batches, without filler."""
    return [video for batch in batches for video in batch.video[~batch.filler].tolist()]


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | OFFLINE
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
