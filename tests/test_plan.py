"""Properties of the plan, for any length, strides and sizes."""

from dataclasses import replace

import numpy as np
import pytest

from dali_pipes import QUADRUPLE, Augment, TileNoise, View, presets
from dali_pipes.index.entry import Entry
from dali_pipes.plan import make_plan
from dali_pipes.plan.random import Dice, permutation
from dali_pipes.recipe import Recipe
from tests.pictures import stream_of

DEFAULTS = {
    "frames": 16,
    "size": 112,
    "strides": (2, 4),
    "fps": None,
    "window": 10,
    "views": QUADRUPLE,
    "augment": Augment(),
    "interpolation": "bilinear",
    "single_shot": False,
}


def video(frames, rate=25.0, size=(240, 320), **more):
    blank = Entry(stream_of(*size), None, np.zeros(frames), None, rate, np.zeros(0), "direct", "")
    return replace(blank, **more)


def plan(entries, seed=0, spans=None, videos=None, **settings):
    rows = np.arange(len(entries))
    recipe = Recipe.checked(**DEFAULTS | settings)
    return make_plan(recipe, Dice(rows, seed), rows if videos is None else videos, entries, spans)


def strides_of(made):
    return made.frame_index[..., 1] - made.frame_index[..., 0]


@pytest.mark.parametrize("seed", range(60))
def test_any_length_strides_and_size(seed):
    random = np.random.default_rng(seed)
    frames, strides = int(random.integers(2, 33)), random.choice(12, 3, replace=False) + 1
    lengths = np.exp(random.uniform(0, 7.5, 40)).astype(int)
    sizes = np.exp(random.uniform(0, 8, (40, 2))).astype(int)
    entries = [video(n, size=size) for n, size in zip(lengths, sizes.tolist(), strict=True)]
    augment = Augment(zoom=(1, 2)) if seed % 2 else Augment()
    size = tuple(random.integers(1, 300, 2))
    made = plan(entries, seed, frames=frames, strides=strides.tolist(), size=size, augment=augment)

    found, steps = made.frame_index, strides_of(made)
    assert (found >= 0).all() and (found < lengths[:, None, None]).all()
    for row, length in enumerate(lengths):
        if length < frames:  # the last frame is held, in every view alike
            assert (found[row] == np.minimum(np.arange(frames), length - 1)).all()
        else:
            assert (np.diff(found[row]) == steps[row][:, None]).all() and steps[row].min() > 0
        if length > strides.max() * (frames - 1):
            assert set(steps[row]) <= set(strides)
    assert (steps[:, 0] == steps[:, 1]).all() and (steps[:, 2] == steps[:, 3]).all()
    assert made.valid[:, :2].all()
    assert (made.valid[:, 2] == (steps[:, 2] != steps[:, 0])).all()
    assert (made.valid[:, 2] == (lengths > 2 * (frames - 1))).all()

    box, limits = made.looks["box"], made.looks["limits"]
    assert (limits[..., 0] >= 0).all() and (limits[..., 1] <= sizes[:, None]).all()
    assert (np.diff(limits) > 0).all() and (np.diff(box) != 0).all()
    assert (box > limits[..., :1] - 1e-6).all() and (box < limits[..., 1:] + 1e-6).all()

    donors = made.donors
    assert (donors.row[:, [1, 3]] != np.arange(40)[:, None]).all() and (
        donors.row[:, ::2] == -1
    ).all()
    for row, frame in zip(donors.row[:, 1], donors.frame[:, 1], strict=True):
        assert frame in found[row]  # so that nothing more is decoded


@pytest.mark.parametrize(
    ("length", "expected"), [(61, {2, 4}), (60, {1, 2}), (31, {1, 2}), (30, {1})]
)
def test_strides_shrink_together(length, expected):
    assert set(strides_of(plan([video(length)] * 20)).ravel()) == expected


def test_speeds_and_starts_are_drawn_evenly_and_apart():
    made = plan([video(100)] * 6000)
    steps, starts = strides_of(made), made.frame_index[..., 0]
    assert (steps[:, 0] == 2).mean() == pytest.approx(0.5, abs=0.03)
    for stride in (2, 4):
        counts = np.bincount(starts[steps == stride])
        assert len(counts) == 100 - 15 * stride
        assert np.abs(counts / counts.mean() - 1).max() < 0.3
    assert abs(np.corrcoef(starts[steps[:, 0] == 2, :2].T)[0, 1]) < 0.06
    weights = made.donors.weight[:, [1, 3]]
    assert 0.1 <= weights.min() < 0.101 and 0.499 < weights.max() <= 0.5
    assert abs(np.corrcoef(weights.T)[0, 1]) < 0.05


def test_the_window_holds_all_views():
    def extents(**settings):
        found = plan([video(100_000, rate=30.0)] * 300, **settings).frame_index
        assert found.max() > 90_000
        return np.ptp(found, (1, 2)) + 1

    assert 280 < extents().max() <= 300
    assert (extents(window=0.1) == 61).all()
    assert np.median(extents(window=None)) > 30_000


