"""The fused kernel for CPUs. It holds no GIL, and is compiled once and cached on disk.

A frame is made in bands of LANES output rows. The vertical taps run along source rows. The band is
then transposed, so that the horizontal taps also work on whole vectors, one lane to a row.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dali_pipes.kernels import lanes
from dali_pipes.kernels.lanes import LANES, inner, load, load_bytes, read_float, splat, store
from dali_pipes.kernels.launch import FLOAT32, PROBE, UINT8, Launch

VECTOR = 4 * LANES  # bytes


def render(launch: Launch) -> None:
    """Make every clip of `launch`, whose addresses are in host memory."""
    _render(*launch)


@inner
def _whole_vectors(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@inner
def _sum_rows(out: int, row: int, stride: int, weights: int, taps: int, count: int) -> None:
    """Apply one output row's vertical taps to `count` bytes, reading none beyond them."""
    x = 0
    while x + 4 * LANES <= count:  # four sums at once hide the latency of each
        a = b = c = d = splat(0.0)
        for k in range(taps):
            weight, at = splat(read_float(weights + 4 * k)), row + k * stride + x
            a = a + weight * load_bytes(at)
            b = b + weight * load_bytes(at + LANES)
            c = c + weight * load_bytes(at + 2 * LANES)
            d = d + weight * load_bytes(at + 3 * LANES)
        store(out + 4 * x, a)
        store(out + 4 * x + VECTOR, b)
        store(out + 4 * x + 2 * VECTOR, c)
        store(out + 4 * x + 3 * VECTOR, d)
        x += 4 * LANES
    while x < count and count >= LANES:
        x = min(x, count - LANES)  # the last vector overlaps the one before
        a = splat(0.0)
        for k in range(taps):
            a = a + splat(read_float(weights + 4 * k)) * load_bytes(row + k * stride + x)
        store(out + 4 * x, a)
        x += LANES
    for narrow in range(x, count):
        total = 0.0
        for k in range(taps):
            total += read_float(weights + 4 * k) * lanes.read_byte(row + k * stride + narrow)
        store(out + 4 * narrow, splat(total))


@inner
def _sum_columns(
    out: int, columns: int, stride: int, starts: NDArray[np.int32], weights: int, taps: int
) -> None:
    """Apply the horizontal taps to a transposed band, in which a column is one vector."""
    last = len(starts) - 1
    for i in range(0, last + 1, 2):
        j = min(i + 1, last)
        from_i, from_j = columns + starts[i] * stride, columns + starts[j] * stride
        a = b = splat(0.0)
        for k in range(taps):
            a = a + splat(read_float(weights + 4 * (i * taps + k))) * load(from_i + k * stride)
            b = b + splat(read_float(weights + 4 * (j * taps + k))) * load(from_j + k * stride)
        store(out + i * VECTOR, a)
        store(out + j * VECTOR, b)


@inner
def _finish_row(
    job: Any, colour: int, planes: int, gap: int, noise: int, count: int, out: int, spare: int
) -> None:
    """Colour, blend, normalise and store `count` pixels, whose planes lie `gap` bytes apart."""
    dtype, keep = job.dtype, splat(1 - job.noise_weight)
    size = 4 if dtype == FLOAT32 else 1 if dtype == UINT8 else 2
    packed = job.out_strides[3] != 1
    noise_gap = 4 * _whole_vectors(job.width)
    for channel in range(3):
        at = colour + 16 * channel
        m0, m1, m2 = splat(read_float(at)), splat(read_float(at + 4)), splat(read_float(at + 8))
        offset = splat(read_float(at + 12))
        scale, bias = splat(job.scale[channel]), splat(job.bias[channel])
        target = out + channel * job.out_strides[0] * size
        streamed = dtype == FLOAT32 and not packed and target % VECTOR == 0
        for x in range(0, count, LANES):
            at = planes + 4 * x
            value = offset + m0 * load(at) + m1 * load(at + gap) + m2 * load(at + 2 * gap)
            value = lanes.clamp_to_byte(value)
            if noise:
                value = value * keep + load(noise + channel * noise_gap + 4 * x)
            value = value * scale + bias
            if packed:
                store(spare + 3 * (VECTOR + 4 * x) + channel * VECTOR, value)
            elif x + LANES > count:
                lanes.store_as(spare, value, dtype)
                lanes.copy_bytes(target + x * size, spare, (count - x) * size)
            elif streamed:
                lanes.stream(target + 4 * x, value)
            else:
                lanes.store_as(target + x * size, value, dtype)
    if packed:
        for x in range(0, count, LANES):
            at = spare + 3 * (VECTOR + 4 * x)
            lanes.store_interleaved(at, load(at), load(at + VECTOR), load(at + 2 * VECTOR))
            for i in range(3):
                lanes.store_as(spare + (3 * x + i * LANES) * size, load(at + i * VECTOR), dtype)
        lanes.copy_bytes(out, spare, 3 * count * size)


