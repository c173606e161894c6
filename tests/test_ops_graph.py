"""`ops.dali_views` in real DALI pipelines, against plain torch."""

import gc
import weakref

import numpy as np
import pytest
import torch
from nvidia.dali import fn, pipeline_def, types
from torch.nn.functional import interpolate

from dali_pipes import Augment, TileNoise, View, ops, presets
from dali_pipes.kernels import cuda
from dali_pipes.ops import graph
from dali_pipes.synthetic import scene, write_video
from tests import cuda_host
from tests.test_ops import plain_noise

PLAIN = {"frames": 4, "size": (24, 32), "augment": None, "mean": 0, "std": 1 / 255}


def build(source, device="cpu", batch_size=4, pipeline_seed=1, threads=2, **settings):
    """A pipeline that gives the frames, then every field of the views."""

    @pipeline_def(batch_size=batch_size, num_threads=threads, seed=pipeline_seed)
    def define():
        videos = source()
        return videos, *ops.dali_views(videos, **PLAIN | settings)

    return define(device_id=None if device == "cpu" else 0)


def feeding(batches, device="cpu"):
    where = "cpu" if device == "cpu" else "gpu"
    return lambda: fn.external_source(batches, cycle=True, device=where)


def run(pipeline):
    """The frames as a list, and the views as batches of tensors."""
    outputs = [[torch.from_numpy(np.array(s)) for s in each.as_cpu()] for each in pipeline.run()]
    return outputs[0], ops.GraphViews(*map(torch.stack, outputs[1:]))


def random_videos(*shapes):
    random = np.random.default_rng(0)
    return [random.integers(256, size=shape, dtype=np.uint8) for shape in shapes]


MIXED = random_videos((20, 40, 52, 3), (14, 17, 33, 3), (31, 64, 24, 1), (2, 30, 30, 3))


def check_pixels(videos, views):
    size = PLAIN["size"]
    for row, view in np.ndindex(views.valid.shape):
        frames = videos[row][views.frame_index[row, view]].permute(3, 0, 1, 2).double()
        expected = interpolate(frames, size, mode="bilinear", antialias=True)
        if (donor := views.donor_video[row, view]) >= 0:
            frame = videos[donor][views.donor_frame[row, view]].permute(2, 0, 1)
            weight = views.noise_weight[row, view]
            expected = (1 - weight) * expected + weight * plain_noise(frame, size, 3)[:, None]
        found = views.clips[row, view].double()
        torch.testing.assert_close(found, expected.expand_as(found), atol=1e-3, rtol=0)


def test_after_dalis_own_decoder(device, tmp_path):
    codec = {"codec": "libvpx-vp9", "deadline": "realtime", "cpu-used": 8}
    files = [str(tmp_path / f"{seed}.mp4") for seed in range(3)]
    for seed, path in enumerate(files):
        write_video(path, scene(seed, 14 + seed, (160, 160 + 16 * seed)), **codec)

    def decode():
        encoded, _ = fn.readers.file(files=files)
        return fn.decoders.video(encoded, device="cpu" if device == "cpu" else "mixed")

    pipeline = build(decode, device, batch_size=3)
    for _ in range(2):
        videos, views = run(pipeline)
        assert [len(each) for each in videos] == [14, 15, 16]
        check_pixels(videos, views)
        steps = views.frame_index.diff()
        anchor, positive, negative, noisy_negative = steps[..., 0].T
        assert (steps == steps[..., :1]).all() and views.valid.all()
        assert torch.equal(anchor, positive) and torch.equal(negative, noisy_negative)
        assert (anchor * negative == 8).all()
        assert (views.donor_video[:, ::2] == -1).all() and not views.noise_weight[:, ::2].any()
        assert (views.donor_video[:, 1::2] != torch.arange(3)[:, None]).all()
        assert ((views.noise_weight[:, 1::2] - 0.3).abs() <= 0.2).all()


def test_mixed_sizes_grey_and_short_samples(device):
    videos, views = run(build(feeding([MIXED], device), device))
    check_pixels(videos, views)
    assert views.valid.tolist() == [[True] * 4] * 3 + [[True, True, False, False]]
    assert views.frame_index[3].tolist() == [[0, 1, 1, 1]] * 4


