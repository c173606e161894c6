"""Epochs, and going on from a saved state."""

import io
import json
import signal
from itertools import islice

import numpy as np
import pytest
import torch

from dali_pipes import Augment, DataError, presets
from tests.cluster import checksum, real, run_python, tiny_loader, write_clips

COUNT = 23

# Written by the first release. It must load, and mean the same, in every later one.
VERSION_1 = """
{"version": 1, "epoch": 3, "position": 8, "ending": false, "grouped_by": 0,
"usable": "632d419b42ca8862", "settings": {"the number of files": 23,
"the checksum of the files' names": "733ca4e93758b912", "frames": 2, "size": [8, 8],
"strides": [2, 4], "fps": null, "window": 10.0, "views": {"0: anchor": {"speed": "anchor",
"noise": null, "start": null, "crop": null}, "1: positive": {"speed": "anchor",
"noise": {"tiles": [3.0, 3.0], "weight": [0.1, 0.5], "frame": "random",
"colour_distance": null}, "start": null, "crop": null}}, "augment": {"area": [0.3, 1.0],
"aspect": [0.75, 1.3333333333333333], "zoom": null, "flip": 0.5, "jitter": 0.8,
"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1, "grey": 0.2, "blur": 0.5,
"sigma": [0.1, 2.0]}, "interpolation": "bilinear", "single_shot": false, "seed": 7,
"shuffle": true, "repeats": 1, "weights": null, "sampler": null, "group_by": null}}
"""


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"), COUNT)


@pytest.fixture(scope="module")
def unbroken(clips):
    """The checksums of three epochs of 11 batches."""
    loader = tiny_loader(clips)
    return [list(map(checksum, loader)) for _ in range(3)]


def state_after(loader, batches):
    seen = list(islice(loader, batches))
    return json.loads(json.dumps(loader.state_dict())), seen


def resumed(source, state, *arguments, **settings):
    loader = tiny_loader(source, *arguments, **settings)
    loader.load_state_dict(state)
    return loader


def test_a_killed_run_goes_on_byte_for_byte(clips, unbroken, tmp_path):
    result = run_python("-m", "tests.cluster.killed", clips, tmp_path / "state.json")
    assert result.returncode == -signal.SIGKILL, result.stderr
    loader = resumed(clips, json.loads((tmp_path / "state.json").read_text()), threads=3)
    assert (loader.epoch, len(loader)) == (1, 11)
    assert list(map(checksum, loader)) == unbroken[1][4:]
    assert list(map(checksum, loader)) == unbroken[2]


def test_a_version_1_state_still_loads(clips):
    loader = resumed(clips, json.loads(VERSION_1), 4, seed=7, views=presets.NOISY_POSITIVE)
    assert loader.epoch == 3
    batches = list(loader)
    assert real(batches) == [9, 17, 15, 6, 21, 1, 0, 22, 12, 2, 11, 16]
    assert batches[0].frame_index[0].tolist() == [[7, 9], [2, 4]]


def test_the_state_is_small_plain_and_the_callers_own(clips):
    loader = tiny_loader(clips)
    state, file = loader.state_dict(), io.BytesIO()
    assert json.loads(json.dumps(state)) == state and len(json.dumps(state)) < 2000
    torch.save(state, file)
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    state["settings"]["views"].clear()
    assert loader.state_dict()["settings"]["views"]


def test_loading_decodes_nothing_that_was_skipped(clips):
    state, _ = state_after(tiny_loader(clips), 9)
    loader = resumed(clips, state, prefetch=1)
    assert loader.stats().files_by_decoder == {}
    assert len(list(loader)) == 2
    assert 4 <= loader.stats().files_by_decoder["ffmpeg"] <= 6  # with the next epoch's first


def test_any_chain_of_batch_and_world_sizes_sees_each_video_once(clips):
    chance = np.random.default_rng(0)
    for seed in range(4):
        settings = {"seed": seed, "drop_last": False, "repeats": 1 + seed % 2, "prefetch": 1}
        state, seen = tiny_loader(clips, **settings).state_dict(), []
        while not state["epoch"]:
            batch, world, steps = chance.integers(1, [5, 4, 3]).tolist()
            states = []
            for rank in range(world):
                loader = resumed(clips, state, batch, rank=rank, world_size=world, **settings)
                following, batches = state_after(loader, steps)
                states.append(following)
                seen += real(batches)
            state = states[0]
            assert all(each == state for each in states)
        assert sorted(seen) == sorted(list(range(COUNT)) * settings["repeats"])


def test_less_than_a_batch_left_ends_the_epoch(clips):
    loader = resumed(clips, state_after(tiny_loader(clips), 10)[0], 8)
    assert list(loader) == []
    assert (loader.epoch, len(list(loader))) == (1, 2)


@pytest.mark.filterwarnings("ignore:.*cannot be used")
@pytest.mark.parametrize("index_is_new", [False, True])
def test_files_damaged_since_do_not_shift_the_rest(tmp_path, index_is_new):
    folder = write_clips(tmp_path / "clips", 14)
    first = tiny_loader(folder, drop_last=False)
    whole = [first.paths[video] for video in real(first)]
    first.set_epoch(0)
    state, _ = state_after(first, 3)
    first.close()
    for path in (whole[1], whole[6], whole[9]):
        path.write_bytes(b"damaged")
    second = resumed(
        folder, state, drop_last=False, index=tmp_path / "new" if index_is_new else None
    )
    assert [second.paths[video] for video in real(second)] == whole[7:9] + whole[10:]


