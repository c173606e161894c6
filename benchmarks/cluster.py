"""What one rank of a large job spends on order and planning, and what each adapter costs.

python -m dali_pipes.benchmarks.cluster
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import chain, count, islice, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
import typer

BATCH = 64
ORDERS: dict[str, dict[str, Any]] = {
    "shuffled": {},
    "shuffled, 1% skipped": {},
    "weights='balanced'": {"weights": "balanced"},
    **{
        f"group_by={trait!r}": {"group_by": trait}
        for trait in ("resolution", "length", "frame_rate", "colour", "label")
    },
}


def _median_seconds(work: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def epoch_setup_seconds(videos: int, ranks: int) -> dict[str, float]:
    """From `set_epoch` to knowing a rank's first batch, for each kind of order.

    No disk holds this many files for a benchmark, so the index's columns are made up. The code that
    is timed is the loader's own.
    """
    from dali_pipes.loaders.epochs import Epochs
    from dali_pipes.loaders.sampling import Sampling

    chance = np.random.default_rng(0)
    seconds = chance.uniform(2, 300, videos).astype(np.float32)
    rows = {
        "height": chance.choice(np.array([240, 360, 720, 1080], np.uint16), videos),
        "width": chance.choice(np.array([320, 640, 1280, 1920], np.uint16), videos),
        "seconds": seconds,
        "frames": (seconds * chance.choice([24, 25, 30, 60], videos)).astype(np.int32),
        "colour": chance.random((videos, 3), np.float32) * 255,
    }
    labels = chance.integers(0, 700, videos)
    catalog = type("Listed", (), {"__len__": lambda _: videos, "labels": labels, "spans": None})()

    def first_batch(epochs: Epochs, numbers: Iterator[int]) -> None:
        epochs.set_epoch(next(numbers))
        epochs.picks(next(epochs.rest(epochs.start)))

    found = {}
    for name, settings in ORDERS.items():
        usable = np.flatnonzero(chance.random(videos) >= 0.01 * ("skipped" in name))
        index: Any = SimpleNamespace(catalog=catalog, rows=rows, usable=usable)
        unset = dict.fromkeys(["weights", "sampler", "group_by"])
        sampling = Sampling(seed=0, shuffle=True, repeats=1, **unset | settings)
        sampling.bind(index)
        epochs = Epochs(sampling, BATCH, drop_last=False)
        epochs.place(ranks - 1, ranks)
        found[name] = _median_seconds(partial(first_batch, epochs, count()), 3)
    return found


def plan_milliseconds(folder: Path, videos: int, ranks: int) -> float:
    """For a batch of 64 default quadruples, as `loader.stats()` counts it."""
    from dali_pipes import VideoPairLoader

    repeats = -(-max(videos, BATCH * ranks * 8) // len(list(folder.glob("*/*.mp4"))))
    place: dict[str, Any] = {"rank": ranks - 1, "world_size": ranks, "repeats": repeats}
    with VideoPairLoader(
        folder, BATCH, index=folder / ".index", threads=1, prefetch=1, **place
    ) as loader:
        totals = [loader.stats().stage_seconds["plan"] for _ in islice(loader, 6)]
    return 1000 * float(np.median(np.diff(totals[1:])))


def adapter_percent(folder: Path) -> dict[str, float]:
    """Each adapter's time for a batch, as a share of the loader's.

    It is timed on a finished batch, because the difference between two whole runs is below noise.
    """
    from dali_pipes import VideoPairLoader, adapters, presets

    class Replaying(VideoPairLoader):
        held: Any = None

        def __iter__(self) -> Iterator[Any]:
            return super().__iter__() if self.held is None else repeat(self.held)

    def hugging_face(loader: VideoPairLoader) -> Any:
        from dali_pipes.adapters.huggingface import video_inputs

        return adapters.Adapted(loader, lambda b: (video_inputs(b, "CTHW"), loader.state_dict()))

    cases: dict[str, Callable[[Any], Any]] = {
        "Fabric": adapters.for_fabric,
        "Lightly": adapters.for_lightly,
        "SlowFast, two pathways": partial(adapters.for_slowfast, alpha=4),
        **({"Hugging Face": hugging_face} if find_spec("transformers") else {}),
    }
    # One view makes the quickest batch, against which an adapter's time counts most.
    with Replaying(
        folder, BATCH, index=folder / ".index", repeats=8, **presets.kinetics()
    ) as loader:
        batches = chain.from_iterable(repeat(loader))
        next(batches)
        loading = _median_seconds(lambda: [None for _ in islice(batches, 4)], 1) / 4
        loader.held = next(batches)
    return {
        name: 100 * _median_seconds(iter(adapt(loader)).__next__, 9) / loading
        for name, adapt in cases.items()
    }


def measure(videos: int = 10_000_000, ranks: int = 1024) -> dict[str, Any]:
    """All the figures, in JSON's types."""
    from dali_pipes.synthetic import write_scenes

    with tempfile.TemporaryDirectory() as folder:
        scenes = write_scenes(Path(folder), count=8)
        planning, adapting = plan_milliseconds(scenes, videos, ranks), adapter_percent(scenes)
    return {
        "videos": videos,
        "ranks": ranks,
        "epoch_setup_seconds": epoch_setup_seconds(videos, ranks),
        "plan_milliseconds": planning,
        "adapter_percent": adapting,
    }


def main(
    videos: Annotated[int, typer.Option(min=1000)] = 10_000_000,
    ranks: Annotated[int, typer.Option(min=1)] = 1024,
) -> None:
    """Print a table."""
    found = measure(videos, ranks)
    print(f"| {videos:,} videos, {ranks:,} ranks | |\n|---|---|")
    for name, seconds in found["epoch_setup_seconds"].items():
        print(f"| Epoch set-up, {name} | {seconds:.2f} s |")
    print(f"| Planning a batch of {BATCH} | {found['plan_milliseconds']:.1f} ms |")
    for name, percent in found["adapter_percent"].items():
        print(f"| Adapter: {name} | {percent:.2f}% of the loader's time |")


if __name__ == "__main__":
    typer.run(main)
