"""Views of signals, against tones and ramps whose values are known at any time."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from dali_pipes import DataError, TileNoise, View, presets
from dali_pipes.signals import SignalPairLoader
from tests.test_ops import plain_noise

SMALL = {"frames": 4, "size": 30}


def ramps(*lengths):
    """Two channels that tell their signal and sample. A low-pass filter leaves a ramp as it is."""
    return [np.array([[1], [-2]]) * np.arange(n) + 1000.0 * i for i, n in enumerate(lengths)]


def tone(cycles_per_sample, stride):
    """A view of the middle of a sine wave, and the wave at the view's own samples."""
    wave = np.sin(2 * np.pi * cycles_per_sample * np.arange(6000) + 1)
    views = [View("clip", speed=stride, start=0.5)]
    (batch,) = SignalPairLoader([wave], 1, frames=2, size=200, views=views)
    return batch.clips.flatten().numpy(), wave[batch.frame_index[0, 0, 0] :: stride][:400]


@pytest.mark.parametrize("stride", [2, 3, 4, 7])
def test_what_would_alias_is_removed_and_the_rest_is_kept(stride):
    nyquist = 0.5 / stride
    for frequency in np.linspace(nyquist, 0.5, 23):
        assert np.abs(tone(frequency, stride)[0]).max() < 1e-4
    for frequency in np.linspace(0, 0.8 * nyquist, 9):
        np.testing.assert_allclose(*tone(frequency, stride), atol=2e-4)


@pytest.mark.parametrize("seed", range(25))
def test_views_follow_the_method_at_any_length(seed):
    random = np.random.default_rng(seed)
    frames, size = random.integers([1, 2], [5, 30]).tolist()
    strides = (1 + random.permutation(5)[:2]).tolist()
    signals = ramps(*random.integers(2, 7 * frames * size, 5))
    settings = {"frames": frames, "size": size, "strides": strides, "dtype": torch.float64}
    loader = SignalPairLoader(signals, 2, seed=seed, drop_last=False, **settings)
    batches = list(loader)
    assert sorted(torch.cat([each.video for each in batches]).tolist()) == list(range(5))

    for batch in batches:
        for row, number in enumerate(batch.video):
            signal, speeds = torch.from_numpy(signals[number]), []
            last = signal.shape[1] - 1
            for view, clip in enumerate(batch.clips[row]):
                donor, weight = batch.donor_video[row, view], batch.noise_weight[row, view].double()
                assert (donor not in (-1, number) and weight > 0) if view % 2 else weight == 0
                if view % 2:
                    source = signals[donor]
                    places = batch.donor_frame[row, view].item() + np.arange(size)
                    frame = torch.from_numpy(source[:, places.clip(max=source.shape[1] - 1)])
                    noise = plain_noise(frame[:, None], (1, size), 3)[:, 0]
                    clip = (clip - weight * noise.tile(frames)) / (1 - weight)
                speeds.append(round((clip[0, 1] - clip[0, 0]).item()))
                ticks = batch.frame_index[row, view, 0] + speeds[-1] * torch.arange(frames * size)
                assert ticks[-1] <= last or speeds[-1] == 1
                ticks = ticks.clamp(max=last)
                torch.testing.assert_close(clip, signal[:, ticks], atol=1e-3, rtol=0)
                assert torch.equal(batch.frame_index[row, view], ticks[::size])
            assert speeds[0] == speeds[1] and speeds[2] == speeds[3]
            assert batch.valid[row].tolist() == [True, True] + [speeds[0] != speeds[2]] * 2
            if last >= max(strides) * frames * size:
                assert set(speeds) == set(strides)


def test_every_form_of_a_signal_gives_the_same_views(tmp_path):
    pcm = np.random.default_rng(0).integers(-(2**15), 2**15, (3, 900), dtype=np.int16)
    np.save(tmp_path / "pcm.npy", pcm)
    forms = [pcm, list(pcm[:, None].astype(">f8")), torch.from_numpy(pcm), pcm.tolist()]
    forms.append(np.load(tmp_path / "pcm.npy", mmap_mode="r"))
    first, *others = (next(iter(SignalPairLoader(each, 3, **SMALL))) for each in forms)
    assert first.clips.shape == (3, 4, 1, 120) and first.clips.dtype == torch.float32
    assert all(torch.equal(first.clips, each.clips) for each in others)


