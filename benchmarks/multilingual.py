"""What weak pairs and the KL term add: matching images with captions, in five languages.

    DALI_PIPES_SAMPLES=data python -m dali_pipes.benchmarks.multilingual

Every arm has the same steps and settings. Afterwards its encoder is frozen, and a head is fitted
on its joint features of English pairs only. The head then picks each held-out image's caption, and
each caption's image, among 10. Neither the image nor the text alone does better than 10%.
The same command resumes, so the work can be done a run at a time with --runs 1.
"""

import itertools
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from dali_pipes.benchmarks.flickr_splits import EVERY_LANGUAGE, spread, write_splits

SETTINGS = {"fusion_layers": 1, "negatives": 3, "epochs": 4, "precision": "bf16", "split": "train"}
ARMS: dict[str, dict[str, Any]] = {
    "Untrained": {},
    "Strict pairs only": {"pairs": "strict"},
    "Plus weak pairs, no KL": {"kl_weight": 0},
    "Plus weak pairs, with KL": {},
}


def main(
    out: Annotated[Path, typer.Option(help="Keeps the scores.")] = Path("runs/multilingual"),
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    runs: Annotated[int | None, typer.Option(min=0, help="Stop after this many new runs.")] = None,
) -> None:
    """Train what is missing, and print the table of what is done."""
    data = write_splits(EVERY_LANGUAGE, out)
    frozen: dict[str, Any] = {}
    done: dict[str, list[dict[str, float]]] = {}
    new_runs = 0
    for seed, (number, arm) in itertools.product(range(seeds), enumerate(ARMS)):
        kept = out / f"v1-arm{number}-seed{seed}.json"
        if not kept.exists() and new_runs != runs:
            new_runs += 1
            settings = SETTINGS | ARMS[arm] | {"data": data, "seed": seed}
            kept.write_text(json.dumps(measure(settings, arm != "Untrained", frozen)))
        if kept.exists():
            done.setdefault(arm, []).append(json.loads(kept.read_text()))

    for place, (arm, by_seed) in enumerate(done.items()):
        if not place:
            print(f"| R@1 among 10 | {' | '.join(by_seed[0])} |\n|---{'|---' * len(by_seed[0])}|")
        cells = [spread([scores[name] for scores in by_seed]) for name in by_seed[0]]
        print(f"| {arm} | {' | '.join(cells)} |")


def measure(
    values: dict[str, Any], trained: bool, frozen: dict[str, Any], split: str = "test"
) -> dict[str, float]:
    """R@1 in each language, the mean of both directions, and their mean; then the training task."""
    import numpy as np
    import torch

    from dali_pipes.trainers.distributed import join_ranks
    from dali_pipes.trainers.loop import fit
    from dali_pipes.trainers.multilingual.candidates import Candidates
    from dali_pipes.trainers.multilingual.matching import fit_matcher, retrieval_by_language
    from dali_pipes.trainers.multilingual.method import MultilingualContrast
    from dali_pipes.trainers.multilingual.settings import MultilingualSettings

    settings = MultilingualSettings.parse(values)
    build, device = partial(MultilingualContrast, frozen=frozen), join_ranks()
    torch.manual_seed(settings.seed)
    method = fit(build, settings) if trained else build(settings, device).to(device).eval()
    model, train = method.model, method.corpus
    test = model.corpus(settings.data, split=split)
    model.keep(test.texts)
    found = retrieval_by_language(model, fit_matcher(model, train, train.languages["en"]), test)
    scores = {
        language: (own["text_to_image_r1"] + own["image_to_text_r1"]) / 2
        for language, own in sorted(found.items(), key=lambda item: item[0] != "en")
    }
    weak = Candidates(test, settings.model_copy(update={"pairs": "weak", "negatives": 9}))
    first = method.positive_first(test, weak.draw(weak.images, np.random.default_rng(0)))
    return scores | {"Mean": statistics.mean(scores.values()), "Weak positive first": first}


if __name__ == "__main__":
    typer.run(main)