def test_passes_after_break_and_set_epoch(clips, unbroken):
    loader = tiny_loader(clips)
    iter(loader)
    assert checksum(next(iter(loader))) == checksum(next(iter(loader))) == unbroken[0][0]
    assert list(map(checksum, islice(loader, 11))) == unbroken[0]  # never exhausted
    assert checksum(next(iter(loader))) == unbroken[1][0]
    batches = iter(loader)
    loader.sampler.set_epoch(2)
    assert list(map(checksum, batches)) == unbroken[2]
    loader.set_epoch(2)
    assert list(map(checksum, loader)) == unbroken[2]
    assert len({each for epoch in unbroken for each in epoch}) == 33


def test_a_peek_or_a_whole_pass_inside_a_loop_does_not_disturb_it(clips, unbroken):
    loader, seen = tiny_loader(clips), []
    first = real(islice(loader, 1))
    for step, batch in enumerate(loader):
        seen.append(checksum(batch))
        if step in (2, 4):
            assert real(list(islice(loader, 1 if step == 2 else 99))[:1]) == first
        if step == 6:
            state = loader.state_dict()
    assert (seen, loader.epoch) == (unbroken[0], 1)
    assert list(map(checksum, resumed(clips, state))) == unbroken[0][7:]


def test_a_state_loaded_during_a_pass_is_for_the_next(clips, unbroken):
    loader = tiny_loader(clips)
    state, _ = state_after(loader, 8)
    for _ in loader:
        loader.load_state_dict(state)
    assert list(map(checksum, loader)) == unbroken[0][8:]


def test_a_checkpoint_at_any_step_of_the_usual_loop_loses_and_repeats_nothing(clips, unbroken):
    loader, checkpoints = tiny_loader(clips), []
    for epoch in range(2):
        checkpoints += [(epoch, loader.state_dict()) for _ in loader]
    for done in (1, 10, 11, 12, 22):
        saved_epoch, state = checkpoints[done - 1]
        loader, seen = resumed(clips, state), []
        for epoch in range(saved_epoch, 2):
            loader.set_epoch(epoch)
            assert epoch > saved_epoch or loader.state_dict() == state
            seen += map(checksum, loader)
        assert seen == (unbroken[0] + unbroken[1])[done:]
    assert list(map(checksum, resumed(clips, checkpoints[10][1]))) == unbroken[1]


def test_closing_ends_a_pass_but_not_the_loader(clips, unbroken):
    with tiny_loader(clips) as loader:
        batches = iter(loader)
        next(batches)
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    assert list(map(checksum, loader)) == unbroken[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": 1}, "seed is 1 here but 0 in the state"),
        ({"frames": 3}, "frames is 3 here but 2"),
        ({"augment": Augment(flip=0)}, "augment: flip is 0.0 here but 0.5"),
        ({"views": presets.SPEED_NEGATIVE}, "noisy_speed_negative is set only in the state"),
        ({"group_by": "length"}, "group_by is 'length' here but None"),
        ({"weights": "balanced"}, "weights is 'balanced' here but None"),
        ({"sampler": range(8)}, "sampler is 'range of 8' here"),
        ({"repeats": 2}, "repeats is 2"),
    ],
)
def test_a_state_from_another_recipe_is_refused(clips, settings, message):
    with pytest.raises(DataError, match=message):
        resumed(clips, tiny_loader(clips).state_dict(), **settings)


def test_a_state_from_other_files_is_refused_but_a_moved_folder_is_not(tmp_path):
    folder = write_clips(tmp_path / "here", 6)
    state, _ = state_after(tiny_loader(folder), 1)
    folder = folder.rename(tmp_path / "there")
    assert len(list(resumed(folder, state))) == 2
    (folder / "a/000.mp4").rename(folder / "a/other.mp4")
    with pytest.raises(DataError, match="checksum of the files' names"):
        resumed(folder, state)
    (folder / "a/other.mp4").unlink()
    with pytest.raises(DataError, match="number of files is 5 here but 6"):
        resumed(folder, state)


def test_what_is_no_state_is_refused_and_moves_nothing(clips):
    loader = tiny_loader(clips)
    state, _ = state_after(loader, 2)
    for wrong, message in [
        (None, "not the state"),
        ({"model": 1}, "not the state"),
        (state | {"settings": 3}, "not the state"),
        ({"version": 2}, "version 2; this release reads 1"),
        (state | {"position": -1}, "position must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(wrong)
    assert loader.state_dict() == state


def test_stats_count_what_was_handed_over(clips):
    loader = tiny_loader(clips, 4, drop_last=False)
    assert "none yet" in str(loader.stats())
    list(loader)
    stats = loader.stats()
    assert (stats.batches, stats.videos, stats.threads) == (6, COUNT, 1)
    assert stats.files_by_decoder["ffmpeg"] >= COUNT
    assert 0 < stats.waited_seconds <= stats.elapsed_seconds
    assert all(stats.stage_seconds[stage] > 0 for stage in ("plan", "read", "decode", "render"))
