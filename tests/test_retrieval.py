"""The retrieval trainer and its commands. Run as a script, this file is a rank under torchrun."""

import csv
import json
import os
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from sklearn.metrics import roc_auc_score
from torch import nn
from typer.testing import CliRunner

from dali_pipes import DataError
from dali_pipes.cli import retrieval as cli
from dali_pipes.cli import train as shared
from dali_pipes.trainers import Retriever, fit
from dali_pipes.trainers.distributed import join_ranks, rank, world_size
from dali_pipes.trainers.logs import read_metrics
from dali_pipes.trainers.retrieval import demo
from dali_pipes.trainers.retrieval.method import Retrieval
from dali_pipes.trainers.retrieval.settings import RetrievalSettings
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.step import Step
from tests.test_trainers_loop import TORCHRUN

CPU = torch.device("cpu")
LOSSES = ["weighted_infonce", "soft_margin", "infonce", "triplet"]
MOTION = "--video-encoder tests.test_retrieval:Motion --pooling none --text-encoder words"
MOTION += " --frames 4 --stride 1 --dropout 0.2 --batch-size 32 --epochs 10 --learning-rate 0.03"
MOTION += " --threads 1 --device cpu --shown 5"
app = typer.Typer()
app.add_typer(shared.train, name="train")
for command in (shared.evaluate, shared.embed, cli.search):
    app.command()(command)


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


class Motion(nn.Module):
    """A user's clip encoder: where change moves, its colour, and a background to memorise."""

    preprocessing = {"size": 32}  # noqa: RUF012
    calls = 0

    def forward(self, clips):
        Motion.calls += 1
        change = clips.diff(dim=2)
        shifts = [(y, x) for y in (-2, 0, 2) for x in (-2, 0, 2)]
        flow = [
            (change[:, :, 1:] * change[:, :, :-1].roll(s, (3, 4))).mean((1, 2, 3, 4))
            for s in shifts
        ]
        peak = clips.amax(2, keepdim=True)[:, :, 0] * change.abs().sum((1, 2))[:, None] ** 2
        parts = torch.stack(flow, 1), peak.mean((2, 3))
        signal = torch.cat([nn.functional.normalize(part) for part in parts], 1).repeat(1, 8)
        return torch.cat([signal, 0.15 * clips[:, :, 0, ::6, ::6].flatten(1)], 1)


class Frames(nn.Sequential):
    """A user's image encoder."""

    preprocessing = {"size": 8}  # noqa: RUF012

    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(3 * 8 * 8, 12))


def write_features(path, seed=0, videos=120, share=0.5, **more):
    """Two captions a video, which share six factors with it. Returns which are wrong."""
    maps, rng = np.random.default_rng(99).normal(size=(2, 6, 40)), np.random.default_rng(seed)
    factors, owner = rng.normal(size=(videos, 6)), np.arange(2 * videos) // 2
    source = owner[demo.mismatch(len(owner), share, rng)]
    arrays = {
        "features": factors @ maps[0] + rng.normal(size=(videos, 40)),
        "text_features": factors[source] @ maps[1] + rng.normal(size=(len(owner), 40)),
    }
    np.savez(path, **arrays | {"owner": owner} | more)
    return source != owner


def settings(data, **changes):
    usual = {"epochs": 5, "batch_size": 48, "width": 16, "dropout": 0.2, "device": "cpu"}
    return RetrievalSettings.parse({"data": data, "learning_rate": 0.05} | usual | changes)