def test_fixed_strides():
    views = [View("a", speed=3), View("b"), View("c", speed="different"), View("d", speed=7)]
    steps = strides_of(plan([video(500)] * 50, views=views, strides=(1, 3, 5)))
    assert {tuple(row) for row in steps.tolist()} == {(3, 3, 1, 7), (3, 3, 5, 7)}


@pytest.mark.parametrize("length", [1, 5, 16, 50, 333])
def test_spread_takes_one_frame_from_each_part(length):
    found = plan([video(length)] * 300, **presets.something_something()).frame_index[:, 0]
    edges = np.arange(17) * length // 16
    assert (found.min(0) == edges[:-1]).all()
    assert (found.max(0) == np.maximum(edges[1:] - 1, edges[:-1])).all()


def test_evaluation_is_even_and_not_random():
    settings = {name: presets.evaluation(5, 3)[name] for name in ("views", "augment")}
    first, second = (plan([video(461)], seed, **settings) for seed in (0, 1))
    assert first.frame_index[0, :, 0].tolist() == np.repeat([0, 100, 200, 300, 400], 3).tolist()
    assert first.frame_index.max() == 460
    assert (first.looks == second.looks).all() and (first.frame_index == second.frame_index).all()


def test_fps_makes_all_rates_play_alike():
    times = np.cumsum([0, *[0.04] * 100, *[0.1] * 40, *[0.02] * 199])
    entries = [
        video(180, 15.0),
        video(360, 29.97),
        video(720, 60.0),
        video(340, 340 / 12, times=times),
    ]
    made = plan(entries * 30, fps=15)
    for entry, views in zip(entries * 30, made.frame_index, strict=True):
        begins = np.array([entry.time_of(frame) for frame in range(entry.frame_count + 1)])
        paces = []
        for frames in views:  # some clock that steps by 2 or 4 fifteenths meets each frame on show
            for stride in (2, 4):
                ticks = np.arange(16) * stride / 15
                if (begins[frames] - ticks).max() <= (begins[frames + 1] - ticks).min() + 1e-9:
                    paces.append(stride)
        assert paces in ([2, 2, 4, 4], [4, 4, 2, 2])


def test_spans_limit_clips_and_donor_frames():
    views = [View("a"), View("b", noise=TileNoise(frame="last"))]
    made = plan([video(1000)] * 300, spans=np.array([[4.0, 8.0]] * 300), views=views)
    assert (made.frame_index.min(), made.frame_index.max()) == (100, 199)
    assert (made.donors.frame[:, 1] == 199).all()
    between = plan([video(9)] * 2, spans=np.array([[0.09, 0.1], [0.3, np.inf]]))
    assert [set(each.ravel()) for each in between.frame_index] == [{2}, {8}]


def test_single_shots():
    found = plan(
        [video(400, cuts=np.array([20, 120, 150, 350]))] * 600, single_shot=True
    ).frame_index
    shots = np.searchsorted([20, 120, 150, 350], found, "right")
    assert (np.ptp(shots, (1, 2)) == 0).all() and set(shots.ravel()) == {1, 3}
    assert (shots == 3).mean() == pytest.approx(2 / 3, abs=0.06)
    short = plan([video(70, cuts=np.array([10, 50]))] * 20, single_shot=True)
    assert short.frame_index.min() >= 10 and short.frame_index.max() < 50
    assert set(strides_of(short).ravel()) == {1, 2}


@pytest.mark.parametrize("frame", ["random", "first", "middle", "last"])
def test_known_damage_is_avoided(frame):
    entry = video(300, damaged=np.array([0, 10, 100, 200, 290, 300]))
    made = plan([entry] * 100, single_shot=True, views=[View("a", noise=TileNoise(frame=frame))])
    used = np.r_[made.frame_index.ravel(), made.donors.frame.ravel()]
    assert (np.searchsorted(entry.damaged, used, "right") % 2 == 0).all()


@pytest.mark.parametrize("distance", [0.3, 0.9, 1.7])
def test_donors_by_colour(distance):
    colours = np.random.default_rng(0).uniform(0, 255, (40, 3))
    views = [View("a", noise=TileNoise(colour_distance=distance))]
    rows = plan([video(99, colour=tuple(each)) for each in colours], views=views).donors.row[:, 0]
    apart = np.linalg.norm(colours[:, None] - colours, axis=-1) / 255
    for own, row in zip(apart, rows, strict=True):
        assert own[row] > distance if own.max() > distance else row == own.argmax()


def test_a_repeated_video_is_not_its_own_donor():
    videos = np.array([5] * 12 + [7, 5])
    assert (videos[plan([video(99)] * 14, videos=videos).donors.row[:, 1]] != videos).all()


def test_saved_positions_keep_their_meaning():
    """A change to these values changes every saved loader state's batches."""
    assert permutation(8, "order", 0, 0).tolist() == [0, 4, 6, 2, 1, 3, 5, 7]
    assert Dice(np.arange(3), 0, 0, 0).below("start", 1000).tolist() == [40, 388, 975]
