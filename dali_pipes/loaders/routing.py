"""Sends each video to DALI or to FFmpeg. The choice never depends on timing or on threads."""

import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from dali_pipes.decode import dali, ffmpeg
from dali_pipes.decode.packets import StaleEntry
from dali_pipes.decode.pictures import Pictures, form_of
from dali_pipes.decode.pipelines import gist
from dali_pipes.decode.thin import thin_mp4
from dali_pipes.errors import BrokenFile
from dali_pipes.index.entry import Entry
from dali_pipes.index.videos import Videos
from dali_pipes.loaders.stats import Meter
from dali_pipes.media import MediaFile, retrying
from dali_pipes.plan.looks import whole_frame
from dali_pipes.render.devices import Renderer
from dali_pipes.render.jobs import TILES, Clips, pack

Decoder = Literal["auto", "dali", "ffmpeg"]
FILE_ERRORS = (BrokenFile, StaleEntry, OSError)

TOLERANCE = 3.0
"""Mean levels of 255 by which the decoders may differ on a frame that is shrunk to 32 × 32."""
_PROBE_SIZE = 32
_DECODER_FRAMES = 10  # about as many as a decoder holds besides those that it delivers

T = TypeVar("T")


class Wanted(NamedTuple):
    """Sorted, unique frames of one video."""

    sample: int
    entry: Entry
    frames: NDArray[np.int64]
    luck: int = 0
    """Keys any random choice that is carried out while decoding."""


class Decoders(Protocol):
    """How a loader's files become `Pictures` on its device. All but `warn` run on any thread."""

    most_at_once: int
    """Files in one call of DALI."""

    def uses_dali(self, sample: int, entry: Entry) -> bool: ...

    def cost(self, wanted: Wanted, use_dali: bool) -> int:
        """About how many bytes decoding will hold."""

    def decode(self, videos: Sequence[Wanted], use_dali: bool) -> list[Pictures | Exception]:
        """Each file's frames, or one of `FILE_ERRORS`."""

    def warn(self) -> None:
        """Give any new notices as warnings."""


def read_with(
    use: Callable[[MediaFile, Entry, NDArray[np.int64]], T],
    wanted: Wanted,
    videos: Videos,
    meter: Meter,
) -> T:
    """Call `use` on the open file, once it is known to be the one that was indexed."""

    def attempt() -> T:
        began = time.perf_counter()
        with MediaFile(videos.location(wanted.sample)) as file:
            videos.check(wanted.sample, wanted.entry, file)
            result = use(file, wanted.entry, wanted.frames)
        meter.add("read", file.seconds)
        meter.add("decode", time.perf_counter() - began - file.seconds)
        return result

    return retrying(attempt)