def suspects(folder):
    with open(folder / "suspects.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("motion") / "videos"
    demo.write_data(folder, {"train": 320, "test": 60})
    return folder


@pytest.fixture(scope="module")
def trained(videos):
    for loss in LOSSES[::2]:
        out = videos.parent / loss
        run(
            "train",
            "retrieval",
            videos / "train.csv",
            "--out",
            out,
            "--loss",
            loss,
            *MOTION.split(),
        )
    return videos.parent / LOSSES[0]


def rsum(folder, videos):
    return json.loads(run("evaluate", folder, "--test", videos / "test.csv"))["rsum"]


def test_it_beats_plain_infonce_and_finds_the_wrong_captions(trained, videos):
    assert rsum(trained, videos) > rsum(trained.parent / "infonce", videos) + 20
    with open(videos / "train.csv", encoding="utf-8-sig") as file:
        listed = list(csv.DictReader(file))
    rows = suspects(trained)
    assert sorted(int(row["pair"]) for row in rows) == list(range(320))
    sources = [listed[int(row["pair"])] for row in rows]
    assert [(str(videos / s["path"]), s["caption"]) for s in sources] == [
        (row["path"], row["caption"]) for row in rows
    ]
    assert roc_auc_score([int(s["wrong"]) for s in sources], -np.arange(320)) > 0.85
    assert (trained / "suspects.html").read_text().count("data:image/jpeg") == 5


def test_search_embed_and_evaluate_agree_and_use_the_cache(trained, videos, tmp_path):
    scores = json.loads(run("evaluate", trained, "--test", videos / "test.csv"))
    calls = Motion.calls
    run("embed", trained, videos / "test.csv", "--out", tmp_path / "e.npz")
    assert Motion.calls == calls
    saved = np.load(tmp_path / "e.npz")
    matrix, captions = saved["text_features"] @ saved["features"].T, saved["captions"]
    right = captions[matrix.argmax(1)] == captions
    assert scores["text_to_video_r1"] == pytest.approx(100 * right.mean())

    query = ["--text", captions[0], "--video", saved["paths"][3], "--in", videos / "test.csv"]
    found = list(map(json.loads, run("search", trained, *query, "-k", 3).splitlines()))
    assert [row["path"] for row in found[:3]] == saved["paths"][np.argsort(-matrix[0])[:3]].tolist()
    assert found[3]["caption"] == captions[matrix[:, 3].argmax()]
    assert found[3]["score"] == pytest.approx(matrix[:, 3].max(), abs=1e-3)

    run("embed", trained, videos / "test", "--out", tmp_path / "plain.npz")
    plain = np.load(tmp_path / "plain.npz")
    order = np.argsort(saved["paths"])
    assert np.allclose(
        plain["features"][np.argsort(plain["paths"])], saved["features"][order], atol=1e-5
    )


def test_a_run_refuses_a_frozen_encoder_that_changed(trained, monkeypatch):
    monkeypatch.setattr(sys.modules["tests.test_retrieval"], "Motion", Frames)
    with pytest.raises(DataError, match="Motion have changed"):
        Retriever(trained)


@pytest.mark.parametrize(
    "flags",
    [
        "--finetune both --video-encoder tiny --size 8 --chunk-size 3 --loss soft_margin",
        "--finetune text --video-encoder tests.test_retrieval:Frames --pooling sequence",
    ],
)
def test_trained_encoders_with_parts_of_videos_and_a_missing_file(videos, tmp_path, flags):
    paths = sorted((videos / "test").glob("*/*.mp4"))[:8]
    rows = [
        f"{p},{start},{start + 0.15},word{i} at {start}"
        for i, p in enumerate(paths)
        for start in (0, 0.1)
    ]
    listing = tmp_path / "list.csv"
    listing.write_text("\n".join(["path,start,end,caption", "gone.mp4,0,1,lost", *rows]))
    flags += " --text-encoder words --frames 2 --epochs 2 --batch-size 8 --threads 1"
    with pytest.warns(UserWarning, match="gone.mp4"):
        run("train", "retrieval", listing, "--out", tmp_path / "r", *flags.split())
        retriever = Retriever(tmp_path / "r")
        found = retriever.by_text(["word3"], retriever.read(), k=99)[0]
    assert len({(row["path"], row["start"]) for row in found}) == 16
    table = suspects(tmp_path / "r")
    for row in table:
        path, start, _, caption = rows[int(row["pair"]) - 1].split(",")
        assert (row["path"], float(row["start"]), row["caption"]) == (path, float(start), caption)
    held, fitted = ({row["path"] for row in table if row["held_out"] == mark} for mark in "10")
    assert len(held) == 2 and not held & fitted
    start = retriever.encoders.text.network.bag.weight
    assert not torch.equal(retriever.model.text[0].encoder.network.bag.weight, start)


def test_captions_stay_text(tmp_path):
    nasty = ["=1+1", "<script>alert(1)</script>", '@a, "b"\n</table>', "-2 狗"]
    captions = [f"{nasty[i % 4]} {i}" for i in range(40)]
    write_features(tmp_path / "f.npz", videos=20, captions=captions)
    run("train", "retrieval", tmp_path / "f.npz", "--out", tmp_path / "r", "--epochs", 1)
    for row in suspects(tmp_path / "r"):
        caption = captions[int(row["pair"])]
        assert row["caption"] == (caption if caption[0] == "<" else f"'{caption}")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "r" / "suspects.html").read_text())
    assert "script" not in tags and set(captions) <= set(texts)


