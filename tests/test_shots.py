"""Cuts and mean colour, from the deep scan."""

import numpy as np
import pytest
from PIL import Image

from dali_pipes import VideoPairLoader
from dali_pipes.benchmarks import cuts as benchmark
from dali_pipes.index import shots
from dali_pipes.index.deep import deep_scan
from dali_pipes.media import Location, MediaFile
from tests.awkward import INTACT, path_of
from tests.awkward.frames import draw_frame
from tests.awkward.reference import indexed


def surveyed(name):
    with MediaFile(Location(str(path_of(name)))) as file:
        return deep_scan(file, indexed(path_of(name)))


def landscape(seed):
    """Shapes of several sizes, eight pixels to one of a thumbnail."""
    random, size = np.random.default_rng(seed), (8 * 400, 8 * shots.HEIGHT)
    layers = [
        Image.fromarray(random.integers(256, size=(rows, rows * 12, 3), dtype=np.uint8))
        for rows in (2, 5, 12)
    ]
    return np.mean([layer.resize(size, Image.Resampling.BICUBIC) for layer in layers], 0)


def filmed(seed, positions):
    wide = landscape(seed)
    views = [wide[:, int(8 * x) :][:, : 8 * shots.WIDTH] for x in positions]
    return [each.reshape(shots.HEIGHT, 8, shots.WIDTH, 8, 3).mean((1, 3)) for each in views]


def cuts_in(frames):
    finder = shots.CutFinder()
    for frame in frames:
        finder.add(np.clip(frame, 0, 255).transpose(2, 0, 1).astype(np.int16))
    return finder.finish()


@pytest.mark.parametrize("seed", range(3))
def test_cuts_are_found_at_their_frames_wherever_they_are(seed):
    lengths = [1, *np.random.default_rng(seed).integers(6, 15, 3), 1]
    pieces = [filmed(10 * seed + i, np.arange(length) * 0.4) for i, length in enumerate(lengths)]
    assert (
        cuts_in([frame for piece in pieces for frame in piece]) == np.cumsum(lengths)[:-1].tolist()
    )


@pytest.mark.parametrize(
    "positions",
    [
        np.arange(20) * 2.5,
        np.r_[np.zeros(8), np.arange(12) * 12],  # a whip pan, which starts at once
        np.r_[np.zeros(10), np.full(10, 3.5)],  # a jolt
        np.arange(30) // 6 * 3,  # each picture is shown six times
    ],
)
def test_a_pan_is_no_cut(positions):
    assert cuts_in(filmed(0, positions)) == []


@pytest.mark.parametrize("gains", [[9], [1.6], [9, 9], [3, 2, 1.4], [0]])
def test_a_flash_is_no_cut(gains):
    frames = filmed(1, np.arange(20) * 0.5)
    for place, gain in enumerate(gains, 8):
        frames[place] = frames[place] * gain
    assert cuts_in(frames) == []


def test_a_fade_is_no_cut():
    assert cuts_in([each * i / 15 for i, each in enumerate(filmed(2, np.zeros(16)))]) == []


@pytest.mark.parametrize(
    "name",
    [
        "h264_open_gop.mp4",
        "cut_edit_list.mp4",
        "cut_open_gop.mp4",
        "xvid_packed_b_frames.avi",
        "mid_gop_mpeg4.avi",
        "mid_gop_hevc.ts",
        "stops_in_mid_picture.ts",
        "size_changes.webm",
        "colour_changes.ts",
        "bt709_in_container.webm",
        "cropped_by_container.mp4",
        "raw_bgr.avi",
        "hevc_radl.mp4",
        "still.png",
    ],
)
def test_one_whole_shot_has_its_mean_colour_and_nothing_else(name):
    entry = surveyed(name)
    drawn = np.mean([draw_frame(each, 64, 48) for each in INTACT[name].numbers], (0, 1, 2))
    assert entry.colour == pytest.approx(drawn, abs=2.5)
    assert not len(entry.cuts) and not len(entry.damaged)


def test_no_single_shot_clip_crosses_a_cut(device):
    name = "hard_cuts.mp4"
    assert surveyed(name).cuts.tolist() == list(INTACT[name].cuts)
    paths = [path_of(name), path_of("five_frames.mp4")]
    settings = {"frames": 6, "size": 16, "repeats": 20, "single_shot": True, "device": device}
    with VideoPairLoader(paths, 40, **settings) as loader:
        (batch,) = loader
    scenes = np.searchsorted(INTACT[name].cuts, batch.frame_index.cpu().numpy(), "right")
    assert (scenes == scenes[..., :1]).all() and len(np.unique(scenes)) >= 3


def test_cuts_between_real_clips(samples, tmp_path):
    clips = benchmark.clips_of(samples / "videos", "held-out")
    small = [each for each in clips if "original" not in str(each)]
    for path, cuts in benchmark.write_joins(small, tmp_path, 2).items():
        assert benchmark.ours(path) == cuts
