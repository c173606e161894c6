import csv
import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import typer
from typer.testing import CliRunner

from dali_pipes import DataError
from dali_pipes.cli import retrieval as cli
from dali_pipes.cli import train as shared
from dali_pipes.trainers import select_pairs
from dali_pipes.trainers.selection import metric
from dali_pipes.trainers.selection.pool import Pool, candidates
from dali_pipes.trainers.selection.rules import overall_and_disagreement
from dali_pipes.trainers.selection.sheet import read_answers, write_sheet

app = typer.Typer()
for command in (shared.evaluate, shared.embed, cli.select_pairs):
    app.command()(command)


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def test_the_worked_example():
    partials = np.array(
        [
            [[0.9, 0.8], [0.7, 0.8]],
            [[0.9, -0.3], [-0.1, 0.3]],
            [[0.1, 0.2], [0.1, 0]],
            [[-0.9, 0.1], [-0.8, -0.4]],
            [[1, 0.1], [0.9, 0.8]],
        ]
    )
    overall, disagreement = overall_and_disagreement(torch.from_numpy(partials))
    assert overall.tolist() == pytest.approx([0.8, 0.2, 0.1, -0.5, 0.7], abs=1e-9)
    assert disagreement.tolist() == pytest.approx([0.005, 0.21, 0.005, 0.155, 0.125], abs=1e-9)
    assert select_pairs(partials, "disagreement", None, 0.1, 0.4).tolist() == [1, 3]
    assert select_pairs(partials, "disagreement").tolist() == [3]
    assert select_pairs(partials, budget=3).tolist() == [2, 1, 3]
    assert sorted(select_pairs(partials, "random", budget=9).tolist()) == list(range(5))
    assert select_pairs(partials[:0]).tolist() == select_pairs(partials, budget=0).tolist() == []
    for bad in ({"rule": "best"}, {"budget": -1}, {"partials": partials * np.nan}):
        with pytest.raises(ValueError, match=r"rule|budget|not finite"):
            select_pairs(**{"partials": partials} | bad)


@pytest.mark.parametrize("count", [1, 50, 180, 10_000])
def test_candidates_are_new_different_and_even(count):
    rng, known = np.random.default_rng(count), torch.tensor([[3, 1], [0, 29], [1, 3]])
    allowed = set(itertools.combinations(range(30), 2)) - {(1, 3), (0, 29)}
    draws = [candidates(30, count, known, rng).tolist() for _ in range(200)]
    for drawn in draws:
        assert len(set(map(tuple, drawn)) & allowed) == len(drawn) == min(count, len(allowed))
    assert np.mean(draws) == pytest.approx(14.5, abs=1.3)
    among = torch.tensor([[5, 4], [4, 5], [2, 2], [1, 3]])
    assert candidates(30, count, known, rng, among).tolist() == [[4, 5]]


def test_chunked_scores_of_three_modalities_equal_a_loop(monkeypatch):
    torch.manual_seed(0)
    features, pairs = [torch.randn(20, d) for d in (3, 9, 6)], torch.randint(20, (25, 2))
    model = metric.Metric({"a": 3, "b": 9, "c": 6}, 5)
    model.start_from(features)
    monkeypatch.setattr(metric, "ROWS_AT_ONCE", 7)
    unit, offset = model.embed(features).numpy(), model.offset.item()
    partials = [[np.tanh(4 * (a @ b - offset)) for a in unit[i] for b in unit[j]] for i, j in pairs]
    expected = np.mean(partials, 1), np.var(partials, 1)
    assert np.allclose(model.score(features, pairs), expected, atol=1e-5)


def read(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save(path, rows, **dialect):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)


