"""Draws the pictures of docs/recipes.md from generated videos.

python examples/recipes.py docs/images
"""

import sys
import tempfile
from itertools import chain
from pathlib import Path

import torch

from dali_pipes import TileNoise, VideoPairLoader, View, presets, synthetic
from dali_pipes.picture import draw_batch


def noisy(**kinds):
    """Views of one clip that differ only in their noise."""
    views = [View(name, speed=4, start=0.5, noise=noise) for name, noise in kinds.items()]
    return {"views": views, "augment": None, "size": 72}


RECIPES = {
    "quadruple": {"seed": 2},
    "two-views": {"views": presets.TWO_VIEWS},
    "noisy-positive": {"views": presets.NOISY_POSITIVE},
    "speed-negative": {"views": presets.SPEED_NEGATIVE},
    "two-speeds": {"views": presets.TWO_SPEEDS},
    "kinetics": presets.kinetics(),
    "something-something": presets.something_something(),
    "evaluation": presets.evaluation(clips=2, crops=3) | {"size": 72},
    "tiles": noisy(
        **{f"tiles={n}": TileNoise(n, weight=0.5) for n in (1, 5, (3, 1), (1, 3), (2, 4), 2.5)}
    ),
    "donors": noisy(
        plain=None,
        first=TileNoise(1, weight=0.5, frame="first"),
        last=TileNoise(1, weight=0.5, frame="last"),
        far_in_colour=TileNoise(1, weight=0.5, colour_distance=0.4),
    ),
    "speeds": {
        "views": [View(f"speed={each}", speed=each, start=0) for each in (1, 3, 8, "spread")],
        "augment": None,
        "size": (72, 96),
    },
}


def save(source, path, videos, **settings):
    settings = {"dtype": torch.uint8, "shuffle": True} | settings
    with VideoPairLoader(source, 4, **settings) as loader:
        draw_batch(next(iter(loader)), videos).save(path, quality=85)


def main(out):
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        scenes, index = synthetic.write_scenes(Path(scratch, "scenes")), Path(scratch, "index")
        for name, settings in RECIPES.items():
            save(scenes, out / f"{name}.jpg", [3], index=index, **settings)

        plain = {"views": [View("clip")], "strides": 4, "augment": None, "size": (54, 72)}
        save(scenes, out / "groups.jpg", range(4), index=index, group_by="label", **plain)
        for seed in range(4):  # three shots each
            shots = chain(*(synthetic.scene(3 * seed + shot, 70) for shot in range(3)))
            synthetic.write_video(Path(scratch, f"{seed}.mp4"), shots, preset="veryfast")
        edited = sorted(Path(scratch).glob("*.mp4"))
        save(edited, out / "any-shot.jpg", [0, 1], index=index, **plain)
        save(edited, out / "single-shot.jpg", [0, 1], index=index, single_shot=True, **plain)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
