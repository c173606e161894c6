"""Threads that run tasks in order of priority, under a budget of bytes."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

_JOIN_SECONDS = 10


class Workers:
    """A task starts when it is first in line and its bytes fit, or when nothing else runs."""

    def __init__(self, threads: int, budget: int) -> None:
        self._budget, self._in_use, self._parked, self._running = budget, 0, 0, 0
        self._queue: list[tuple[int, int, int, Callable[[], None]]] = []
        self._tickets = itertools.count()
        self._changed = threading.Condition()
        self._closed = False
        # Daemons, so that a read which never returns cannot keep the process alive.
        self._threads = [
            threading.Thread(target=self._work, name=f"dali-pipes-{number}", daemon=True)
            for number in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, priority: int, cost: int, task: Callable[[], None]) -> None:
        """Lower priorities run first. `task` must not raise."""
        with self._changed:
            if not self._closed:
                heapq.heappush(self._queue, (priority, next(self._tickets), cost, task))
                self._changed.notify()

    def park(self, cost: int) -> bool:
        """Count bytes that outlive their task, if they leave half the budget free."""
        with self._changed:
            fits = self._parked + cost <= self._budget // 2
            self._parked += cost * fits
            return fits

    def unpark(self, cost: int) -> None:
        with self._changed:
            self._parked -= cost
            self._changed.notify()

    def close(self) -> None:
        """Drop what is queued, and give running tasks some time to leave native code."""
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._changed.notify_all()
        deadline = time.monotonic() + _JOIN_SECONDS
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def _may_start(self) -> bool:
        if self._closed or not self._queue:
            return self._closed
        return not self._running or self._in_use + self._parked + self._queue[0][2] <= self._budget

    def _work(self) -> None:
        while True:
            task: Any
            with self._changed:
                self._changed.wait_for(self._may_start)
                if self._closed:
                    return
                _, _, cost, task = heapq.heappop(self._queue)
                self._in_use, self._running = self._in_use + cost, self._running + 1
                if self._queue:
                    self._changed.notify()
            task()
            del task  # or an idle thread would keep a batch alive
            with self._changed:
                self._in_use, self._running = self._in_use - cost, self._running - 1
