"""Independent answers: PyAV from start to end, plain torch, and the kernel's sums in float64."""

import math
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F

from dali_pipes.media import open_container

# Tolerances, in levels of 255.
KERNEL = 0.01  # float32 against float64
ROUNDING = {torch.float32: 0, torch.float16: 0.13, torch.bfloat16: 1.0, torch.uint8: 0.5}
PYAV_MEAN = 2.0  # PyAV's RGB repeats chroma samples, rounds down, and clips before resizing


def rgb_frames(path, numbers):
    """Each of `numbers` as (3, H, W) uint8, from a decode that starts at the start."""
    with open_container(str(path)) as container:
        frames = enumerate(islice(container.decode(video=0), max(numbers) + 1))
        found = {n: frame.to_ndarray(format="rgb24") for n, frame in frames if n in numbers}
    return {number: torch.from_numpy(rgb).permute(2, 0, 1) for number, rgb in found.items()}


def resize(frames, size, mode="bilinear"):
    return F.interpolate(frames.float(), size, mode=mode, antialias=True).double()


def tiled(frame, size, tiles):
    """The noise frame D of a (3, h, w) donor frame."""
    height, width = (math.ceil(side / count) for side, count in zip(size, tiles, strict=True))
    small = resize(frame[None], (height, width))[0]
    return small[:, torch.arange(size[0]) % height][:, :, torch.arange(size[1]) % width]


def levels(clips, mean=0.45, std=0.225):
    return (clips.cpu().double() * std + mean) * 255


def worst_view_error(loader, batch):
    """The largest mean error of any view, for a loader with `augment=None`."""
    batch, recipe, decoded, errors = batch.to("cpu"), loader.recipe, {}, []
    for video in {*batch.video.tolist(), *batch.donor_video.flatten().tolist()} - {-1}:
        own, donated = batch.frame_index[batch.video == video], batch.donor_video == video
        numbers = {*own.flatten().tolist(), *batch.donor_frame[donated].tolist()}
        decoded[video] = rgb_frames(loader.paths[video], numbers)
    for place in np.ndindex(batch.valid.shape):
        frames = [decoded[int(batch.video[place[0]])][n] for n in batch.frame_index[place].tolist()]
        clip = resize(torch.stack(frames), recipe.size, recipe.interpolation).clamp(0, 255)
        if noise := recipe.views[place[1]].noise:
            donor = decoded[int(batch.donor_video[place])][int(batch.donor_frame[place])]
            weight = float(batch.noise_weight[place])
            clip = (1 - weight) * clip + weight * tiled(donor, recipe.size, noise.tiles)
        errors.append((levels(batch.clips[place]) - clip.transpose(0, 1)).abs().mean())
    return max(errors)


def kernel_sums(launch, job, planes, tile):
    """One job in float64, as (3, T, H, W). `planes` are its three (T, h, w) source arrays."""
    rows, columns = (job["height"], job["width"])[:: -1 if job["transposed"] else 1]

    def dense(entry, outputs, inputs):
        starts, weights, count = entry
        firsts, matrix = launch.starts[starts : starts + outputs], np.zeros((outputs, inputs))
        for i, first in enumerate(firsts):
            matrix[i, first : first + count] = launch.weights[weights + i * count :][:count]
        return matrix, firsts[(2 * np.arange(16) + 1) * outputs // 32] + count // 2

    pixels, means = [], []
    for number, plane in enumerate(planes):
        down, ys = dense(job["row_taps"][min(number, 1)], rows, plane.shape[1])
        across, xs = dense(job["column_taps"][min(number, 1)], columns, plane.shape[2])
        pixels.append(down @ plane @ across.T)
        times = (np.arange(16)[:, None] + 5 * np.arange(16)) % 16 * len(plane) // 16
        means.append(plane[times, ys[:, None], xs].mean())
    colour = job["colour"].astype(float)
    offset = colour[:, 3] + job["from_mean"] @ np.array(means)
    clip = np.einsum("cp,ptyx->tyxc", colour[:, :3], np.array(pixels)) + offset
    clip = np.clip(clip.swapaxes(1, 2) if job["transposed"] else clip, 0, 255)
    if tile is not None:
        y, x = np.ogrid[: job["height"], : job["width"]]
        noise = tile[:, y % tile.shape[1], x % tile.shape[2]].transpose(1, 2, 0)
        clip += float(job["noise_weight"]) * (noise - clip)
    return (clip * job["scale"] + job["bias"]).transpose(3, 0, 1, 2)
