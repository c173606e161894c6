"""This process's place in a job."""

import os
import socket
from typing import Any

import torch.distributed as dist
from joblib import cpu_count

from dali_pipes import checks
from dali_pipes.loaders.board import Board, fingerprint


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _place() -> tuple[int, int]:
    """The rank and world size of the process group, or else of the launcher."""
    if _in_group():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _connect(rank: int, world_size: int) -> Board | None:
    store: Any
    if _in_group():
        store = dist.distributed_c10d._get_default_store()
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    else:
        return None
    # Torchrun's store outlives the workers that it restarts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return Board(dist.PrefixStore(f"dali-pipes/{attempt}/{world_size}", store), rank, world_size)


class Ranks:
    """A `rank` and `world_size` that are not the job's own ask nothing of other processes."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._asked, self._found = (rank, world_size), _place()
        found_rank, found_size = self._found
        self.world_size = checks.whole(
            "world_size", found_size if world_size is None else world_size
        )
        if rank is None and self.world_size not in (1, found_size):
            checks.refuse(
                "rank", rank, f"given with world_size={world_size}, as it is not the job's"
            )
        if rank is None:
            rank = found_rank if self.world_size > 1 else 0
        self.rank = checks.whole("rank", rank, 0, self.world_size - 1)

        self._in_job = self.world_size > 1 and (self.rank, self.world_size) == self._found
        self.board = _connect(*self._found) if self._in_job else None
        """None if the other ranks cannot be reached, or there are none."""
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        """How many ranks share this process's cores."""
        allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        self._same_cores = f"cores/{fingerprint([socket.gethostname(), allowed])}"
        if self.board:
            self.board.mark(self._same_cores)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"board": None}

    @property
    def outdated(self) -> bool:
        """Whether the job has changed since, as when Lightning starts its ranks inside `fit`."""
        return _place() != self._found or (self._in_job and not self.board and _in_group())

    def renewed(self) -> "Ranks":
        return Ranks(*self._asked)

    def count_neighbours(self) -> None:
        """Replace the launcher's `local_size`, if it gave one. All ranks must have arrived."""
        if self.board:
            self.local_size = self.board.count(self._same_cores)

    @property
    def cores(self) -> int:
        """This rank's share."""
        return max(cpu_count() // self.local_size, 1)
