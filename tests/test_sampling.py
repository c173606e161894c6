"""Which videos make an epoch, and which share a batch."""

import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from dali_pipes import DataError
from dali_pipes.plan import order
from tests.cluster import checksum, real, tiny_loader, write_clip, write_clips

COUNT = 23
SIZES, FRAME_RATES, SECONDS = [(16, 16), (16, 32), (32, 16)], [10, 20, 30], [1, 2, 4]
COLOURS = [(200, 20, 20), (20, 200, 20), (20, 20, 200)]
# Each trait splits the 24 varied videos into three groups of 8, each in its own way.
KINDS = {
    trait: np.random.default_rng(seed).permutation(24) % 3
    for seed, trait in enumerate(["resolution", "frame_rate", "length", "colour", "label", "key"])
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"), COUNT)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("varied"), []
    for number in range(24):
        kind = {trait: kinds[number] for trait, kinds in KINDS.items()}
        fps, colour = FRAME_RATES[kind["frame_rate"]], COLOURS[kind["colour"]]
        frames, size = fps * SECONDS[kind["length"]], SIZES[kind["resolution"]]
        write_clip(folder / f"{number:02}.mp4", number, frames, size, fps, colour)
        lines.append(f"{number:02}.mp4 {kind['label']}\n")
    (folder / "list.txt").write_text("".join(lines))
    return folder / "list.txt"


def shards(source, world_size, batch_size=2, **settings):
    return [
        tiny_loader(source, batch_size, rank=rank, world_size=world_size, **settings)
        for rank in range(world_size)
    ]


def grouping(trait):
    return (lambda path: f"site {KINDS['key'][int(path.stem)]}") if trait == "key" else trait


def test_any_count_is_dealt_out_once_in_equal_steps():
    chance = np.random.default_rng(0)
    for _ in range(300):
        listed, batch, world, repeats = chance.integers(1, [60, 7, 7, 3]).tolist()
        usable = np.union1d(np.flatnonzero(chance.random(listed) < 0.8), [0])
        epoch = order.each_once(listed, usable, repeats, True, int(chance.integers(99)), 0)
        if chance.random() < 0.5:
            keys = chance.integers(0, 4, listed).astype(np.uint32)
            epoch = order.grouped(epoch, lambda _, keys=keys: keys, batch * world, True, 0, 0)
        seen, draws = [], []
        for start in range(0, len(epoch), batch * world):
            step = [epoch.picks(start, batch, rank, world) for rank in range(world)]
            assert len({len(picks.samples) for picks in step}) == 1
            assert sum(picks.padding.sum() for picks in step) < world
            seen += [each for picks in step for each in picks.samples[~picks.padding]]
            draws += [each for picks in step for each in picks.draws]
        assert sorted(seen) == sorted(usable.tolist() * repeats)
        assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("trait", KINDS)
def test_a_group_shares_each_step_on_all_ranks(varied, trait):
    ranks = shards(varied, 2, group_by=grouping(trait))
    epochs = []
    for _ in range(2):
        steps = [real(step) for step in zip(*ranks, strict=True)]
        assert all(len(set(KINDS[trait][step])) == 1 for step in steps)
        assert sorted(np.concatenate(steps)) == list(range(24))
        epochs.append({frozenset(step) for step in steps})
    assert len(epochs[0] & epochs[1]) <= 1


@pytest.mark.parametrize("trait", KINDS)
def test_a_grouped_epoch_resumes(varied, trait):
    settings = {"group_by": grouping(trait), "drop_last": False}
    first = tiny_loader(varied, 4, **settings)
    batches = iter(first)
    before = real([next(batches), next(batches)])
    state = first.state_dict()
    same, ranks = tiny_loader(varied, 4, **settings), shards(varied, 3, **settings)
    for loader in (same, *ranks):
        loader.load_state_dict(state)
    assert list(map(checksum, same)) == list(map(checksum, batches))
    after = [batch for loader in ranks for batch in loader]
    assert sorted(before + real(after)) == list(range(24))
    assert all(len(set(KINDS[trait][batch.video.numpy()])) == 1 for batch in after)


def test_uneven_groups_mix_only_where_they_meet_and_a_rare_one_is_not_always_dropped(clips):
    keys = np.array(["big"] * 13 + ["small"] * 9 + ["rare"])
    loader, seen = tiny_loader(clips, 4, group_by=keys), Counter()
    for _ in range(8):
        steps = [batch.video.tolist() for batch in loader]
        assert sum(len(set(keys[step])) > 1 for step in steps) <= 2
        assert len(set(np.concatenate(steps))) == 20
        seen.update(np.concatenate(steps).tolist())
    assert min(seen[video] for video in range(COUNT)) >= 4


def test_groups_without_shuffling_are_the_same_each_epoch(varied):
    loader = tiny_loader(varied, 4, group_by="label", shuffle=False)
    assert real(loader) == real(loader) == real(loader)


def test_groups_start_again_if_other_files_are_skipped(tmp_path):
    folder = write_clips(tmp_path / "clips", 9)
    first = tiny_loader(folder, group_by="label")
    next(iter(first))
    (folder / "a/000.mp4").write_bytes(b"gone")
    with pytest.warns(UserWarning, match="cannot be used"):
        second = tiny_loader(folder, group_by="label", index=tmp_path / "new")
    with pytest.warns(UserWarning, match="starts again"):
        second.load_state_dict(first.state_dict())
    assert sorted(real(second)) == list(range(8))


def test_repeats_each_have_their_own_clips(clips):
    batches = [batch for each in shards(clips, 2, 4, repeats=3, drop_last=False) for batch in each]
    assert Counter(real(batches)) == dict.fromkeys(range(COUNT), 3)
    rows = torch.cat([batch.clips for batch in batches]).flatten(1)
    assert len(rows.unique(dim=0)) == len(rows)


def test_weighted_draws_follow_the_weights():
    weights = np.tile([0.0, 1, 2, 5, 9], 20_000)
    usable = np.flatnonzero(weights != 9)
    drawn = order.weighted(weights, usable, 2, seed=0, epoch=0).samples
    assert len(drawn) == 160_000
    for part in np.split(drawn, 2):
        assert np.bincount(part % 5) / len(part) == pytest.approx(
            [0, 1 / 8, 2 / 8, 5 / 8], abs=0.01
        )
        assert part.mean() == pytest.approx(50_000, rel=0.01)
    assert not (drawn % 5 == 0).any()


def test_weights_as_a_list_or_function_are_one_draw_for_all_ranks(clips):
    whole = real(tiny_loader(clips, 4, weights=torch.arange(COUNT) % 2))
    ranks = shards(clips, 2, weights=lambda path: int(path.stem) % 2)
    assert [video for step in zip(*ranks, strict=True) for video in real(step)] == whole
    assert len(whole) == 20 and all(video % 2 for video in whole)


def test_balanced_weights_count_only_usable_videos(clips, tmp_path):
    lines = [f"{path} {int(number < 3)}" for number, path in enumerate(sorted(clips.glob("*/*")))]
    lines += [f"{tmp_path}/missing{number}.mp4 1" for number in range(17)]
    (tmp_path / "list.txt").write_text("\n".join(lines))
    with pytest.warns(UserWarning, match="17 of 40"):
        loader = tiny_loader(tmp_path / "list.txt", 46, weights="balanced", repeats=10, max_bad=0.5)
    assert torch.cat([batch.label for batch in loader]).float().mean() == pytest.approx(
        0.5, abs=0.1
    )


class GlobalShuffle:
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __len__(self):
        return COUNT

    def __iter__(self):
        positions = list(range(COUNT))
        self.shuffle(positions)
        return iter(positions)


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomSampler(range(COUNT)),
        lambda: RandomSampler(range(COUNT), generator=torch.Generator()),
        lambda: SubsetRandomSampler(torch.arange(COUNT)),
        lambda: WeightedRandomSampler(range(1, COUNT + 1), COUNT, replacement=False),
        lambda: GlobalShuffle(random.shuffle),
        lambda: GlobalShuffle(np.random.shuffle),
    ],
)
def test_a_sampler_is_sharded_once_and_leaves_global_randomness_alone(clips, make):
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    ranks = [
        tiny_loader(clips, 4, sampler=make(), rank=rank, world_size=2, drop_last=False)
        for rank in range(2)
    ]
    epochs = [real(ranks[0]) + real(ranks[1]) for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(COUNT))
    assert epochs[0] != epochs[1]
    assert torch.equal(torch.get_rng_state(), torch_state) and random.getstate() == python_state


