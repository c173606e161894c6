"""The training loop that every trainer shares."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dali_pipes.errors import DataError
from dali_pipes.trainers.distributed import (
    join_ranks,
    on_first_rank,
    rank,
    sum_over_ranks,
    world_size,
)
from dali_pipes.trainers.logs import MetricsLog, progress_bar, say
from dali_pipes.trainers.method import Loader, Method
from dali_pipes.trainers.optimizers import build_optimizer, warmup_cosine
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.settings import TrainSettings
from dali_pipes.trainers.step import Step

M = TypeVar("M", bound=Method)
S = TypeVar("S", bound=TrainSettings)
# Random streams. Hooks draw the same numbers on every rank; steps have one stream for each.
_START, _VALIDATION, _STEPS = range(3)


class Diverged(ValueError):
    """The loss, a gradient or a weight stopped being finite."""


def fit(build: Callable[[S, torch.device], M], settings: S, out: str | Path | None = None) -> M:
    """Train a method, alone or under torchrun, and return it in eval mode with its best weights.

    Args:
        build: a `Method` class, or any function of the settings and the device that makes one.
        settings: saved with the run.
        out: the run's folder. The same call resumes it. None writes and prints nothing.

    Raises:
        SystemExit: after SIGTERM or Ctrl-C, once a checkpoint is written.
        Diverged: on a non-finite loss. The last checkpoint stays as it was.
    """
    device = join_ranks(settings.device)
    run = None if out is None else Run(out)
    with ExitStack() as stack:
        checkpoint = None
        if run is not None:
            stack.callback(run.release)
            checkpoint = on_first_rank(lambda: run.claim(settings))
        torch.manual_seed(settings.seed)
        method = build(settings, device)
        stack.callback(method.close)
        loop = _Loop(method.to(device), settings, device, run)
        if checkpoint is not None:
            loop.restore(checkpoint)
            del checkpoint
        if run is not None and rank() == 0:
            loop.log = MetricsLog(run, loop.at.log_size, loop.at.step)
            stack.callback(loop.log.close)
        if run is not None:
            stack.enter_context(_catching_signals(loop.signals))
        loop.train()
    return method.eval()


@contextmanager
def _catching_signals(caught: list[int]) -> Iterator[None]:
    """Note SIGTERM and Ctrl-C, so that the step can end first. A second Ctrl-C stops at once."""

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and caught:
            raise KeyboardInterrupt
        caught.append(number)

    numbers = [signal.SIGTERM, signal.SIGINT]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@dataclass
class _Position:
    """How far a run is. Plain values, stored in the checkpoint."""

    epoch: int = -1  # the latest one begun
    epoch_ended: bool = True
    share_done: float = 0.0  # of that epoch; a count of batches would not fit another world size
    step: int = 0
    sums: dict[str, list[float]] = field(default_factory=dict)  # the epoch's totals and counts
    best_epoch: int = -1
    best_value: float = -math.inf
    log_size: int = 0


class _Loop:
    def __init__(
        self, method: Method, settings: TrainSettings, device: torch.device, run: Run | None
    ) -> None:
        self.method, self.settings, self.device, self.run = method, settings, device, run
        self.step = Step(method, device, settings.precision, settings.chunk_size)
        self.optimizer = build_optimizer(
            method,
            settings.optimizer,
            batch_size=settings.batch_size * world_size(),
            learning_rate=settings.learning_rate,
            weight_decay=settings.weight_decay,
            scale=settings.scale_rate,
            rate_factors=method.rate_factors,
        )
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.at = _Position()
        self.best: dict[str, Any] | None = None
        self.log: MetricsLog | None = None
        self.signals: list[int] = []
        self.saved_at = time.monotonic()
        self.bar = progress_bar(shown=run is not None)
        self.task = self.bar.add_task("", total=settings.epochs, figures="")

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.at, self.best = _Position(**checkpoint["position"]), checkpoint["best"]
        try:
            self.method.load_state_dict(checkpoint["method"])
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise DataError(f"the checkpoint is of another model or other data: {cause}") from None
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        # Also at the end of an epoch, since this is what refuses a run whose data has changed.
        self.method.loader(self.at.epoch).load_state_dict(checkpoint["loader"])
        self._say("This run has finished." if self._finished() else f"Resuming at {self._where()}.")

    def train(self) -> None:
        with self.bar:
            while not self._finished():
                self._train_epoch()
        if self.best is not None:
            self.method.load_state_dict(self.best)
            self._say(
                f"Keeping epoch {self.at.best_epoch + 1}: "
                f"{self.method.best_metric} {self.at.best_value:.4g}"
            )
        on_first_rank(self._export)
        if stop := self._agree()[1]:
            raise SystemExit(128 + stop)

    def _finished(self) -> bool:
        at, patience = self.at, self.method.patience
        stalled = (
            patience is not None and at.best_epoch >= 0 and at.epoch - at.best_epoch >= patience
        )
        return at.epoch_ended and (stalled or at.epoch + 1 >= self.settings.epochs)

    def _train_epoch(self) -> None:
        at = self.at
        if at.epoch_ended:
            at.epoch, at.epoch_ended, at.share_done, at.sums = at.epoch + 1, False, 0.0, {}
            self._seed(_START)
            self._add(self.method.eval().start_epoch(at.epoch))
            self._share_buffers()
        loader = self.method.loader(at.epoch)
        loader.set_epoch(at.epoch)
        self.method.train()
        self._take_steps(loader)

        self._share_buffers()
        self._seed(_VALIDATION)
        with torch.no_grad():
            scores = {k: float(v) for k, v in self.method.eval().validate(at.epoch).items()}
        scores = on_first_rank(lambda: scores)
        if scores.get(self.method.best_metric or "", -math.inf) > at.best_value:
            at.best_epoch, at.best_value = at.epoch, scores[self.method.best_metric or ""]
            self.best = deepcopy(tree_map_only(Tensor, Tensor.cpu, self.method.state_dict()))
        figures = {name: total / count for name, (total, count) in at.sums.items()} | scores
        if self.log is not None:
            self.log.write("epoch", at.epoch, at.step, figures)
        self._say(f"epoch {at.epoch + 1}/{self.settings.epochs}  {_describe(figures)}")
        at.epoch_ended = True
        due, stop = self._agree()
        if due or self._finished():
            self._save(loader.state_dict(), stop)

    def _take_steps(self, loader: Loader) -> None:
        at, count = self.at, len(loader)
        done = round(at.share_done * count)
        pending, stop = None, 0
        clock = time.perf_counter()
        for batch in loader:
            waited = time.perf_counter() - clock
            # A save waits for the next batch, to be sure that the epoch has one: after its last,
            # a loader's state already describes the next epoch.
            if pending is not None:
                self._save(pending, stop)
            figures = self._take_step(batch, at.epoch + (done + 0.5) / count)
            del batch
            done += 1
            at.step, at.share_done = at.step + 1, min(done / count, 1)
            now = time.perf_counter()
            self._add(figures)
            self._add({"data_wait": waited}, weight=now - clock)
            if self.log is not None and at.step % self.settings.log_steps == 0:
                rate = self.optimizer.param_groups[0]["lr"]
                self.log.write("step", at.epoch, at.step, figures | {"learning_rate": rate})
            total, seconds = at.sums["data_wait"]
            self.bar.update(
                self.task,
                completed=at.epoch + at.share_done,
                description=f"epoch {at.epoch + 1}/{self.settings.epochs}",
                figures=_describe({"loss": figures["loss"], "data_wait": total / seconds}),
            )
            due, stop = self._agree()
            pending = loader.state_dict() if due else None
            clock = time.perf_counter()

    def _take_step(self, batch: Any, epochs_done: float) -> dict[str, float]:
        factor = warmup_cosine(epochs_done / self.settings.epochs, self.settings.warmup)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * factor
        self._seed(_STEPS + rank())
        local = self.step(batch)
        parameters = [p for p in self.method.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        local["gradient_norm"] = norm.to(self.device)
        means = sum_over_ranks(torch.stack([v.float() for v in local.values()])) / world_size()
        figures = dict(zip(local, means.tolist(), strict=True))
        for name in ("loss", "gradient_norm"):
            if not math.isfinite(figures[name]):
                self._diverge(f"the {name.replace('_', ' ')} is {figures[name]}")
        if self.settings.clip_gradient is not None:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.settings.clip_gradient, norm)
        self.optimizer.step()
        return figures

    def _seed(self, stream: int) -> None:
        """Randomness is a function of the position, so a checkpoint needs no generator state."""
        key = np.random.SeedSequence(self.settings.seed, spawn_key=(stream, self.at.step))
        seed = int(key.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _share_buffers(self) -> None:
        """Rank 0's buffers are the ones saved, and on the CPU BatchNorm's differ between ranks."""
        if world_size() > 1:
            for buffer in self.method.buffers():
                torch.distributed.broadcast(buffer, src=0)

    def _add(self, figures: Mapping[str, float], weight: float = 1.0) -> None:
        for name, value in figures.items():
            total, count = self.at.sums.get(name, (0.0, 0.0))
            self.at.sums[name] = [total + float(value), count + weight]

    def _agree(self) -> tuple[bool, int]:
        """Whether any rank wants a checkpoint, and the signal that any was stopped with, or 0."""
        if self.run is None:
            return False, 0
        late = time.monotonic() - self.saved_at >= self.settings.checkpoint_seconds
        votes = [late, signal.SIGTERM in self.signals, signal.SIGINT in self.signals]
        due, term, interrupt = sum_over_ranks(
            torch.tensor(votes, device=self.device).int()
        ).tolist()
        stop = signal.SIGTERM if term else signal.SIGINT if interrupt else 0
        return bool(due or stop), int(stop)

    def _save(self, loader_state: dict[str, Any], stop: int) -> None:
        on_first_rank(lambda: self._write(loader_state))
        self.saved_at = time.monotonic()
        if stop and not self._finished():
            self._say(f"Saved at {self._where()}. Run the same command to resume.")
            raise SystemExit(128 + stop)

    def _write(self, loader_state: dict[str, Any]) -> None:
        if self.run is None or self.log is None:
            return
        statistics = [b for name, b in self.method.named_buffers() if name.endswith("running_var")]
        if not all(values.isfinite().all() for values in (*self.method.parameters(), *statistics)):
            self._diverge("a weight is not finite")
        self.at.log_size = self.log.size
        state = {
            "position": asdict(self.at),
            "method": self.method.state_dict(),
            "best": self.best,
            "optimizer": self.optimizer.state_dict(),
            "loader": loader_state,
        }
        self.run.write_checkpoint(self.settings, state)

    def _export(self) -> None:
        if self.run is not None:
            for name, module in self.method.exports().items():
                self.run.export(name, module)

    def _diverge(self, cause: str) -> NoReturn:
        message = f"{cause} after {self._where()}; try a lower learning rate"
        if self.run is not None and self.run.checkpoint_file.exists():
            message += f". The last good checkpoint is {self.run.checkpoint_file}"
        raise Diverged(message)

    def _where(self) -> str:
        return f"step {self.at.step}, in epoch {self.at.epoch + 1}"

    def _say(self, message: str) -> None:
        if self.run is not None:
            say(message)


def _describe(figures: Mapping[str, float]) -> str:
    return "  ".join(
        f"waiting for data {value:.0%}" if name == "data_wait" else f"{name} {value:.4g}"
        for name, value in figures.items()
    )
