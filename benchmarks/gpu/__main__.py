"""Runs the steps in order of importance, each in its own process and under a time limit.

It goes on after a failure, and `summary.json` and each step's log are written as it goes.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from dali_pipes import checks
from dali_pipes.atomic import replacing

VERSION = 1


def _steps(device: str, out: Path, videos: Path | None) -> dict[str, tuple[int, list[str]]]:
    """Each step's limit in seconds, and its arguments to Python."""

    def own(name: str) -> list[str]:
        return ["-m", f"{__package__}.steps", name, device, str(out), str(videos or "")]

    command = ["-m", "dali_pipes"]
    # A rehearsal only collects the tests, for CI runs the same ones on the CPU.
    tests = [
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "--collect-only" if device == "cpu" else "--require-gpu",
    ]
    images = (
        f"bench --workloads image-text --size 224 --batch-size 256 --device {device} --seconds 1"
    )
    steps = {
        "doctor": (90, [*command, "doctor"]),
        "decoders": (90, own("decoders")),
        "tests": (400, tests),
        "sessions": (60, own("sessions")),
        "kernel": (150, own("kernel")),
        "tuning": (180, own("tuning")),
        "peers": (600, own("peers")),
        "training": (180, own("training")),
        "images": (120, [*command, *images.split(), "--out", str(out / "images")]),
    }
    for trainer in ("video", "retrieval", "image-text", "multilingual"):
        steps[f"train-{trainer}"] = (
            240,
            [*command, "train", trainer, "--demo", "--out", str(out / trainer)],
        )
    return steps


def run_step(arguments: list[str], seconds: float, log: Path) -> str:
    """Return "passed", "failed (code)" or "timed out". Nothing that the step starts outlives it."""
    with log.open("wb") as file:
        command = [sys.executable, "-u", "-X", "faulthandler", *arguments]
        child = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
        try:
            code = child.wait(seconds)
            return f"failed ({code})" if code else "passed"
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGABRT)  # so that the log shows where every thread stood
            with suppress(subprocess.TimeoutExpired):
                child.wait(3)
            return "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def main(
    names: Annotated[list[str] | None, typer.Argument(help="The steps. Default: all.")] = None,
    device: Annotated[
        str, typer.Option(help="cpu rehearses the steps, at small sizes.")
    ] = "cuda:0",
    out: Path = Path("runs/gpu"),
    videos: Annotated[
        Path | None, typer.Option(help="Real H.264 clips, of 340×256 and 720p. Default: generated.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="A limit for all the steps together.")] = 7200,
) -> None:
    """Run it from the checkout's root, where the tests are."""
    steps, deadline = _steps(device, out, videos), time.monotonic() + seconds
    chosen = [checks.one_of("a step", each, steps) for each in names or steps]
    out.mkdir(parents=True, exist_ok=True)
    results = {name: {"result": "not run", "seconds": 0} for name in chosen}
    for name in chosen:
        (limit, arguments), began = steps[name], time.monotonic()
        if began < deadline:
            limit *= 3 if device == "cpu" else 1
            result = run_step(arguments, min(limit, deadline - began), out / f"{name}.log")
            results[name] = {"result": result, "seconds": round(time.monotonic() - began)}
        print(f"{name}: {results[name]['result']}, {results[name]['seconds']} s", flush=True)
        with replacing(out / "summary.json") as file:
            file.write(
                json.dumps(
                    {"version": VERSION, "device": device, "steps": results}, indent=1
                ).encode()
            )
    raise typer.Exit(any(each["result"] != "passed" for each in results.values()))


if __name__ == "__main__":
    typer.run(main)