def test_a_sampler_resumes_under_another_world_size(clips):
    settings = {"sampler": WeightedRandomSampler([1] * COUNT, 16)}
    first = tiny_loader(clips, 4, **settings)
    batches = iter(first)
    next(batches)
    ranks = shards(clips, 2, **settings)
    for loader in ranks:
        loader.load_state_dict(first.state_dict())
    assert [real(step) for step in zip(*ranks, strict=True)] == [real([each]) for each in batches]


def test_a_distributed_sampler_is_not_sharded_again_and_its_padding_is_filler(clips):
    seen = []
    for rank in range(3):
        sampler, twin = (DistributedSampler(range(COUNT), 3, rank) for _ in range(2))
        loader = tiny_loader(clips, 3, sampler=sampler, rank=rank, world_size=3, drop_last=False)
        for epoch in (5, 2):  # as an existing trainer does, on its own sampler
            sampler.set_epoch(epoch)
            twin.set_epoch(epoch)
            batches = list(loader)
            assert torch.cat([batch.video for batch in batches]).tolist() == list(twin)
        assert (len(loader), loader.epoch) == (3, 3)
        seen += real(batches)
    assert sorted(seen) == list(range(COUNT))


def test_a_sampler_may_change_between_epochs(clips):
    positions = [0, 1, 2, 3]
    loader = tiny_loader(clips, sampler=positions)
    assert real(loader) == [0, 1, 2, 3]
    positions[:] = [9, 8, 7, 6, 5, 4]
    assert real(loader) == [9, 8, 7, 6, 5, 4]


