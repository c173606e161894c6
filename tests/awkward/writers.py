"""The ways in which awkward videos are made, and the form of their answers."""

import shlex
import struct
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from tests.awkward.frames import draw_frame

Fetch = Callable[[str], Path]
"""Gives another awkward file by name."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """One file and its right answers."""

    write: Callable[[Path, Fetch], object]
    numbers: Sequence[int] = range(96)
    """The number on each frame that a player shows, in order."""
    fps: Fraction | int = 25
    pace: Sequence[tuple[int, int]] = ()
    """Runs of (frames, milliseconds each), for a variable rate."""
    size: tuple[int, int] = (192, 256)
    """Height and width of the first frame, upright, before any stretch for `pixel_aspect`."""
    pixel_aspect: Fraction | int = 1
    grey: bool = False
    hdr: bool = False
    cuts: Sequence[int] = ()
    seeks: bool = True
    """A late frame can be had without decoding from the start."""
    thins: bool = True
    """It has pictures that nothing refers to, and they are left out."""

    @property
    def seconds(self) -> np.ndarray:
        if self.pace:
            durations = [each for frames, each in self.pace for _ in range(frames)]
            return np.cumsum([0, *durations[:-1]]) / 1000
        return (np.array(self.numbers) - self.numbers[0]) / float(self.fps)


def ffmpeg(*arguments: str | Path, stdin: bytes = b"") -> bytes:
    """Run ffmpeg, splitting strings as a shell would and passing paths whole."""
    command = ["ffmpeg", "-v", "error", "-y", "-filter_threads", "1", "-threads", "1"]
    for argument in arguments:
        command += [f"file:{argument}"] if isinstance(argument, Path) else shlex.split(argument)
    result = subprocess.run(command, input=stdin, capture_output=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(command)}\n{result.stderr.decode(errors='replace')}")
    return result.stdout


def encoded(
    options: str,
    *,
    pixel_format: str = "yuv420p",
    matrix: str = "bt601",
    full_range: bool = False,
    filters: str = "",
    stored: Callable[[np.ndarray], np.ndarray] = np.asarray,
    two_pass: bool = False,
    lost_by_encoder: int = 0,
    **answers,
) -> Case:
    """Encode drawn frames. `stored` turns an upright frame into the one that is kept."""

    def write(path, fetch):
        first, count = case.numbers[0], len(case.numbers) + lost_by_encoder
        scenes = np.searchsorted(case.cuts, np.arange(count), "right").tolist()
        frames = [stored(draw_frame(first + i, *case.size[::-1], scenes[i])) for i in range(count)]
        height, width, _ = frames[0].shape
        levels = "pc" if full_range else "tv"
        chain = [
            filters
            or f"scale=out_color_matrix={matrix}:out_range={levels}:flags=area+accurate_rnd",
            f"format={pixel_format}",
            f"setsar={case.pixel_aspect}",
        ]
        extra = "-color_range pc " * full_range
        if case.pace:
            starts = np.cumsum([0, *(frames for frames, _ in case.pace)])
            runs = zip(starts, case.pace, strict=False)
            time = "+".join(f"{each}*clip(N-{start},0,{n})" for start, (n, each) in runs)
            chain += ["settb=1/1000", f"setpts='{time}'"]
            extra += "-fps_mode passthrough -enc_time_base 1/1000"
        arguments = [
            f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {case.fps} -i -",
            f"-vf {shlex.quote(','.join(chain))} -threads 1 {options} {extra} -fflags +bitexact",
        ]
        pixels = np.stack(frames).tobytes()
        if two_pass:
            arguments.append(f"-passlogfile {shlex.quote(str(path))}")
            ffmpeg(*arguments, "-pass 1 -f null -", stdin=pixels)
            arguments.append("-pass 2")
        ffmpeg(*arguments, path, stdin=pixels)

    case = Case(write=write, **answers)
    return case


def remuxed(source: str, options: str = "", before: str = "", **answers) -> Case:
    """Copy another file's packets. `before` holds options of the input."""

    def write(path, fetch):
        ffmpeg(before, "-i", fetch(source), options, "-c:v copy -fflags +bitexact", path)

    return Case(write=write, **answers)


def edited(source: str | Case, change: Callable[[bytes], bytes] = bytes, **answers) -> Case:
    """Change another file's bytes."""

    def write(path, fetch):
        if isinstance(source, Case):
            source.write(path, fetch)
        path.write_bytes(change((path if isinstance(source, Case) else fetch(source)).read_bytes()))

    return (
        replace(source, write=write) if isinstance(source, Case) else Case(write=write, **answers)
    )


def joined(*parts: Case, raw: bool = False, **answers) -> Case:
    """Put videos one after another: with FFmpeg's concat, or `raw`, as `cat` would."""

    def write(path, fetch):
        paths = [path.with_name(f"{place}_{path.name}") for place in range(len(parts))]
        for part, own in zip(parts, paths, strict=True):
            part.write(own, fetch)
        if raw:
            path.write_bytes(b"".join(each.read_bytes() for each in paths))
        else:
            listing = path.with_name(f"{path.name}.txt")
            listing.write_text("".join(f"file {each.name}\n" for each in paths))
            ffmpeg("-f concat -i", listing, "-c copy -fflags +bitexact", path)

    return Case(write=write, **answers)


def repacked(source: str, change: Callable[[int, av.Packet], bool | None], **answers) -> Case:
    """Copy packets, each after `change`. It returns True to leave one out."""

    def write(path, fetch):
        with av.open(fetch(source)) as old, av.open(path, "w") as new:
            stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
            for number, packet in enumerate(each for each in old.demux(video=0) if each.size):
                if not change(number, packet):
                    packet.stream = stream
                    new.mux(packet)

    return Case(write=write, **answers)


# Changes to an MP4 whose index comes last


def with_matrix(a: int, b: int, c: int, d: int) -> Callable[[bytes], bytes]:
    """A player takes the stored (x, y) to (a·x + c·y, b·x + d·y)."""

    def change(data):
        at = data.rindex(b"tkhd") + 44
        return (
            data[:at] + struct.pack(">5i", a << 16, b << 16, 0, c << 16, d << 16) + data[at + 20 :]
        )

    return change


def without_sync_table(data: bytes) -> bytes:
    """Every frame then counts as a keyframe."""
    at = data.rindex(b"stss")
    return data[:at] + b"free" + data[at + 4 :]


def with_clean_aperture(height: int, width: int, down: int, right: int) -> Callable[[bytes], bytes]:
    """Show only this much of each frame, this far from its centre."""

    def change(data):
        box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, right, 1, down, 1)
        grown, at = bytearray(data), data.rindex(b"moov")
        for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
            at = data.index(parent, at)
            size = int.from_bytes(data[at - 4 : at])
            grown[at - 4 : at] = (size + len(box)).to_bytes(4)
        grown[at - 4 + size : at - 4 + size] = box
        return bytes(grown)

    return change
