"""Frozen features of 1,000 Flickr8k photographs, for the benchmarks that learn on top of them."""

import os
from pathlib import Path

import torch
from torch import Tensor

from dali_pipes.trainers.retrieval.data import read_pairs
from dali_pipes.trainers.retrieval.model import Encoders
from dali_pipes.trainers.retrieval.settings import RetrievalSettings


def flickr_features() -> tuple[Tensor, Tensor]:
    """Images (N, D) and their captions (N, 5, D), by the default encoders. They are cached."""
    if not os.environ.get("DALI_PIPES_SAMPLES"):
        raise SystemExit("Set DALI_PIPES_SAMPLES to a folder that holds flickr8k_1000.")
    folder = Path(os.environ["DALI_PIPES_SAMPLES"], "flickr8k_1000")
    source = folder / "flickr8kenc.caption.txt"
    settings = RetrievalSettings.parse({"data": source, "frames": 1, "precision": "bf16"})
    encoders = Encoders(settings, torch.device("cpu"))
    pairs = read_pairs(settings.data, encoders, {"root": folder / "images"})
    return pairs.features["video"], pairs.features["text"][pairs.text].unflatten(0, (-1, 5))
