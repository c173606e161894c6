"""Both image trainers from the command line: alone, with two processes, and resumed.

Run as a script, under torchrun, it takes a JSON list of commands.
"""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from dali_pipes.cli import app
from dali_pipes.errors import DataError
from dali_pipes.trainers import CNInfoNCE, weak_pair_loss
from dali_pipes.trainers.distributed import join_ranks, rank, sum_over_ranks
from dali_pipes.trainers.image_text import shapes
from dali_pipes.trainers.image_text.heads import Head
from dali_pipes.trainers.logs import read_metrics
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.step import Step

pytest.importorskip("transformers")
ROOT = Path(__file__).parents[1]
KINDS = {
    "heads": ["image-text", "--text-encoder", "words", "--val-split", "val"],
    "both": ["image-text", "--text-encoder", "words", "--tune", "both", "--loss", "infonce"],
    "views": ["image-text", "--pairs", "views"],
    "multilingual": ["multilingual", "--fusion-layers", 1, "--val-split", "val", "--positives", 2],
}


def command(*arguments):
    app([str(argument) for argument in arguments], standalone_mode=False)


def training(kind, data, out, *more):
    own = ["--text-encoder", data.parent / "text"] if kind == "multilingual" else []
    small = [
        "--image-encoder",
        f"{shapes.__name__}:image_encoder",
        "--batch-size",
        8,
        "--epochs",
        2,
    ]
    return ["train", *KINDS[kind], data, "--split", "train", "--out", out, *small, *own, *more]


def scores(run, *arguments):
    command("evaluate", run, *arguments)
    return last_scores(run)


def last_scores(run):
    return json.loads((run / "evaluations.jsonl").read_text().splitlines()[-1])["scores"]


def stopped_at(step):
    """Sends this process SIGTERM in one of its steps."""
    calls, take = iter(range(1, 1000)), Step.__call__

    def counting(*arguments):
        if next(calls) == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return take(*arguments)

    return mock.patch.object(Step, "__call__", counting)


def tensors(run):
    return {
        name: x for name, x in Run(run).read_checkpoint()["method"].items() if torch.is_tensor(x)
    }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    shapes.write_text_model(folder / "text")
    return shapes.write_shapes(folder, train=27, val=11)


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demos")
    for name in ("image-text", "multilingual"):
        command("train", name, "--demo", "--out", folder / name, "--epochs", 6)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_run_ends_with_the_weights_of_an_unbroken_one(kind, data, tmp_path):
    with stopped_at(2), pytest.raises(SystemExit):
        command(*training(kind, data, tmp_path / "stopped"))
    assert Run(tmp_path / "stopped").read_checkpoint()["position"]["step"] == 2
    for name in ("stopped", "unbroken"):
        command(*training(kind, data, tmp_path / name))
    torch.testing.assert_close(
        *map(tensors, (tmp_path / "stopped", tmp_path / "unbroken")), atol=0, rtol=0
    )
    last = read_metrics(Run(tmp_path / "unbroken"))[-1]
    assert ("w" in last) == (kind in ("heads", "views")) and last.get("w") != 1


def test_two_processes_train_resume_evaluate_and_embed(data, tmp_path):
    commands, kinds = [], {"heads": [2, 4], "both": [1, 2], "multilingual": [2, 4]}
    for kind in kinds:
        train = training(kind, data, tmp_path / kind, "--chunk-size", 6 if kind == "both" else 99)
        commands += [["stop", *train], train]
    for kind in ("heads", "multilingual"):
        commands += [
            ["evaluate", tmp_path / kind, "--test", data, "--split", "val"],
            ["embed", tmp_path / kind, data, "--split", "val", "--out", tmp_path / kind / "2.npz"],
        ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*torchrun, __file__, json.dumps(commands, default=str)], check=True, timeout=600
    )
    for kind, steps in kinds.items():  # Pictures come in whole batches, so in fewer steps.
        assert [record["step"] for record in read_metrics(Run(tmp_path / kind))] == steps
    for run in (tmp_path / "heads", tmp_path / "multilingual"):
        assert last_scores(run) == scores(run, "--test", data, "--split", "val")
        command("embed", run, data, "--split", "val", "--out", run / "1.npz")
        one, two = np.load(run / "1.npz"), np.load(run / "2.npz")
        for name in ("features", "text_features", "joint_features"):
            np.testing.assert_allclose(one[name], two[name], atol=1e-4)


def check_gradients_across_ranks():
    """The average of two uneven ranks' gradients is that of one process."""
    torch.manual_seed(0)
    x, y, joint, text = torch.randn(7, 3), torch.randn(7, 3), *torch.randn(2, 7, 4, 3)
    ids, valid = torch.tensor([0, 1, 2, 0, 4, 5, 1]), torch.arange(7) != 4
    parts = torch.nn.ModuleList([torch.nn.Linear(3, 3), CNInfoNCE()])
    model, criterion = parts

    def gradient(rows):
        loss = criterion(model(x[rows]), model(y[rows]), ids[rows], valid[rows])
        loss = loss + weak_pair_loss(model(joint[rows]), text[rows])
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(parts.parameters()))])

    whole = gradient(slice(7))
    join_ranks("cpu")
    own = gradient(slice(2, 7) if rank() else slice(2))
    torch.testing.assert_close(sum_over_ranks(own) / 2, whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["image-text", "multilingual"])
def test_the_demo_learns_to_retrieve_in_every_language(name, demos):
    run = demos / name
    assert (run / "demo.png").stat().st_size > 10_000
    found = scores(run, "--test", run / "shapes/captions.jsonl", "--split", "val")["retrieval"]
    assert list(found) == ["de", "en", "fr"]
    assert all(own["text_to_image_r1"] > 35 for own in found.values()), found


