"""What a run tells: the progress bar, the metrics file and TensorBoard."""

import json
import os
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from dali_pipes.trainers.distributed import rank
from dali_pipes.trainers.run import Run

VERSION = 1

# Paths and class names are printed as they are, never read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    """Print a line, once for all ranks."""
    if rank() == 0:
        console.print(message)


def progress_bar(shown: bool = True) -> Progress:
    """A bar that rank 0 draws on a terminal. Its tasks have a `figures` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[figures]}", markup=False),
        console=console,
        transient=True,
        disable=not (shown and rank() == 0 and console.is_terminal),
    )


class MetricsLog:
    """Appends figures to a run's metrics file and to TensorBoard.

    Args:
        size: bytes of the file to keep. Later lines are from steps that will be run again.
        step: the steps already taken.
    """

    def __init__(self, run: Run, size: int, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._file = run.metrics_file.open("ab", buffering=0)
        self._file.truncate(min(size, self.size))
        self._board = SummaryWriter(str(run.folder / "tensorboard"), purge_step=step + 1)

    @property
    def size(self) -> int:
        """Bytes in the metrics file."""
        return os.fstat(self._file.fileno()).st_size

    def write(self, kind: str, epoch: int, step: int, figures: Mapping[str, float]) -> None:
        """Add one record; `kind` is "step" or "epoch"."""
        record = {"version": VERSION, "kind": kind, "epoch": epoch, "step": step, **figures}
        self._file.write(json.dumps(record).encode() + b"\n")
        for name, value in figures.items():
            self._board.add_scalar(f"{kind}/{name}", value, step)

    def close(self) -> None:
        """Flush both."""
        self._file.close()
        self._board.close()


def read_metrics(run: Run, kind: str = "epoch") -> list[dict[str, Any]]:
    """A run's "epoch" or "step" records, oldest first."""
    records = map(json.loads, run.metrics_file.read_text().splitlines())
    return [record for record in records if record["kind"] == kind]