def test_donors_by_level_and_frame():
    signals = [np.full(95, level) for level in (20.0, 21.0, 80.0, 22.0)]
    views = [View("a", noise=TileNoise(weight=0.5, frame="last", colour_distance=0.5))]
    (batch,) = SignalPairLoader(
        signals, 4, views=views, shuffle=False, labels=[5, 6, 7, 8], **SMALL
    )
    assert batch.donor_video[[0, 1, 3], 0].tolist() == [2, 2, 2]
    assert (batch.donor_frame == 60).all() and batch.label.tolist() == [5, 6, 7, 8]
    torch.testing.assert_close(batch["a"][0], torch.full((1, 120), 50.0))


def test_a_window_holds_all_views():
    for batch in SignalPairLoader(ramps(50_000, 50_000), 2, window=600, repeats=8, **SMALL):
        places = batch.frame_index.flatten(1)
        assert (places.amax(1) - places.amin(1) < 600).all()


def test_epochs_ranks_and_resuming():
    def make(**settings):
        return SignalPairLoader(ramps(*[700] * 8), 2, **SMALL | settings)

    def clips(batches):
        return torch.cat([each.clips for each in batches])

    loader = make()
    first, second = clips(loader), clips(loader)
    assert len(loader) == 4 and not torch.equal(first, second)
    assert not torch.equal(first, clips(make(seed=1)))
    loader.set_epoch(1)
    next(iter(loader))
    resumed = make()
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert torch.equal(clips(resumed), second[2:]) and torch.equal(clips(loader), second)
    with pytest.raises(DataError, match="another loader"):
        make(frames=2, size=60).load_state_dict(loader.state_dict())
    shares = [batch.video for rank in (0, 1) for batch in make(rank=rank, world_size=2)]
    assert sorted(torch.cat(shares).tolist()) == list(range(8))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (np.zeros((900, 2)), "signal 1 has 900 channels of 2 samples; .* transpose it"),
        (np.zeros(900), "signal 1 has 1 channels, and signal 0 has 2"),
        (np.zeros((2, 0)), r"signal 1 is float64 of shape \(2, 0\)"),
        ("a.wav", r"signal 1 is <U5 of shape \(\)"),
        (
            np.where(np.arange(200) == 150, np.nan, 0).reshape(2, 100),
            "nan at sample 50 of channel 1",
        ),
    ],
)
def test_bad_signals_are_named(wrong, message):
    with pytest.raises(DataError, match=message):
        list(SignalPairLoader([np.zeros((2, 900)), wrong], 2, **SMALL))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"size": 0}, "size must be a whole number of 1 or more; got 0"),
        ({"window": 0.5}, "window must be a whole number of 1 or more; got 0.5"),
        ({"strides": 2}, "two if a view has speed='different'; got 2"),
        ({"dtype": torch.uint8}, "torch.float32, torch.float64; got torch.uint8"),
        ({"views": presets.something_something()["views"]}, "evenly spaced.*'spread'"),
        ({"labels": [1]}, r"each of 2 signals; got 'int64 of shape \(1,\)'"),
        ({"batch_size": 3}, "at most 2, unless drop_last=False; got 3"),
        ({"signals": ramps(900), "batch_size": 1}, "2 if a view has noise; got 1"),
    ],
)
def test_wrong_settings(wrong, message):
    with pytest.raises(ValueError, match=message):
        SignalPairLoader(**{"signals": ramps(900, 900), "batch_size": 2} | wrong)


@pytest.mark.parametrize(
    ("name", "printed"), [("signals", "Hz at stride"), ("dali_graph", "(4, 4, 3, 8, 112, 112)")]
)
def test_the_examples_run(name, printed, capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
