"""`VideoPairLoader` from end to end."""

import gc
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch

from dali_pipes import Augment, DataError, TileNoise, VideoPairLoader, View, presets
from dali_pipes.decode import ffmpeg
from tests import reference
from tests.cuda_host.pretend import pretend_gpu

SMALL = {"frames": 4, "size": (40, 48)}


def batches(source, batch_size=5, epochs=1, **settings):
    with VideoPairLoader(source, batch_size, **SMALL | settings) as loader:
        return [batch for _ in range(epochs) for batch in loader]


def same(first, second):
    return len(first) == len(second) and all(
        torch.equal(tensor, other.tensors()[name])
        for one, other in zip(first, second, strict=True)
        for name, tensor in one.tensors().items()
    )


def own_threads():
    return [each for each in threading.enumerate() if each.name.startswith("dali-pipes")]


def test_a_default_batch(scenes, device):
    loader = VideoPairLoader(scenes, batch_size=4, device=device)
    seen = list(loader)
    assert len(seen) == len(loader) == 2 and loader.classes == ["bounce", "orbit"]
    batch = seen[0]
    assert batch.clips.shape == (4, 4, 3, 16, 112, 112) and batch.clips.is_contiguous()
    assert {each.device.type for each in batch.tensors().values()} == {device}
    assert torch.equal(batch["speed_negative"], batch.clips[:, 2])
    assert [loader.classes[n] for n in batch.label] == [
        loader.paths[n].parent.name for n in batch.video
    ]
    assert len(torch.cat([each.video for each in seen]).unique()) == 8
    assert batch.valid.all() and not batch.filler.any()
    assert (batch.noise_weight[:, ::2] == 0).all() and (batch.donor_frame[:, ::2] == -1).all()


@pytest.mark.parametrize("batch_size", [1, 5])
def test_views_are_pyav_s_frames_resized_and_blended(scenes, device, batch_size):
    loader = VideoPairLoader(scenes, batch_size, augment=None, device=device, **SMALL)
    for batch in loader:
        assert reference.worst_view_error(loader, batch) < reference.PYAV_MEAN
        assert (batch.donor_video != batch.video[:, None]).all()
        assert (batch.donor_video[:, 1::2] >= 0).all()


def test_real_clips_are_pyav_s_frames_resized_and_blended(samples, device):
    loader = VideoPairLoader(samples / "videos", 35, frames=4, augment=None, device=device)
    (batch,) = loader
    assert reference.worst_view_error(loader, batch) < reference.PYAV_MEAN


NOISES = [
    *(TileNoise(tiles) for tiles in (1, 5, (4, 1), (1, 4), (2, 3), 2.5, (1.3, 30))),
    *(TileNoise(frame=frame, weight=0.7) for frame in ("first", "middle", "last")),
    TileNoise(colour_distance=0.15),
]


@pytest.mark.parametrize("noise", NOISES, ids=range(len(NOISES)))
def test_every_kind_of_noise(scenes, device, noise):
    views = [View("noisy", noise=noise)]
    loader = VideoPairLoader(scenes, 10, views=views, augment=None, device=device, **SMALL)
    (batch,) = loader
    assert reference.worst_view_error(loader, batch) < reference.PYAV_MEAN
    if noise.frame != "random":
        assert (batch.donor_frame == {"first": 0, "middle": 50, "last": 99}[noise.frame]).all()
        assert (batch.noise_weight == 0.7).all()
    if noise.colour_distance:
        videos = (reference.rgb_frames(path, range(100)).values() for path in loader.paths)
        means = torch.stack([torch.stack([*each]).float().mean((0, 2, 3)) for each in videos])
        apart = means[batch.video.cpu()] - means[batch.donor_video[:, 0].cpu()]
        assert apart.norm(dim=1).min() / 255 > 0.145


def test_bicubic(scenes, device):
    settings = {"size": (150, 200), "frames": 2, "augment": None, "device": device}
    loader = VideoPairLoader(scenes, 2, interpolation="bicubic", **settings)
    cubic, linear = next(iter(loader)), next(iter(VideoPairLoader(scenes, 2, **settings)))
    error = reference.worst_view_error(loader, cubic)
    assert error < min(reference.PYAV_MEAN, reference.worst_view_error(loader, linear))


@pytest.mark.parametrize("dtype", list(reference.ROUNDING))
@pytest.mark.parametrize("layout", ["CTHW", "TCHW", "THWC"])
def test_dtypes_layouts_and_normalisation(scenes, device, dtype, layout):
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
    plain = batches(scenes, 10, mean=0, std=1 / 255, device=device)[0].clips
    found = batches(scenes, 10, mean=mean, std=std, dtype=dtype, layout=layout, device=device)[
        0
    ].clips
    assert found.dtype == dtype
    found = found.permute(0, 1, *(2 + layout.index(axis) for axis in "CTHW"))
    if dtype != torch.uint8:
        found = reference.levels(found, *torch.tensor([mean, std])[..., None, None, None])
    assert (found.cpu() - plain.cpu()).abs().max() < reference.KERNEL + reference.ROUNDING[dtype]


