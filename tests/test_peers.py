"""The baselines do the work that they are timed on. GPU peers are rehearsed on the CPU."""

import importlib.util

import pytest
import torch

from dali_pipes.benchmarks import compare, scaling
from dali_pipes.benchmarks.peers import dali, images, readers, video
from dali_pipes.benchmarks.work import Turns, Work
from dali_pipes.synthetic import scene, write_pictures, write_video
from tests import reference


@pytest.mark.parametrize("library", ["torchcodec", "decord", "pyav", "opencv"])
def test_each_reader_gives_the_frames_asked_for(scenes, library):
    if not importlib.util.find_spec({"pyav": "av", "opencv": "cv2"}.get(library, library)):
        pytest.skip(f"{library} is not installed")
    path, wanted = scenes / "orbit" / "001.mp4", [7, 8, 40, 93]
    found = readers.reader(library)(str(path), lambda count: wanted if count == 100 else [], "cpu")
    expected = torch.stack(list(reference.rgb_frames(path, wanted).values()))
    assert (found.float() - expected).abs().mean((1, 2, 3)).max() < 1.5


def test_each_way_of_loading_gives_the_work_s_shape(tmp_path, device):
    for seed in range(2):
        write_video(
            tmp_path / f"{seed}.mp4", scene(seed, 20, (128, 160)), 25, "libvpx-vp9", speed=8
        )
    clips = Work("quadruple", sorted(map(str, tmp_path.iterdir())), 24, 4, 2, device)
    stills = Work(
        "image-text",
        sorted(map(str, write_pictures(tmp_path / "images", 2, (40, 50)).iterdir())),
        24,
        1,
        2,
        device,
    )
    for work, build in (
        (clips, lambda *arguments: video.in_data_loader("pyav", "stock", *arguments)),
        (clips, lambda *arguments: video.in_threads("torchcodec", *arguments)),
        (clips, video.augmenting_on_device),
        (clips, dali.videos),
        (stills, images.pillow),
        (stills, images.dali),
    ):
        batches = list(build(work, 1, Turns(4))())
        assert [tuple(pixels.shape) for pixels, _ in batches] == [work.shape] * 2
        assert all(0.2 < pixels.std() < 3 and files in ([], [0, 1]) for pixels, files in batches)


@pytest.mark.parametrize(("unread", "kept"), [([], 6), ([1], 5), ([0, 1, 2, 3], 6)])
def test_a_peer_s_failures_cost_the_files_or_else_the_peer(unread, kept, monkeypatch):
    work = Work("quadruple", list("abcdef"), batch_size=2)

    class Scripted:
        def __init__(self, contender):
            self.contender = contender
            self.build = self.close = lambda *_: None

        def run(self, count):
            files = [~n if self.contender.is_peer and n in unread else n for n in range(6)]
            times = dict.fromkeys(["seconds", "first_batch_seconds", "cpu_seconds"], 1)
            return times | {"files": files, "shapes": [[*work.shape, "torch.float32", "cpu"]]}

        def build_and_watch(self, *_):
            return {"host_bytes": 0, "gpu_bytes": 0}

    monkeypatch.setattr(compare, "Runner", Scripted)
    result = compare.compare("", work, peers=["PyAV"], floors=[])
    assert len(result.work.paths) == kept
    assert result.missing == ({"PyAV": "it cannot read 4 of the 6 files"} if unread[1:] else {})


def test_the_training_workload(scenes, device):
    work = Work("quadruple", sorted(map(str, scenes.glob("*/*"))), 32, 4, 2, device)
    (row,) = scaling.training(work, seconds=0)
    assert row["videos/s"] > 0 and 0 <= row["share waiting"] < 1
