"""One job that every contender does, and the contenders for each kind of job."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import torch

Kind = Literal["quadruple", "clip", "video-text", "image-text"]

OURS = "dali-pipes"
DECODE_FLOOR, WRITE_FLOOR = "floor: decoding alone", "floor: writing alone"


@dataclass(frozen=True)
class Work:
    kind: Kind
    paths: list[str]
    size: int = 112
    frames: int = 16
    batch_size: int = 8
    device: str = "cpu"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one batch."""
        if self.kind == "image-text":
            return (self.batch_size, 3, self.size, self.size)
        views = 4 if self.kind == "quadruple" else 1
        return (self.batch_size, views, 3, self.frames, self.size, self.size)


class Turns:
    """A sampler that goes round the files: `count` turns a pass, from where the last ended."""

    def __init__(self, count: int) -> None:
        self.count, self._next = count, 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        first, self._next = self._next, self._next + self.count
        return iter(range(first, self._next))


Batches = Iterable[tuple["torch.Tensor", list[int]]]
"""Pixels, and the position in `paths` of each sample's file: ~position if it failed."""

Build = Callable[[Work, int, Turns], Callable[[], Batches]]
"""Takes the work, a number of workers and the turns. Returns what makes one pass."""


class Contender(NamedTuple):
    name: str
    build: str
    """A `Build` in this package, as "module:function". Only its own process imports it."""
    options: tuple[str, ...] = ()
    """Passed to it before the others."""
    gpu: bool | None = None
    """Whether it runs only with a GPU, or only without. None is either."""
    tuned: bool = True
    """Whether to search for its best number of workers."""

    @property
    def is_peer(self) -> bool:
        return self.name not in (OURS, DECODE_FLOOR, WRITE_FLOOR)


_OURS = (
    Contender(OURS, "ours:loader", tuned=False),
    Contender(DECODE_FLOOR, "ours:decoding_alone", tuned=False),
    Contender(WRITE_FLOOR, "ours:writing_alone", tuned=False),
)
_VIDEO_PEERS = (
    Contender("torchcodec stock", "peers.video:in_data_loader", ("torchcodec", "stock")),
    Contender("torchcodec tuned", "peers.video:in_data_loader", ("torchcodec", "tuned")),
    Contender("decord", "peers.video:in_data_loader", ("decord", "tuned")),
    Contender("PyAV", "peers.video:in_data_loader", ("pyav", "tuned")),
    Contender("OpenCV", "peers.video:in_data_loader", ("opencv", "tuned")),
    Contender("torchcodec, GPU augmentation", "peers.video:augmenting_on_device", gpu=True),
    Contender("torchcodec CUDA", "peers.video:in_threads", ("torchcodec",), gpu=True),
    Contender("PyNvVideoCodec", "peers.video:in_threads", ("pynvvideocodec",), gpu=True),
)
CONTENDERS: dict[Kind, tuple[Contender, ...]] = {
    "quadruple": (*_OURS, *_VIDEO_PEERS, Contender("DALI stock", "peers.dali:videos", gpu=True)),
    "clip": (*_OURS, *_VIDEO_PEERS),
    "video-text": (*_OURS, *_VIDEO_PEERS),
    "image-text": (
        *_OURS,
        Contender("Pillow", "peers.images:pillow"),
        Contender("DALI stock", "peers.images:dali"),
    ),
}