class Router:
    """The `Decoders` of videos."""

    most_at_once = dali.MOST_VIDEOS

    def __init__(
        self, videos: Videos, choice: Decoder, ffmpeg_share: float, renderer: Renderer, meter: Meter
    ) -> None:
        self._videos, self._choice, self._renderer, self._meter = videos, choice, renderer, meter
        self._ffmpeg_share = ffmpeg_share
        self._gpu = renderer.device.type == "cuda"
        self._dali = dali.DaliDecoder(renderer.device)
        self._trusted: dict[int, bool] = {}
        self._lock = threading.Lock()
        self._notices: list[str] = []  # for the caller's thread to give as warnings
        self._told: set[str] = set()

    def uses_dali(self, sample: int, entry: Entry) -> bool:
        if self._choice == "ffmpeg" or (self._choice == "auto" and not self._gpu):
            return False
        if int(self._videos.keys[sample]) >> 32 < self._ffmpeg_share * 2**32:  # by its name's hash
            return False
        if obstacle := dali.obstacle(entry, gpu=self._gpu, any_colour=self._choice == "dali"):
            if self._choice == "dali":
                self._tell(sample, obstacle)
            return False
        kind = int(self._videos.rows["kind"][sample])
        with self._lock:
            if kind not in self._trusted:
                self._trusted[kind] = self._check_kind(kind)
            return self._trusted[kind]

    def cost(self, wanted: Wanted, use_dali: bool) -> int:
        found = wanted.entry.stream.format
        down, across = form_of(found).subsampling
        per_pixel = 3 if use_dali else 1 + 2 / (down * across)
        return int((len(wanted.frames) + _DECODER_FRAMES) * found.width * found.height * per_pixel)

    def decode(self, videos: Sequence[Wanted], use_dali: bool) -> list[Pictures | Exception]:
        if use_dali:
            try:
                decoded: list[Pictures | Exception] = [*self._with_dali(videos)]
                self._meter.count_decoded("dali", len(videos))
                return decoded
            except Exception as error:  # DALI names no culprit, so try each alone
                if len(videos) > 1:
                    return [self.decode([each], use_dali)[0] for each in videos]
                if isinstance(error, FILE_ERRORS):
                    return [error]
                self._tell(videos[0].sample, f"DALI failed: {gist(error)}")
        outcomes: list[Pictures | Exception] = []
        for wanted in videos:
            try:
                outcomes.append(self._with_ffmpeg(wanted))
                self._meter.count_decoded("ffmpeg", 1)
            except FILE_ERRORS as error:
                outcomes.append(error.with_traceback(None))  # which would hold decoded frames
        return outcomes

    def _with_ffmpeg(self, wanted: Wanted) -> Pictures:
        return self._renderer.adopt(read_with(ffmpeg.decode, wanted, self._videos, self._meter))

    def _with_dali(self, videos: Sequence[Wanted]) -> list[Pictures]:
        thinned = [
            dali.Thinned(
                *read_with(thin_mp4, each, self._videos, self._meter),
                each.frames,
                each.entry.stream,
            )
            for each in videos
        ]
        with self._meter.timing("decode"):
            return self._dali.decode(thinned)

    def _check_kind(self, kind: int) -> bool:
        """Put fixed frames of the kind's first readable file through both decoders."""
        videos = self._videos
        for sample in videos.usable[videos.rows["kind"][videos.usable] == kind][:4].tolist():
            with suppress(*FILE_ERRORS):
                entry = videos.entry(sample)
                # Some from the start, and one that needs a jump to the last keyframe.
                late = max(entry.packets["frame"][entry.keys[-1]], 0) + 2
                frames = np.unique(np.minimum([1, 6, 7, 16, late], entry.frame_count - 1))
                wanted = Wanted(sample, entry, frames)
                expected = self._thumbnails(self._with_ffmpeg(wanted))
                try:
                    found = self._thumbnails(self._with_dali([wanted])[0])
                except Exception as error:
                    self._tell(sample, f"DALI failed: {gist(error)}")
                    return False
                if form_of(entry.stream.format).matrix != "bt601":
                    # The correction of colours is inexact where DALI clipped, as "dali" accepts.
                    found, expected = (each.mean(0, keepdim=True) / 2 for each in (found, expected))
                if (found - expected).abs().mean((0, 2, 3)).max() > TOLERANCE:
                    self._tell(sample, "DALI's pixels differ from FFmpeg's")
                    return False
                return True
        return False

    def _thumbnails(self, pictures: Pictures) -> torch.Tensor:
        shape = TILES.shape(len(pictures.frames), (_PROBE_SIZE, _PROBE_SIZE))
        out = torch.empty((1, *shape), dtype=TILES.dtype, device=self._renderer.device)
        look = whole_frame(*pictures.stream.size)
        clips = Clips(pictures, TILES.jobs_for(out), look, pictures.frames[None])
        self._renderer.run(pack([clips], cubic=False))
        return out[0].cpu()

    def _tell(self, sample: int, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            name = str(self._videos.path(sample))
            self._notices.append(f"FFmpeg decodes {name!r} and videos like it: {reason}")

    def warn(self) -> None:
        while self._notices:
            warnings.warn(self._notices.pop(0), stacklevel=4)
