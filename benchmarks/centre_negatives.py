"""InfoNCE against CN-InfoNCE at three batch sizes, each at its best temperature.

    DALI_PIPES_SAMPLES=data python -m dali_pipes.benchmarks.centre_negatives

Linear heads train on frozen features. The validation images pick each run's epoch and, with the
first seed, the temperature, which is fixed within a run. The test images give the figures. The same
command resumes, so the work can be done in pieces with --runs.
"""

import itertools
import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from dali_pipes.benchmarks.flickr_splits import ENGLISH, spread, write_splits

EPOCHS = {8: 12, 32: 24, 128: 48}
"""By batch size."""
LOSSES = ("infonce", "cn-infonce")
TEMPERATURES = (0.015, 0.03, 0.07, 0.15, 0.3)
FIGURES = {"text_to_image_r1": 1, "image_to_text_r1": 1, "rsum": 1, "w": 2}
"""With the digits to show."""


def main(
    out: Annotated[Path, typer.Option(help="Keeps the scores.")] = Path("runs/centre-negatives"),
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    runs: Annotated[int | None, typer.Option(min=0, help="Stop after this many new runs.")] = None,
) -> None:
    """Train what is missing, and print the table of what is done."""
    data = write_splits([ENGLISH], out)
    frozen: dict[str, Any] = {}
    left = itertools.count() if runs is None else iter(range(runs))

    def result(batch: int, loss: str, seed: int, tau: float) -> dict[str, float]:
        kept = out / f"v1-{loss}-batch{batch}-temperature{tau}-seed{seed}.json"
        if not kept.exists():
            if next(left, None) is None:
                raise SystemExit("There is more to do; run the same command again.")
            own = {"batch_size": batch, "epochs": EPOCHS[batch], "loss": loss, "temperature": tau}
            kept.write_text(json.dumps(measure(own | {"data": data, "seed": seed}, frozen)))
        return json.loads(kept.read_text())

    print("| Batch | Loss | Temperature | Text to image R@1 | Image to text R@1 | rsum | w |")
    print("|---" * 7 + "|")
    for batch, loss in itertools.product(EPOCHS, LOSSES):
        _, best = max((result(batch, loss, 0, tau)["val"], tau) for tau in TEMPERATURES)
        found = [result(batch, loss, seed, best) for seed in range(seeds)]
        cells = [
            spread([run[name] for run in found], digits) if name in found[0] else ""
            for name, digits in FIGURES.items()
        ]
        print(f"| {batch} | {loss} | {best} | {' | '.join(cells)} |", flush=True)


def measure(values: dict[str, Any], frozen: dict[str, Any]) -> dict[str, float]:
    """The test scores of one run, with "val", its rsum in validation, and any "w"."""
    from dali_pipes.trainers.image_text.commands import retrieval_by_language
    from dali_pipes.trainers.image_text.method import ImageTextContrast
    from dali_pipes.trainers.image_text.settings import ImageTextSettings
    from dali_pipes.trainers.loop import fit

    shared = {"split": "train", "val_split": "val", "learn_temperature": False, "precision": "bf16"}
    settings = ImageTextSettings.parse(shared | values)
    method = fit(partial(ImageTextContrast, frozen=frozen), settings)
    test = method.model.corpus(settings.data, split="test")
    scores = retrieval_by_language(method.model, test)["en"] | {"val": method.validate(0)["rsum"]}
    weight = method.criterion.weight
    return scores if weight is None else scores | {"w": weight.item()}


if __name__ == "__main__":
    typer.run(main)