def test_the_cuda_kernel_takes_the_same_launches(monkeypatch):
    kernel, empty = cuda_host.build(cuda.SOURCE, "render"), torch.empty
    monkeypatch.setattr(cuda, "run_kernel", lambda _, *arguments: kernel(*arguments[:3]))
    monkeypatch.setattr(cuda, "_kernel", lambda: None)
    monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k))
    monkeypatch.setattr(graph._Operator, "_run", lambda _, *arguments: cuda.render(*arguments))
    check_pixels(*run(build(feeding([MIXED]))))


def test_a_last_batch_of_one_has_no_noise(device):
    pipeline = build(feeding([MIXED, MIXED[:1]], device), device)
    run(pipeline)
    videos, views = run(pipeline)
    check_pixels(videos, views)
    assert views.valid.tolist() == [[True, False, True, False]]
    assert views.donor_video.tolist() == [[-1] * 4] and not views.noise_weight.any()


def test_donors_by_colour_and_frame(device):
    videos = [np.full((9, 8, 8, 3), level, np.uint8) for level in (10, 20, 240, 30)]
    noise = TileNoise(weight=0.5, frame="last", colour_distance=1)
    _, views = run(build(feeding([videos], device), device, views=[View("a", noise=noise)]))
    assert views.donor_video[[0, 1, 3], 0].tolist() == [2, 2, 2]
    assert (views.donor_frame == 8).all()
    torch.testing.assert_close(views.clips[0], torch.full_like(views.clips[0], 125))


@pytest.mark.parametrize(("dtype", "atol"), [(types.FLOAT16, 2e-3), (torch.uint8, 0.501)])
def test_augmentation_layout_and_dtype(device, dtype, atol):
    source, views = feeding([MIXED], device), presets.TWO_VIEWS
    _, plain = run(build(source, device, views=views))
    settings = {"dtype": dtype, "layout": "THWC", "mean": 0.45, "std": 0.225}
    pipeline = build(source, device, views=views, augment=Augment.only(flip=1), **settings)
    expected = plain.clips.flip(-1).movedim(2, -1)
    expected = expected if dtype == torch.uint8 else (expected / 255 - 0.45) / 0.225
    torch.testing.assert_close(run(pipeline)[1].clips.float(), expected, atol=atol, rtol=0)
    assert pipeline.run()[1].layout() == "VFHWC"


def test_what_the_seed_fixes():
    def two_batches(**settings):
        pipeline = build(feeding([MIXED]), augment=Augment(), **settings)
        return torch.stack([run(pipeline)[1].clips for _ in range(2)])

    first = two_batches()
    assert not torch.equal(first[0], first[1])
    assert torch.equal(first, two_batches(threads=1))
    assert not torch.equal(first, two_batches(pipeline_seed=2))
    assert torch.equal(two_batches(seed=5), two_batches(seed=5, pipeline_seed=2))
    assert not torch.equal(two_batches(pipeline_seed=None), two_batches(pipeline_seed=None))

    @pipeline_def(batch_size=4, num_threads=1, device_id=None, seed=1)
    def twice():
        videos = feeding([MIXED])()
        return tuple(ops.dali_views(videos, **PLAIN).noise_weight for _ in range(2))

    assert not np.array_equal(*(each.as_array() for each in twice().run()))


def test_a_dropped_pipeline_is_freed():
    pipeline = build(feeding([MIXED]))
    run(pipeline)
    alive = weakref.ref(pipeline)
    del pipeline
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"batch_size": 1}, "batch_size must be 2 or more, so that noise has a donor; got 1"),
        ({"dtype": torch.bfloat16}, "torch.float16, torch.uint8; got torch.bfloat16"),
        ({"strides": 2}, "two if a view has speed='different'; got 2"),
        ({"seed": -1}, "seed must be a whole number of 0 or more; got -1"),
        ({"source": lambda: MIXED[0]}, "a DataNode .*; got <class 'numpy.ndarray'>"),
    ],
)
def test_wrong_settings_fail_as_the_graph_is_defined(wrong, message):
    with pytest.raises(ValueError, match=message):
        build(**{"source": feeding([MIXED])} | wrong)


@pytest.mark.parametrize("wrong", [np.float32, lambda video: video.transpose(0, 3, 1, 2).copy()])
def test_wrong_frames_are_named(wrong):
    pipeline = build(feeding([[wrong(video) for video in MIXED]]))
    with pytest.raises(Exception, match=r"sample 0 must be uint8 of shape \(frames, height, "):
        pipeline.run()
