"""Where a loader's time goes."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STAGES = ("plan", "read", "decode", "render")


@dataclass(frozen=True)
class Stats:
    """Totals since the loader was made."""

    batches: int
    videos: int
    """Handed to the caller."""
    waited_seconds: float
    """The caller spent this long waiting for batches."""
    elapsed_seconds: float
    """From the first request for a batch to the last hand-over."""
    stage_seconds: dict[str, float]
    """Summed over threads, and including what was prefetched."""
    files_by_decoder: dict[str, int]
    """How many times "dali" and "ffmpeg" each decoded a file."""
    threads: int

    def __str__(self) -> str:
        elapsed = self.elapsed_seconds or float("inf")
        busy = sum(self.stage_seconds.values()) or float("inf")
        stages = ", ".join(f"{name} {time / busy:.0%}" for name, time in self.stage_seconds.items())
        decoders = ", ".join(f"{name} {count}" for name, count in self.files_by_decoder.items())
        return (
            f"{self.videos} videos at {self.videos / elapsed:.1f} a second; "
            f"the caller waited {self.waited_seconds / elapsed:.0%} of the time\n"
            f"work of {self.threads} threads: {stages}\nfiles by decoder: {decoders or 'none yet'}"
        )


class Meter:
    """Collects `Stats` from any thread."""

    _lock = threading.Lock()  # shared, so that a meter can be pickled with its loader

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._decoded: Counter[str] = Counter()
        self._batches = self._videos = 0
        self._first = self._last = 0.0

    def add(self, stage: str, seconds: float) -> None:
        with self._lock:
            self._seconds[stage] += seconds

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.add(stage, time.perf_counter() - began)

    def count_decoded(self, decoder: str, files: int) -> None:
        with self._lock:
            self._decoded[decoder] += files

    def count_batch(self, videos: int, asked_at: float) -> None:
        self._first, self._last = self._first or asked_at, time.perf_counter()
        self._batches, self._videos = self._batches + 1, self._videos + videos
        self.add("waited", self._last - asked_at)

    def read(self, threads: int) -> Stats:
        with self._lock:
            stages = {name: self._seconds[name] for name in STAGES}
            waited, decoded = self._seconds["waited"], dict(self._decoded)
        elapsed = self._last - self._first
        return Stats(self._batches, self._videos, waited, elapsed, stages, decoded, threads)
