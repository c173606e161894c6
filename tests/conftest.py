import os
from pathlib import Path

import pytest

from dali_pipes.synthetic import write_scenes

# Tests run side by side, and torch's threads spin when they must share cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)("no GPU")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests and their subprocesses never touch the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DALI_PIPES_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Ten H.264 videos of 100 frames at 96 × 128, in two class folders. Do not change them."""
    return write_scenes(tmp_path_factory.mktemp("scenes"), count=10, frames=100, size=(96, 128))


@pytest.fixture(scope="session")
def samples():
    """The folder of real clips and photographs."""
    if not os.environ.get("DALI_PIPES_SAMPLES"):
        pytest.skip("DALI_PIPES_SAMPLES is not set")
    return Path(os.environ["DALI_PIPES_SAMPLES"])
