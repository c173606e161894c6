"""A batch as a picture, to see what a recipe does."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

if TYPE_CHECKING:
    from dali_pipes.loaders.batch import PairBatch

_GAP, _LABEL_WIDTH, _MOST_FRAMES = 3, 190, 6


def draw_batch(batch: "PairBatch", videos: Sequence[int] = (0,)) -> Image.Image:
    """One row of frames for each view of some videos. The clips must be `uint8` and "CTHW"."""
    if batch.clips.dtype != torch.uint8:
        raise ValueError(f"the loader's dtype must be torch.uint8; got {batch.clips.dtype}")
    _, views, _, frames, height, width = batch.clips.shape
    times = np.unique(np.linspace(0, frames - 1, _MOST_FRAMES).round().astype(int)).tolist()
    pitch = max(height, 56) + _GAP
    size = (
        _LABEL_WIDTH + len(times) * (width + _GAP),
        len(videos) * (views * pitch + 4 * _GAP) - 3 * _GAP,
    )
    picture = Image.new("RGB", size, "white")
    pen, bold, plain = (
        ImageDraw.Draw(picture),
        ImageFont.load_default(16),
        ImageFont.load_default(13),
    )
    for place, video in enumerate(videos):
        for view, name in enumerate(batch.views):
            top = _GAP + place * (views * pitch + 4 * _GAP) + view * pitch
            numbers = batch.frame_index[video, view].tolist()
            lines = [
                "frames " + ", ".join(map(str, numbers[:2])) + f" ... {numbers[-1]}" * (frames > 2)
            ]
            if batch.donor_video[video, view] >= 0:
                lines.append(f"noise weight {batch.noise_weight[video, view]:.2f}")
            if not batch.valid[video, view]:
                lines.append("not valid: too short")
            pen.text((8, top + 4), name, "black", bold)
            pen.multiline_text((8, top + 26), "\n".join(lines), "dimgray", plain)
            for column, time in enumerate(times):
                pixels = batch.clips[video, view, :, time].permute(1, 2, 0).cpu().numpy()
                picture.paste(
                    Image.fromarray(pixels), (_LABEL_WIDTH + column * (width + _GAP), top)
                )
    return picture
