"""FFmpeg's conversion of what the kernels do not take: deep, HDR, interlaced or resized frames."""

import threading
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import chain, groupby
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from dali_pipes.decode.pictures import HDR_TRANSFERS, form_of, format_of
from dali_pipes.index.entry import Format

_EXACT = "bicubic+accurate_rnd+full_chroma_int+bitexact"
_own = threading.local()


def conform(frames: Iterable[av.VideoFrame], first: Format) -> Iterator[av.VideoFrame]:
    """Bring frames into the form and size of the video's `first` one."""
    target = form_of(first)
    for found, alike in groupby(frames, format_of):
        progressive = _deinterlaced(alike, found) if found.interlaced else alike
        layout = (found.width, found.height, found.pixel_format)
        if layout == (first.width, first.height, target.pixel_format) and form_of(found) == target:
            yield from progressive
            continue
        graph = _kept_converter(found, first, _EXACT)
        for frame in progressive:
            graph.push(frame)
            yield graph.pull()


def thumbnails(
    frames: Iterable[av.VideoFrame], height: int, width: int
) -> Iterator[tuple[int, NDArray[np.int16]]]:
    """Each frame's `pts` and (3, height, width) RGB. A pixel is the mean of four samples."""
    small = Format(2 * width, 2 * height, "rgb24", 0, 0, 0, False)
    for found, alike in groupby(frames, format_of):
        graph = _kept_converter(found, small, "neighbor")
        for frame in alike:
            packet = frame.pts or 0
            graph.push(frame)
            samples = graph.pull().to_ndarray()
            rows = np.add(samples[::2], samples[1::2], dtype=np.int16).transpose(2, 0, 1)
            yield packet, (np.add(rows[..., ::2], rows[..., 1::2], order="C") + 2) >> 2


def _kept_converter(found: Format, first: Format, flags: str) -> Any:
    if not hasattr(_own, "converter"):  # preparing to map tones takes seconds, so keep it
        _own.converter = lru_cache(8)(_converter)
    return _own.converter(found, first, flags)


def _converter(found: Format, first: Format, flags: str) -> Any:
    options = f"{first.width}:{first.height}:flags={flags}"
    for side, form in (("in", form_of(found._replace(transfer=0))), ("out", form_of(first))):
        if form.matrix != "rgb":
            levels = "pc" if form.full_range else "tv"
            options += f":{side}_color_matrix={form.matrix}:{side}_range={levels}"
    if found.transfer in HDR_TRANSFERS:
        options += ":out_transfer=bt709:out_primaries=bt709:intent=perceptual"
    else:  # the scaler refuses reserved codes, which real files hold
        options += ":in_transfer=bt709:out_transfer=bt709:in_primaries=bt709:out_primaries=bt709"
    return _graph(found, ("scale", options), ("format", form_of(first).pixel_format))


def _deinterlaced(frames: Iterable[av.VideoFrame], found: Format) -> Iterator[av.VideoFrame]:
    # This filter looks at one frame alone, so a frame is the same whichever others are wanted.
    graph = _graph(found, ("estdif", "mode=frame:interp=2p:rslope=1:redge=0"))
    for frame in chain(frames, [None]):
        graph.push(frame)
        try:
            while True:
                yield graph.pull()
        except (av.error.BlockingIOError, av.error.EOFError):
            pass


def _graph(found: Format, *filters: tuple[str, str]) -> Any:
    graph: Any = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=found.width, height=found.height, format=found.pixel_format, time_base=Fraction(1)
    )
    nodes = [graph.add(*each) for each in filters]
    graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
    return graph