@inner
def _fill_colour(
    colour: NDArray[np.float32],
    job: Any,
    frames: NDArray[np.int64],
    starts: NDArray[np.int32],
    rows: int,
    columns: int,
) -> None:
    """Write the job's 3 × 4 matrix, with the clip's mean worked into its offsets."""
    for i in range(12):
        colour[i] = job.colour[i // 4, i % 4]
    for plane in range(3):
        if job.from_mean[0, plane] == job.from_mean[1, plane] == job.from_mean[2, plane] == 0:
            continue
        down, across = job.row_taps[min(plane, 1)], job.column_taps[min(plane, 1)]
        total = np.int64(0)
        for point in range(PROBE * PROBE):
            i, j = point // PROBE, point % PROBE
            y = starts[down[0] + (2 * i + 1) * rows // (2 * PROBE)] + down[2] // 2
            x = starts[across[0] + (2 * j + 1) * columns // (2 * PROBE)] + across[2] // 2
            frame = job.first_frame + (i + 5 * j) % PROBE * job.frame_count // PROBE
            row = frames[frame, 0, plane] + y * frames[frame, 1, plane]
            total += np.int64(lanes.read_byte(row + x * job.step))
        for channel in range(3):
            colour[4 * channel + 3] += job.from_mean[channel, plane] * total / (PROBE * PROBE)


@inner
def _fill_noise(noise: NDArray[np.float32], job: Any) -> None:
    """Repeat the weighted tile across the output's width, as (tile row, channel, column)."""
    pitch = _whole_vectors(job.width)
    for y in range(job.noise_height):
        for channel in range(3):
            row = job.noise + 4 * (channel * job.noise_height + y) * job.noise_width
            for x in range(job.width):
                value = read_float(row + 4 * (x % job.noise_width))
                noise[(3 * y + channel) * pitch + x] = job.noise_weight * value


@njit(nogil=True, error_model="numpy", cache=True)
def _render(
    jobs: Any, frames: NDArray[np.int64], starts: NDArray[np.int32], weights: NDArray[np.float32]
) -> None:
    for job in jobs:
        # These two count outputs along the source's axes.
        rows, columns = (job.width, job.height) if job.transposed else (job.height, job.width)
        size = 4 if job.dtype == FLOAT32 else 1 if job.dtype == UINT8 else 2
        noise_pitch = 3 * _whole_vectors(job.width)
        noise_floats = noise_pitch * job.noise_height if job.noise else 0
        # An odd number of vectors, so that a band's rows fall into different cache sets.
        pitch = 4 * (_whole_vectors(max(job.row_bytes[0], columns) + LANES) | LANES)
        gap = _whole_vectors(columns) * VECTOR

        floats = LANES + noise_floats + (2 * LANES * pitch + 7 * gap + VECTOR) // 4
        scratch = np.zeros(floats, np.float32)
        colour, noise = np.int64(scratch.ctypes.data), np.int64(scratch[LANES:].ctypes.data)
        band = (noise + 4 * noise_floats + VECTOR - 1) // VECTOR * VECTOR
        turned = band + LANES * pitch
        resized = turned + LANES * pitch
        upright = resized + 3 * gap
        spare = upright + 3 * gap
        _fill_colour(scratch, job, frames, starts, rows, columns)
        if job.noise:
            _fill_noise(scratch[LANES:], job)

        all_weights = np.int64(weights.ctypes.data)
        for time in range(job.frame_count):
            frame = job.first_frame + time
            for top in range(0, rows, LANES):
                band_rows = min(LANES, rows - top)
                for plane in range(3):
                    down, across = job.row_taps[min(plane, 1)], job.column_taps[min(plane, 1)]
                    firsts = starts[across[0] : across[0] + columns]
                    left = min(firsts[0], firsts[-1]) * job.step
                    if plane == 0 or job.step == 1:  # one vertical pass serves all of packed RGB
                        right = (max(firsts[0], firsts[-1]) + across[2]) * job.step
                        count = min(
                            _whole_vectors(right - left), job.row_bytes[min(plane, 1)] - left
                        )
                        stride = frames[frame, 1, plane]
                        for i in range(band_rows):
                            row = frames[frame, 0, plane] + starts[down[0] + top + i] * stride
                            taps = all_weights + 4 * (down[1] + (top + i) * down[2])
                            _sum_rows(band + i * pitch, row + left, stride, taps, down[2], count)
                        for x in range(0, count, LANES):
                            lanes.transpose(turned + x * VECTOR, VECTOR, band + 4 * x, pitch)
                    origin = turned + ((plane if job.step > 1 else 0) - left) * VECTOR
                    taps = all_weights + 4 * across[1]
                    target = resized + plane * gap
                    _sum_columns(target, origin, job.step * VECTOR, firsts, taps, across[2])
                    if not job.transposed:
                        for x in range(0, columns, LANES):
                            at = upright + plane * gap + 4 * x
                            lanes.transpose(at, gap // LANES, target + x * VECTOR, VECTOR)

                for i in range(columns if job.transposed else band_rows):
                    if job.transposed:  # then the band already lies as the output does
                        y, x, count, planes = i, top, band_rows, resized + i * VECTOR
                    else:
                        y, x, count, planes = top + i, 0, columns, upright + i * gap // LANES
                    tile = noise + 4 * (y % job.noise_height * noise_pitch + x) if job.noise else 0
                    place = time * job.out_strides[1] + y * job.out_strides[2]
                    out = job.out + (place + x * job.out_strides[3]) * size
                    _finish_row(job, colour, planes, gap, tile, count, out, spare)
        scratch[0] = 0  # Numba frees an array after its last use by name
    lanes.fence()


@njit(nogil=True, cache=True)
def copy_planes(
    target: NDArray[np.int64], source: NDArray[np.int64], shapes: NDArray[np.int64]
) -> None:
    """Copy frames between two tables like `Launch.frames`. `shapes` is (planes, 2): rows, bytes."""
    for frame in range(len(source)):
        for plane in range(len(shapes)):
            for y in range(shapes[plane, 0]):
                lanes.copy_bytes(
                    target[frame, 0, plane] + y * target[frame, 1, plane],
                    source[frame, 0, plane] + y * source[frame, 1, plane],
                    shapes[plane, 1],
                )
