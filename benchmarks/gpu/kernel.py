"""The fused kernel against the same steps in eager torch, `torch.compile` and DALI's operators.

All start from decoded RGB frames on the device, and make the four views of a batch of videos.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dali_pipes import QUADRUPLE, Augment, colour
from dali_pipes.benchmarks.peers.dali import view as dali_view
from dali_pipes.benchmarks.peers.video import Augmentation
from dali_pipes.decode.pictures import Pictures, packed_planes
from dali_pipes.index.entry import Format, Stream
from dali_pipes.kernels.launch import Launch
from dali_pipes.plan.looks import plan_looks
from dali_pipes.plan.random import Dice
from dali_pipes.render.devices import renderer_for
from dali_pipes.render.jobs import TILES, Clips, Output, add_noise, pack

_FRAMES, _DECODED = 16, 59


def _seconds(work: Callable[[], object], device: str) -> float:
    def timed(times: int) -> float:
        began = time.perf_counter()
        for _ in range(times):
            work()
        if device != "cpu":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - began) / times

    timed(2)
    return min(timed(1 if device == "cpu" else 10) for _ in range(3))


def _as_matrices(
    frames: torch.Tensor,
    down: torch.Tensor,
    across: torch.Tensor,
    matrix: torch.Tensor,
    tile: torch.Tensor,
    weight: torch.Tensor,
) -> torch.Tensor:
    """Every step with fixed shapes, for the compiler. `frames` is (N, T, h, w, 3) uint8."""
    clips = down[:, None, None] @ frames.permute(0, 4, 1, 2, 3).float() @ across[:, None, None].mT
    clips = (matrix[:, :, :3, None, None, None] * clips[:, None]).sum(2) + matrix[
        :, :, 3, None, None, None
    ]
    noise = tile.repeat(1, 1, 1, 3, 3)[..., : clips.shape[-2], : clips.shape[-1]]
    return (clips.clamp(0, 255).lerp(noise, weight[:, None, None, None, None]) - 114.75) / 57.375


def _dense(launch: Launch, name: str, outputs: int, inputs: int) -> np.ndarray:
    matrices = np.zeros((len(launch.jobs), outputs, inputs), np.float32)
    for matrix, (starts, weights, count) in zip(matrices, launch.jobs[name][:, 0], strict=True):
        places = launch.starts[starts : starts + outputs, None] + np.arange(count)
        np.put_along_axis(
            matrix, places, launch.weights[weights:][: outputs * count].reshape(-1, count), 1
        )
    return matrices


def _dali(clips: torch.Tensor, size: int, device: str) -> Callable[[], object]:
    from nvidia.dali import Pipeline, fn

    gpu = device != "cpu"
    pipeline = Pipeline(
        len(clips), 4, torch.device(device).index if gpu else None, prefetch_queue_depth=1
    )
    with pipeline:
        source = fn.external_source(
            name="clips", device="gpu" if gpu else "cpu", layout="FHWC", no_copy=True
        )
        pipeline.set_outputs(dali_view(source, None, size))  # without the noise, in its favour
    return lambda: pipeline.run(clips=clips if gpu else clips.numpy())


def _one(device: str, videos: int, shape: tuple[int, int], size: int) -> dict[str, Any]:
    frames = torch.randint(256, (videos, _DECODED, *shape, 3), dtype=torch.uint8, device=device)
    shown = np.random.default_rng(0).integers(_DECODED, size=(videos, 4, _FRAMES))
    looks = plan_looks(
        Augment(),
        QUADRUPLE,
        (size, size),
        Dice(np.arange(videos)),
        np.tile([*shape, 1.0], (videos, 1)),
    )
    output = Output((0.45,) * 3, (0.225,) * 3, torch.float32, "CTHW")
    out = torch.empty(videos, 4, *output.shape(_FRAMES, (size, size)), device=device)
    tiles = 255 * torch.rand(videos, 4, *TILES.shape(1, (-(-size // 3),) * 2), device=device)
    jobs = output.jobs_for(out)
    add_noise(jobs[:, 1::2], TILES.jobs_for(tiles)[:, 1::2], np.full((videos, 2), 0.3, np.float32))
    stream = Stream(
        "",
        "",
        "",
        "",
        0,
        0,
        Format(*shape[::-1], "rgb24", 0, 0, 0, False),
        False,
        False,
        False,
        1.0,
    )

    def clips_of(video: int) -> Clips:
        planes = packed_planes(np.array([each.data_ptr() for each in frames[video]]), 3 * shape[1])
        pictures = Pictures(
            np.arange(_DECODED), planes, stream, colour.to_rgb("rgb", True), frames, 3
        )
        return Clips(pictures, jobs[video], looks[video], shown[video])

    launch, renderer = (
        pack([clips_of(video) for video in range(videos)], cubic=False),
        renderer_for(torch.device(device)),
    )
    renderer.enter_thread()
    ours = _seconds(lambda: renderer.run(launch), device)
    moved = out.nbytes + 3 * _FRAMES * np.diff(looks["limits"]).prod((2, 3)).sum()
    copy = torch.empty_like(frames)
    bandwidth = 2 * frames.nbytes / _seconds(lambda: copy.copy_(frames), device)

    augment = Augmentation(size, "tuned")
    gathered = torch.cat([frames[video][shown[video]] for video in range(videos)])
    arrays = [
        _dense(launch, "row_taps", size, shape[0]),
        _dense(launch, "column_taps", size, shape[1]),
    ]
    down, across, matrix, weight = (
        torch.tensor(each.copy(), device=device)
        for each in (*arrays, launch.jobs["colour"], launch.jobs["noise_weight"])
    )
    compiled = torch.compile(_as_matrices, dynamic=False)
    peers = {
        "eager torch": lambda: [
            augment((frames[n].permute(0, 3, 1, 2), shown[n], 0)) for n in range(videos)
        ],
        "torch.compile": lambda: compiled(
            gathered, down, across, matrix, tiles.flatten(0, 1), weight
        ),
        "DALI's operators": _dali(gathered, size, device),
    }
    row = {
        "frames": f"{videos} videos, {shape[1]}×{shape[0]} to {size}",
        "ms": round(1000 * ours, 2),
        "GB/s": round(moved / ours / 1e9),
        "of a copy's": f"{moved / ours / bandwidth:.0%}",
    }
    return row | {
        f"× {name}": round(_seconds(work, device) / ours, 1) for name, work in peers.items()
    }


def measure(device: str) -> list[dict[str, Any]]:
    cases = [(32, (256, 340), 112), (32, (256, 340), 224), (8, (720, 1280), 224)]
    return [_one(device, *case) for case in (cases if device != "cpu" else [(2, (64, 80), 32)])]
