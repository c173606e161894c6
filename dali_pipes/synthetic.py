"""Generated videos, for demonstrations and benchmarks that need no data."""

import colorsys
import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
MOTIONS = ("bounce", "orbit")


def write_video(
    path: str | os.PathLike[str],
    frames: Iterable[Pixels],
    fps: int | Fraction = 25,
    codec: str = "libx264",
    **encoder_options: object,
) -> None:
    """Encode (H, W, 3) RGB frames as 8-bit 4:2:0 BT.601. The suffix chooses the container."""
    with av.open(f"file:{os.fspath(path)}", "w") as container:
        options = {name: str(value) for name, value in encoder_options.items()}
        stream: Any = container.add_stream(codec, fps, options)
        stream.codec_context.pix_fmt = "yuv420p"
        for number, pixels in enumerate(frames):
            if not number:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def scene(seed: int, frames: int = 150, size: tuple[int, int] = (240, 320)) -> Iterator[Pixels]:
    """A striped ball over drifting hills. Its motion is `MOTIONS[seed % 2]`."""
    random, (height, width) = np.random.default_rng(seed), size
    hue = seed * 0.382 % 1

    def paint(turn: float, saturation: float, value: float) -> NDArray[np.float64]:
        return 255 * np.array(colorsys.hsv_to_rgb((hue + turn) % 1, saturation, value))

    y, x = np.mgrid[:height, : width + frames] / height
    world = paint(0, 0.55, 0.95) + y[..., None] * (paint(0.08, 0.15, 1) - paint(0, 0.55, 0.95))
    for depth in range(3):
        waves = sum(np.sin(x * rate + random.uniform(0, 7)) / rate for rate in (2, 5, 11))
        world[y > 0.5 + 0.15 * depth + 0.2 * waves] = paint(0.35, 0.6, 0.75 - 0.2 * depth)
    backdrop = np.clip(world + random.normal(0, 4, (*x.shape, 1)), 0, 255).astype(np.uint8)

    radius = min(size) // 7
    v, u = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    inside, colours = u * u + v * v <= radius * radius, np.array([paint(0.55, 0.9, 1), (255,) * 3])
    for number in range(frames):
        turn = number / 14 + seed
        across = np.cos(turn) if seed % 2 else np.sin(turn / 3)
        down = np.sin(turn) if seed % 2 else 1 - 2 * abs(np.sin(turn))
        top, left = (
            int((0.5 + 0.3 * at) * (side - len(u)))
            for at, side in ((down, height), (across, width))
        )
        frame = backdrop[:, number : number + width].copy()
        stripes = np.sin((u * np.cos(turn) + v * np.sin(turn)) * 6 / radius) > 0.5
        frame[top : top + len(u), left : left + len(u)][inside] = colours[1 * stripes[inside]]
        yield frame


def write_scenes(
    folder: Path, count: int = 8, frames: int = 150, size: tuple[int, int] = (240, 320)
) -> Path:
    """Write H.264 videos into one class folder for each motion. Return `folder`."""
    for seed in range(count):
        path = folder / MOTIONS[seed % 2] / f"{seed:03}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_video(path, scene(seed, frames, size), preset="veryfast")
    return folder


def write_pictures(folder: Path, count: int, size: tuple[int, int]) -> Path:
    """Write one frame of each of `count` scenes as a JPEG. Return `folder`."""
    from PIL import Image

    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        Image.fromarray(next(scene(seed, 1, size))).save(folder / f"{seed:04}.jpg", quality=90)
    return folder
