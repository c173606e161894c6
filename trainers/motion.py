"""Generated videos whose class is their motion, for demos, tests and benchmarks.

Textured shapes drift over a still background of their own. Colour, shape, background and speed
are drawn apart from the direction, so no single frame tells the class.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# Degrees, anticlockwise from the right, and the class. A flip swaps left and right, so the two
# share a class.
DIRECTIONS = {
    "up": (90, "up"),
    "down": (270, "down"),
    "left": (180, "sideways"),
    "right": (0, "sideways"),
    "up and left": (135, "slanting_up"),
    "up and right": (45, "slanting_up"),
    "down and left": (225, "slanting_down"),
    "down and right": (315, "slanting_down"),
}
CLASSES = sorted({label for _, label in DIRECTIONS.values()})
COLOURS = {
    "red": (255, 50, 50),
    "green": (50, 255, 50),
    "blue": (70, 110, 255),
    "yellow": (255, 255, 50),
    "pink": (255, 90, 255),
    "white": (255, 255, 255),
}
SHAPES = {"diamonds": 1, "discs": 2, "squares": 16}  # the norm whose ball the shape is


@dataclass(frozen=True)
class MotionVideo:
    """A written video and what it shows."""

    path: Path
    label: str
    direction: str
    colour: str
    shape: str

    @property
    def caption(self) -> str:
        """Such as "red discs moving up and left"."""
        return f"{self.colour} {self.shape} moving {self.direction}"


def write_motion_videos(
    folder: Path, count: int, *, seed: int = 0, size: int = 32, frames: int = 24, speed: float = 2
) -> list[MotionVideo]:
    """Write `count` H.264 videos of `size`×`size` pixels into balanced class folders.

    `speed` is how far shapes move in a frame, give or take a tenth, in 32nds of the width.
    """
    from dali_pipes.synthetic import write_video

    videos = []
    for number in range(count):
        rng = np.random.default_rng([seed, number])
        label = CLASSES[number % len(CLASSES)]
        video = MotionVideo(
            path=folder / label / f"{number:05}.mp4",
            label=label,
            direction=str(rng.choice([name for name, d in DIRECTIONS.items() if d[1] == label])),
            colour=str(rng.choice(list(COLOURS))),
            shape=str(rng.choice(list(SHAPES))),
        )
        video.path.parent.mkdir(parents=True, exist_ok=True)
        write_video(video.path, draw_frames(video, rng, size, frames, speed))
        videos.append(video)
    return videos


def draw_frames(
    video: MotionVideo, rng: np.random.Generator, size: int, frames: int, speed: float
) -> Iterator[NDArray[np.uint8]]:
    """(size, size, 3) RGB frames. Shapes that leave one edge come back at the other."""
    background = _texture(rng, size, cells=6) * 150
    shading = 0.6 + 0.4 * _texture(rng, size, cells=size // 3).mean(2, keepdims=True)
    # One shape in each quarter, so that every crop holds some motion.
    grid = (np.arange(size) + 0.5) / size
    cover = np.zeros((size, size))
    for corner in [(0, 0), (0, 0.5), (0.5, 0), (0.5, 0.5)]:
        y, x = (np.abs((grid - c - rng.uniform(0, 0.25)) % 1 - 0.5) for c in corner)
        distance = np.linalg.norm(np.broadcast_arrays(y[:, None], x), SHAPES[video.shape], axis=0)
        cover = np.maximum(cover, np.clip((rng.uniform(0.1, 0.15) - distance) * size + 0.5, 0, 1))
    layer = np.dstack([cover[..., None] * shading * COLOURS[video.colour], cover])

    angle = np.radians(DIRECTIONS[video.direction][0])
    velocity = rng.uniform(0.9, 1.1) * speed * size / 32 * np.array([-np.sin(angle), np.cos(angle)])
    start = rng.uniform(0, size, 2)
    for frame in range(frames):
        moved = layer
        for axis, shift in enumerate(start + frame * velocity):
            whole, part = divmod(shift, 1)
            moved = np.roll(moved, int(whole), axis)
            moved = (1 - part) * moved + part * np.roll(moved, 1, axis)
        yield np.rint(background * (1 - moved[..., 3:]) + moved[..., :3]).astype(np.uint8)


def _texture(rng: np.random.Generator, size: int, cells: int) -> NDArray[np.float64]:
    """Smooth colour noise, (size, size, 3) from 0 to 1."""
    coarse = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), dtype=np.uint8))
    return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC)) / 255
