"""Renders arrays through the loader's own packing, with no file and no decoder."""

import numpy as np
import torch

from dali_pipes import colour
from dali_pipes.decode.pictures import Pictures
from dali_pipes.index.entry import Format, Stream
from dali_pipes.render.devices import CpuRenderer
from dali_pipes.render.jobs import TILES, Clips, pack

UPRIGHT = (False, False, False)


def stream_of(height, width, turn=UPRIGHT):
    """`turn` is (transposed, flip_x, flip_y)."""
    found = Format(width, height, "yuv420p", 2, 0, 2, False)
    return Stream("h264", "", "", "", 0, 0, found, *turn, 1.0)


def as_pictures(planes, to_rgb, subsampling=(1, 1), turn=UPRIGHT):
    """`planes` are three (T, h, w) uint8 arrays."""
    count, stream = len(planes[0]), stream_of(*planes[0].shape[1:], turn)
    table = np.array([[(p[t].ctypes.data, p.strides[1]) for p in planes] for t in range(count)])
    step = planes[0].strides[2]
    table = table.transpose(0, 2, 1).copy()
    return Pictures(np.arange(count), table, stream, to_rgb, planes, step, subsampling)


def render_rgb(clip, look, size, turn=UPRIGHT, cubic=False):
    """(T, 3, h, w) uint8 and one look to (T, 3, H, W) in 0..255."""
    packed = np.ascontiguousarray(clip.permute(0, 2, 3, 1).numpy())
    pictures = as_pictures(
        [packed[..., c] for c in range(3)], colour.to_rgb("rgb", True), turn=turn
    )
    out = torch.empty(1, *TILES.shape(len(clip), size))
    clips = Clips(pictures, TILES.jobs_for(out), look.reshape(1), np.arange(len(clip))[None])
    CpuRenderer().run(pack([clips], cubic=cubic))
    return out[0].transpose(0, 1).double()
