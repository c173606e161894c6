"""The shared loop, with a method that uses all of it: alone, killed, and under torchrun.

Run as a script, this file is the worker of the tests that need real processes.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dali_pipes.errors import DataError
from dali_pipes.trainers import (
    GradientCache,
    Method,
    RowLoader,
    TrainSettings,
    fit,
    gather,
    quadruple_loss,
)
from dali_pipes.trainers.distributed import join_ranks, rank, world_size
from dali_pipes.trainers.logs import read_metrics
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.step import Step

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
CPU = torch.device("cpu")
SETTINGS = {"epochs": 4, "batch_size": 4, "checkpoint_seconds": 0, "log_steps": 1, "device": "cpu"}


def settings(**changes):
    return TrainSettings.parse(SETTINGS | changes)


class Pair(nn.ModuleList):
    def forward(self, rows, which):
        return self[which](rows)


class TwoModels(Method):
    """Two networks, an unused one, a learnt temperature, and row weights redrawn each epoch."""

    best_metric = "score"
    scores = (1, 2, 4, 3, 3, 3, 3)

    def __init__(self, settings, device, rows=22, plain=False, trouble=None):
        super().__init__()

        def middle():
            return [] if plain else [nn.BatchNorm1d(8), nn.Dropout(0.3)]

        self.model = Pair(nn.Sequential(nn.Linear(5, 8), *middle(), nn.Linear(8, 4)) for _ in "abc")
        self.log_temperature = nn.Parameter(torch.tensor(-1.0))
        self.register_buffer("row_weight", torch.ones(rows))
        self.register_buffer("steps", torch.tensor(0))
        data = torch.randn(rows, 4, 5, generator=torch.Generator().manual_seed(0))
        self.rows = RowLoader({"x": data}, batch_size=settings.batch_size)
        self.trouble, self.seen, self.states = trouble, [], []

    def loader(self, epoch):
        return self.rows

    def start_epoch(self, epoch):
        self.row_weight *= torch.rand_like(self.row_weight) + 0.5
        return {"weight": self.row_weight.mean()}

    def loss(self, batch, encode):
        self.steps += 1
        self.seen += batch["row"][~batch["filler"]].tolist()
        rows = (batch["x"] * self.row_weight[batch["row"], None, None]).flatten(0, 1)
        valid, temperature = ~batch["filler"][:, None].expand(-1, 4), self.log_temperature.exp()
        views = [encode(rows, which=which).unflatten(0, (-1, 4)) for which in (0, 1)]
        loss = sum(
            quadruple_loss(v, temperature, batch["row"] // 2, valid, 1.5, 0.2) for v in views
        )
        if self.trouble:
            loss = self.trouble(int(self.steps), loss)
        return {"loss": loss, "temperature": temperature}

    def validate(self, epoch):
        self.states.append({key: value.clone() for key, value in self.state_dict().items()})
        return {"score": self.scores[epoch]}

    def exports(self):
        return {"first": self.model[0]}


def signalled_at(step, number, on_rank=0):
    def trouble(steps, loss):
        if steps == step and rank() == on_rank:
            os.kill(os.getpid(), number)
        return loss

    return lambda *arguments: TwoModels(*arguments, trouble=trouble)


def assert_same_run(ours, theirs):
    a, b = (torch.load(folder / "checkpoint.pt", weights_only=True) for folder in (ours, theirs))
    for part in ("method", "best"):
        torch.testing.assert_close(a[part], b[part], atol=0, rtol=0)
    for kind in ("step", "epoch"):
        a, b = ([r | {"data_wait": 0} for r in read_metrics(Run(f), kind)] for f in (ours, theirs))
        assert a == b


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, fit(TwoModels, settings(), folder)


def test_a_run_learns_logs_and_keeps_its_best_epoch(unbroken):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder, method = unbroken
    torch.testing.assert_close(method.state_dict(), method.states[2])
    torch.testing.assert_close(Run(folder).weights(), method.states[2])
    exported = torch.load(folder / "first.pt", weights_only=True)
    torch.testing.assert_close(exported, method.model[0].state_dict())
    assert method.log_temperature != -1

    epochs = [method.seen[start : start + 22] for start in range(0, 88, 22)]
    assert all(sorted(rows) == list(range(22)) for rows in epochs) and epochs[0] != epochs[1]
    steps, records = read_metrics(Run(folder), "step"), read_metrics(Run(folder))
    assert [record["score"] for record in records] == [1, 2, 4, 3]
    assert records[0]["loss"] == pytest.approx(sum(step["loss"] for step in steps[:6]) / 6)
    assert all(0 < record["data_wait"] < 1 for record in records)
    board = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("step/loss")
    assert [event.value for event in board] == pytest.approx([step["loss"] for step in steps])
    assert TrainSettings.load(folder / "settings.toml") == settings()


def test_without_a_folder_the_result_is_the_same(unbroken):
    torch.testing.assert_close(fit(TwoModels, settings()).state_dict(), unbroken[1].state_dict())


def test_patience_ends_a_run():
    class Impatient(TwoModels):
        patience = 2

    assert len(fit(Impatient, settings(epochs=7)).states) == 5


@pytest.mark.parametrize(
    ("step", "number"),
    [(1, signal.SIGTERM), (6, signal.SIGTERM), (23, signal.SIGINT), (24, signal.SIGTERM)],
)
def test_a_signal_saves_and_the_same_call_resumes(unbroken, tmp_path, step, number):
    rarely, handler = settings(checkpoint_seconds=1e6), signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        fit(signalled_at(step, number), rarely, tmp_path)
    assert stop.value.code == 128 + number and signal.getsignal(number) is handler
    assert Run(tmp_path).read_checkpoint()["position"]["step"] == step
    fit(TwoModels, rarely, tmp_path)
    assert_same_run(tmp_path, unbroken[0])


@pytest.mark.parametrize("optimizer", ["sgd", "lars", "lamb"])
def test_other_optimizers_and_caching_resume_exactly(tmp_path, optimizer):
    chosen = settings(optimizer=optimizer, chunk_size=8, epochs=2, clip_gradient=1)
    fit(TwoModels, chosen, tmp_path / "a")
    with pytest.raises(SystemExit):
        fit(signalled_at(4, signal.SIGTERM), chosen, tmp_path / "b")
    fit(TwoModels, chosen, tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda x: x * torch.nan, "loss is nan"), (lambda x: (x * 0).sqrt(), "gradient norm is nan")],
)
def test_divergence_keeps_the_last_good_checkpoint(unbroken, tmp_path, spoil, message):
    def diverging(*arguments):
        return TwoModels(*arguments, trouble=lambda step, x: spoil(x) if step == 9 else x)

    with pytest.raises(ValueError, match=f"{message} after step 8.*checkpoint.pt"):
        fit(diverging, settings(), tmp_path)
    fit(TwoModels, settings(), tmp_path)
    assert_same_run(tmp_path, unbroken[0])


def test_a_different_run_is_never_overwritten(unbroken):
    folder = unbroken[0]
    before = {path: path.read_bytes() for path in folder.glob("*.*")}
    with pytest.raises(DataError, match="epochs was 4, now 5; seed was 0, now 1"):
        fit(TwoModels, settings(epochs=5, seed=1), folder)
    with pytest.raises(DataError, match=r"size mismatch for row_weight"):
        fit(lambda *arguments: TwoModels(*arguments, rows=23), settings(), folder)
    assert fit(TwoModels, settings(), folder).seen == []
    assert {path: path.read_bytes() for path in folder.glob("*.*")} == before


@pytest.mark.parametrize("name", ["encoder.pt", "checkpoint.pt", "settings.toml", "metrics.jsonl"])
def test_other_files_are_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine = 1")
    with pytest.raises(DataError, match=name):
        fit(TwoModels, settings(), tmp_path)
    assert (tmp_path / name).read_text() == "mine = 1"


def test_a_failed_start_may_be_retried_but_a_live_run_is_locked(tmp_path):
    first = Run(tmp_path)
    first.claim(settings(batch_size=1000))
    with pytest.raises(DataError, match="another process is training"):
        fit(TwoModels, settings(epochs=1), tmp_path)
    first.release()
    assert len(fit(TwoModels, settings(epochs=1), tmp_path).seen) == 22


def test_a_failed_write_leaves_the_old_checkpoint(tmp_path):
    run = Run(tmp_path)
    run.write_checkpoint(settings(), {"step": 1})
    with pytest.raises(Exception, match=r"pickle|local object"):
        run.write_checkpoint(settings(), {"step": torch.ones(9), "unsavable": lambda: 0})
    assert run.read_checkpoint()["step"] == 1 and len(list(tmp_path.iterdir())) == 1
    torch.save({"version": 2}, run.checkpoint_file)
    with pytest.raises(DataError, match="has version 2"):
        run.read_checkpoint()


def test_a_row_loader_refuses_another_state():
    ids = torch.arange(6)
    state = RowLoader({"id": ids}, batch_size=2).state_dict()
    with pytest.raises(DataError, match="checksum"):
        RowLoader({"id": ids.flip(0)}, batch_size=2).load_state_dict(state)


def gradients():
    """Of one batch of 7 rows, which ranks share unevenly, by each route to a gradient."""
    mine = torch.arange(7).tensor_split(world_size())[rank()]
    found = {}
    for route in ("step", "cached step", "own DDP", "own DDP, cached"):
        torch.manual_seed(0)
        method = TwoModels(settings(), CPU, plain=True)
        batch = {"x": method.rows.columns["x"][mine], "row": mine, "filler": mine == 5}
        if route.endswith("step"):
            Step(method, CPU, "float32", 5 if "cached" in route else None)(batch)
        else:
            model = method.model[0]
            model = DistributedDataParallel(model) if world_size() > 1 else model
            cache = GradientCache(model, 5) if "cached" in route else None
            loss = quadruple_loss((cache or model)(batch["x"].flatten(0, 1)).unflatten(0, (-1, 4)))
            cache.backward(loss) if cache else loss.backward()
        found[route] = {name: p.grad for name, p in method.named_parameters()}
    return found


def work(folder):
    """What each rank does under torchrun."""
    join_ranks("cpu")
    local, (ids,) = gather(torch.arange(rank() * 3))
    report = {"gradients": gradients(), "ids": ids.tolist(), "local": ids[local].tolist()}
    report["seen"] = fit(TwoModels, settings(), folder / "unbroken").seen
    for name in ("resumed", "stopped"):
        with pytest.raises(SystemExit):
            trouble = signalled_at(4, signal.SIGTERM, on_rank=1)
            fit(trouble, settings(checkpoint_seconds=1e6), folder / name)
    report["parameters"] = dict(fit(TwoModels, settings(), folder / "resumed").named_parameters())
    with pytest.raises(DataError, match="different run"):
        fit(TwoModels, settings(seed=1), folder / "resumed")
    torch.save(report, folder / f"rank{rank()}.pt")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([*TORCHRUN, __file__, folder], check=True, timeout=300)
    return folder, [torch.load(folder / f"rank{number}.pt") for number in (0, 1)]


def test_gradients_on_two_ranks_equal_one_process(two_ranks):
    alone = gradients()
    for report in two_ranks[1]:
        for route, found in report["gradients"].items():
            expected = alone["step" if route.endswith("step") else "own DDP"]
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert [(r["ids"], r["local"]) for r in two_ranks[1]] == [([0, 1, 2], []), ([0, 1, 2],) * 2]


def test_two_ranks_share_rows_and_resume_exactly(two_ranks):
    folder, (first, second) = two_ranks
    assert sorted(first["seen"] + second["seen"]) == sorted(list(range(22)) * 4)
    torch.testing.assert_close(first["parameters"], second["parameters"], atol=0, rtol=0)
    assert_same_run(folder / "resumed", folder / "unbroken")


def test_one_process_finishes_the_epoch_that_two_began(two_ranks, unbroken):
    # Two ranks stopped after the first 8 rows of the second epoch.
    assert fit(TwoModels, settings(), two_ranks[0] / "stopped").seen == unbroken[1].seen[30:]


if __name__ == "__main__":
    work(Path(sys.argv[1]))
