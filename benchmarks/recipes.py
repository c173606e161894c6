"""What each recipe costs beside the default quadruple, with the same views, frames and strides.

python -m dali_pipes.benchmarks.recipes PATH
"""

import random
import statistics
import sys
import time
from dataclasses import replace
from typing import Any

import torch

from dali_pipes import QUADRUPLE, TileNoise, VideoPairLoader
from dali_pipes.benchmarks.report import markdown

_VIDEOS, _ROUNDS = 96, 7


def _noise(*tiles: Any, **options: Any) -> dict[str, Any]:
    noise = TileNoise(*tiles, **options)
    return {"views": [replace(view, noise=view.noise and noise) for view in QUADRUPLE]}


RECIPES = {
    "default": {},
    "tiles=1": _noise(1),
    "tiles=(2.5, 7)": _noise((2.5, 7)),
    'frame="middle"': _noise(frame="middle"),
    'frame="last"': _noise(frame="last"),
    "colour_distance=0.3": _noise(colour_distance=0.3),
    "fps=25": {"fps": 25},
    "single_shot": {"single_shot": True},
    'group_by="colour"': {"group_by": "colour"},
    "bicubic": {"interpolation": "bicubic"},
    "bfloat16": {"dtype": torch.bfloat16},
    'uint8, "THWC"': {"dtype": torch.uint8, "layout": "THWC"},
}


def measure(source: str) -> dict[str, float]:
    """Each recipe's time over the default's: the median of rounds in which all take turns."""
    repeats = -(-_VIDEOS // len(VideoPairLoader(source, 1).paths))
    loaders = {
        name: VideoPairLoader(source, 8, repeats=repeats, **each) for name, each in RECIPES.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in loaders}
    for number in range(1 + _ROUNDS):
        for name, loader in random.Random(number).sample(list(loaders.items()), len(loaders)):
            began = time.perf_counter()
            with loader:  # closing drops what it has made ahead
                sum(map(len, loader))
            seconds[name].append(time.perf_counter() - began)
    default = seconds["default"][1:]
    return {
        name: statistics.median(own / usual for own, usual in zip(each[1:], default, strict=True))
        for name, each in seconds.items()
    }


if __name__ == "__main__":
    rows = [(name, f"{ratio:.2f}") for name, ratio in measure(sys.argv[1]).items()]
    print(markdown(["recipe", "time over the default's"], rows))