@pytest.mark.parametrize("loss", LOSSES[:2])
def test_both_forms_split_off_wrong_pairs_after_a_short_warmup(tmp_path, loss):
    wrong = write_features(tmp_path / "f.npz")
    write_features(tmp_path / "val.npz", seed=1, share=0)
    method = fit(
        Retrieval,
        settings(tmp_path / "f.npz", val=tmp_path / "val.npz", loss=loss, epochs=12),
        tmp_path / "r",
    )
    assert roc_auc_score(wrong, -method.clean.mean(0)) > 0.88
    assert not torch.equal(*method.clean)
    assert "noisy" in read_metrics(Run(tmp_path / "r"))[0]


def test_a_perfect_validation_score_keeps_the_latest_epoch(tmp_path):
    np.savez(tmp_path / "f.npz", features=np.eye(8), text_features=np.eye(8))
    chosen = settings(tmp_path / "f.npz", val=tmp_path / "f.npz", epochs=12, patience=3, dropout=0)
    fit(Retrieval, chosen, tmp_path / "r")
    assert read_metrics(Run(tmp_path / "r"))[6]["rsum"] == pytest.approx(600)
    assert Run(tmp_path / "r").read_checkpoint()["position"]["best_epoch"] == 11


def test_the_warmup_lasts_while_recall_is_at_chance(tmp_path):
    write_features(tmp_path / "f.npz", share=1)
    fit(Retrieval, settings(tmp_path / "f.npz", epochs=12, patience=3), tmp_path / "r")
    assert ["noisy" in r for r in read_metrics(Run(tmp_path / "r"))][:3] == [False, False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"owner": np.arange(240)}, "owner must be whole numbers from 0 to 119"),
        ({"features": np.full((120, 4), np.nan)}, "row 0 of features is not finite"),
        ({"captions": np.array([None] * 240)}, "not an .npz file of numbers and strings"),
        ({"version": 2}, "version 2"),
    ],
)
def test_bad_arrays_are_named(tmp_path, change, message):
    write_features(tmp_path / "f.npz", **change)
    with pytest.raises(DataError, match=message):
        fit(Retrieval, settings(tmp_path / "f.npz"))


class Stopped(Retrieval):
    steps = 0

    def loss(self, batch, encode):
        self.steps += 1
        if self.steps == 2 * len(self.loader(0)) + 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().loss(batch, encode)


def broken_and_unbroken(folder):
    chosen = settings(folder / "f.npz", warmup_epochs=1)
    with pytest.raises(SystemExit):
        fit(Stopped, chosen, folder / "r")
    ends = fit(Retrieval, chosen, folder / "r"), fit(Retrieval, chosen)
    assert ends[0].clean.min() < 0.1
    torch.testing.assert_close(ends[0].clean, ends[1].clean)
    torch.testing.assert_close(ends[0].model.state_dict(), ends[1].model.state_dict())
    return ends[0].clean


def test_a_resumed_run_keeps_its_split(tmp_path):
    write_features(tmp_path / "f.npz")
    broken_and_unbroken(tmp_path)


def gradients(data):
    """Of each loss, on one batch of all 67 pairs: an odd number, so that a rank has padding."""
    found = {}
    for loss in LOSSES:
        torch.manual_seed(0)
        chosen = settings(data, loss=loss, dropout=0, batch_size=80 // world_size(), val=data)
        method = Retrieval(chosen, CPU)
        method.clean.uniform_()
        method.warm.fill_(True)
        Step(method, CPU, "float32", None)(next(iter(method.loader(0))))
        found[loss] = [parameter.grad for parameter in method.parameters()]
    return found


def test_two_processes(trained, videos, tmp_path):
    write_features(tmp_path / "f.npz")
    whole = dict(np.load(tmp_path / "f.npz"))
    np.savez(tmp_path / "odd.npz", **{name: array[:67] for name, array in whole.items()})
    line = [*TORCHRUN, "-m", "tests.test_retrieval", tmp_path, videos]
    subprocess.run(line, check=True, timeout=900, cwd=Path(__file__).parents[1])
    first, second = (torch.load(tmp_path / f"{number}.pt") for number in range(2))
    assert torch.equal(first["clean"], second["clean"])
    torch.testing.assert_close(first["gradients"], gradients(tmp_path / "odd.npz"))
    assert rsum(tmp_path / "two", videos) > rsum(trained.parent / "infonce", videos) + 20


if __name__ == "__main__":
    join_ranks("cpu")
    folder, data = map(Path, sys.argv[1:])
    report = {"clean": broken_and_unbroken(folder), "gradients": gradients(folder / "odd.npz")}
    torch.save(report, folder / f"{rank()}.pt")
    # Its own cache, so that the ranks share the encoding too.
    own = ["--out", folder / "two", "--cache", folder / "cache", "--batch-size", 16]
    run("train", "retrieval", data / "train.csv", *MOTION.split(), *own)