def test_whole_rounds_learn_what_the_labeller_means(tmp_path):
    rng = np.random.default_rng(0)
    kind, distraction = rng.integers(4, size=150), rng.normal(size=(150, 6))
    factors = np.c_[1.2 * np.eye(4)[kind], distraction]
    arrays = {name: factors @ rng.normal(size=(10, 24)) for name in ("image", "text", "sound")}
    pool, sheets = tmp_path / "pool.npz", tmp_path / "sheets"
    np.savez(pool, ids=[f"{i:04}" for i in range(150)], **arrays)

    def label(sheet):
        rows = read(sheet)
        for row in rows:
            row["match"] = "Yes" if kind[int(row["id_a"])] == kind[int(row["id_b"])] else "NO"
        rows[0]["match"] = "?"
        save(sheet, rows[::-1], delimiter=";")
        return [frozenset((row["id_a"], row["id_b"])) for row in rows]

    run("select-pairs", pool, "--rule", "random", "--budget", 500, "--out", tmp_path / "test.csv")
    label(tmp_path / "test.csv")
    asked, precision = [], []
    for number, rule in enumerate(["boundary", "disagreement", "boundary", "boundary"]):
        out, kept = sheets / f"{number}.csv", tmp_path / f"run{number}"
        flags = ["--labels", sheets, "--run", kept, "--learning-rate", 0.02] if number else []
        run(
            "select-pairs", pool, "--rule", rule, "--budget", 40 + 60 * number, "--out", out, *flags
        )
        asked += label(out)
        if number:
            scores = json.loads(run("evaluate", kept, "--test", tmp_path / "test.csv"))
            precision.append(scores["average_precision"])
    assert len(set(asked)) == len(asked) == 520
    assert precision[-1] > max(precision[0] + 5, 80)

    run("embed", kept, pool, "--out", tmp_path / "e.npz")
    saved = np.load(tmp_path / "e.npz")
    assert saved["features"].shape == (150, 3, 64) and saved["ids"][7] == "0007"
    before = out.read_bytes()
    with pytest.raises(DataError, match="may hold answers"):
        run("select-pairs", pool, "--out", out)
    assert out.read_bytes() == before


def test_labels_of_videos_outlive_a_move_of_the_data(scenes, tmp_path):
    shutil.copytree(scenes, tmp_path / "here")
    names = sorted(p.relative_to(scenes) for p in scenes.glob("*/*.mp4"))
    lines = [f"{name},=scene {i}" for i, name in enumerate(names)]
    (tmp_path / "here" / "list.csv").write_text("\n".join(["path,caption", *lines]))
    flags = ["--video-encoder", "tests.test_retrieval:Frames", "--text-encoder", "words"]
    flags += ["--frames", 1, "--budget", 40]
    run("select-pairs", tmp_path / "here" / "list.csv", "--out", tmp_path / "1.csv", *flags)
    first = read(tmp_path / "1.csv")
    assert first[0]["caption_a"].startswith("'=scene")
    save(tmp_path / "1.csv", [row | {"match": i % 2} for i, row in enumerate(first)])
    moved = (tmp_path / "here").rename(tmp_path / "there") / "list.csv"
    run("select-pairs", moved, "--labels", tmp_path / "1.csv", "--out", tmp_path / "2.csv", *flags)
    both = first + read(tmp_path / "2.csv")
    assert len({(row["caption_a"], row["caption_b"]) for row in both}) == len(both) == 45


@pytest.fixture
def sheet(tmp_path):
    shown = {"path": [f"{i}.mp4" for i in range(5)], "caption": ['é, "a"; b\nc'] * 5}
    pool = Pool(tmp_path / "pool.npz", {"a": torch.zeros(5, 1)}, shown, shown)
    write_sheet(tmp_path / "s.csv", pool, torch.tensor([[0, 1], [3, 2], [1, 4], [2, 4]]))
    return tmp_path / "s.csv", pool, read(tmp_path / "s.csv")


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("words", [("y", " n "), ("TRUE", "FALSE"), ("1.0", "-1"), ("1,00", "０")])
def test_a_sheet_as_a_spreadsheet_saves_it(sheet, separator, words):
    path, pool, rows = sheet
    rows = [{"Notes": "x"} | r | {"match": w} for r, w in zip(rows, [*words, "?", ""], strict=True)]
    save(path, [{k.upper(): v for k, v in row.items()} for row in rows], delimiter=separator)
    path.write_text(f"Round one\n\n{path.read_text()}\n{separator * 3}\nDone on Monday\n")
    answers = read_answers([path, path], pool)
    assert (answers.pairs.tolist(), answers.matches.tolist()) == ([[0, 1], [2, 3]], [True, False])
    assert (answers.unsure.tolist(), answers.blank) == ([[1, 4]], 1)


def test_unclear_sheets_name_the_line(sheet):
    path, pool, rows = sheet
    yes = rows[0] | {"match": "yes"}
    mirrored = yes | {"sample_a": yes["sample_b"], "sample_b": yes["sample_a"], "match": "no"}
    for second, message in [
        (mirrored, "line 3: this pair has the opposite answer in .*line 2"),
        (rows[1] | {"match": "maybe"}, "line 3: 'maybe' is no answer"),
        (yes | {"sample_b": "s0"}, "line 3: the sample 's0' is not in"),
        (yes | {"sample_a": "", "sample_b": ""}, "line 3: the sample '' is not in"),
        (rows[1] | {"version": 2}, "line 3 has version 2"),
    ]:
        save(path, [yes, second])
        with pytest.raises(DataError, match=message):
            read_answers([path], pool)