def test_a_sampler_counts_listed_videos_so_a_skipped_one_is_filler(clips, tmp_path):
    paths = [tmp_path / "missing.mp4", *sorted(clips.glob("a/*"))]
    with pytest.warns(UserWarning, match="missing"):
        loader = tiny_loader(paths, 4, sampler=[3, 0, 1, 2])
    (batch,) = loader
    assert batch.filler.tolist() == [False, True, False, False]
    assert [loader.paths[video] for video in real([batch])] == [paths[3], paths[1], paths[2]]


def test_a_loader_made_with_functions_pickles(clips):
    loader = tiny_loader(clips, 8, weights=lambda path: 1, group_by=lambda path: path.parent)
    next(iter(loader))
    copy = pickle.loads(pickle.dumps(loader))
    assert list(map(checksum, copy)) == list(map(checksum, loader))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_by": "size"}, "one of 'resolution'.*got 'size'"),
        ({"group_by": [1, 2]}, "each of 23 videos; got '2 values'"),
        ({"group_by": lambda path: [1]}, "hashable"),
        ({"weights": "even"}, "'balanced'; got 'even'"),
        ({"weights": [-1] + [1] * 22}, "got -1"),
        ({"weights": [float("nan")] * 23}, "got nan"),
        ({"weights": [0] * 23}, "above 0"),
        ({"weights": lambda path: path.name}, "one number; got '000.mp4'"),
        ({"weights": lambda path: None}, "one number; got None"),
        ({"repeats": 0}, "got 0"),
        ({"sampler": iter([0, 1])}, "has a length"),
        ({"sampler": [0, 23]}, "from 0 to 22; got 23"),
        ({"sampler": [0.5, 1]}, "whole numbers"),
        ({"sampler": BatchSampler(range(23), 4, False)}, "whole numbers"),
        ({"sampler": [0, 1], "repeats": 2}, "repeats"),
        ({"world_size": 4}, "rank must be given"),
        ({"rank": 2, "world_size": 2}, "from 0 to 1; got 2"),
    ],
)
def test_a_wrong_setting_fails_at_construction(clips, settings, message):
    with pytest.raises(ValueError, match=message):
        tiny_loader(clips, **settings)


def test_too_few_videos_for_the_ranks_is_refused(clips):
    with pytest.raises(DataError, match="23 videos do not fill one batch of 8 on each of 3"):
        tiny_loader(clips, 8, rank=0, world_size=3)
