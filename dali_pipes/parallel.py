"""Work on many files: over this machine's cores with a progress bar, and split across nodes."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_PROCESSES_FROM = 200  # for fewer files, starting processes takes longer than it saves


def for_each(
    work: Callable[..., T], arguments: Sequence[tuple[Any, ...]], workers: int, title: str | None
) -> Iterator[T]:
    """Yield `work(*each)` as they finish. With a `title`, a terminal shows a progress bar."""
    from joblib import Parallel, delayed
    from rich.console import Console
    from rich.progress import track

    # Demuxing is mostly Python, so only processes scale. Loky's need no `__main__` guard.
    many = len(arguments) >= _PROCESSES_FROM
    options = {"backend": "loky", "idle_worker_timeout": 2} if many else {"backend": "threading"}
    parallel = Parallel(workers, return_as="generator_unordered", **options)
    console = Console(stderr=True)
    yield from track(
        parallel(delayed(work)(*each) for each in arguments),
        title or "",
        total=len(arguments),
        console=console,
        transient=True,
        disable=not (title and console.is_terminal),
    )


def launched_share() -> tuple[int, int]:
    """This process's number and the count of processes, under torchrun or srun; else (0, 1)."""
    # SLURM_NTASKS is also set in a batch script that runs only one process.
    for rank, count in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if rank in os.environ and count in os.environ:
            return int(os.environ[rank]), int(os.environ[count])
    return 0, 1


def own_cores() -> int:
    """The cores that this process may use, less those of torchrun's other ranks on the node."""
    from joblib import cpu_count

    return max(cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
