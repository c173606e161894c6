"""Scores of frozen features: a linear probe and nearest-neighbour retrieval."""

import warnings

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dali_pipes.errors import DataError

FOLDS = 5
Floats, Integers = NDArray[np.floating], NDArray[np.integer]


def top_k(scores: Floats, labels: Integers) -> dict[str, float]:
    """Top-1 and top-5 accuracy, in percent, of `scores` (N, classes). −inf is never a guess."""
    guesses = np.argsort(-scores, axis=1, kind="stable")[:, :5]
    hits = (guesses == labels[:, None]) & np.isfinite(np.take_along_axis(scores, guesses, 1))
    return {f"top{k}": 100 * float(hits[:, :k].any(1).mean()) for k in (1, 5)}


def linear_probe(
    train: Floats,
    train_labels: Integers,
    test: Floats,
    test_labels: Integers,
    *,
    twins: Integers | None = None,
    c: float = 1.0,
) -> dict[str, float]:
    """Top-1 and top-5 of a logistic regression on standardised features (N, D).

    Args:
        twins: (len(test),) the training row that is the same sample, or −1. Such samples are
            scored in folds, each by a probe that was fitted without them.
        c: the inverse of the regularisation's strength.
    """
    if len(np.unique(train_labels)) < 2:
        raise DataError("a probe needs at least two classes, and the training data has one")
    twins = np.full(len(test), -1) if twins is None else twins
    # Dealt class by class, so that no fold takes all of a class that has several samples.
    dealt = np.argsort(np.argsort(train_labels, kind="stable")) % FOLDS
    folds = np.where(twins >= 0, dealt[twins], -1)
    scores = np.full((len(test), max(train_labels.max(), test_labels.max()) + 1), -np.inf)
    for fold in np.unique(folds):
        scored = np.flatnonzero(folds == fold)
        kept = ~np.isin(np.arange(len(train)), twins[scored])
        classes = np.unique(train_labels[kept])
        if len(classes) == 1:
            scores[scored, classes[0]] = 0
            continue
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=1000))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            probe.fit(train[kept], train_labels[kept])
        scores[np.ix_(scored, classes)] = probe.predict_proba(test[scored])
    return top_k(scores, test_labels)


def neighbour_recall(
    train: Floats,
    train_labels: Integers,
    test: Floats,
    test_labels: Integers,
    *,
    twins: Integers | None = None,
) -> dict[str, float]:
    """R@1, 5, 10 in percent: test samples with their class among their k nearest, by cosine.

    Args:
        twins: as for `linear_probe`. A sample never retrieves itself.
    """
    index = NearestNeighbors(n_neighbors=min(11, len(train)), metric="cosine").fit(train)
    nearest = index.kneighbors(test, return_distance=False)
    other = np.ones_like(nearest, bool) if twins is None else nearest != twins[:, None]
    hits, place = other & (train_labels[nearest] == test_labels[:, None]), other.cumsum(1)
    return {f"R@{k}": 100 * float((hits & (place <= k)).any(1).mean()) for k in (1, 5, 10)}
