"""Runs every contender on one piece of work, fairly."""

import math
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace

from joblib import cpu_count

from dali_pipes.benchmarks.runner import Runner, Unavailable
from dali_pipes.benchmarks.work import CONTENDERS, DECODE_FLOOR, OURS, WRITE_FLOOR, Contender, Work

_NVDEC_ENGINES = 7


@dataclass
class Figures:
    """Of one contender."""

    is_peer: bool
    workers: int
    first_batch_seconds: float
    """From starting to build the loader, its own imports included and torch's not."""
    count: int
    """Samples in a timed pass."""
    host_bytes: int = 0
    gpu_bytes: int = 0
    rates: list[float] = field(default_factory=list)
    """Samples a second, in each timed pass."""
    cpu_seconds: list[float] = field(default_factory=list)
    """For one sample, in each timed pass."""

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


@dataclass
class Comparison:
    title: str
    work: Work
    figures: dict[str, Figures] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """Why each contender that has no figures has none."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Files that nobody was timed on, and who failed on each."""

    @property
    def best_peer(self) -> str | None:
        peers = [name for name, each in self.figures.items() if each.is_peer]
        return max(peers, key=lambda name: self.figures[name].rate, default=None)

    @property
    def speedup(self) -> float:
        best = self.best_peer
        return self.figures[OURS].rate / self.figures[best].rate if best else math.nan


def _whole_steps(samples: float, work: Work, workers: int) -> int:
    """A count that keeps every worker of a DataLoader equally busy."""
    step = work.batch_size * workers
    return max(math.ceil(samples / step), 1) * step


def _worker_counts(contender: Contender, cores: int) -> list[int]:
    if not contender.tuned:
        return [cores]
    counts = [cores, cores + max(cores // 2, 1), *[cores // 2] * (cores > 4)]
    return list(dict.fromkeys(counts + [_NVDEC_ENGINES] * bool(contender.gpu)))


def _tune(
    runner: Runner, work: Work, cores: int, seconds: float, left_out: Collection[str]
) -> tuple[Figures, set[str]]:
    """Check what it delivers, and find its best worker count. Also return the files it fails on."""
    contender = runner.contender
    runner.build(work, cores)
    check = runner.run(_whole_steps(len(work.paths), work, cores))
    expected = [[*work.shape, "torch.float32", work.device.partition(":")[0]]]
    if (contender.is_peer or contender.name == OURS) and check["shapes"] != expected:
        raise Unavailable(f"it delivers {check['shapes']}, not {expected}")
    failed = set(range(len(work.paths))) - set(check["files"]) if check["files"] else set()
    failed |= {~file for file in check["files"] if file < 0}
    unread, files = {work.paths[file] for file in failed}, len(work.paths)
    # Past this it is better to lose the peer than the files. Noise needs two of them.
    if unread and files - len(unread.union(left_out)) < max(files / 2, 2):
        raise Unavailable(f"it cannot read {len(unread)} of the {files} files")

    rates, guess = {}, _whole_steps(len(work.paths), work, cores) / check["seconds"]
    for workers in _worker_counts(contender, cores):
        if workers != cores:
            runner.build(work, workers)
            runner.run(work.batch_size)  # starts the workers
        count = _whole_steps(guess * seconds / 2, work, workers)
        guess = rates[workers] = count / runner.run(count)["seconds"]
    workers = max(rates, key=rates.__getitem__)
    count = _whole_steps(rates[workers] * seconds, work, workers)
    return Figures(contender.is_peer, workers, check["first_batch_seconds"], count), unread


def compare(
    title: str,
    work: Work,
    *,
    peers: Sequence[str] | None = None,
    floors: Sequence[str] = (DECODE_FLOOR, WRITE_FLOOR),
    repeats: int = 3,
    seconds: float = 3.0,
    cores: int | None = None,
    say: Callable[[str], object] = lambda text: None,
) -> Comparison:
    """Time each contender `repeats` times for about `seconds`, in alternating order.

    `peers` keeps those whose names contain one of its words.
    """
    result, cores = Comparison(title, work), cores or cpu_count()
    runners: dict[str, Runner] = {}

    @contextmanager
    def excusing(name: str) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            if name == OURS:
                raise RuntimeError(f"the loader failed: {error}") from error
            result.missing[name] = str(error)
            result.figures.pop(name, None)

    with ExitStack() as stack:
        for contender in CONTENDERS[work.kind]:
            name = contender.name
            named = peers is None or any(word.lower() in name.lower() for word in peers)
            if not named if contender.is_peer else name not in (OURS, *floors):
                continue
            with excusing(name):
                if contender.gpu and work.device == "cpu":
                    raise Unavailable("it needs a GPU")
                say(f"{title}: checking and tuning {name}")
                runners[name] = stack.enter_context(closing(Runner(contender)))
                result.figures[name], unread = _tune(
                    runners[name], work, cores, seconds, result.left_out
                )
                result.left_out |= dict.fromkeys(sorted(unread), name)

        result.work = work = replace(
            work, paths=[p for p in work.paths if p not in result.left_out]
        )
        for name, figures in list(result.figures.items()):
            with excusing(name):
                say(f"{title}: warming up {name}")
                warm = runners[name].build_and_watch(work, figures.workers, figures.count)
                figures.host_bytes, figures.gpu_bytes = warm["host_bytes"], warm["gpu_bytes"]

        for repeat in range(repeats):
            for name, figures in list(result.figures.items())[:: -1 if repeat % 2 else 1]:
                with excusing(name):
                    say(f"{title}: timing {name}, {repeat + 1} of {repeats}")
                    timed = runners[name].run(figures.count)
                    figures.rates.append(figures.count / timed["seconds"])
                    figures.cpu_seconds.append(timed["cpu_seconds"] / figures.count)
    return result
