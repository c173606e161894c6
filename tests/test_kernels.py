"""Both kernels against float64, on random plans."""

import re

import numpy as np
import pytest
import torch

from dali_pipes import Augment, View, colour
from dali_pipes.kernels import cuda
from dali_pipes.plan.looks import plan_looks
from dali_pipes.plan.random import Dice
from dali_pipes.render.devices import CpuRenderer, CudaRenderer
from dali_pipes.render.jobs import DTYPES, TILES, Clips, Output, add_noise, pack
from tests import cuda_host, reference
from tests.cuda_host.pretend import pretend_gpu
from tests.pictures import as_pictures


@pytest.fixture(params=["numba", "cuda on the host", pytest.param("cuda", marks=pytest.mark.gpu)])
def renderer(request, monkeypatch):
    if request.param == "cuda":
        renderer = CudaRenderer(torch.device("cuda", 0))
        renderer.enter_thread()
        yield renderer
        torch.cuda.set_stream(torch.cuda.default_stream())
    elif request.param == "numba":
        yield CpuRenderer()
    else:
        pretend_gpu(monkeypatch)
        yield CudaRenderer(torch.device("cpu"))


def random_side(random, usual):
    return int(random.choice([random.integers(1, 20), *random.integers(20, usual, 3)]))


def random_source(random):
    height, width = random_side(random, 150), random_side(random, 700)
    turn = tuple(random.random(3) < 0.3)
    if random.random() < 0.3:
        packed = random.integers(0, 256, (3, height, width, 3), np.uint8)
        return as_pictures([packed[..., c] for c in range(3)], np.eye(3, 4), turn=turn)
    down, across = [(2, 2), (1, 2), (1, 1), (1, 4)][random.integers(4)]
    shapes = [(height, width), *[(-(-height // down), -(-width // across))] * 2]
    spare = random.integers(0, 2) * 7
    planes = [random.integers(0, 256, (3, h, w + spare), np.uint8)[..., :w] for h, w in shapes]
    return as_pictures(planes, colour.to_rgb("bt709", False), (down, across), turn)


@pytest.mark.parametrize("seed", range(36))
def test_random_plans_match_float64(renderer, seed):
    random, device = np.random.default_rng(seed), renderer.device
    dtype, layout = list(DTYPES)[seed % 4], ("CTHW", "TCHW", "THWC")[seed % 3]
    output = Output((0.4, 0.45, 0.5), (0.2, 0.25, 0.3), dtype, layout)
    frames, size = int(random.integers(1, 4)), (random_side(random, 150), random_side(random, 150))
    size = (32, 48) if seed % 9 == 0 else size  # rows that are whole, aligned vectors
    sources = [random_source(random) for _ in range(2)]
    augment = Augment(zoom=(1, 3)) if seed % 5 == 0 else Augment()
    shapes = np.array([(*each.stream.size, 1) for each in sources], float)
    looks = plan_looks(augment, [View("a"), View("b")], size, Dice(np.arange(2), seed), shapes)

    # The clips lie between two spare videos, which must stay as they are.
    guarded = renderer.new_clips((4, 2, *output.shape(frames, size)), dtype).fill_(7)
    jobs, clips = output.jobs_for(guarded[1:3]), guarded[1:3]
    tiles = torch.from_numpy(random.uniform(0, 255, (2, 3, 1, *random.integers(1, 40, 2))))
    tiles = tiles.to(device, torch.float32)
    add_noise(jobs[:, 1], TILES.jobs_for(tiles), random.random(2))
    shown = random.integers(0, 3, (2, 2, frames))
    adopted = [renderer.adopt(each) for each in sources]
    videos = [Clips(*each) for each in zip(adopted, jobs, looks, shown, strict=True)]
    launch = pack(videos, cubic=seed % 2 == 1)
    renderer.run(launch)

    assert (guarded[[0, 3]] == 7).all()
    for job, (video, view) in zip(launch.jobs, np.ndindex(2, 2), strict=True):
        planes = [plane[shown[video, view]] for plane in sources[video].owner]
        tile = tiles[video, :, 0].cpu().numpy() if view else None
        expected = reference.kernel_sums(launch, job, planes, tile)
        found = clips[video, view].permute(*map(layout.index, "CTHW")).cpu().double().numpy()
        error = np.abs(found - expected) / job["scale"][:, None, None, None]
        assert error.max() < reference.KERNEL + reference.ROUNDING[dtype]


@pytest.mark.parametrize("arch", [80, 90])
def test_the_cuda_source_compiles_to_lean_code(arch):
    ptx, report = cuda_host.nvrtc(cuda.SOURCE, arch)
    assert "0 bytes stack frame, 0 bytes spill stores" in report
    assert ".f64" not in ptx
    assert re.search(r"st\.(global\.)?v4\.[fbu]32", ptx)