@pytest.mark.parametrize("name", ["image-text", "multilingual"])
def test_embedding_an_image_a_text_and_both(name, demos, tmp_path):
    run, folder = demos / name, tmp_path / "pictures"
    command(
        "embed", run, run / "shapes/captions.jsonl", "--split", "val", "--out", tmp_path / "a.npz"
    )
    both = np.load(tmp_path / "a.npz")
    assert len(both["joint_features"]) == len(both["texts"]) == len(both["owner"]) == 4 * 96
    folder.mkdir()
    shutil.copy(both["paths"][3], folder)
    command("embed", run, folder, "--out", tmp_path / "b.npz")
    np.testing.assert_allclose(
        np.load(tmp_path / "b.npz")["features"][0], both["features"][3], atol=1e-4
    )
    (tmp_path / "lines.txt").write_text(f"{both['texts'][5]}\n\n{both['texts'][2]}\n", "utf-8")
    command("embed", run, tmp_path / "lines.txt", "--texts", "--out", tmp_path / "c.npz")
    lines = np.load(tmp_path / "c.npz")["text_features"]
    np.testing.assert_allclose(lines[[0, 2]], both["text_features"][[5, 2]], atol=1e-4)


@pytest.mark.parametrize("name", ["image-text", "multilingual"])
def test_a_head_learns_targets_that_need_the_image_and_the_text(name, demos, tmp_path):
    run, rows = demos / name, []
    listed = map(json.loads, (run / "shapes/captions.jsonl").read_text().splitlines()[::2])
    for number, row in enumerate(listed):
        # The text asks about a colour; only the picture shows the side.
        left, red = "left" in row["en"], number % 2 == 0
        asked = {"en": "red" if red else "blue", "de": "rot" if red else "blau"}
        answers = {"kind": f"{left}-{red}", "amount": left + 0.5 * red}
        rows.append({key: row[key] for key in ("file_name", "split")} | asked | answers)
    (listed := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = ["--root", run / "shapes", "--train-split", "train", "--split", "val"]
    source += ["--train", listed, "--test", listed]
    assert scores(run, *source, "--columns", "target=amount")["head"]["de"]["r2"] > 0.8
    found = scores(run, *source, "--columns", "target=kind")["head"]
    assert list(found) == ["all", "de", "en"] and found["all"]["accuracy"] > 90

    command("embed", run, listed, *source[:2], "--split", "val", "--out", tmp_path / "a.npz")
    head, joint = np.load(run / "head.npz"), np.load(tmp_path / "a.npz")["joint_features"]
    guesses = head["classes"][(joint @ head["weight"].T + head["bias"]).argmax(1)]
    truth = np.repeat([row["kind"] for row in rows[384:]], 2)
    assert 100 * (guesses == truth).mean() == pytest.approx(found["all"]["accuracy"])


def test_a_head_of_two_classes_and_one_that_cannot_be_fitted():
    features, targets = np.array([[0.0], [1], [8], [9]]) + 100, ["0", "0.0", "1.0", "1"]
    assert Head.fit(features, targets).predict(features).tolist() == ["0", "0", "1", "1"]
    with pytest.raises(DataError, match=r"finite number.*'cat'"):
        Head.fit(features, ["1", "2", "cat", "3"], "regression")


@pytest.mark.parametrize("kind", ["heads", "both", "multilingual"])
def test_bad_images_are_left_out_and_changed_data_is_refused(kind, data, tmp_path):
    folder = shutil.copytree(data.parent, tmp_path / "data")
    (folder / "0.png").write_bytes(b"not a picture")
    listed = folder / data.name
    with pytest.warns(match="0.png"):
        command(*training(kind, listed, tmp_path / "run", "--epochs", 1))
    command("embed", tmp_path / "run", listed, "--split", "train", "--out", tmp_path / "a.npz")
    arrays = np.load(tmp_path / "a.npz")
    assert list(arrays["skipped"]) == [str(folder / "0.png")] and len(arrays["paths"]) == 26
    listed.write_text(listed.read_text().split("\n", 6)[-1])
    with pytest.raises(DataError):
        command(*training(kind, listed, tmp_path / "run", "--epochs", 1))


def test_a_frozen_encoder_that_changed_is_refused(data, tmp_path):
    from transformers import AutoModel

    folder = shutil.copytree(data.parent, tmp_path / "data")
    command(*training("multilingual", folder / data.name, tmp_path / "run", "--epochs", 1))
    AutoModel.from_config(AutoModel.from_pretrained(folder / "text").config).save_pretrained(
        folder / "text"
    )
    with pytest.raises(DataError, match="frozen text encoder's weights have changed"):
        command("embed", tmp_path / "run", data, "--split", "val", "--out", tmp_path / "a.npz")


def test_the_word_example_finds_words_that_are_used_alike(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example"])
    topics = runpy.run_path(str(ROOT / "examples/word_context.py"), run_name="__main__")["TOPICS"]
    slots = [set(slot.split()) for topic in topics for slot in topic]
    lines = capsys.readouterr().out.replace(":", "").splitlines()[-12:]
    assert all(any(set(line.split()) <= slot for slot in slots) for line in lines), lines


if __name__ == "__main__":
    check_gradients_across_ranks()
    for arguments in json.loads(sys.argv[1]):
        stop = arguments[0] == "stop"
        with stopped_at(1 if stop else 0), pytest.raises(SystemExit) if stop else nullcontext():
            command(*arguments[stop:])
