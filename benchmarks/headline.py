"""The headline figures: real clips of well-known data sets, as they are and prepared.

    DALI_PIPES_SAMPLES=FOLDER python -m dali_pipes.benchmarks.headline [ROW ...]

FOLDER/videos holds the folders that `ROWS` names. With no ROW, all of them run.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from dali_pipes import VideoPairLoader
from dali_pipes.benchmarks.compare import compare
from dali_pipes.benchmarks.suite import Results, frame_size
from dali_pipes.benchmarks.work import DECODE_FLOOR, OURS, Work
from dali_pipes.prepare import prepare
from dali_pipes.render.devices import choose_device

# Name: folder, the frame heights to take from it, and the output's size.
ROWS = {
    "ucf101-112": ("ucf101", [240], 112),
    "ucf101-224": ("ucf101", [240], 224),
    "kinetics-112": ("kinetics_340x256", [256], 112),
    "kinetics-224": ("kinetics_340x256", [256], 224),
    "msrvtt-112": ("msrvtt", [240], 112),
    "msrvtt-224": ("msrvtt", [240], 224),
    "720p-224": ("kinetics_original", [720], 224),
}
HELD_OUT = {  # nothing was tuned on these
    "hmdb51-112": ("hmdb51", [240], 112),
    "msvd-224": ("msvd", [240, 360], 224),
    "360p-112": ("kinetics_original", [360], 112),
}
_BATCH_SIZE = 8  # as in `dali-pipes bench`
_PASSES: dict[str, Any] = {"repeats": 5, "seconds": 1.5}
# All but torchcodec with the stock transforms, which is far behind the tuned one.
_PEERS = ["tuned", "decord", "PyAV", "OpenCV", "GPU", "CUDA", "PyNv", "DALI"]


def _psnr(originals: list[str], prepared: list[str], size: int) -> float:
    """The mean over videos, of the four views without augmentation."""
    settings: dict[str, Any] = {
        "size": size,
        "augment": None,
        "mean": 0,
        "std": 1,
        "shuffle": False,
    }
    first, second = (
        next(iter(VideoPairLoader(paths, len(paths), window=None, **settings)))
        for paths in (originals, prepared)
    )
    assert torch.equal(first.frame_index, second.frame_index)
    return float(-10 * (first.clips - second.clips).square().flatten(1).mean(1).log10().mean())


def measure(name: str, videos: Path, results: Results, device: str) -> dict[str, Any]:
    folder, heights, size = (ROWS | HELD_OUT)[name]
    paths = [
        str(each)
        for each in sorted((videos / folder).rglob("*.*"))
        if frame_size(each)[0] in heights
    ]
    work = Work("quadruple", paths, size, batch_size=_BATCH_SIZE, device=device)
    original = compare(name, work, peers=_PEERS, floors=[DECODE_FLOOR], **_PASSES)
    results.add_comparison(original)
    ours, peer = original.figures[OURS], original.figures[original.best_peer or ""]
    row = {
        "clips": name,
        "ours": round(ours.rate, 1),
        "fastest peer": original.best_peer,
        "its rate": round(peer.rate, 1),
        "ratio": round(original.speedup, 2),
        "decoding alone": round(original.figures[DECODE_FLOOR].rate, 1),
        "memory ratio": round(ours.host_bytes / peer.host_bytes, 2),
    }
    if name in HELD_OUT:
        return row
    with tempfile.TemporaryDirectory() as scratch:
        summary = prepare(paths, scratch)
        made = [str(each) for each in sorted(Path(scratch).rglob("*.mp4"))]
        work = Work("quadruple", made, size, batch_size=_BATCH_SIZE, device=device)
        prepared = compare(
            f"{name}, prepared", work, peers=[original.best_peer or ""], floors=[], **_PASSES
        )
        results.add_comparison(prepared)
        return row | {
            "ours, prepared": round(prepared.figures[OURS].rate, 1),
            "peer, prepared": round(prepared.figures[prepared.best_peer or ""].rate, 1),
            "prepared ratio": round(prepared.figures[OURS].rate / peer.rate, 1),
            "size ratio": round(summary.prepared_bytes / summary.source_bytes, 2),
            "PSNR": round(_psnr(paths, made, size), 1),
        }


def main(names: list[str]) -> None:
    device, videos = str(choose_device("auto")), Path(os.environ["DALI_PIPES_SAMPLES"], "videos")
    results = Results(Path("runs", "-".join(["headline", *names])), device)
    for title, group in (("Tuned on", ROWS), ("Held out", HELD_OUT)):
        if rows := [
            measure(each, videos, results, device) for each in group if each in (names or group)
        ]:
            results.add_table(title, rows)
            for column in (each for each in rows[0] if each.endswith("ratio")):
                mean = statistics.geometric_mean(row[column] for row in rows)
                results.say(f"{title}: the geometric mean of {column} is {mean:.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
