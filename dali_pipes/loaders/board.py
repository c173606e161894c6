"""How the ranks of a job talk before training: through torch's key-value store.

No collective is used, so hours of indexing time nothing out, and ranks need not arrive together or
make their loaders in step. Loaders are therefore paired by their content, not by their order.
"""

import hashlib
import json
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from dali_pipes.errors import DataError

Facts = dict[str, Any]

ALONE = "For a loader on one rank alone, pass rank=0 and world_size=1"
_TELLING_SECONDS = 2


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


class Post(NamedTuple):
    """One rank's word that it has a loader with certain facts."""

    topic: str
    """Which facts are compared with which."""
    name: str
    """Equal for equal facts."""
    ticket: str
    """Also tells apart the times that the ranks make the same loader."""


class Board:
    """One rank's view of the store."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._is_busy = False

    # Attendance

    def mark(self, topic: str) -> None:
        """Say that this rank has reached `topic`. Saying so again changes nothing."""
        if self._store.add(f"{topic}/{self._rank}", 1) == 1:
            self._store.add(topic, 1)

    def count(self, topic: str) -> int:
        return int(self._store.add(topic, 0))

    def everyone(self, topic: str) -> bool:
        return self.count(topic) >= self._size

    def _has_reached(self, rank: int, topic: str) -> bool:
        return bool(self._store.check([f"{topic}/{rank}"]))

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""

    # Waiting

    @contextmanager
    def busy(self, is_busy: bool = True) -> Iterator[None]:
        """While any rank is busy, no rank's wait runs out."""
        change = is_busy - self._is_busy
        self._store.add("busy", change)
        self._is_busy, was_busy = is_busy, self._is_busy
        try:
            yield
        finally:
            self._is_busy = was_busy
            with suppress(dist.DistError):  # the store's host may have left after an error
                self._store.add("busy", -change)

    def wait(self, done: Callable[[], bool], seconds: float) -> bool:
        """Whether `done()` came true before `seconds` passed with no rank busy.

        Raises what any rank has reported with `fail`.
        """
        began = last_work = time.monotonic()
        with self.busy(False):
            while not done():
                if message := self._read(self._error_key()):
                    self._acknowledge()
                    raise RankError(json.loads(message))
                now = time.monotonic()
                if seconds and self.count("busy"):
                    last_work = now
                if now - last_work >= seconds:
                    return False
                time.sleep(min(0.005 + (now - began) / 10, 1))
        return True

    # Errors. They are numbered, so that a job which catches one can go on to other loaders.

    def _error_key(self) -> str:
        return f"error/{self.count(f'errors seen/{self._rank}')}"

    def _report(self, message: str) -> None:
        self._store.compare_set(self._error_key(), "", json.dumps(message))

    def _acknowledge(self) -> None:
        # A launcher stops all ranks when one exits, and each should first get to say why.
        told, deadline = f"{self._error_key()}/told", time.monotonic() + _TELLING_SECONDS
        self._store.add(f"errors seen/{self._rank}", 1)
        with suppress(dist.DistError):
            self.mark(told)
            while not self.everyone(told) and time.monotonic() < deadline:
                time.sleep(0.02)

    def fail(self, message: str) -> None:
        """Have the other ranks raise, and not wait for this one."""
        with suppress(dist.DistError):
            self._report(message)
            self._acknowledge()

    # Working together

    def share(self, topic: str, parts: int, seconds: float) -> Iterator[int]:
        """Yield the parts of a job that no other rank has taken, then wait for those that were."""
        while (part := self._store.add(f"{topic}/taken", 1) - 1) < parts:
            yield part
            self._store.add(f"{topic}/done", 1)
        self.wait(lambda: self.count(f"{topic}/done") >= parts, seconds)

    def pool(self, topic: str, numbers: list[int], seconds: float) -> set[int]:
        """The numbers of all ranks that give theirs in time."""
        if self._store.add(f"{topic}/{fingerprint(numbers)}", 1) == 1:
            self._store.append(f"{topic}/pool", "".join(f"{number} " for number in numbers) + " ")
        self.mark(topic)
        self.wait(lambda: self.everyone(topic), seconds)
        return set(map(int, self._read(f"{topic}/pool").split()))

    def post(self, topic: str, facts: Facts) -> Post:
        name = fingerprint(facts)
        if not self._store.check([f"facts/{name}"]):
            self._store.set(f"facts/{name}", zlib.compress(json.dumps(facts).encode(), 1))
        # A ticket that some rank gave up waiting for is used again: that rank may have been alone.
        stem = f"{name}#{self._error_key()}"
        counter = f"{stem}/times/{self._rank}"
        ticket = f"{stem}#{self.count(counter)}"
        if self._has_reached(self._rank, ticket) and not self.count(f"{ticket}/given up"):
            ticket = f"{stem}#{self._store.add(counter, 1)}"
        self._store.set(f"latest/{topic}/{self._rank}", ticket)
        self.mark(name)
        self.mark(ticket)
        return Post(topic, name, ticket)

    def agree(self, post: Post, seconds: float) -> bool:
        """Wait for the other ranks' posts. Return whether all have ever posted these facts.

        A rank that has not may only be late. But if it is waiting for facts that this one has not
        posted either, neither will ever be satisfied, and every rank raises.
        """
        waiting = f"{self._error_key()}/waiting/{post.topic}"

        def met() -> bool:
            if self.everyone(post.ticket):
                return True
            if found := self._difference(waiting, post, unless_posted=True):
                self._report(f"the ranks' loaders differ: {found}. {ALONE}")
            return False

        self._store.set(f"{waiting}/{self._rank}", post.ticket)
        if not self.wait(met, seconds):
            self._store.add(f"{post.ticket}/given up", 1)
        self._store.set(f"{waiting}/{self._rank}", "")
        return self.everyone(post.name)

    def nearest(self, post: Post) -> str:
        """How `post` differs from the latest of a rank that lacks it, if that is known."""
        return self._difference(f"latest/{post.topic}", post, unless_posted=False)

    def _difference(self, folder: str, post: Post, *, unless_posted: bool) -> str:
        # Neighbours suffice: if any two ranks differ, two that are adjacent do.
        for other in ((self._rank + step) % self._size for step in (-1, 1)):
            ticket = self._read(f"{folder}/{other}")
            name = ticket.partition("#")[0]
            if name in ("", post.name) or self._has_reached(other, post.ticket):
                continue
            if not (unless_posted and self._has_reached(self._rank, ticket)):
                ours, theirs = (
                    json.loads(zlib.decompress(self._store.get(f"facts/{each}")))
                    for each in (post.name, name)
                )
                return differences(ours, theirs, f"on rank {self._rank}", f"on rank {other}")
        return ""


class RankError(DataError):
    """An error that all ranks have been told of."""


def differences(ours: Facts, theirs: Facts, here: str, there: str) -> str:
    """Name what differs between two sets of facts. Of two lists of files, one that a list lacks."""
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
        elif isinstance(one, dict) or isinstance(other, dict):
            found.append(f"{name} is set only {here if isinstance(one, dict) else there}")
        else:
            found.append(f"{name} is {one!r} {here} but {other!r} {there}")
    return "; ".join(filter(None, found))
