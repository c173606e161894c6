"""Real ranks under torchrun, with gloo. The checks themselves are in cluster/worker.py."""

import json
import os
import socket
from itertools import chain

import pytest
from joblib import cpu_count

from tests.cluster import OFFLINE, run_python, tiny_loader, write_clips

os.environ.update(OFFLINE)
EVERY_VIDEO = list(range(23))
BREAKING = ["breaking", "breaking_after_a_peek", "breaking_with_separate_caches"]
TRAINERS = ["made_before_lightning", "fabric", "hugging_face"]
TWO_EPOCHS = [
    "made_before_accelerate",
    "grouped",
    "random_sampler",
    "distributed_sampler",
    "main_process_first",
    "after_loaders_on_one_rank",
    "made_twice_on_one_rank",
]
REFUSED = {
    "other_seed": "seed is 3",
    "other_the_second_time": "seed is 5",
    "other_batch_size": "batch_size is ",
    "other_files": "'b/020.mp4' is among the files only on rank 0",
    "other_weights": "weights is ",
    "other_sampler": "the checksum of the sampler's first epoch is ",
    "other_damage": "'a/003.mp4' is among the skipped files only on rank 1",
    "missing_folder": "unmounted",
    "other_and_late": "frames is ",
}
STARTING = ["indexing", "indexing_on_two_nodes", "damage_that_one_cache_knows_of"]
PLAN = {
    2: [*TRAINERS, *BREAKING, "stop_early"],
    3: [*TWO_EPOCHS, *REFUSED, *STARTING, "epoch_on_one_rank", *BREAKING, "go_on"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    write_clips(folder / "clips", len(EVERY_VIDEO))
    return folder


@pytest.fixture(scope="module")
def launched(folder):
    for library in ("lightning", "accelerate", "transformers"):
        pytest.importorskip(library)
    result = run_python("-m", "tests.cluster.launch", folder, json.dumps(PLAN))
    assert result.returncode == 0, result.stderr[-6000:]


def by_check(folder, size):
    ranks = [json.loads((folder / f"found{size}{rank}.json").read_text()) for rank in range(size)]
    return {check: [rank[check] for rank in ranks] for check in PLAN[size]}


@pytest.fixture(scope="module")
def two(folder, launched):
    return by_check(folder, 2)


@pytest.fixture(scope="module")
def three(folder, launched):
    return by_check(folder, 3)


def joined(ranks):
    """Each epoch's videos, from each rank's steps, which must be equal in number."""
    return [
        [video for step in zip(*epoch, strict=True) for video in chain(*step)]
        for epoch in zip(*ranks, strict=True)
    ]


def assert_different_whole_epochs(ranks):
    epochs = joined(ranks)
    assert all(sorted(epoch) == EVERY_VIDEO for epoch in epochs)
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("check", TRAINERS)
def test_a_trainer_on_two_ranks_sees_each_video_once(two, check):
    assert_different_whole_epochs(two[check])


@pytest.mark.parametrize("check", TWO_EPOCHS)
def test_three_ranks_see_each_video_once(three, check):
    assert_different_whole_epochs(three[check])


@pytest.mark.parametrize("check", BREAKING)
@pytest.mark.parametrize("ranks", ["two", "three"])
def test_a_file_that_breaks_in_mid_epoch_costs_only_itself(request, ranks, check):
    found = request.getfixturevalue(ranks)[check]
    others = [video for video in EVERY_VIDEO if video != found[0]["victim"]]
    assert [sorted(epoch) for epoch in joined([rank["epochs"] for rank in found])] == [others] * 2
    assert len(found[0]["epochs"][0]) == {"two": 6, "three": 4}[ranks]


def test_three_ranks_finish_the_epoch_that_two_began(folder, two, three):
    assert (folder / "state0.json").read_text() == (folder / "state1.json").read_text()
    (rest,) = joined([[rank["steps"]] for rank in three["go_on"]])
    assert len(rest) == 15
    assert sorted([*chain(*two["stop_early"]), *rest]) == EVERY_VIDEO


def test_ranks_share_the_cores(three):
    assert [rank["threads"] for rank in three["go_on"]] == [max(cpu_count() // 3, 1)] * 3


@pytest.mark.parametrize("check", REFUSED)
def test_every_rank_names_what_differs(three, check):
    assert all(REFUSED[check] in str(message) for message in three[check]), three[check]


def test_an_epoch_on_one_rank_alone_says_how_to_have_one(three):
    assert "pass rank=0 and world_size=1" in three["epoch_on_one_rank"][1]


def test_ranks_with_one_cache_index_each_file_once_between_them(three):
    scanned = [rank["scanned"] for rank in three["indexing"]]
    assert sorted(chain(*scanned)) == [f"{video:03}.mp4" for video in EVERY_VIDEO]
    assert max(map(len, scanned)) < len(EVERY_VIDEO)


def test_ranks_with_two_caches_index_each_file_once_for_each(three):
    found = three["indexing_on_two_nodes"]
    first, second, third = (rank["scanned"] for rank in found)
    assert sorted(first + second) == sorted(third) == [f"{each:03}.mp4" for each in EVERY_VIDEO]
    assert sorted(joined([rank["epochs"] for rank in found])[0]) == EVERY_VIDEO


def test_damage_that_only_a_new_cache_has_found_is_skipped_by_all(three):
    assert sorted(joined(three["damage_that_one_cache_knows_of"])[0]) == EVERY_VIDEO[:-1]


@pytest.mark.filterwarnings("ignore")
def test_lightning_spawns_ranks_with_a_loader_that_has_run(folder, tmp_path, monkeypatch):
    lightning = pytest.importorskip("lightning")
    from tests.cluster.models import QUIET, Noting

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    loader = tiny_loader(folder / "clips", drop_last=False)
    next(iter(loader))
    settings = {"devices": 2, "strategy": "ddp_spawn", "enable_checkpointing": False}
    trainer = lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, **settings, **QUIET)
    trainer.fit(Noting(tmp_path), loader)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()).values() for rank in range(2)]
    assert_different_whole_epochs(ranks)
