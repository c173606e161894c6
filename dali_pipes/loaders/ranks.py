"""This process's place in a job, and what its ranks settle between them at the start.

Ranks talk through torch's key-value store, never a collective, so hours of indexing time nothing out.
"""

import itertools
import json
import os
import socket
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from joblib import cpu_count

from dali_pipes import checks
from dali_pipes.errors import DataError

GRACE_SECONDS = 20
"""How long a new loader waits for the other ranks' before it builds the index alone."""
PATIENCE_SECONDS = 1800
"""How long the first batch waits for them."""

_loaders = itertools.count()


class Ranks:
    """With `rank` and `world_size` given, nothing is asked of other processes."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._given = rank is not None or world_size is not None
        self._grouped = dist.is_available() and dist.is_initialized()
        if self._grouped:
            found = dist.get_rank(), dist.get_world_size()
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            found = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        else:
            found = 0, 1
        self.world_size = checks.whole("world_size", found[1] if world_size is None else world_size)
        rank = (0 if self.world_size == 1 else found[0]) if rank is None else rank
        self.rank = checks.whole("rank", rank, 0, self.world_size - 1)

        self._store = None if self._given or self.world_size == 1 else self._connect()
        self._arrived: set[str] = set()
        self.local_rank = 0
        if self._store is not None:
            cores = sorted(os.sched_getaffinity(0))
            self._neighbours = f"cores/{socket.gethostname()}/{zlib.crc32(repr(cores).encode())}"
            self.local_rank = self._store.add(self._neighbours, 1) - 1

    def _connect(self) -> Any:
        store: Any
        if self._grouped:
            store = dist.distributed_c10d._get_default_store()
        elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        else:
            return None
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        return dist.PrefixStore(f"dali-pipes/{attempt}/{next(_loaders)}", store)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_store": None, "_grouped": False}

    @property
    def connected(self) -> bool:
        return self._store is not None

    @property
    def outdated(self) -> bool:
        """Whether a process group has been started since, as Lightning does inside `fit`."""
        settled = self._given or self._grouped or self.connected
        return not settled and dist.is_available() and dist.is_initialized()

    @property
    def local_size(self) -> int:
        """How many ranks share this process's cores."""
        if "settings" in self._arrived and self._store is not None:
            return self._store.add(self._neighbours, 0)
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    @property
    def cores(self) -> int:
        """This rank's share."""
        return max(cpu_count() // self.local_size, 1)

    def meet(self, topic: str, seconds: float = float("inf")) -> bool:
        """Wait until every rank has reached `topic`. Return whether they did in time."""
        if self._store is None:
            return True
        store = self._store
        if topic not in self._arrived:
            self._arrived.add(topic)
            store.add(topic, 1)
        met = self._wait(lambda: store.add(topic, 0) == self.world_size, seconds)
        if store.check(["error"]):
            # Torchrun stops all ranks when one exits, and each should get to say why.
            store.add("told", 1)
            with suppress(dist.DistError):
                self._wait(lambda: store.add("told", 0) >= self.world_size, 2, heed_errors=False)
            raise DataError(store.get("error").decode())
        return met

    def agree(self, topic: str, facts: dict[str, Any], seconds: float) -> bool:
        """As `meet`, but every rank raises if any rank's `facts` differ from rank 0's."""
        store, key = self._store, f"{topic}/facts"
        if store is not None and topic not in self._arrived:
            text = json.dumps(facts)
            if not self.rank:
                store.set(key, zlib.compress(text.encode(), 1))
            elif not self._wait(lambda: store.check([key]), seconds):
                return False
            elif not store.check(["error"]):
                first = json.loads(zlib.decompress(store.get(key)))
                if found := differences(
                    json.loads(text), first, f"on rank {self.rank}", "on rank 0"
                ):
                    self.fail(f"the ranks' loaders differ: {found}")
        return self.meet(topic, seconds)

    def fail(self, message: str) -> None:
        """Have the other ranks raise, and not wait for this one."""
        if self._store is not None:
            self._store.compare_set("error", "", message)

    def _wait(self, done: Callable[[], bool], seconds: float, heed_errors: bool = True) -> bool:
        began = time.monotonic()
        while not done() and not (heed_errors and self._store and self._store.check(["error"])):
            waited = time.monotonic() - began
            if waited > seconds:
                return False
            time.sleep(min(0.005 + waited / 10, 2))
        return True


def differences(ours: dict[str, Any], theirs: dict[str, Any], here: str, there: str) -> str:
    """Name what differs between two sets of facts. Of two long lists, an item that one lacks."""
    found = []
    for name in dict.fromkeys([*ours, *theirs]):
        one, other = ours.get(name), theirs.get(name)
        if one == other:
            continue
        if isinstance(one, dict) and isinstance(other, dict):
            found.append(f"{name}: {differences(one, other, here, there)}")
        elif name.endswith("files") and isinstance(one, list) and isinstance(other, list):
            for where, extra in ((here, set(one) - set(other)), (there, set(other) - set(one))):
                found += [f"{min(extra)!r} is among the {name} only {where}"] if extra else []
        else:
            found.append(f"{name} is {one!r} {here} but {other!r} {there}")
    return "; ".join(found)
