"""A plain start-to-end decode with PyAV, which random access must equal bit for bit."""

import zlib

import av
import numpy as np

from dali_pipes.decode import ffmpeg
from dali_pipes.index.scan import scan
from dali_pipes.media import Location, MediaFile, open_container


def planes_of(frame):
    """Each plane without the padding of its rows."""
    if not frame.format.is_planar and frame.format.name != "gray":
        return [frame.to_ndarray(format="rgb24")]
    depth = 1 + (frame.format.components[0].bits > 8)
    return [
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width * depth]
        for plane in frame.planes
    ]


def digest(frame, height=None, width=None):
    """Of the whole frame, or of the top left of an 8-bit 4:2:0 one."""
    planes = planes_of(frame)
    if height:
        planes = [p[: height // n, : width // n] for p, n in zip(planes, (1, 2, 2), strict=True)]
    return tuple(zlib.crc32(np.ascontiguousarray(plane)) for plane in planes)


def played(source, each=digest):
    """`each` of every frame, in the order that they come out. Packets that fail are passed over."""
    found = []
    with open_container(source) as container:
        video = container.streams.video[0]
        video.codec_context.thread_count = 1
        video.codec_context.flags |= av.codec.context.Flags.unaligned
        for packet in container.demux(video):
            try:
                found += map(each, packet.decode())
            except av.InvalidDataError:
                if video.codec_context.name == "vp9":  # or it would take no more packets
                    video.codec_context.flush_buffers()
    return found


def indexed(path):
    with MediaFile(Location(str(path))) as file:
        return scan(file)


def fetched(path, entry, frames):
    """Digests of `frames`, by random access."""
    with MediaFile(Location(str(path))) as file:
        return [digest(each) for each in ffmpeg.decode_frames(file, entry, np.asarray(frames))]


def requests(count, seed, draws=6):
    """Both ends, strided clips and scattered frames."""
    random = np.random.default_rng(seed)
    yield np.unique([0, count - 1])
    for _ in range(draws):
        yield np.arange(random.integers(count), count, random.integers(1, 5))[:6]
        yield np.unique(random.integers(count, size=3))
