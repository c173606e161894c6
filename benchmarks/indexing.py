"""The index at scale: building it, a warm start, and a clip from a long video.

Run as `python -m dali_pipes.benchmarks.indexing [ENTRIES]`. The entries are links to a few files.
"""

import builtins
import io
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import av

from dali_pipes import synthetic
from dali_pipes.benchmarks.runner import bytes_in

_CALL_SECONDS = 0.005


def _slow_down_file_calls(folder: str) -> None:
    """Add a network file system's delay to every call on a path in `folder`."""

    def slowed(call: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], str | Path) and str(args[0]).startswith(folder):
                time.sleep(_CALL_SECONDS)
            return call(*args, **kwargs)

        return wrapper

    for name in ("stat", "lstat", "open", "listdir", "scandir", "readlink", "access"):
        setattr(os, name, slowed(getattr(os, name)))
    io.open = builtins.open = slowed(io.open)


def _start(source: str, index: str, batches: int, slow: bool) -> dict[str, float]:
    """In a new process: start a loader, and take batches of one video."""
    import torch  # noqa: F401  (the clock starts after it)

    if slow:
        _slow_down_file_calls(os.path.dirname(source))
    began = time.perf_counter()
    from dali_pipes import VideoPairLoader

    loader = VideoPairLoader(source, 1, index=index, device="cpu", repeats=1 + batches // 2)
    made, taken = time.perf_counter(), iter(loader)
    next(taken)
    first = time.perf_counter()
    for _ in itertools.islice(taken, batches):
        pass
    return {
        "make": made - began,
        "first": first - began,
        "each": (time.perf_counter() - first) / max(batches, 1),
        # Not getrusage, whose peak starts at that of the parent.
        "megabytes": bytes_in("/proc/self/status", "VmHWM") / 1e6,
        "open": len(os.listdir("/proc/self/fd")),
    }


def _run(source: Path, batches: int = 0, slow: bool = False) -> dict[str, float]:
    arguments = (str(source), str(source.with_suffix(".index")), batches, slow)
    script = f"import json, {__spec__.name} as m; print(json.dumps(m._start(*{arguments!r})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", script]))


def _linked(folder: Path, name: str, videos: list[Path], count: int) -> Path:
    """A list of `count` links, a thousand to a folder."""
    with (folder / f"{name}.txt").open("w") as listing:
        for number in range(count):
            link = Path(name, str(number // 1000), f"{number}.mp4")
            (folder / link).parent.mkdir(parents=True, exist_ok=True)
            (folder / link).symlink_to(videos[number % len(videos)])
            print(link, number % 400, file=listing)
    return folder / f"{name}.txt"


def _repeated(source: Path, times: int) -> Path:
    """The same packets, over and over, in one file."""
    target = source.with_name(f"{times}.mp4")
    with av.open(source) as reader, av.open(target, "w") as writer:
        stream = reader.streams.video[0]
        copy = writer.add_stream_from_template(stream)
        packets: list[Any] = [each for each in reader.demux(stream) if each.size]
        length = sum(each.duration for each in packets)
        for _ in range(times):
            for packet in packets:
                packet.stream = copy
                writer.mux_one(packet)
                packet.pts, packet.dts = packet.pts + length, packet.dts + length
    return target


def measure(entries: int = 250_000) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []

    def note(what: str, figure: str) -> None:
        rows.append({"what": what, "figure": figure})
        print(f"{what}: {figure}", file=sys.stderr)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        usual, tiny = folder / "usual.mp4", folder / "tiny.mp4"
        synthetic.write_video(
            usual, synthetic.scene(0, 300, (256, 340)), 30, preset="veryfast", g=60
        )
        synthetic.write_video(tiny, synthetic.scene(0, 4, (32, 32)), preset="veryfast")

        small, large = (_run(_linked(folder, f"usual{n}", [usual], n))["make"] for n in (400, 4000))
        stored = sum(
            each.stat().st_size for each in (folder / "usual4000.index").rglob("*.segment")
        )
        note(
            "Indexing 10 s videos of 340×256",
            f"{4000 / large:.0f} files/s, {stored // 4000} bytes each",
        )
        note("10× the files", f"{large / small:.1f}× the time")

        few, many = (_linked(folder, f"tiny{n}", [tiny], n) for n in (100, entries))
        _run(few), _run(many)
        base = _run(few)
        note("Warm start with 100 entries", f"{base['first']:.1f} s to the first batch")
        for slow in (False, True):
            warm = _run(many, slow=slow)
            note(
                f"With {entries:,} entries" + ", 5 ms a file call" * slow,
                f"{warm['first']:.1f} s, {warm['megabytes'] - base['megabytes']:+.0f} MB, "
                f"{warm['open']} open files",
            )

        for times, title in ((1, "ten seconds"), (720, "two hours")):
            listing = _linked(folder, f"long{times}", [_repeated(usual, times)], 2)
            _run(listing)
            found = _run(listing, batches=100)
            note(
                f"A quadruple from {title}",
                f"{1000 * found['each']:.0f} ms, {found['megabytes']:.0f} MB",
            )
    return rows


if __name__ == "__main__":
    measure(*map(int, sys.argv[1:]))
