"""Decoding on the CPU, with FFmpeg through PyAV."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from itertools import chain
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from dali_pipes.decode import packets
from dali_pipes.decode.convert import conform
from dali_pipes.decode.pictures import Pictures, pictures_of
from dali_pipes.errors import BrokenFile
from dali_pipes.index.entry import LEAD_IN, LEADING, OPEN, Entry, Stream
from dali_pipes.media import MAX_SIDE, MediaFile, complaints

# What FFmpeg logs as an error of streams whose pictures are whole.
_METADATA = (
    r"\bSEI\b|\bVUI\b|EXIF|APP fields|number of reference frames|low_delay flag|Marker bit missing"
    r"|log2_max_mv_length|Invalid timing"
)
_HARMLESS = re.compile(_METADATA)
# From an open keyframe, H.264 is told to drop references that it never had. Elsewhere it is damage.
_HARMLESS_IF_OPEN = re.compile(f"{_METADATA}|mmco|illegal short term")

OnDamage = Callable[[int, str], object]
"""Takes the number of the packet at fault, and what FFmpeg said."""


def configure(decoder: av.VideoCodecContext) -> av.VideoCodecContext:
    """One thread a decoder: videos run in parallel, and the log stays on the calling thread."""
    decoder.thread_count = 1
    options: dict[str, Any] = {"max_pixels": str(MAX_SIDE**2), "err_detect": "crccheck"}
    decoder.flags |= av.codec.context.Flags.unaligned  # or a left margin is not cropped exactly
    decoder.options = options | ({"max_frame_delay": "1"} if decoder.name == "libdav1d" else {})
    return decoder


@cache
def _keep_freed_frames() -> None:
    """Have glibc reuse one video's frame buffers for the next, which spares their page faults.

    It returns freed memory to the system unless the program has freed a larger block before, and
    then keeps up to twice that much for each thread. 32 MiB is the most that it learns from.
    Reusing decoders would keep the buffers too, but their state would leak from file to file.
    """
    np.empty(31 << 20, np.uint8)


def new_decoder(stream: Stream) -> av.VideoCodecContext:
    """Make a decoder from the index alone. Opening the container would probe it, which decodes."""
    _keep_freed_frames()
    decoder: Any = av.CodecContext.create(stream.codec, "r")
    decoder.width = stream.format.width + sum(stream.crop[:2])
    decoder.height = stream.format.height + sum(stream.crop[2:])
    decoder.colorspace, decoder.color_range = stream.format.colorspace, stream.format.color_range
    decoder.color_trc = stream.format.transfer
    decoder.codec_tag, decoder.bits_per_coded_sample = stream.tag, stream.bits_per_sample
    decoder.reorder_depth, decoder.field_order = stream.reorder_depth, stream.field_order
    if stream.codec == "rawvideo":
        decoder.pix_fmt = stream.format.pixel_format
    if stream.extradata:
        decoder.extradata = bytes.fromhex(stream.extradata)
    return configure(decoder)


def feed(decoder: av.VideoCodecContext, packet: av.Packet | None) -> list[av.VideoFrame]:
    """The frames that a packet releases. None ends the stream."""
    try:
        return decoder.decode(packet)
    except av.error.BlockingIOError:
        # After a failure, PyAV 18 may leave part of a packet unread, and take no other for ever.
        decoder.flush_buffers()
        return decoder.decode(packet)


def play(
    decoder: av.VideoCodecContext,
    source: Iterable[av.Packet],
    on_damage: OnDamage,
    *,
    open_keys: bool,
) -> Iterator[av.VideoFrame]:
    """Decode numbered packets to their end, and report every sign of damage."""
    number, harmless = 0, _HARMLESS_IF_OPEN if open_keys else _HARMLESS
    with complaints() as messages:
        for packet in chain(source, [None]):
            messages.clear()
            number = number if packet is None else packet.pts or 0
            frames, failure = [], ""
            try:
                frames = feed(decoder, packet)
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                failure = error.strerror or "the decoder failed"
            for level, _, text in messages:
                if level <= av.logging.ERROR and not harmless.search(text):
                    on_damage(number, text.strip())
            if failure:
                on_damage(number, failure)
            for frame in frames:
                if frame.is_corrupt:
                    on_damage(frame.pts or 0, "the decoder marked a frame as corrupt")
                yield frame


def play_runs(
    file: MediaFile,
    entry: Entry,
    runs: Iterable[packets.Run],
    on_damage: OnDamage,
    *,
    rough: bool = False,
) -> Iterator[av.VideoFrame]:
    """Decode each run with a new decoder, so that nothing decoded before can change its pixels.

    Runs are in the file's order. `rough` frames are good enough for thumbnails, and come sooner.
    """
    flags = entry.packets["flags"]

    def unless_expected(start: int, packet: int, text: str) -> None:
        own_key = entry.keys[np.searchsorted(entry.keys, packet, "right") - 1]
        lacks_references = flags[packet] & LEAD_IN or (flags[packet] & LEADING and own_key == start)
        if not lacks_references:
            on_damage(packet, text)

    with nullcontext() if entry.access == "direct" else file.demuxer() as opened:
        for run in runs:
            start = int(run[0])
            if opened is None:
                decoder, source = new_decoder(entry.stream), packets.read(file, entry, run)
            else:
                decoder = new_decoder(entry.stream) if start else configure(opened[1].codec_context)
                source = packets.demux(*opened, entry, run)
            if rough and decoder.name == "h264":  # HEVC's own checksums would fail
                decoder.options["skip_loop_filter"] = "all"
            open_keys = (flags[run] & OPEN).any()
            yield from play(decoder, source, partial(unless_expected, start), open_keys=open_keys)


def _refuse(packet: int, text: str) -> None:
    raise BrokenFile(f"damaged: {text}")


def decode_frames(
    file: MediaFile, entry: Entry, frames: NDArray[np.int64]
) -> Iterator[av.VideoFrame]:
    """Yield sorted, unique `frames` as the decoder gives them.

    Read to the end before using any: damage in a reference may be reported after a frame is out.
    """
    if not len(frames):
        return
    expected = entry.shown[frames].tolist()
    wanted, count = set(expected), 0
    for frame in play_runs(file, entry, packets.select(entry, frames), _refuse):
        if frame.pts in wanted:
            if count == len(expected) or frame.pts != expected[count]:
                raise packets.StaleEntry("its frames come out in another order than indexed")
            count += 1
            yield frame
    if count < len(expected):
        raise packets.StaleEntry("the decoder left out a frame")


def decode(file: MediaFile, entry: Entry, frames: NDArray[np.int64]) -> Pictures:
    """Sorted, unique `frames` as planes in host memory."""
    conformed = list(conform(decode_frames(file, entry, frames), entry.stream))
    return pictures_of(conformed, frames, entry.stream)
