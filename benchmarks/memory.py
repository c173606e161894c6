"""Whether memory stays flat over many epochs, below the peers', and within the budget.

python -m dali_pipes.benchmarks.memory
"""

import tempfile
import threading
from contextlib import closing
from pathlib import Path

import psutil
from joblib import cpu_count

from dali_pipes import VideoPairLoader, synthetic
from dali_pipes.benchmarks.runner import Runner
from dali_pipes.benchmarks.work import CONTENDERS, OURS, Work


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


def beside_peers(folder: Path, size: int, batch_size: int) -> dict[str, int]:
    """Peak megabytes over three batches a core, as `dali-pipes bench` counts them."""
    work = Work("quadruple", sorted(map(str, folder.rglob("*.mp4"))), size, batch_size=batch_size)
    peaks, cores = {}, cpu_count()
    for contender in CONTENDERS["quadruple"]:
        if contender.name in (OURS, "torchcodec tuned", "OpenCV"):
            with closing(Runner(contender)) as runner:
                found = runner.build_and_watch(work, cores, 3 * cores * batch_size)
            peaks[contender.name] = found["host_bytes"] // 10**6
    return peaks


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("MB after each of these epochs:", over_epochs(Path(scratch, "small")))
        for size, batch_size in ((112, 64), (224, 16)):
            peaks = beside_peers(Path(scratch, "small"), size, batch_size)
            print(f"Peak MB at size {size}, in batches of {batch_size}: {peaks}")
        large = synthetic.write_scenes(Path(scratch, "large"), 2, 150, (1080, 1920))
        for count in (2, 32):
            print(f"1080p, {count} threads: {beside_outputs(large, count)} MB beside the output")
