"""`ops.disturb` against the same steps in eager torch.

python -m dali_pipes.benchmarks.operators
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch
import typer
from torch.nn.functional import interpolate

from dali_pipes import ops

STRIDE, FRAMES, TILES, WEIGHT = 2, 16, 3, 0.3
CASES = {  # the shape of the uint8 video, and whether its channels are last in memory
    "batch": ((8, 3, 64, 224, 224), False),
    "batch, channels last": ((8, 3, 64, 224, 224), True),
    "small clip": ((3, 32, 112, 112), False),
    "tiny clip": ((3, 32, 32, 32), False),
}


def _noise(frame: torch.Tensor) -> torch.Tensor:
    height, width = frame.shape[-2:]
    size = -(-height // TILES), -(-width // TILES)
    planes = frame.float().reshape(-1, *frame.shape[-3:])
    small = interpolate(planes, size, mode="bilinear", antialias=True)
    return small.tile(TILES, TILES)[..., :height, :width].reshape(frame.shape).unsqueeze(-3)


def eager(video: torch.Tensor, frame: torch.Tensor) -> torch.Tensor:
    """The formula as it is written."""
    clip = video[..., : STRIDE * FRAMES : STRIDE, :, :]
    return (1 - WEIGHT) * clip.float() + WEIGHT * _noise(frame)


def eager_in_place(video: torch.Tensor, frame: torch.Tensor) -> torch.Tensor:
    """Tuned: one large allocation, and two passes over it."""
    clip = video[..., : STRIDE * FRAMES : STRIDE, :, :]
    return clip.to(torch.float32, memory_format=torch.contiguous_format).lerp_(
        _noise(frame), WEIGHT
    )


def _medians(calls: dict[str, Callable[[], Any]], device: str, seconds: float) -> dict[str, float]:
    """Milliseconds a call. The calls take turns in short runs, so that they meet the same load."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(5):
        for name, call in calls.items():
            end, began = time.perf_counter() + seconds / 5, 0.0
            while began < end:
                began = time.perf_counter()
                call()
                if device != "cpu":
                    torch.cuda.synchronize(device)
                times[name].append(time.perf_counter() - began)
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


def measure(device: str = "cpu", seconds: float = 0.5) -> list[dict[str, Any]]:
    """One row for each case, with median milliseconds. Each contender runs for about `seconds`."""
    rows, random = [], torch.Generator().manual_seed(0)
    fused = partial(ops.disturb, stride=STRIDE, frames=FRAMES, tiles=TILES, weight=WEIGHT)
    for case, (shape, channels_last) in CASES.items():
        video = torch.randint(256, shape, dtype=torch.uint8, generator=random).to(device)
        frame = video[..., -1, :, :].roll(1, 0)
        if channels_last:
            video = video.movedim(-4, -1).contiguous().movedim(-1, -4)
        contenders: dict[str, Any] = {
            "fused_ms": fused,
            "eager_ms": eager,
            "eager_in_place_ms": eager_in_place,
        }
        calls: dict[str, Any] = {
            name: partial(call, video, frame) for name, call in contenders.items()
        }
        for call in calls.values():  # this also compiles and warms up
            torch.testing.assert_close(call(), eager(video, frame), atol=0.01, rtol=0)
        times = _medians(calls, device, seconds)
        rows.append(
            {"case": case, "shape": list(shape), "device": device, **times}
            | {"speedup": times["eager_ms"] / times["fused_ms"]}
            | {"speedup_in_place": times["eager_in_place_ms"] / times["fused_ms"]}
        )
    return rows


def main(
    device: Annotated[str, typer.Option(help="'cpu', 'cuda' or 'cuda:N'.")] = "cpu",
    seconds: Annotated[float, typer.Option(min=0.01, help="For each cell.")] = 1.0,
) -> None:
    """Print a table of median times, and how many times longer torch takes."""
    print("| uint8 video | `ops.disturb` | Eager torch | Eager, in place |\n|---|---|---|---|")
    for row in measure(device, seconds):
        print(
            f"| {' × '.join(map(str, row['shape']))} ({row['case']}) | {row['fused_ms']:.3g} ms "
            f"| {row['eager_ms']:.3g} ms ({row['speedup']:.1f}×) "
            f"| {row['eager_in_place_ms']:.3g} ms ({row['speedup_in_place']:.1f}×) |"
        )


if __name__ == "__main__":
    typer.run(main)
