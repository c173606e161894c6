"""The loader's plan and kernel, as an operator in a user's own DALI graph."""

import secrets
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import to_dlpack

from dali_pipes import checks, colour
from dali_pipes.decode.pictures import Pictures, packed_planes
from dali_pipes.index.entry import Format, Stream
from dali_pipes.kernels import cpu, cuda, mix_cuda
from dali_pipes.kernels.launch import Launch
from dali_pipes.kernels.mix_cpu import share_out
from dali_pipes.ops.arrays import Home, on_stream
from dali_pipes.ops.planning import plan_sequences
from dali_pipes.plan.looks import plan_looks, whole_frame
from dali_pipes.plan.random import Dice
from dali_pipes.presets import QUADRUPLE
from dali_pipes.recipe import Augment, Interpolation, Recipe, View
from dali_pipes.render.jobs import TILES, Clips, Layout, Output, add_noise, pack

_AUGMENT = Augment()
_DTYPES = {
    "FLOAT": torch.float32,
    "FLOAT16": torch.float16,
    "UINT8": torch.uint8,
}  # by DALI's names
_COLOUR_POINTS = 16  # along each axis of a video, for its mean colour
_calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class GraphViews(NamedTuple):
    """DataNodes on the input's device. Each sample is one video's row of a `PairBatch`."""

    clips: Any
    """(V, 3, T, H, W), or with the last four as `layout` orders them."""
    valid: Any
    """(V,) False where a view could not be made as asked."""
    frame_index: Any
    """(V, T) positions among the sample's frames."""
    noise_weight: Any
    """(V,) λ, or 0."""
    donor_video: Any
    """(V,) positions in the batch, or -1."""
    donor_frame: Any
    """(V,) positions among the donor's frames, or -1."""


def dali_views(
    videos: Any,
    *,
    frames: int = 16,
    size: int | tuple[int, int] = 112,
    strides: int | Sequence[int] = (2, 4),
    views: Sequence[View] = QUADRUPLE,
    augment: Augment | None = _AUGMENT,
    interpolation: Interpolation = "bilinear",
    mean: float | Sequence[float] = 0.45,
    std: float | Sequence[float] = 0.225,
    dtype: Any = torch.float32,
    layout: Layout = "CTHW",
    seed: int | None = None,
) -> GraphViews:
    """Turn a `DataNode` of frames into the views. Call it while defining a pipeline.

    Args:
        videos: uint8 samples of (frames, height, width, 3), as DALI's decoders and readers give
            them, or of one grey channel. They may differ in length and size, on the CPU or the GPU.
        dtype: float32, float16 or uint8, as torch or DALI names them.
        seed: By default the pipeline's, and a fresh one if that has none.

    The other keywords are `VideoPairLoader`'s. Donors are the batch's other samples.
    """
    from nvidia.dali import Pipeline, fn, types
    from nvidia.dali.data_node import DataNode

    pipeline = Pipeline.current()
    if not isinstance(videos, DataNode) or pipeline is None:
        checks.refuse("videos", type(videos), "a DataNode of the pipeline being defined")
    recipe = Recipe.checked(
        frames=frames,
        size=size,
        strides=strides,
        fps=None,
        window=None,
        views=views,
        augment=augment,
        interpolation=interpolation,
        single_shot=False,
    )
    if recipe.noises and pipeline.max_batch_size == 1:
        checks.refuse("the pipeline's batch_size", 1, "2 or more, so that noise has a donor")
    dtype = _DTYPES.get(dtype.name, dtype) if isinstance(dtype, types.DALIDataType) else dtype
    checks.one_of("dtype", dtype, _DTYPES.values())
    output = Output.checked(mean, std, dtype, layout)

    if seed is not None:
        key = checks.whole("seed", seed, 0), 0
    else:  # two calls in one graph must not draw alike
        _calls[pipeline] = _calls.get(pipeline, -1) + 1
        seeded = pipeline.seed is not None and pipeline.seed >= 0
        key = int(pipeline.seed) if seeded else secrets.randbits(63), _calls[pipeline]

    # Unlike `python_function`, this one does not hand DALI's stream to a CuPy object, which would
    # destroy it after an exception (DALI 2.4).
    nodes: Any = fn.dl_tensor_python_function(
        videos,
        function=_Operator(recipe, output, key, pipeline.num_threads),
        num_outputs=len(GraphViews._fields),
        output_layouts=["V" + layout.replace("T", "F")],
        device=videos.device,
        batch_processing=True,
        synchronize_stream=False,
    )
    return GraphViews(*nodes)