def test_speed_settings_change_no_byte(scenes, device):
    expected = batches(scenes, epochs=2, threads=1, device=device)
    for speed in ({"threads": 4}, {"threads": 3, "prefetch": 1}, {"threads": 4, "memory": 2**20}):
        assert same(batches(scenes, epochs=2, device=device, **speed), expected), speed
    assert not same(expected[:2], expected[2:])
    assert not same(batches(scenes, seed=1, device=device), expected[2:])


def test_donors_far_ahead_stay_within_the_budget(scenes, monkeypatch):
    """Where all must wait for the last video, the frames held are still bounded."""
    views, live, most = [View("a", noise=TileNoise(colour_distance=1.7))], set(), []
    decode = ffmpeg.decode

    def watched(*arguments):
        pictures = decode(*arguments)
        live.add(id(pictures))
        most.append(len(live))
        weakref.finalize(pictures, live.discard, id(pictures))
        return pictures

    settings = {"views": views, "frames": 32, "repeats": 3, "threads": 2}
    expected = batches(scenes, 30, **settings)
    monkeypatch.setattr(ffmpeg, "decode", watched)
    assert same(batches(scenes, 30, memory=2**21, **settings), expected)
    assert max(most) <= 5


def test_kept_batches_and_views_of_them_never_change(scenes, device):
    kept = []
    loader = VideoPairLoader(scenes, 2, repeats=6, device=device, **SMALL)
    for step, batch in enumerate(loader):
        part = [batch.clips, batch["positive"][1], batch.clips.cpu().numpy()[0]][step % 3]
        kept += [(part, torch.as_tensor(part).clone())] * (step % 4 == 0)
    assert all(torch.equal(torch.as_tensor(part), copy) for part, copy in kept)


@pytest.mark.gpu
def test_a_consumer_on_another_busy_stream(scenes):
    expected = [each.clips.sum() for each in batches(scenes, 2, repeats=4, device="cuda")]
    with torch.cuda.stream(torch.cuda.Stream()):
        found = []
        for batch in VideoPairLoader(scenes, 2, repeats=4, device="cuda", **SMALL):
            torch.cuda._sleep(50_000_000)  # the batch is dropped long before it is read
            found.append(batch.clips.sum())
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(found), torch.stack(expected))


@pytest.mark.gpu
def test_both_devices_draw_the_same_batch(scenes):
    on_cpu, on_gpu = (batches(scenes, device=each, decoder="ffmpeg")[0] for each in ("cpu", "cuda"))
    assert torch.equal(on_cpu.frame_index, on_gpu.frame_index.cpu())
    assert (
        reference.levels(on_cpu.clips) - reference.levels(on_gpu.clips)
    ).abs().max() < reference.KERNEL


def test_the_gpu_branch_on_the_host(scenes, monkeypatch):
    expected = batches(scenes, 3, device="cpu")
    calls = pretend_gpu(monkeypatch)
    found = batches(scenes, 3, device="cpu")
    for one, other in zip(found, expected, strict=True):
        assert (
            reference.levels(one.clips) - reference.levels(other.clips)
        ).abs().max() < reference.KERNEL
    assert calls.pinned > len(calls.launches) > 0
    assert calls.waits and threading.main_thread() not in calls.waits
    assert len(calls.recorded) == sum(len(each.tensors()) for each in found)


