"""The tensor operators against plain torch in float64, by the Numba and the CUDA kernels."""

import math
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import interpolate

from dali_pipes import ops
from dali_pipes.benchmarks import operators
from dali_pipes.kernels import mix_cpu, mix_cuda
from dali_pipes.kernels.mix_task import CODES
from dali_pipes.ops import mixing
from tests import cuda_host

DTYPES = [getattr(torch, name) for name in CODES]
# As a share of the largest value. Resizing weights are float32, whatever the dtype.
TOLERANCE = {torch.float64: 2e-7, torch.float32: 1e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}


@pytest.fixture(params=["cpu", "cuda on the host", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Adds a case in which CPU arrays go through the CUDA launcher and source."""
    if request.param != "cuda on the host":
        return request.param

    def run_kernel(name, grid, threads, arguments, device):
        cuda_host.build(mix_cuda.SOURCE, name)(grid, threads, arguments)

    monkeypatch.setitem(mixing.KERNELS, "cpu", mix_cuda)
    monkeypatch.setattr(mix_cuda, "run_kernel", run_kernel)
    monkeypatch.setattr(mix_cuda, "_kernel", lambda name: name)
    monkeypatch.setattr(mix_cuda, "upload", torch.from_numpy)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    return "cpu"


def values(shape, dtype=torch.uint8, device="cpu", seed=0):
    """Over the whole range of an integer dtype, so that a wrong sign or width shows."""
    unit = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    if dtype.is_floating_point or dtype == torch.bool:
        return (unit > 0.5 if dtype == torch.bool else 200 * unit - 100).to(device, dtype)
    low, high = max(torch.iinfo(dtype).min, -(2**40)), min(torch.iinfo(dtype).max, 2**40)
    return (low + unit * (high - low)).long().to(dtype).to(device)


def plain_noise(frame, size, tiles):
    rows, columns = tiles if isinstance(tiles, tuple) else (tiles, tiles)
    h, w = math.ceil(size[0] / rows), math.ceil(size[1] / columns)
    planes = frame.cpu().double().reshape(1, -1, *frame.shape[-2:])
    if w == 1:  # torch 2.14 then repeats the first row, unless the axes are swapped
        planes = interpolate(planes, (frame.shape[-2], 1), mode="bilinear", antialias=True).mT
    small = interpolate(planes, (h, w) if w > 1 else (1, h), mode="bilinear", antialias=True)
    small = small.reshape(*frame.shape[:-2], h, w)
    return small[..., torch.arange(size[0])[:, None] % h, torch.arange(size[1]) % w]


def plain_disturb(video, frame, stride, frames, start, tiles, weight):
    clip = video.cpu().double()[..., start + stride * torch.arange(frames), :, :]
    return (1 - weight) * clip + weight * plain_noise(frame, clip.shape[-2:], tiles).unsqueeze(-3)


def check(found, expected, like):
    assert found.dtype == (like.dtype if like.is_floating_point() else torch.float32)
    assert found.device == like.device and found.is_contiguous()
    largest = max(like.cpu().double().abs().max().item(), expected.abs().max().item())
    atol = TOLERANCE[found.dtype] * largest
    torch.testing.assert_close(found.cpu().double(), expected, atol=atol, rtol=0)


def scrambled(tensor, random):
    """The same values with axes in another order in memory, gaps, and an unaligned beginning."""
    order = random.permutation(tensor.ndim).tolist()
    steps = random.choice([1, 1, 2], tensor.ndim).tolist()
    room = tensor.new_zeros([1 + tensor.shape[a] * s for a, s in zip(order, steps, strict=True)])
    view = room[tuple(slice(1, None, step) for step in steps)].permute(np.argsort(order).tolist())
    return view.copy_(tensor)


@pytest.mark.parametrize("tiles", [1, 3, (1, 4), (4, 1), (2, 5), 2.5, 100])
@pytest.mark.parametrize("size", [(12, 20), (33, 47)])
def test_tile_noise(device, tiles, size):
    frame = values((2, 3, 21, 26), device=device)
    check(ops.tile_noise(frame, size, tiles), plain_noise(frame, size, tiles), frame)


def test_worked_example(device):
    video = torch.arange(0, 50, 10, device=device).view(1, 5, 1, 1).expand(1, 5, 1, 4)
    frame = torch.tensor([[[0, 70, 140, 210]]], device=device)
    # The triangle weighs the three nearest pixels 3 : 3 : 1.
    assert ops.tile_noise(frame, tiles=2).flatten().tolist() == pytest.approx([50, 160, 50, 160])
    found = ops.disturb(video, frame, stride=2, frames=2, start=1, tiles=2, weight=0.5)
    assert found.flatten().tolist() == pytest.approx([30, 85, 30, 85, 40, 95, 40, 95])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(device, dtype):
    video = values((2, 2, 22, 6, 20), dtype, device)
    frame = values((2, 2, 9, 37), dtype, device, seed=1)
    expected = plain_disturb(video, frame, 2, 10, 3, 3, 0.3)
    check(ops.disturb(video, frame, 2, 10, 3), expected, video)
    noise, clip = ops.tile_noise(frame, (6, 20)), ops.frame_skip(video, 2, 10, 3)
    check(noise, plain_noise(frame, (6, 20), 3), frame)
    assert clip.dtype == dtype and torch.equal(clip.cpu(), video.cpu()[:, :, 3::2])
    check(ops.blend(clip, noise), plain_disturb(video, noise, 2, 10, 3, 1, 0.3), video)


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_and_strides(device, seed):
    random = np.random.default_rng(seed)
    leading = tuple(random.integers(1, 4, random.integers(3)))
    channels, frames, stride, start = random.integers([1, 1, 1, 0], [5, 11, 4, 3]).tolist()
    size, donor = (tuple(random.choice([1, 2, 3, 5, 8, 16, 19, 36], 2).tolist()) for _ in range(2))
    dtype = DTYPES[seed % len(DTYPES)]
    length = start + stride * (frames - 1) + 1
    video = values((*leading, channels, length, *size), dtype, device, seed)
    frame = values((*leading, channels, *donor), dtype, device, seed + 1)
    if seed % 5:
        video, frame = scrambled(video, random), scrambled(frame, random)
    tiles, weight = tuple(random.uniform(1, 4, 2).tolist()), random.uniform()
    expected = plain_disturb(video, frame, stride, frames, start, tiles, weight)
    check(ops.disturb(video, frame, stride, frames, start, tiles, weight), expected, video)
    skipped = ops.frame_skip(video, stride, frames, start)
    assert torch.equal(skipped.cpu(), video.cpu()[..., start::stride, :, :])


@pytest.mark.parametrize("given", ["list", "numpy", "host tensor", "device tensor"])
def test_values_for_each_sample(device, given):
    convert = {
        "list": list,
        "numpy": np.array,
        "host tensor": torch.tensor,
        "device tensor": lambda each: torch.tensor(each, device=device),
    }[given]
    video, frame = (
        values((2, 1, 3, 12, 4, 6), device=device),
        values((2, 3, 1, 7, 7), device=device),
    )
    strides, starts, weights = [1, 2, 3], [[0, 5, 2], [8, 1, 0]], [[0.25], [1.0]]
    found = ops.disturb(video, frame, convert(strides), 4, convert(starts), 2, convert(weights))
    assert found.shape == (2, 3, 3, 4, 4, 6)
    for i, j in np.ndindex(2, 3):
        settings = strides[j], 4, starts[i][j], 2, weights[i][0]
        check(found[i, j], plain_disturb(video[i, 0], frame[i, j], *settings), video)


def test_frame_differences_are_only_scaled(device):
    clip, noise = values((3, 5, 8, 8), torch.float64, device), values((3, 8, 8), device=device)
    found = ops.blend(clip, noise, 0.7)
    torch.testing.assert_close(found.diff(dim=1), 0.3 * clip.diff(dim=1), atol=1e-12, rtol=0)
    assert torch.equal(ops.blend(clip, noise, 0), clip)


def test_noise_of_another_size(device):
    clip, noise = values((3, 2, 4, 6), device=device), values((3, 8, 9), device=device, seed=1)
    check(ops.blend(clip, noise, 0.5), plain_disturb(clip, noise, 1, 2, 0, 1, 0.5), clip)
    centre = plain_disturb(clip, noise[:, 2:6, 1:7], 1, 2, 0, 1, 0.5)
    check(ops.blend(clip, noise, 0.5, fit="crop"), centre, clip)


@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
def test_a_dead_pixel_stays_one(device, dtype):
    clip = values((1, 2, 3, 20), dtype, device)
    clip[0, 0, 1, 2], clip[0, 1, 2, 19] = math.nan, -math.inf
    found = ops.blend(clip, torch.ones(1, 3, 20, device=device))
    assert torch.equal(found.isnan(), clip.isnan())
    assert torch.equal(found.isneginf(), clip.isneginf())


def test_an_empty_batch(device):
    video, frame = values((0, 3, 4, 8, 8), device=device), values((0, 3, 5, 5), device=device)
    assert ops.disturb(video, frame, 1, 2, weight=[]).shape == (0, 3, 2, 8, 8)


def test_numpy_arrays_as_they_come(tmp_path):
    video, frame = values((1, 6, 5, 18), torch.uint16), values((1, 9, 9), torch.uint16, seed=1)
    expected = plain_disturb(video.long().flip(1, 3), frame, 2, 3, 0, 3, 0.3)
    np.save(tmp_path / "video.npy", video.numpy())
    mapped = np.load(tmp_path / "video.npy", mmap_mode="r")
    for array in (video.numpy(), mapped, video.numpy().astype(">u2")):
        found = ops.disturb(array[:, ::-1, :, ::-1], frame.numpy(), 2, 3)
        assert type(found) is np.ndarray
        check(torch.from_numpy(found), expected, video)
        skipped = ops.frame_skip(array, 1, 6)
        assert np.array_equal(skipped, array) and not np.shares_memory(skipped, array)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_work_is_queued_on_the_callers_stream(library):
    import cupy

    video, frame = values((2, 3, 8, 16, 16)), values((2, 3, 9, 9), seed=1)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        arrays = [torch.zeros_like(video, device="cuda"), frame.cuda()]
        ops.disturb(*arrays, 2, 4)  # compiling would outlast the delay
        ready = video.cuda()
        arrays = arrays if library == "torch" else [cupy.from_dlpack(each) for each in arrays]
        target = torch.from_dlpack(arrays[0])
        torch.cuda._sleep(10**9)
        target.copy_(ready)
    own = torch.cuda.stream if library == "torch" else cupy.cuda.Stream.from_external
    with own(stream):
        found = ops.disturb(*arrays, 2, 4)
    assert type(found) is type(arrays[0]) and not stream.query()
    stream.synchronize()
    check(torch.from_dlpack(found), plain_disturb(video, frame, 2, 4, 0, 3, 0.3), ready)


def test_gradients(device):
    video = values((2, 2, 5, 3, 4), torch.float64, device).requires_grad_()
    frame = values((2, 1, 5, 5), torch.float64, device, seed=1).requires_grad_()
    weight = torch.tensor([0.2, 0.6], dtype=torch.float64, device=device, requires_grad=True)

    def disturbed(video, frame, weight):
        return ops.disturb(video, frame, [2, 1], 2, [0, 3], (1, 2.5), weight)

    inputs = video, frame, weight
    with torch.no_grad():
        check(disturbed(*inputs), torch.enable_grad()(disturbed)(*inputs).detach().cpu(), video)
    assert torch.autograd.gradcheck(disturbed, inputs, fast_mode=True, nondet_tol=1e-9)
    (gradient,) = torch.autograd.grad(ops.frame_skip(video, 2, 2, 1).sum(), video)
    assert gradient[0, 0, :, 0, 0].tolist() == [0, 1, 0, 1, 0]
    for tiles in (2, (1.5, 6)):
        check(ops.tile_noise(frame, 6, tiles), plain_noise(frame, (6, 6), tiles), frame)
    assert ops.tile_noise(frame).requires_grad

    pixels = values(video.shape, device=device)
    (gradient,) = torch.autograd.grad(ops.blend(pixels, 0 * pixels[:, :, 0], weight).sum(), weight)
    assert torch.equal(gradient, -pixels.double().sum((1, 2, 3, 4)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_gradients():
    with forward_ad.dual_level():
        clip = forward_ad.make_dual(torch.zeros(1, 2, 2, 2), torch.ones(1, 2, 2, 2))
        found = forward_ad.unpack_dual(ops.blend(clip, torch.ones(1, 2, 2), 0.25))
        assert found.tangent.unique().tolist() == [0.75]


def test_threads_and_forks_change_nothing(monkeypatch):
    video, frame = values((2, 3, 7, 10, 21)).numpy(), values((2, 3, 30, 30), seed=1).numpy()

    def run(_=None):
        return ops.disturb(video, frame, 2, 3, [0, 2], weight=[0.1, 0.9])

    def same_in_child():
        assert np.array_equal(run(), alone)

    alone = run()
    monkeypatch.setattr(mix_cpu, "_threads", lambda elements: 5)
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(each, alone) for each in pool.map(run, range(9)))
    child = multiprocessing.get_context("fork").Process(target=same_in_child, daemon=True)
    child.start()
    child.join(20)
    assert child.exitcode == 0


def test_a_large_result_is_the_callers():
    video = values((1, 8, 512, 512))
    first, second = (ops.blend(video, video[:, 0], weight) for weight in (0, 1))
    assert torch.equal(first, video.float()) and torch.equal(second[:, 7], video[:, 0].float())


VIDEO, FRAME = torch.zeros(2, 3, 32, 4, 4), torch.zeros(2, 3, 4, 4)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"stride": 0}, "stride must be a whole number of 1 or more; got 0"),
        ({"stride": 1.5}, "stride must be a whole number of 1 or more; got 1.5"),
        ({"stride": 3}, "below the video's 32 frames; got 45"),
        ({"start": [0, 2]}, "below the video's 32 frames; got 32"),
        ({"start": torch.tensor([0, -1])}, "start must be a whole number of 0 or more; got -1"),
        ({"start": [0.5, 1]}, "start must be a whole number of 0 or more; got 0.5"),
        ({"frames": 0}, "frames must be a whole number of 1 or more; got 0"),
        ({"tiles": 0.5}, "tiles must be a number of 1 or more; got 0.5"),
        ({"tiles": (1, 2, 3)}, r"tiles must be one value or 2; got \(1, 2, 3\)"),
        ({"weight": 1.5}, "weight must be a number from 0 to 1; got 1.5"),
        ({"weight": [0.1, math.nan]}, "weight must be a number from 0 to 1; got nan"),
        ({"weight": "0.3"}, "weight must be a number from 0 to 1; got '0.3'"),
        ({"weight": (0.1, 0.5)}, r"weight must be .* not a tuple.*; got \(0.1, 0.5\)"),
        ({"weight": [0.1, 0.2, 0.3]}, r"leading dimensions \(2,\); got \(3,\)"),
        ({"weight": torch.zeros(2, 1, 1, 1, 1)}, r"dimensions \(2,\); got \(2, 1, 1, 1, 1\)"),
        ({"frame": torch.zeros(2, 4, 4, 3)}, r"C = 1 or 3.*got \(2, 4, 4, 3\)"),
        ({"frame": torch.zeros(2, 3, 1, 4, 4)}, r"leading dimensions \(2,\); got \(2, 3\)"),
        ({"frame": torch.zeros(2, 3, 0, 4)}, r"with pixels.*got \(2, 3, 0, 4\)"),
        ({"frame": FRAME.numpy()}, "a torch array on cpu, as the video is; got 'a numpy array"),
        ({"video": VIDEO[0, 0]}, r"\(..., C, T, H, W\).*got \(32, 4, 4\)"),
        ({"video": VIDEO.to(torch.complex64)}, "one of .*'uint8'.*got 'torch.complex64'"),
        ({"video": [1]}, "a torch, CuPy or NumPy array; got <class 'list'>"),
    ],
)
def test_wrong_settings(wrong, message):
    with pytest.raises(ValueError, match=message):
        ops.disturb(**{"video": VIDEO, "frame": FRAME} | wrong)


def test_wrong_sizes():
    with pytest.raises(ValueError, match="size must be a whole number of 1 or more; got 0"):
        ops.tile_noise(FRAME, (4, 0))
    with pytest.raises(ValueError, match=r"at least 4 × 4; got \(2, 3, 3, 4\)"):
        ops.blend(VIDEO, FRAME[:, :, 1:], fit="crop")
    with pytest.raises(ValueError, match="one of 'scale', 'crop'; got 'pad'"):
        ops.blend(VIDEO, FRAME, fit="pad")


@pytest.mark.parametrize("arch", [80, 90])
def test_cuda_source_compiles_with_wide_stores_and_no_spills(arch):
    ptx, report = cuda_host.nvrtc(mix_cuda.SOURCE, arch)
    assert ".entry mix(" in ptx and ".entry shrink(" in ptx
    assert "st.v4.f32" in ptx and "ld.v4.u8" in ptx
    assert ".local" not in ptx
    assert all(" 0 bytes spill stores" in line for line in report.splitlines() if "spill" in line)


def test_the_benchmark_compares_like_with_like(monkeypatch):
    monkeypatch.setattr(operators, "CASES", {"clip": ((2, 3, 32, 10, 10), True)})
    (row,) = operators.measure(seconds=0.01)
    assert row["speedup"] == row["eager_ms"] / row["fused_ms"] and row["shape"][2] == 32
