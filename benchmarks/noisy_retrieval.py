"""Retrieval with wrong captions: rsum on Flickr8k, for each loss and share of mismatched pairs.

    DALI_PIPES_SAMPLES=FOLDER python -m dali_pipes.benchmarks.noisy_retrieval

Each seed deals the images into 600 to train, 150 to validate and 250 to test, and spoils training
pairs only. Every arm has two models and keeps its best validation epoch. In every cell, every arm
tries three settings on the first seed and keeps the best on validation. The same command resumes.
"""

import json
import statistics
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from sklearn.metrics import roc_auc_score
from torch import Tensor

from dali_pipes.benchmarks.flickr import flickr_features
from dali_pipes.trainers.loop import fit
from dali_pipes.trainers.ranking import retrieval_scores
from dali_pipes.trainers.retrieval.data import Pairs
from dali_pipes.trainers.retrieval.demo import mismatch
from dali_pipes.trainers.retrieval.method import Retrieval, pairs_to_score
from dali_pipes.trainers.retrieval.settings import RetrievalSettings
from dali_pipes.trainers.retrieval.suspects import judge

VERSION = 1
CELLS = [(5, 0.0), (5, 0.2), (5, 0.5), (5, 0.7), (1, 0.5)]  # captions an image, and the mismatch
_INFONCE: list[dict[str, Any]] = [{}, {"dropout": 0.4}, {"dropout": 0.7, "temperature": 0.07}]
_MARGIN: list[dict[str, Any]] = [{}, {"dropout": 0.4}, {"negatives": "all"}]
OURS, TRUE = "The InfoNCE variant, defaults", "The true pairs only"
ARMS = {
    "Plain triplet": ("triplet", _MARGIN),
    "Plain InfoNCE": ("infonce", _INFONCE),
    "The margin form": ("soft_margin", _MARGIN),
    "The InfoNCE variant": ("weighted_infonce", _INFONCE),
    OURS: ("weighted_infonce", _INFONCE[:1]),
    TRUE: ("infonce", _INFONCE),
}


def as_pairs(images: Tensor, texts: Tensor, owner: Tensor) -> Pairs:
    """Features (N, D) and (P, D) as the trainer takes them."""
    rows, readable = torch.arange(len(texts)), torch.ones(len(images), dtype=torch.bool)
    names = (list(map(str, range(len(each)))) for each in (images, texts))
    features = {"video": images, "text": texts}
    return Pairs(
        Path("flickr.npz"), next(names), next(names), owner, rows, rows, readable, features
    )


def trial(
    images: Tensor, texts: Tensor, captions: int, share: float, only_true: bool, **values: Any
) -> dict[str, float]:
    """Train once: rsum on "val" and "test", and the "auroc" of the suspects."""
    settings = RetrievalSettings.parse({"data": "flickr.npz", "device": "cpu"} | values)
    rng = np.random.default_rng(settings.seed)
    train, *others = torch.from_numpy(rng.permutation(len(images))).tensor_split([600, 750])
    val, test = (
        as_pairs(images[rows], texts[rows].flatten(0, 1), torch.arange(5 * len(rows)) // 5)
        for rows in others
    )
    owner = torch.arange(len(train) * captions) // captions
    source = torch.from_numpy(mismatch(len(owner), share, rng))
    wrong = owner[source] != owner
    kept = ~(wrong & only_true)
    pairs = as_pairs(
        images[train], texts[train, :captions].flatten(0, 1)[source][kept], owner[kept]
    )
    method = fit(partial(Retrieval, pairs=pairs, val=val), settings)
    scores = {
        name: retrieval_scores(*pairs_to_score(part, *method.embed(part))[:3])["rsum"]
        for name, part in {"val": val, "test": test}.items()
    }
    if wrong[kept].any():
        ranked = wrong[judge(method).rows]
        scores["auroc"] = float(roc_auc_score(ranked, -np.arange(len(ranked))))
    return scores


def main(
    out: Annotated[Path, typer.Option(help="Keeps each result.")] = Path("runs/noisy.jsonl"),
    seeds: Annotated[int, typer.Option(min=2)] = 5,
) -> None:
    """Train what is missing, and print the table."""
    images, texts = flickr_features()
    out.parent.mkdir(parents=True, exist_ok=True)
    lines = out.read_text().splitlines() if out.exists() else []
    done = {record["key"]: record for record in map(json.loads, lines)}

    def result(cell: tuple[int, float], arm: str, seed: int, choice: dict[str, Any]) -> Any:
        only_true = arm == TRUE and cell[1] > 0
        values: dict[str, Any] = {"loss": ARMS[arm][0], "seed": seed} | choice
        whole = RetrievalSettings.parse({"data": "/flickr.npz"} | values).plain()
        if (key := json.dumps([VERSION, cell, only_true, whole])) not in done:
            done[key] = trial(images, texts, *cell, only_true, **values) | {"key": key}
            with out.open("a") as file:
                file.write(json.dumps(done[key]) + "\n")
        return done[key]

    table: dict[str, list[list[Any]]] = {arm: [] for arm in ARMS}
    for cell in CELLS:
        for arm, (_, choices) in ARMS.items():
            best = choices[np.argmax([result(cell, arm, 0, choice)["val"] for choice in choices])]
            table[arm].append([result(cell, arm, seed, best) for seed in range(seeds)])

    def row(name: str, cells: Any) -> None:
        print("| " + " | ".join([name, *cells]) + " |")

    def mean(runs: list[Any], name: str = "test") -> float:
        return statistics.mean(run[name] for run in runs)

    row("rsum at a mismatch of", (f"{s:.0%}" + ", one caption" * (c == 1) for c, s in CELLS))
    print("|---" * (len(CELLS) + 1) + "|")
    for arm, cells in table.items():
        spreads = (statistics.stdev(run["test"] for run in runs) for runs in cells)
        row(arm, (f"{mean(runs):.0f} ± {next(spreads):.0f}" for runs in cells))
    both = zip(table[OURS], table[TRUE], strict=True)
    row("Defaults ÷ true pairs", (f"{mean(ours) / mean(true):.1%}" for ours, true in both))
    aurocs = (f"{mean(runs, 'auroc'):.3f}" if "auroc" in runs[0] else "" for runs in table[OURS])
    row("AUROC of the suspects, defaults", aurocs)


if __name__ == "__main__":
    typer.run(main)
