"""Threads that run tasks in order of priority, under a budget of bytes."""

import ctypes
import heapq
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

_JOIN_SECONDS = 10
_LIBC = ctypes.CDLL(None)


class Workers:
    """A task starts when it is first in line and its bytes fit, or when nothing else runs.

    glibc keeps what a thread has freed for that thread's next task. That spares page faults, but
    with many threads it would outgrow the budget. So it is counted too, and then handed back.
    """

    def __init__(self, threads: int, budget: int) -> None:
        self._budget, self._parked = budget, 0
        self._running: dict[int, int] = {}  # the bytes of each busy thread
        self._kept: dict[int, int] = {}  # the most that each has had on the heap since a trim
        self._queue: list[tuple[int, int, int, bool, Callable[[], None]]] = []
        self._tickets = itertools.count()
        self._lock = threading.RLock()
        self._idle: list[threading.Condition] = []
        self._closed = False
        # Daemons, so that a read which never returns cannot keep the process alive.
        self._threads = [
            threading.Thread(None, self._work, f"dali-pipes-{number}", [number], daemon=True)
            for number in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, priority: int, cost: int, on_heap: bool, task: Callable[[], None]) -> None:
        """Lower priorities run first. The bytes are on the heap or a GPU. `task` must not raise."""
        with self._lock:
            if not self._closed:
                heapq.heappush(self._queue, (priority, next(self._tickets), cost, on_heap, task))
                self._wake()

    def park(self, cost: int) -> bool:
        """Count bytes that outlive their task, if they leave half the budget free."""
        with self._lock:
            fits = self._parked + cost <= self._budget // 2
            self._parked += cost * fits
            return fits

    def unpark(self, cost: int) -> None:
        with self._lock:
            self._parked -= cost
            self._wake()

    def close(self) -> None:
        """Drop what is queued, and give running tasks some time to leave native code."""
        with self._lock:
            self._closed = True
            self._queue.clear()
            while self._idle:
                self._wake()
        deadline = time.monotonic() + _JOIN_SECONDS
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def _may_start(self) -> bool:
        if self._closed or not self._queue:
            return self._closed
        held = sum(self._running.values()) + self._parked
        return not self._running or held + self._queue[0][2] <= self._budget

    def _wake(self) -> None:
        """The thread that worked last, so that as few as possible keep freed memory."""
        if self._idle and self._may_start():
            self._idle.pop().notify()

    def _keeps_too_much(self, thread: int, cost: int) -> bool:
        """Count a task's bytes on the heap. If the answer is yes, the caller must trim."""
        self._kept[thread] = max(self._kept.get(thread, 0), cost)
        if len(self._kept) == 1 or sum(self._kept.values()) + self._parked <= self._budget:
            return False
        self._kept = self._running.copy()
        return True

    def _work(self, thread: int) -> None:
        turn = threading.Condition(self._lock)
        while True:
            task: Any
            with self._lock:
                while not self._may_start():
                    self._idle.append(turn)
                    turn.wait()
                if self._closed:
                    return
                _, _, cost, on_heap, task = heapq.heappop(self._queue)
                self._running[thread] = cost
                trim = on_heap and self._keeps_too_much(thread, cost)
                self._wake()
            if trim:
                _LIBC.malloc_trim(0)
            task()
            del task  # or an idle thread would keep a batch alive
            with self._lock:
                del self._running[thread]
