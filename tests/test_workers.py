"""The threads keep to their budget, and leave as little freed memory behind as they can."""

import random
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from dali_pipes.loaders import workers


def run(costs, threads, budget, *, on_heap=True, together=True):
    """The threads that worked, and the most bytes that tasks held side by side."""
    seen, held, peaks, done = set(), {}, [0], threading.Semaphore(0)

    def task(number):
        seen.add(threading.get_ident())
        held[number] = costs[number]
        now = list(held.copy().values())
        peaks.append(sum(now) * (len(now) > 1))
        time.sleep(0.002)
        del held[number]
        done.release()

    with closing(workers.Workers(threads, budget)) as pool:
        for number, cost in enumerate(costs):
            while not together and len(pool._idle) < threads:
                time.sleep(0.001)
            pool.submit(number, cost, on_heap, lambda number=number: task(number))
        assert all(done.acquire(timeout=30) for _ in costs)
    return seen, max(peaks)


@pytest.mark.parametrize("seed", range(5))
def test_every_task_runs_and_only_one_alone_exceeds_the_budget(seed):
    costs = random.Random(seed).choices([0, 10, 30, 60, 150], k=60)
    assert run(costs, 8, 100)[1] <= 100


def test_tasks_that_come_one_by_one_stay_on_one_thread():
    assert len(run([10] * 20, 8, 100, together=False)[0]) == 1


def test_freed_memory_is_handed_back_only_past_the_budget(monkeypatch):
    trims = []
    monkeypatch.setattr(workers, "_LIBC", SimpleNamespace(malloc_trim=trims.append))
    run([20] * 40, 4, 100)
    run([10] * 8 + [90] * 4, 4, 100, on_heap=False)
    assert not trims
    run([20] * 40 + [90], 4, 100)
    assert trims
