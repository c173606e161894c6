"""Four views against two, on generated videos whose class is their motion."""

import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from dali_pipes.atomic import replacing
from dali_pipes.trainers.distributed import on_first_rank
from dali_pipes.trainers.logs import read_metrics, say
from dali_pipes.trainers.loop import fit
from dali_pipes.trainers.motion import CLASSES, write_motion_videos
from dali_pipes.trainers.probes import linear_probe
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.settings import EvaluateSettings
from dali_pipes.trainers.video.commands import labelled_outputs, open_splits
from dali_pipes.trainers.video.method import VideoContrast
from dali_pipes.trainers.video.settings import VideoSettings

SETTINGS: dict[str, Any] = {
    "encoder": "tiny",
    "frames": 6,
    "size": 16,
    "strides": (1, 2),
    "projection": 64,
    "epochs": 64,
}
# Each recipe's best on other videos and another seed. One shared rate would sink two views.
LEARNING_RATES = {
    "two_views": 0.011,
    "noisy_positive": 0.02,
    "speed_negative": 0.02,
    "quadruple": 0.02,
}
SPLITS = {"train": 400, "test": 300}
SPEED = 2  # pixels a frame; at 1, many seeds need more than the demo's time to notice the motion


def write_splits(folder: Path, speed: float) -> None:
    """Write the videos of `folder`/train and `folder`/test, unless they are there."""
    for seed, (split, count) in enumerate(SPLITS.items()):
        if not (folder / split).exists():
            # Renamed when whole, so that an interrupted start leaves no half split.
            partial_folder = folder / f".{split}.partial"
            shutil.rmtree(partial_folder, ignore_errors=True)
            write_motion_videos(partial_folder, count, seed=10 + seed, frames=16, speed=speed)
            partial_folder.rename(folder / split)


def demo_settings(videos: Path, changes: Mapping[str, Any]) -> VideoSettings:
    """Settings for the splits in `videos`, with the learning rate that suits the chosen views."""
    rate = LEARNING_RATES[changes.get("views", "quadruple")]
    return VideoSettings.load(
        **{**SETTINGS, "learning_rate": rate, **changes}, data=videos / "train"
    )


class Probed(VideoContrast):
    """Also logs "probe", the linear probe's top-1 on the test split. Training never sees it."""

    def __init__(self, settings: VideoSettings, device: torch.device, probes: int = 1) -> None:
        super().__init__(settings, device)
        splits = {"train": settings.data, "test": settings.data.parent / "test"}
        machine = settings.model_dump(include={"device", "threads"})
        asked = EvaluateSettings.parse(splits | machine | {"clips": 2, "batch_size": 64})
        self.splits = open_splits(settings, asked)
        self.probed_epochs = {-(-settings.epochs * n // probes) - 1 for n in range(1, probes + 1)}

    def probe(self) -> float:
        """Top-1, in percent."""
        encoder = self.model.get_submodule("encoder").eval()
        return linear_probe(*(labelled_outputs(encoder, split) for split in self.splits))["top1"]

    def start_epoch(self, epoch: int) -> Mapping[str, float]:
        return {} if epoch else {"untrained_probe": self.probe()}

    def validate(self, epoch: int) -> Mapping[str, float]:
        return {"probe": self.probe()} if epoch in self.probed_epochs else {}


def run_demo(out: Path, flags: Mapping[str, Any]) -> None:
    """Train four views in `out` and two in `out`/two-views, and plot both in `out`/demo.png."""
    views = demo_settings(out / "videos", flags).views
    say(f"The data: {sum(SPLITS.values())} small generated videos, in {out / 'videos'}")
    on_first_rank(lambda: write_splits(out / "videos", SPEED))
    runs: dict[str, Path] = {views: out}
    runs.setdefault("two_views", out / "two-views")
    for name, folder in runs.items():
        say(f"Training with --views {name}")
        settings = demo_settings(out / "videos", {**flags, "views": name})
        fit(partial(Probed, probes=8), settings, folder)
    on_first_rank(lambda: _report(runs, out / "demo.png"))


def _report(runs: Mapping[str, Path], picture: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, probes = figure.subplots(1, 2)
    for views, folder in runs.items():
        records, name = read_metrics(Run(folder)), views.replace("_", " ")
        losses.plot([r["epoch"] + 1 for r in records], [r["loss"] for r in records], label=name)
        curve = {0: records[0]["untrained_probe"]}
        curve |= {record["epoch"] + 1: record["probe"] for record in records if "probe" in record}
        probes.plot(curve.keys(), curve.values(), marker="o", label=name)
        say(f"{name}: probe of the motion {curve[0]:.0f}% → {curve[max(curve)]:.0f}%")
    probes.axhline(100 / len(CLASSES), color="grey", linestyle=":", label="chance")
    losses.set(title="Contrastive loss (more views, more negatives)", xlabel="epoch")
    probes.set(title="Linear probe of the motion, top-1 %", xlabel="epoch", ylim=(0, 100))
    losses.legend()
    probes.legend()
    with replacing(picture) as file:
        figure.savefig(file, format="png", dpi=120)
    say(f"Plotted in {picture}")
