"""Whether memory stays flat over many epochs, and within the budget on large frames.

python -m dali_pipes.benchmarks.memory
"""

import tempfile
import threading
from pathlib import Path

import psutil

from dali_pipes import VideoPairLoader, synthetic


def _megabytes() -> int:
    return psutil.Process().memory_info().rss // 10**6


def over_epochs(folder: Path) -> dict[int, int]:
    """Megabytes held after some of 200 epochs."""
    held = {}
    with VideoPairLoader(synthetic.write_scenes(folder), 4) as loader:
        for epoch in range(1, 201):
            sum(map(len, loader))
            if epoch in (10, 50, 100, 200):
                held[epoch] = _megabytes()
    return held


def beside_outputs(folder: Path, threads: int) -> int:
    """The most megabytes that a batch of 64 from 1080p needs beside its own tensor."""
    loader = VideoPairLoader(folder, 64, repeats=32, threads=threads, prefetch=1, device="cpu")
    before, most, done = _megabytes(), 0, threading.Event()

    def watch() -> None:
        nonlocal most
        while not done.wait(0.02):
            most = max(most, _megabytes())

    threading.Thread(target=watch, daemon=True).start()
    with loader:
        batch = next(iter(loader))
        done.set()
    return most - before - batch.clips.nbytes // 10**6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("MB after each of these epochs:", over_epochs(Path(scratch, "small")))
        large = synthetic.write_scenes(Path(scratch, "large"), 2, 150, (1080, 1920))
        for count in (2, 32):
            print(f"1080p, {count} threads: {beside_outputs(large, count)} MB beside the output")
