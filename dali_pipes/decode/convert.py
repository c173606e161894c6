"""FFmpeg's conversion of what the kernels do not take: deep, HDR, interlaced or resized frames."""

import tempfile
import threading
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import av
import av.filter
import numpy as np
from numpy.typing import NDArray

from dali_pipes.decode import fields, tones
from dali_pipes.decode.pictures import HDR_TRANSFERS, UNTAGGED, Form, form_of, format_of
from dali_pipes.index.entry import Format, Stream

_EXACT = "bicubic+accurate_rnd+full_chroma_int+bitexact"
_own = threading.local()


def conform(frames: Iterable[av.VideoFrame], stream: Stream) -> Iterator[av.VideoFrame]:
    """Bring frames into the form and size of the video's first one."""
    first, target = stream.format, form_of(stream.format)
    wanted = (first.width, first.height, target.pixel_format, target, False, ())
    for (found, bottom_up), group in groupby(frames, partial(_layout, stream)):
        alike: Iterator[av.VideoFrame] = group
        # Converting may mix the rows of the two fields, so it comes second where it can.
        early = found.interlaced and fields.can_interpolate(found.pixel_format)
        if early:
            alike = _first_fields(alike, found)
        if (*found[:3], form_of(found), bottom_up, stream.crop) != wanted:
            alike = _through(_kept_converter(found, first, stream.crop, _EXACT), alike)
        if found.interlaced and not early:
            alike = _first_fields(alike, first._replace(pixel_format=target.pixel_format))
        yield from alike


def thumbnails(
    frames: Iterable[av.VideoFrame], stream: Stream, height: int, width: int
) -> Iterator[tuple[int, NDArray[np.int16]]]:
    """Each frame's `pts` and (3, height, width) RGB. A pixel is the mean of four samples."""
    small = Format(2 * width, 2 * height, "rgb24", 0, 0, 0, False)
    for (found, _), alike in groupby(frames, partial(_layout, stream)):
        graph = _kept_converter(found, small, stream.crop, "neighbor")
        for frame in alike:
            packet = frame.pts or 0
            graph.push(frame)
            samples = graph.pull().to_ndarray()
            rows = np.add(samples[::2], samples[1::2], dtype=np.int16).transpose(2, 0, 1)
            yield packet, (np.add(rows[..., ::2], rows[..., 1::2], order="C") + 2) >> 2


def _layout(stream: Stream, frame: av.VideoFrame) -> tuple[Format, bool]:
    """A frame's format, and whether its rows are stored bottom up."""
    found = format_of(frame)
    if found.colorspace == UNTAGGED != stream.format.colorspace:  # tagged by the container alone
        found = found._replace(colorspace=stream.format.colorspace)
    return found, stream.codec not in ("h264", "hevc") and frame.planes[0].line_size < 0


def _kept_converter(found: Format, first: Format, crop: tuple[int, ...], flags: str) -> Any:
    if not hasattr(_own, "converter"):  # building one costs as much as decoding several frames
        _own.converter = lru_cache(8)(_converter)
    return _own.converter(found, first, crop, flags)


def _converter(found: Format, first: Format, crop: tuple[int, ...], flags: str) -> Any:
    filters = []
    if crop and found.width > sum(crop[:2]) and found.height > sum(crop[2:]):
        left, right, top, bottom = crop
        filters.append(("crop", f"iw-{left + right}:ih-{top + bottom}:{left}:{top}:exact=1"))
    source, target = form_of(found._replace(transfer=0)), form_of(first)
    if found.transfer not in HDR_TRANSFERS:
        filters += _scaling(source, target, first, flags)
        # The scaler passes a frame through if it has nothing to do, even a bottom-up one.
        return _graph(found, *filters, *[("copy", "")] * (found[:3] == first[:3]))
    # At fewer bits `lut3d` is three times slower, and the scaler wraps the brightest colours round.
    deep = Form("gbrp16le", "rgb", True, (1, 1))
    with tempfile.NamedTemporaryFile("w", suffix=".cube") as table:
        table.write(tones.cube(found.transfer))
        table.flush()
        filters += [*_scaling(source, deep, first, flags), ("lut3d", f"file='{table.name}'")]
        return _graph(found, *filters, *_scaling(deep, target, first, flags))


def _scaling(source: Form, target: Form, size: Format, flags: str) -> list[tuple[str, str]]:
    options = f"{size.width}:{size.height}:flags={flags}"
    for side, form in (("in", source), ("out", target)):
        if form.matrix != "rgb":
            levels = "pc" if form.full_range else "tv"
            options += f":{side}_color_matrix={form.matrix}:{side}_range={levels}"
        # Or the scaler reads the frames' own codes: it refuses some, and maps tones for others.
        options += f":{side}_transfer=bt709:{side}_primaries=bt709"
    return [("scale", options), ("format", target.pixel_format)]


def _first_fields(frames: Iterable[av.VideoFrame], found: Format) -> Iterator[av.VideoFrame]:
    # PyAV does not say which field is first. The decoder may still refer to its own frame.
    bottom_first = _graph(found, ("select", "eq(interlace_type,BOTTOMFIRST)"))
    for frame in _through(_graph(found, ("copy", "")), frames):
        bottom_first.push(frame)
        try:
            bottom = bool(bottom_first.pull())
        except av.error.BlockingIOError:
            bottom = False
        fields.keep_field(frame, bottom=bottom)
        yield frame


def _through(graph: Any, frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    for frame in frames:
        graph.push(frame)
        yield graph.pull()


def _graph(found: Format, *filters: tuple[str, str]) -> Any:
    graph: Any = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=found.width, height=found.height, format=found.pixel_format, time_base=Fraction(1)
    )
    nodes = [graph.add(*each) for each in filters]
    graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
    return graph
