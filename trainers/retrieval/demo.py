"""The default loss against plain InfoNCE, on generated videos with half their captions wrong."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_pipes.trainers.distributed import join_ranks, on_first_rank
from dali_pipes.trainers.logs import say
from dali_pipes.trainers.motion import write_motion_videos
from dali_pipes.trainers.retrieval.commands import evaluate, train
from dali_pipes.trainers.retrieval.settings import RetrievalSettings
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.settings import EvaluateSettings
from dali_pipes.trainers.sheets import write_csv

SETTINGS: dict[str, Any] = {
    "video_encoder": "tiny",
    "text_encoder": "words",
    "finetune": "video",
    "frames": 4,
    "stride": 1,
    "size": 16,
    "width": 32,
    "dropout": 0.1,
    "batch_size": 32,
    "epochs": 20,
    "patience": 20,
    "learning_rate": 0.03,
}
SPLITS = {"train": 800, "test": 200}


def mismatch(count: int, share: float, rng: np.random.Generator) -> NDArray[np.int64]:
    """Whose caption each of `count` pairs gets: a `share` of them are passed round in a ring."""
    source = np.arange(count)
    chosen = rng.permutation(count)[: round(share * count)]
    source[chosen] = np.roll(chosen, 1)
    return source


def write_data(folder: Path, splits: Mapping[str, int] = SPLITS, share: float = 0.5) -> None:
    """Write train.csv, with a `share` of wrong captions, test.csv and their videos, once."""
    if folder.exists():
        return
    # Renamed when whole, so that an interrupted start leaves no half set.
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    for seed, (split, count) in enumerate(splits.items()):
        videos = write_motion_videos(partial / split, count, seed=20 + seed, frames=8)
        said = [f"{video.colour} shapes moving {video.direction}" for video in videos]
        source = mismatch(count, share * (split == "train"), np.random.default_rng(seed))
        paths = [str(video.path.relative_to(partial)) for video in videos]
        rows = [(paths[i], said[j], int(said[i] != said[j])) for i, j in enumerate(source)]
        write_csv(partial / f"{split}.csv", ["path", "caption", "wrong"], rows)
    partial.rename(folder)


def run_demo(out: Path, flags: Mapping[str, Any]) -> None:
    """Train in `out`, and plain InfoNCE in `out`/infonce, and score both on right captions."""
    folder = out / "videos"
    settings = RetrievalSettings.load(**{**SETTINGS, **flags, "data": folder / "train.csv"})
    join_ranks(settings.device)
    say(f"Writing {sum(SPLITS.values()):,} small videos to {folder}; half the captions are wrong.")
    on_first_rank(lambda: write_data(folder))
    runs = {settings.loss: out}
    runs.setdefault("infonce", out / "infonce")
    asked = settings.model_dump(include={"device", "threads"}) | {"test": folder / "test.csv"}
    lines = []
    for loss, place in runs.items():
        say(f"Training with --loss {loss}")
        train(settings.model_copy(update={"loss": loss}), place)
        scores = evaluate(Run(place), EvaluateSettings.parse(asked))
        lines.append(
            f"{loss}: R@1 {scores['text_to_video_r1']:.0f}% by text, "
            f"{scores['video_to_text_r1']:.0f}% by video, rsum {scores['rsum']:.0f}"
        )
    say("\n".join([*lines, f"The captions that it doubts: {out / 'suspects.html'}"]))
