"""What each view adds: a probe of motion after training on generated videos.

    python -m dali_pipes.benchmarks.views_ablation --out runs/ablation

Every arm has the same videos, encoder and steps, the loader's default augmentation, and its own
tuned learning rate.
The same command resumes, so the work can be done a run at a time with --runs 1.
"""

import itertools
import statistics
from pathlib import Path
from typing import Annotated

import typer

ARMS = {
    "two_views": "Two plain views",
    "noisy_positive": "Plus the noisy positive",
    "speed_negative": "Plus the speed negative",
    "quadruple": "All four",
}


def main(
    out: Annotated[Path, typer.Option(help="Keeps the videos and runs.")] = Path("runs/ablation"),
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    speed: Annotated[float, typer.Option(min=0, help="Of the shapes, in pixels a frame.")] = 1,
    runs: Annotated[int | None, typer.Option(min=0, help="Stop after this many new runs.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of settings to change.")] = None,
) -> None:
    """Train what is missing, and print the table of what is done."""
    from dali_pipes.trainers.logs import read_metrics
    from dali_pipes.trainers.loop import fit
    from dali_pipes.trainers.run import Run
    from dali_pipes.trainers.settings import read_settings
    from dali_pipes.trainers.video.demo import Probed, demo_settings, write_splits

    out /= f"speed-{speed:g}"
    write_splits(out / "videos", speed)
    shared = {"threads": 1} | (read_settings(config)[1] if config else {})
    scores: dict[str, dict[int, float]] = {name: {} for name in ("Untrained", *ARMS.values())}
    new_runs = 0
    for seed, (views, name) in itertools.product(range(seeds), ARMS.items()):
        run = Run(out / f"{views}-{seed}")
        if not (run.folder / "encoder.pt").exists():
            if new_runs == runs:
                continue
            new_runs += 1
        settings = demo_settings(out / "videos", shared | {"views": views, "seed": seed})
        fit(Probed, settings, run.folder)
        records = read_metrics(run)
        scores["Untrained"][seed] = records[0]["untrained_probe"]
        scores[name][seed] = records[-1]["probe"]

    print("| Views | Probe top-1, mean | Each seed |\n|---|---|---|")
    for name, by_seed in scores.items():
        if by_seed:
            each = ", ".join(f"{score:.1f}" for score in by_seed.values())
            print(f"| {name} | {statistics.mean(by_seed.values()):.1f} | {each} |")


if __name__ == "__main__":
    typer.run(main)
