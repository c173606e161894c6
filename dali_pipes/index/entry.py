"""What the index holds for one video, and its form as bytes."""

import json
import struct
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

PACKET = np.dtype(
    [
        ("offset", "<i8"),  # of the packet's bytes; without direct access, the demuxer's position
        ("size", "<u4"),
        ("crc", "<u4"),
        ("frame", "<i4"),  # in display order; outside 0..frame_count if an edit list hides it
        ("flags", "u1"),
    ]
)
NO_PICTURE = np.iinfo(np.int32).min
"""The `frame` of a packet that shows nothing."""

DISPOSABLE = 1
"""No other picture refers to this one."""
LEADING = 2
"""Follows a keyframe but is shown before it, so it needs the group of pictures before."""
LEAD_IN = 4
"""Part of a capture's ragged start or end. It is not shown, and may fail to decode."""
OPEN = 8
"""A keyframe that carries on the count of pictures, so it cannot follow just any other packet."""

Access = Literal["direct", "seek", "plain"]
"""Packets are read by offset; or demuxed after a seek; or demuxed from the file's start."""

TIME_SLACK = 0.002
"""Seconds by which timestamps may be off: many containers round them to milliseconds."""


class Format(NamedTuple):
    """How a decoded picture is laid out, with colour given by FFmpeg's own codes."""

    width: int
    height: int
    pixel_format: str
    colorspace: int
    color_range: int
    transfer: int
    interlaced: bool


class Stream(NamedTuple):
    """All that a decoder needs besides packets, and how a player would show its pictures."""

    codec: str
    profile: str
    tag: str
    extradata: str
    """In hexadecimal."""
    bits_per_sample: int
    reorder_depth: int
    format: Format
    """That of the first frame. Later ones are converted to match."""
    transposed: bool
    flip_x: bool
    flip_y: bool
    """To be upright, the stored picture is transposed first and then flipped."""
    pixel_aspect: float
    """Width over height of an upright pixel."""
    crop: tuple[int, ...] = ()
    """Left, right, top and bottom margins that the container hides. `format` is without them."""
    field_order: int = 0
    """FFmpeg's code. Some codecs, such as FFV1, have it from the container alone."""

    @property
    def size(self) -> tuple[int, int]:
        """Upright height and width, in stored pixels."""
        height, width = self.format.height, self.format.width
        return (width, height) if self.transposed else (height, width)


@dataclass(frozen=True, eq=False)
class Entry:
    """One playable video."""

    stream: Stream
    packets: NDArray[np.void]
    """In decoding order."""
    shown: NDArray[np.int32]
    """The packet of each frame."""
    keys: NDArray[np.int32]
    """The packets at which decoding can start. The first is 0."""
    rate: float
    """Mean frames a second."""
    times: NDArray[np.float64]
    """When each frame is shown, in seconds from the first. Empty if the rate is constant."""
    access: Access
    irregular: str
    """Why only FFmpeg may decode this stream, or ""."""
    colour: tuple[float, ...] = ()
    """Mean RGB in 0..255. This and the next two come from the deep scan."""
    cuts: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    """The frames that begin a new shot."""
    damaged: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    """Ranges of frames that cannot be decoded: start, end, start, end, …"""

    @property
    def frame_count(self) -> int:
        return len(self.shown)

    @property
    def seconds(self) -> float:
        return self.frame_count / self.rate

    def time_of(self, frame: int) -> float:
        """When a frame is first shown; for `frame_count`, when the video ends."""
        variable = frame < len(self.times)
        return float(self.times[frame]) if variable else frame / self.rate

    def frame_at(self, seconds: Any) -> NDArray[np.int64]:
        """The frames on show at these times."""
        late = np.asarray(seconds) + min(TIME_SLACK, 0.25 / self.rate)
        found = (
            np.searchsorted(self.times, late, "right") - 1 if len(self.times) else late * self.rate
        )
        return np.clip(found, 0, self.frame_count - 1).astype(np.int64)

    def to_bytes(self) -> bytes:
        """A length, a JSON header, then the arrays."""
        header = {each.name: getattr(self, each.name) for each in fields(self)}
        arrays = [np.asarray(header[name], dtype) for name, dtype in _ARRAYS.items()]
        text = json.dumps(header | dict(zip(_ARRAYS, map(len, arrays), strict=True))).encode()
        text += b" " * (-(len(text) + 4) % 8)
        return b"".join([struct.pack("<I", len(text)), text, *(each.tobytes() for each in arrays)])

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> Self:
        """The arrays are views of `data`, so a long video costs no more than a short one."""
        at = 4 + struct.unpack_from("<I", data)[0]
        header = json.loads(bytes(data[4:at]))
        for name, dtype in _ARRAYS.items():
            header[name] = np.frombuffer(data, dtype, header[name], at)
            at += header[name].nbytes
        stream = Stream(*header["stream"])
        header["stream"] = stream._replace(format=Format(*stream.format), crop=tuple(stream.crop))
        header["colour"] = tuple(header["colour"])
        return cls(**header)


# Widest first, so that each is aligned: NumPy would copy an unaligned array to search it.
_ARRAYS: dict[str, Any] = {
    "times": np.dtype("<f8"),
    **dict.fromkeys(("shown", "keys", "cuts", "damaged"), np.dtype("<i4")),
    "packets": PACKET,
}