def test_presets_and_transform(scenes):
    for name, count in (
        ("TWO_VIEWS", 2),
        ("NOISY_POSITIVE", 2),
        ("SPEED_NEGATIVE", 3),
        ("TWO_SPEEDS", 2),
    ):
        batch = batches(scenes, views=getattr(presets, name))[0]
        steps = batch.frame_index.diff()[..., 0]
        assert batch.clips.shape[1] == count
        assert ((steps[:, 0] != steps[:, 1]) == (name == "TWO_SPEEDS")).all()
        assert ((batch.noise_weight[:, 1] > 0) == (not name.startswith("TWO"))).all()
    assert (batches(scenes, **presets.kinetics(8))[0].frame_index.diff() == 8).all()
    evaluated = batches(scenes, 4, epochs=2, **presets.evaluation(2, 3))
    assert [len(each) for each in evaluated[:3]] == [4, 4, 2] and same(evaluated[:3], evaluated[3:])
    doubled = batches(scenes, transform=lambda batch: 2 * batch["anchor"])
    assert torch.equal(doubled[1], 2 * batches(scenes)[1]["anchor"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"batch_size": 0}, "batch_size must be a whole number of 1 or more; got 0"),
        (lambda: {"frames": 2.5}, "frames must be a whole number .*got 2.5"),
        (lambda: {"size": (1, 2, 3)}, r"size must be one value or 2; got \(1, 2, 3\)"),
        (lambda: {"size": 10**6}, "from 1 to 4096; got 1000000"),
        (lambda: {"strides": (2, 2)}, r"two if a view has speed='different'; got \(2, 2\)"),
        (lambda: {"fps": 0}, "fps must be a number above 0; got 0"),
        (lambda: {"window": float("nan")}, "window must be .*got nan"),
        (lambda: {"views": [View("a"), View("a")]}, "different names"),
        (lambda: {"views": [View("a", speed="fast")]}, "'spread' or a stride; got 'fast'"),
        (lambda: {"augment": True}, "an Augment or None; got True"),
        (lambda: {"augment": Augment(area=(0.9, 0.2))}, r"\(low, high\); got \(0.9, 0.2\)"),
        (lambda: {"augment": Augment(hue=36)}, "hue must be a number from 0 to 0.5; got 36"),
        (lambda: {"views": [View("a", noise=TileNoise(0))]}, "tiles must be a number of 1 or more"),
        (lambda: {"views": [View("a", noise=TileNoise(frame=3))]}, "'middle', 'last'; got 3"),
        (lambda: {"mean": 114.75}, "mean must be a number from 0 to 1; got 114.75"),
        (lambda: {"std": 0}, "std must be .*got 0"),
        (lambda: {"dtype": torch.int32}, "torch.uint8; got torch.int32"),
        (lambda: {"interpolation": "area"}, "'bilinear', 'bicubic'; got 'area'"),
        (lambda: {"decoder": "nvdec"}, "'auto', 'dali', 'ffmpeg'; got 'nvdec'"),
        (lambda: {"device": "gpu"}, "'cuda:N'; got 'gpu'"),
        (lambda: {"device": "cuda:99"}, "GPUs that torch sees; got 'cuda:99'"),
        (lambda: {"batch_size": 11}, "10 videos do not fill one batch of 11"),
    ],
)
def test_wrong_settings_fail_at_construction(scenes, make, message):
    with pytest.raises(ValueError, match=message):
        VideoPairLoader(scenes, **{"batch_size": 2} | make())


def test_noise_needs_a_second_video(scenes):
    first, second = sorted(scenes.glob("*/*"))[:2]
    with pytest.raises(DataError, match=first.name):
        VideoPairLoader([first, first], 1)
    loader = VideoPairLoader([first, first, first, second], 4, **SMALL)
    (batch,) = loader
    for video, donor in zip(batch.video, batch.donor_video[:, 1], strict=True):
        assert loader.paths[video] != loader.paths[donor]


def test_a_worker_s_error_names_the_file_and_spares_the_loader(scenes, tmp_path, monkeypatch):
    shutil.copytree(scenes, tmp_path / "videos")
    loader = VideoPairLoader(tmp_path / "videos", 5, shuffle=False, decoder="ffmpeg", **SMALL)
    decode, size = ffmpeg.decode, loader.paths[7].stat().st_size
    with monkeypatch.context() as patch:
        patch.setattr(
            ffmpeg,
            "decode",
            lambda file, *rest: decode(file, *rest) if file.size != size else 1 / 0,
        )
        with pytest.raises(RuntimeError, match=f"{loader.paths[7].name}.*ZeroDivisionError"):
            list(loader)
        loader.close()
    assert len(list(loader)) == 2


def test_break_repeats_the_epoch_and_a_dropped_loader_stops(scenes):
    gc.collect()
    before, loader = len(own_threads()), VideoPairLoader(scenes, 2, threads=3, **SMALL)
    assert len(own_threads()) == before
    first = next(iter(loader))
    assert same([first], list(loader)[:1]) and len(own_threads()) == before + 3
    del loader
    assert len(own_threads()) == before


def test_ctrl_c_ends_the_process_at_once(scenes):
    script = f"""
from dali_pipes import VideoPairLoader
loader = VideoPairLoader({str(scenes)!r}, 2000, repeats=10**4, size=8, threads=2)
print(flush=True)
for batch in loader: pass
"""
    child = subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )  # fmt: skip
    child.stdout.readline()
    time.sleep(1.5)
    child.send_signal(signal.SIGINT)
    errors = child.communicate(timeout=60)[1].decode()
    assert child.returncode and errors.endswith("KeyboardInterrupt\n")
