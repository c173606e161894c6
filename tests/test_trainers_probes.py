"""The linear probe and retrieval, on features whose scores are known."""

import numpy as np
import pytest

from dali_pipes.trainers.probes import Labelled, linear_probe, neighbour_recall, top_k


def labelled(features, labels, prefix):
    names = np.array([f"{prefix}{row}" for row in range(len(labels))])
    return Labelled(np.asarray(features, float), np.asarray(labels), names)


def test_top_k():
    scores = np.tile([6.0, 5, 4, 3, 2, 1], (4, 1))
    assert top_k(scores, np.array([0, 1, 4, 5])) == {"top1": 25, "top5": 75}
    assert top_k(np.array([[0, -np.inf]]), np.array([1])) == {"top1": 0, "top5": 0}


def test_probe_with_gaps_in_the_labels_and_a_class_it_never_saw():
    rows = np.arange(30) % 3
    train = labelled(np.eye(3)[rows] * 1e-3, np.array([2, 7, 900])[rows], "train")
    test = labelled(np.eye(3)[[0, 1, 2, 2]] * 1e-3, [2, 7, 900, 5], "test")
    assert linear_probe(train, test) == {"top1": 75, "top5": 75}


@pytest.mark.parametrize("seed", range(5))
def test_recall_matches_loops(seed):
    rng = np.random.default_rng(seed)
    train = labelled(rng.normal(size=(8 + 10 * seed, 4)), rng.integers(9, size=8 + 10 * seed), "v")
    test = Labelled(*(column[:8] for column in train))
    expected = {}
    for k in (1, 5, 10):
        hits = 0
        for row, (feature, label, _) in enumerate(zip(*test, strict=True)):
            similarity = train.features @ feature / np.linalg.norm(train.features, axis=1)
            hits += label in [train.labels[j] for j in np.argsort(-similarity) if j != row][:k]
        expected[f"R@{k}"] = 100 * hits / 8
    assert neighbour_recall(train, test) == pytest.approx(expected)


def test_a_sample_in_both_splits_does_not_score_itself():
    rng = np.random.default_rng(0)
    noise = labelled(rng.normal(size=(100, 200)), np.arange(100) % 10, "v")
    listed_twice = Labelled(*(np.concatenate([column, column]) for column in noise))
    assert linear_probe(listed_twice, noise)["top1"] < 25
    assert neighbour_recall(listed_twice, noise)["R@1"] < 25
    telling = noise._replace(features=np.eye(10)[noise.labels])
    assert linear_probe(telling, telling)["top1"] == 100
