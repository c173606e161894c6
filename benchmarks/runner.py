"""A contender in a process of its own: `Runner` is the parent's side, and `serve` the child's."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from importlib import import_module, util
from pathlib import Path
from typing import Any

import psutil

from dali_pipes.benchmarks.work import Contender, Turns, Work


class Unavailable(Exception):
    """A contender cannot run here. The message says why."""


@cache
def _ffmpeg_links() -> tempfile.TemporaryDirectory[str]:
    """PyAV's FFmpeg under the usual names, so that torchcodec runs on the same one as we do."""
    folder = tempfile.TemporaryDirectory()
    spec = util.find_spec("av")
    for library in Path(spec.origin or "" if spec else "").parent.with_name("av.libs").glob("*"):
        Path(folder.name, library.name).symlink_to(library)
        if match := re.match(r"(lib(?:av|sw)\w+)-\w+\.so\.(\d+)", library.name):
            Path(folder.name, f"{match[1]}.so.{match[2]}").symlink_to(library)
    return folder


def bytes_in(table: str, name: str) -> int:
    """One line of a table in /proc."""
    found = re.search(rf"^{name}:\s+(\d+) kB", Path(table).read_text(), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0


class Runner:
    """Between passes the process is idle, so that others can be timed."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        environment = dict(os.environ)
        if "torchcodec" in contender.name:
            places = [_ffmpeg_links().name, os.environ.get("LD_LIBRARY_PATH")]
            environment["LD_LIBRARY_PATH"] = ":".join(filter(None, places))
        self._process = psutil.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
        )

    def _ask(self, **request: Any) -> dict[str, Any]:
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        answer = json.loads(line) if line else {"error": f"it crashed ({self._process.wait()})"}
        if "error" in answer:
            raise Unavailable(answer["error"])
        return answer

    def build(self, work: Work, workers: int) -> None:
        build, options = self.contender.build, self.contender.options
        self._ask(build=build, options=options, work=asdict(work), workers=workers)

    def run(self, count: int) -> dict[str, Any]:
        """Time one pass of `count` samples, from an empty queue to an empty queue."""
        before = self._cpu_seconds()
        return self._ask(count=count) | {"cpu_seconds": self._cpu_seconds() - before}

    def build_and_watch(self, work: Work, workers: int, count: int) -> dict[str, Any]:
        """As `build` and `run`, with the peak of the memory that it holds. Watching slows it.

        That is its processes' own pages, and the shared memory in which batches travel between
        them. Files that are only mapped, such as libraries, do not count.
        """
        self.build(work, workers)
        peak, done, before = 0, threading.Event(), bytes_in("/proc/meminfo", "Shmem")

        def watch() -> None:
            nonlocal peak
            while not done.wait(0.05):
                with suppress(psutil.Error, OSError):
                    private = sum(
                        bytes_in(f"/proc/{each.pid}/smaps_rollup", "Pss_Anon")
                        for each in self._family()
                    )
                    peak = max(peak, private + bytes_in("/proc/meminfo", "Shmem") - before)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            result = self.run(count)
        finally:
            done.set()
            watcher.join()
        return result | {"host_bytes": peak}

    def _family(self) -> list[Any]:
        return [self._process, *self._process.children(recursive=True)]

    def _cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return sum(sum(each.cpu_times()[:4]) for each in self._family())
        return 0.0

    def close(self) -> None:
        with suppress(psutil.Error):
            for each in self._family():
                each.kill()
        self._process.communicate()


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    warnings.filterwarnings(
        "ignore", "This DataLoader will create"
    )  # more workers are tried on purpose
    import torch

    turns, built_in, gpu_free, gpu_held = Turns(0), 0.0, 0, 0
    for line in sys.stdin:
        request, began = json.loads(line), time.perf_counter()
        answer: dict[str, Any] = {}
        try:
            if "build" in request:
                module, _, name = request["build"].partition(":")
                build = getattr(import_module(f"dali_pipes.benchmarks.{module}"), name)
                work = Work(**request["work"])
                gpu, turns.count, one_pass = work.device != "cpu", work.batch_size, None
                one_pass = partial(build, *request["options"])(work, request["workers"], turns)
                built_in = time.perf_counter() - began
            else:
                assert one_pass is not None
                if gpu:  # the others may have taken or freed some meanwhile
                    gpu_free = torch.cuda.mem_get_info(work.device)[0] + gpu_held
                turns.count, first, files, shapes = request["count"], 0.0, [], set()
                asked, batches, began = began, one_pass(), time.perf_counter()
                for pixels, sources in batches:
                    first = first or time.perf_counter() - asked + built_in
                    files += sources
                    shapes.add((*pixels.shape, str(pixels.dtype), pixels.device.type))
                    del pixels
                if gpu:
                    torch.cuda.synchronize(work.device)
                answer = {"seconds": time.perf_counter() - began, "first_batch_seconds": first}
                answer |= {"files": sorted(set(files)), "shapes": list(shapes)}
                # Every allocator here keeps what it once needed, so the level now is the peak.
                gpu_held = gpu_free - torch.cuda.mem_get_info(work.device)[0] if gpu else 0
                answer["gpu_bytes"] = gpu_held
        except ModuleNotFoundError as error:
            answer = {"error": f"{error.name} is not installed"}
        except Exception as error:
            answer = {
                "error": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            }
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve()
