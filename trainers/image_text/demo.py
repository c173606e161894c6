"""Both trainers on generated pictures of shapes, with no download."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from dali_pipes.atomic import replacing
from dali_pipes.trainers.distributed import join_ranks, on_first_rank
from dali_pipes.trainers.image_text import shapes
from dali_pipes.trainers.image_text.settings import CaptionSettings
from dali_pipes.trainers.logs import read_metrics, say
from dali_pipes.trainers.loop import fit
from dali_pipes.trainers.run import Run

_SHARED = {
    "image_encoder": f"{shapes.__name__}:image_encoder",
    "split": "train",
    "val_split": "val",
    "batch_size": 32,
    "dropout": 0,
    "encoder_rate": 1,
    "learning_rate": 0.02,
    "epochs": 10,
}


def run_demo(kind: type[CaptionSettings], method: Any, out: Path, flags: Mapping[str, Any]) -> None:
    """Train `method` in `out`, and plot its loss and its validation in `out`/demo.png."""
    join_ranks(flags.get("device", "auto"))
    own: dict[str, Any] = {"text_encoder": "words", "tune": "image", "projection": 32}
    if kind.trainer == "multilingual":
        own = {"text_encoder": str(out.absolute() / "text-model"), "fusion_layers": 2}
        on_first_rank(lambda: shapes.write_text_model(out / "text-model"))
    say(f"Drawing shapes, with captions in English, German and French, in {out / 'shapes'}")
    data = on_first_rank(lambda: shapes.write_shapes(out / "shapes"))
    trained = fit(method, kind.load(**{**_SHARED, **own, **flags, "data": data}), out)
    on_first_rank(lambda: _plot(Run(out), trained.best_metric))
    say(f"Try: dali-pipes evaluate {out} --test {data} --split val")


def _plot(run: Run, metric: str) -> None:
    figure, records = Figure(figsize=(10, 4), layout="constrained"), read_metrics(run)
    for axes, name in zip(figure.subplots(1, 2), ("loss", metric), strict=True):
        axes.plot([r["epoch"] + 1 for r in records], [r[name] for r in records], marker="o")
        axes.set(title=name if name == "loss" else f"{name}, on held-out images", xlabel="epoch")
    with replacing(run.folder / "demo.png") as file:
        figure.savefig(file, format="png", dpi=120)
    say(f"Plotted in {run.folder / 'demo.png'}")
