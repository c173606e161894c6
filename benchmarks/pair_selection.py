"""Choosing pairs to label: quality against labels spent on Flickr8k, and the cost of a large pool.

    DALI_PIPES_SAMPLES=FOLDER python -m dali_pipes.benchmarks.pair_selection quality
    python -m dali_pipes.benchmarks.pair_selection million

A sample is an image with its first caption. Two samples match if their other four captions are in
the closest 2% by embedding: a model-labelled stand-in for a person. Each seed deals 700 samples
into the pool, and scores average precision on all pairs of the other 300.
"""

import copy
import resource
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated, get_args

import numpy as np
import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from dali_pipes.trainers.loop import fit
from dali_pipes.trainers.selection.commands import select
from dali_pipes.trainers.selection.metric import Metric, MetricLearning
from dali_pipes.trainers.selection.pool import candidates
from dali_pipes.trainers.selection.rules import Rule, choose
from dali_pipes.trainers.selection.settings import SelectionSettings

FIRST, EACH_ROUND, ROUNDS, DRAWN = 50, 100, 10, 50_000
app = typer.Typer(add_completion=False)


def curves(features: list[Tensor], matches: Tensor, seed: int) -> dict[str, list[float]]:
    """Average precision after each round, by rule; and with "no labels"."""
    from sklearn.metrics import average_precision_score

    settings = SelectionSettings.parse({"pool": "flickr.npz", "seed": seed, "device": "cpu"})
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    rows, others = torch.from_numpy(rng.permutation(len(matches))).tensor_split([700])
    pool, truth = [f[rows] for f in features], matches[rows][:, rows]
    test = torch.combinations(others)
    start = Metric({str(i): f.shape[1] for i, f in enumerate(features)}, settings.width)
    start.start_from(pool)

    def quality(metric: Metric) -> float:
        overall = metric.score(features, test)[0]
        return 100 * float(average_precision_score(matches[test[:, 0], test[:, 1]], overall))

    first = candidates(len(rows), FIRST, torch.zeros(0, 2, dtype=torch.int64), rng)
    found = {"no labels": [quality(start)] * (ROUNDS + 1)}
    for rule in get_args(Rule):
        pairs, found[rule] = first, []
        for number in range(ROUNDS + 1):
            fresh, said = copy.deepcopy(start), truth[pairs[:, 0], pairs[:, 1]]
            learning = partial(
                MetricLearning, start=fresh, features=pool, pairs=pairs, matches=said
            )
            metric = fit(learning, settings).model
            found[rule].append(quality(metric))
            if number < ROUNDS:
                drawn = candidates(len(rows), DRAWN, pairs, rng)
                chosen = choose(*metric.score(pool, drawn), rule, EACH_ROUND, generator=generator)
                pairs = torch.cat([pairs, drawn[chosen]])
    return found


@app.command()
def quality(
    plot: Annotated[Path, typer.Option(help="The picture to write.")] = Path("runs/selection.png"),
    seeds: Annotated[int, typer.Option(min=2)] = 10,
) -> None:
    """Print and plot average precision against the number of labels."""
    from matplotlib.figure import Figure

    from dali_pipes.benchmarks.flickr import flickr_features

    images, texts = flickr_features()
    held_out = F.normalize(F.normalize(texts[:, 1:], dim=-1).mean(1), dim=-1)
    closeness = held_out @ held_out.T
    matches = closeness > closeness[torch.ones_like(closeness).triu(1).bool()].quantile(0.98)
    runs = [curves([images, texts[:, 0]], matches, seed) for seed in range(seeds)]
    results = {name: np.array([run[name] for run in runs]) for name in runs[0]}

    labels, shown = FIRST + EACH_ROUND * np.arange(ROUNDS + 1), [0, 2, 5, ROUNDS]
    print("| Labels | " + " | ".join(f"{n:,}" for n in labels[shown]) + " | Over random |")
    print("|---" * (len(shown) + 2) + "|")
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, scores in results.items():
        mean, gain = scores.mean(0), scores[:, -1] - results["random"][:, -1]
        cells = [f"{mean[i]:.1f} ± {scores[:, i].std(ddof=1):.1f}" for i in shown]
        print(f"| {name} | {' | '.join(cells)} | {gain.mean():+.1f} ± {gain.std(ddof=1):.1f} |")
        error = scores.std(0, ddof=1) / seeds**0.5
        (line,) = axes.plot(labels, mean, ":" if name == "no labels" else "o-", label=name)
        axes.fill_between(labels, mean - error, mean + error, color=line.get_color(), alpha=0.12)
    axes.set(xlabel="labels spent", ylabel="average precision, %")
    axes.set(title=f"Flickr8k: mean and standard error of {seeds} seeds")
    axes.legend()
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot, dpi=120)


@app.command()
def million(
    pairs: Annotated[int, typer.Option(min=1)] = 1_000_000,
    samples: Annotated[int, typer.Option(min=2)] = 20_000,
) -> None:
    """Time a first round on random features, from reading the pool to writing the sheet."""
    before = _peak_gigabytes()
    with tempfile.TemporaryDirectory() as folder:
        pool, rng = Path(folder, "pool.npz"), np.random.default_rng(0)
        draw = partial(rng.standard_normal, (samples, 384), np.float32)
        np.savez(pool, image=draw(), text=draw())
        began = time.perf_counter()
        settings = SelectionSettings.parse({"pool": pool, "device": "cpu"})
        select(settings, Path(folder, "sheet.csv"), budget=200, count=pairs)
        seconds = time.perf_counter() - began
    print(f"{pairs:,} pairs of {samples:,} samples: {seconds:.1f} s")
    print(f"Peak memory {_peak_gigabytes():.2f} GB, of which importing took {before:.2f}")


def _peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    app()
