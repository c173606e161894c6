"""Compares the deep scan's cuts with PySceneDetect's default, on real clips joined at known frames.

    python -m dali_pipes.benchmarks.cuts FOLDER [--part tuning]

Scenes are dealt alternately into a tuning part, on which the thresholds were chosen, and a
held-out part. Both detectors get the same files and one core.
"""

import argparse
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np

from dali_pipes.index.deep import deep_scan
from dali_pipes.index.scan import scan
from dali_pipes.media import Location, MediaFile, open_container

OWN_CUTS = {
    "SOX5yA1l24A": (138, 219, 292),
    "video9149": (8, 94, 134, 178, 222),
    "j2Dhf-xFUxU_13_20": (92,),
    "jPBxl9gFqNY_110_117": (90, 190),
}
"""Cuts within the sample clips, model-labelled from pictures of every sudden change."""
UNCLEAR = ("video9462",)
"""A music video whose effects are neither clearly cuts nor clearly not."""

Detector = Callable[[Path], list[int]]


def clips_of(folder: Path, part: str) -> list[Path]:
    """Clips of one scene, which UCF101 numbers `_c01`, `_c02`, …, stay in one part."""
    paths = [p for p in sorted(folder.rglob("*")) if p.suffix in (".avi", ".mp4")]
    scenes = {p: re.sub(r"_c\d\d$", "", p.stem) for p in paths if p.stem not in UNCLEAR}
    chosen = list(dict.fromkeys(scenes.values()))[part != "tuning" :: 2]
    return [path for path, scene in scenes.items() if scene in chosen]


def write_joins(clips: list[Path], folder: Path, count: int) -> dict[Path, list[int]]:
    """Write H.264 videos of twelve pieces each, and return their cuts."""
    frames = {}
    for path in clips:
        with open_container(path) as source:
            scaler = av.video.reformatter.VideoReformatter()
            frames[path] = [
                scaler.reformat(each, 320, 240, "yuv420p").to_ndarray()
                for each in source.decode(video=0)
            ]
    random, truth = np.random.default_rng(0), {}
    for number in range(count):
        pictures: list[np.ndarray] = []
        cuts = []
        for place in random.permutation(len(clips))[:12]:
            whole, length = frames[clips[place]], int(random.integers(20, 70))
            start = int(random.integers(max(len(whole) - length, 0) + 1))
            own = [cut - start for cut in OWN_CUTS.get(clips[place].stem, ())]
            cuts += [len(pictures) + cut for cut in (0, *own) if 0 <= cut < length]
            pictures += whole[start : start + length]
        path = folder / f"{number}.mp4"
        truth[path] = sorted(set(cuts) - {0})
        with av.open(path, "w") as output:
            # With no keyframes at the cuts, the stream's structure gives nothing away.
            stream = output.add_stream("libx264", 25, {"preset": "veryfast", "sc_threshold": "0"})
            stream.codec_context.width, stream.codec_context.height = 320, 240
            for picture in pictures:
                output.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="yuv420p")))
            output.mux(stream.encode())
    return truth


def ours(path: Path) -> list[int]:
    with MediaFile(Location(str(path))) as file:
        return deep_scan(file, scan(file)).cuts.tolist()


def pyscenedetect(path: Path) -> list[int]:
    from scenedetect import ContentDetector, detect

    return [start.frame_num for start, _ in detect(str(path), ContentDetector())[1:]]


def pyscenedetect_adaptive(path: Path) -> list[int]:
    from scenedetect import AdaptiveDetector, detect

    return [start.frame_num for start, _ in detect(str(path), AdaptiveDetector())[1:]]


def report(detector: Detector, truth: dict[Path, list[int]]) -> str:
    """A cut counts only at its very frame."""
    detector(next(iter(truth)))  # imports are not timed
    began = time.perf_counter()
    found = {(path, cut) for path in truth for cut in detector(path)}
    seconds = time.perf_counter() - began
    true = {(path, cut) for path, cuts in truth.items() for cut in cuts}
    score = 2 * len(found & true) / max(len(found) + len(true), 1)
    return (
        f"{detector.__name__:24} found {len(found & true)} of {len(true)}, "
        f"{len(found - true)} false, F1 {score:.3f}, {seconds:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the sample videos")
    parser.add_argument("--part", choices=("held-out", "tuning"), default="held-out")
    parser.add_argument("--videos", type=int, default=12, help="how many joined videos to make")
    arguments = parser.parse_args()
    clips = clips_of(arguments.folder, arguments.part)
    with tempfile.TemporaryDirectory() as scratch:
        joined = write_joins(clips, Path(scratch), arguments.videos)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        whole = {path: list(OWN_CUTS.get(path.stem, ())) for path in clips}
        for title, truth in (("Joined pieces", joined), ("The clips as they are", whole)):
            print(f"{title}: {len(truth)} videos")
            for detector in (ours, pyscenedetect, pyscenedetect_adaptive):
                print(" ", report(detector, truth), flush=True)


if __name__ == "__main__":
    main()
