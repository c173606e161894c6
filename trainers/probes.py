"""Scores of frozen features: a linear probe and nearest-neighbour retrieval."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dali_pipes.errors import DataError

FOLDS = 5
Floats = NDArray[np.floating]
Integers = NDArray[np.integer]


class Labelled(NamedTuple):
    """N samples."""

    features: Floats
    """(N, D)."""
    labels: Integers
    """(N,) from 0."""
    names: NDArray[np.str_]
    """(N,) what makes two samples the same one, such as the file's real path."""


def top_k(scores: Floats, labels: Integers) -> dict[str, float]:
    """Top-1 and top-5 accuracy, in percent, of `scores` (N, classes). −inf is never a guess."""
    guesses = np.argsort(-scores, axis=1, kind="stable")[:, :5]
    hits = (guesses == labels[:, None]) & np.isfinite(np.take_along_axis(scores, guesses, 1))
    return {f"top{k}": 100 * float(hits[:, :k].any(1).mean()) for k in (1, 5)}


def linear_probe(train: Labelled, test: Labelled, *, c: float = 1.0) -> dict[str, float]:
    """Top-1 and top-5 of a logistic regression on standardised features.

    Test samples that are also in `train` are scored in folds, each by a probe fitted without them.

    Args:
        c: the inverse of the regularisation's strength.
    """
    if len(np.unique(train.labels)) < 2:
        raise DataError("a probe needs at least two classes, and the training data has one")
    # Dealt class by class, so that no fold takes all of a class that has several samples.
    dealt = np.argsort(np.argsort(test.labels, kind="stable")) % FOLDS
    folds = np.where(np.isin(test.names, train.names), dealt, -1)
    known = np.union1d(train.labels, test.labels)
    scores = np.full((len(folds), len(known)), -np.inf)
    for fold in np.unique(folds):
        scored = np.flatnonzero(folds == fold)
        kept = ~np.isin(train.names, test.names[scored])
        classes = np.searchsorted(known, np.unique(train.labels[kept]))
        if len(classes) < 2:
            scores[np.ix_(scored, classes)] = 0
            continue
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=1000))
        probe.fit(train.features[kept], train.labels[kept])
        scores[np.ix_(scored, classes)] = probe.predict_proba(test.features[scored])
    return top_k(scores, np.searchsorted(known, test.labels))


def neighbour_recall(train: Labelled, test: Labelled) -> dict[str, float]:
    """R@1, 5, 10 in percent: test samples with their class among their k nearest, by cosine.

    A sample that is also in `train` never retrieves itself.
    """
    copies = np.unique(train.names, return_counts=True)[1].max()
    index = NearestNeighbors(n_neighbors=min(10 + copies, len(train.names)), metric="cosine")
    nearest = index.fit(train.features).kneighbors(test.features, return_distance=False)
    other = train.names[nearest] != test.names[:, None]
    hits, place = other & (train.labels[nearest] == test.labels[:, None]), other.cumsum(1)
    return {f"R@{k}": 100 * float((hits & (place <= k)).any(1).mean()) for k in (1, 5, 10)}