class _Operator:
    """DALI calls it once for each batch, in order. It must not refer to its pipeline."""

    def __init__(self, recipe: Recipe, output: Output, key: tuple[int, int], threads: int) -> None:
        self._recipe, self._output, self._key, self._threads = recipe, output, key, threads
        self._drawn = 0

    def __call__(self, samples: list[Any]) -> tuple[list[Any], ...]:
        from nvidia.dali.ops import PythonFunction

        operator: Any = PythonFunction  # its stubs lack `current_stream`
        videos = [torch.from_dlpack(each) for each in samples]
        device = videos[0].device
        gpu = device.type == "cuda"
        with on_stream(device, operator.current_stream().ptr) if gpu else nullcontext():
            clips, facts = self._make(videos)
            tensors = [clips, *map(mix_cuda.upload if gpu else torch.from_numpy, facts)]
            return tuple([to_dlpack(sample) for sample in batch] for batch in tensors)

    def _make(self, videos: list[torch.Tensor]) -> tuple[torch.Tensor, list[NDArray[Any]]]:
        recipe, count = self._recipe, len(videos)
        dice = Dice(self._drawn + np.arange(count), *self._key)
        self._drawn += count
        pictures = [_pictures(video, row) for row, video in enumerate(videos)]
        lengths = np.array([len(video) for video in videos])
        colours = self._colours(videos)
        index, valid, donors = plan_sequences(recipe, dice, np.arange(count), lengths, colours)
        shapes = np.array([(*video.shape[1:3], 1.0) for video in videos])
        looks = plan_looks(recipe.augment, recipe.views, recipe.size, dice, shapes)

        home = Home("torch", videos[0].device)
        shape = (count, len(recipe.views), *self._output.shape(recipe.frames, recipe.size))
        clips = home.empty(shape, str(self._output.dtype).removeprefix("torch."))
        jobs, tiles = self._output.jobs_for(clips), []
        for view, noise in recipe.noises.items() if count > 1 else ():
            shape = (count, *TILES.shape(1, noise.tile_size(recipe.size)))
            tiles.append(home.empty(shape, "float32"))
            tile_jobs = TILES.jobs_for(tiles[-1])
            add_noise(jobs[:, view], tile_jobs, donors.weight[:, view])
            sources = [pictures[row] for row in donors.row[:, view]]
            frames = donors.frame[:, view, None, None]
            shrunk = [
                Clips(source, job, whole_frame(*source.stream.size), frame)
                for source, job, frame in zip(sources, tile_jobs[:, None], frames, strict=True)
            ]
            self._run(pack(shrunk, cubic=False), home.device)

        own = [Clips(*each) for each in zip(pictures, jobs, looks, index, strict=True)]
        self._run(pack(own, cubic=recipe.interpolation == "bicubic"), home.device)
        return clips, [valid, index, donors.weight, donors.row, donors.frame]

    def _colours(self, videos: list[torch.Tensor]) -> NDArray[np.float64]:
        """(B, 3) mean RGB in 0..1, if donors go by colour. On a GPU this waits for the frames."""
        if not self._recipe.needs_deep_scan:
            return np.zeros((len(videos), 3))
        means = []
        for video in videos:
            steps = [max(length // _COLOUR_POINTS, 1) for length in video.shape[:3]]
            points = video[tuple(slice(step // 2, None, step) for step in steps)]
            means.append(points.double().mean((0, 1, 2)).expand(3))
        return torch.stack(means).cpu().numpy() / 255

    def _run(self, launch: Launch, device: torch.device) -> None:
        if device.type == "cuda":
            cuda.render(launch, device)
            return

        def render(first: int, end: int) -> None:
            cpu.render(launch._replace(jobs=launch.jobs[first:end]))

        share_out(render, len(launch.jobs), self._threads)


def _pictures(video: torch.Tensor, row: int) -> Pictures:
    """Point at a sample's frames. One grey channel serves as all three planes."""
    packed = video.ndim == 4 and video.shape[3] in (1, 3)
    if video.dtype != torch.uint8 or not packed or not video.numel():
        found = f"{video.dtype} of shape {tuple(video.shape)}"
        checks.refuse(f"sample {row}", found, "uint8 of shape (frames, height, width, 3 or 1)")
    count, height, width, step = video.shape
    numbers = np.arange(count)
    planes = packed_planes(video.data_ptr() + numbers * height * width * step, width * step)
    if step == 1:
        planes[:, 0, 1:] = planes[:, 0, :1]
    found_format = Format(width, height, "rgb24", 0, 0, 0, False)
    stream = Stream("rawvideo", "", "", "", 8, 0, found_format, False, False, False, 1.0)
    to_rgb = colour.to_rgb("rgb", True)
    return Pictures(numbers, planes, stream, to_rgb, video, step, on_gpu=video.is_cuda)
