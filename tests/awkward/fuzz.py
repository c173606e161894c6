"""Damages intact videos at random, and counts what the index and the decoder make of them.

    python -m tests.awkward.fuzz --cases 500

The cases run in a child process, so a crash or a hang is counted and names its seed.
"""

import argparse
import multiprocessing
import re
import tempfile
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import av
import numpy as np

from dali_pipes.decode import ffmpeg
from dali_pipes.decode.packets import StaleEntry
from dali_pipes.errors import BrokenFile
from dali_pipes.index.deep import deep_scan
from dali_pipes.index.scan import scan
from dali_pipes.media import Location, MediaFile, complaints, open_container
from tests import awkward
from tests.awkward.reference import digest, indexed, played, requests

SOURCES = [
    "h264_moov_first.mp4",
    "h264_open_gop.mp4",
    "h264_baseline.mp4",
    "h264_fragmented.mp4",
    "h264.mkv",
    "h264.avi",
    "h264.ts",
    "h264.flv",
    "hevc_open_gop.mp4",
    "vp8.webm",
    "vp9_alt_ref.webm",
    "av1.mp4",
    "xvid_packed_b_frames.avi",
    "mpeg2.mpg",
    "mjpeg.avi",
    "wmv2.wmv",
]
KINDS = ("truncated", "one byte", "ten bytes", "header", "picture header", "lost sector")
PATIENCE_SECONDS = 30
FAULTS = ("crash", "hang", "exception", "delivered against a signal")


def damaged(source: Path, random: np.random.Generator, kinds=KINDS) -> tuple[str, bytes]:
    kind, data = str(random.choice(kinds)), source.read_bytes()
    changed, at = np.frombuffer(data, np.uint8).copy(), int(random.integers(len(data)))
    if kind == "truncated":
        return kind, data[:at]
    if kind == "lost sector":
        changed[at : at + 512] = 0
    elif kind == "picture header":
        changed[random.choice(packet_starts(source)) + random.integers(4, 12)] ^= 1 << at % 8
    else:
        reach = min(len(data), 1500) if kind == "header" else len(data)
        places = random.integers(reach, size=10 if kind == "ten bytes" else 1)
        changed[places] ^= random.integers(1, 256, len(places), np.uint8)
    return kind, changed.tobytes()


@cache
def true_pictures(path: Path) -> set:
    return set(played(str(path)))


@cache
def packet_starts(path: Path) -> np.ndarray:
    return indexed(path).packets["offset"][:-1]


def signals(path: Path) -> set[str]:
    """What FFmpeg reports in a plain decode, heard without the product's own listening."""
    found = set()
    with complaints(av.logging.WARNING) as messages, open_container(path) as c:
        video = c.streams.video[0]
        video.codec_context.thread_count = 1
        for packet in c.demux(video):
            try:
                found |= {"corrupt frame" for frame in packet.decode() if frame.is_corrupt}
            except av.FFmpegError:
                found.add("decoder failure")
        for level, source, text in messages:
            if source == video.codec_context.name and level <= av.logging.WARNING:
                gist = re.sub(r"-?\d+", "N", text.strip())[:50]
                found.add(f"{'error' if level <= av.logging.ERROR else 'warning'}: {gist}")
    return found


def outcome(path: Path, truth: set, seed: int) -> str:
    """Read as a loader would: by random access and, for odd seeds, after a deep scan."""
    wrong = refused = False
    with MediaFile(Location(str(path))) as file:
        try:
            entry = scan(file)
            entry = deep_scan(file, entry) if seed % 2 else entry
        except BrokenFile:
            return "skipped"
        for frames in [*requests(entry.frame_count, seed), np.arange(entry.frame_count)]:
            frames = frames[np.searchsorted(entry.damaged, frames, "right") % 2 == 0]
            try:
                found = [digest(each) for each in ffmpeg.decode_frames(file, entry, frames)]
                ffmpeg.decode(file, entry, frames[:1]) if len(frames) else None
            except (BrokenFile, StaleEntry):
                refused = True
            else:
                wrong |= not truth.issuperset(found)
    if wrong:
        return "wrong, and reported elsewhere" if refused or len(entry.damaged) else "wrong"
    return "damage avoided" if refused or len(entry.damaged) else "right"


def run_case(source: Path, seed: int, folder: Path, kinds=KINDS) -> tuple[str, str, set[str]]:
    """The kind of damage, the outcome and, if wrong pixels came unnoticed, FFmpeg's signals."""
    kind, data = damaged(source, np.random.default_rng(seed), kinds)
    path = folder / f"case{source.suffix}"
    path.write_bytes(data)
    try:
        result = outcome(path, true_pictures(source), seed)
    except Exception as error:
        return kind, "exception", {repr(error)}
    heard = signals(path) if result == "wrong" else set()
    if heard & {"corrupt frame", "decoder failure"}:
        result = "delivered against a signal"
    return kind, result, heard


def _serve(connection) -> None:
    while True:
        connection.send(run_case(*connection.recv()))


def run(seeds, sources: list[Path], kinds=KINDS):
    """Yield each seed with its source and the result of `run_case`."""
    context, child = multiprocessing.get_context("spawn"), None
    with tempfile.TemporaryDirectory() as folder:
        try:
            for seed in seeds:
                if child is None:
                    ours, theirs = context.Pipe()
                    child = context.Process(target=_serve, args=(theirs,), daemon=True)
                    child.start()
                    theirs.close()
                source = sources[seed // 2 % len(sources)]
                ours.send((source, seed, Path(folder), kinds))
                try:
                    result = ours.recv() if ours.poll(PATIENCE_SECONDS) else ("", "hang", set())
                except (EOFError, ConnectionError):
                    result = "", "crash", set()
                if result[1] in ("hang", "crash"):
                    child.kill()
                    child = None
                yield seed, source, *result
        finally:
            if child:
                child.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("videos", nargs="*", type=Path, help="by default, generated ones")
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.cases)
    sources = arguments.videos or [awkward.path_of(name) for name in SOURCES]
    counts = defaultdict(Counter)
    for seed, source, kind, result, heard in run(seeds, sources, arguments.kinds):
        counts[result][kind] += 1
        if result in FAULTS or heard:
            print(f"seed {seed}, {source.name}, {kind}: {result}", *sorted(heard), sep="; ")
    for result, kinds in sorted(counts.items()):
        print(f"{kinds.total():4} {result}:", ", ".join(f"{n} {k}" for k, n in kinds.most_common()))
    return int(any(counts[each] for each in FAULTS))


if __name__ == "__main__":
    raise SystemExit(main())
