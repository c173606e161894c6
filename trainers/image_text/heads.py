"""A classification or regression head, fitted on frozen features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.preprocessing import StandardScaler

from dali_pipes.errors import DataError

Floats = NDArray[np.floating]


@dataclass(frozen=True)
class Head:
    """`features @ weight.T + bias`: a score for each of `classes` or, with none, the number."""

    weight: Floats
    bias: Floats
    classes: NDArray[np.str_]

    @classmethod
    def fit(
        cls, features: Floats, targets: Sequence[str], task: str = "auto", c: float = 1
    ) -> Self:
        """Logistic regression, with the inverse regularisation `c`, or cross-validated ridge.

        Args:
            features: (N, J).
            task: "classification", "regression", or "auto": regression if all targets are numbers
                and some are not whole.
        """
        if len(set(targets)) < 2:
            raise DataError("a head needs at least two different targets to fit on")
        if task == "auto":
            try:
                task = "regression" if (_numbers(targets) % 1).any() else "classification"
            except DataError:
                task = "classification"
        scaler = StandardScaler().fit(features)
        scaled, classes = scaler.transform(features), np.array([], str)
        if task == "regression":
            fitted = RidgeCV(np.logspace(-2, 5, 15)).fit(scaled, _numbers(targets))
        else:
            fitted = LogisticRegression(C=c, max_iter=1000).fit(scaled, _names(targets))
            classes = fitted.classes_
        weight = np.atleast_2d(fitted.coef_) / scaler.scale_
        bias = fitted.intercept_ - weight @ scaler.mean_
        if len(classes) == 2:  # scikit-learn keeps only the second class's lead.
            weight, bias = np.r_[0 * weight, weight], np.r_[0, bias]
        return cls(weight, bias, classes)

    def predict(self, features: Floats) -> NDArray[Any]:
        """(N,) class names or numbers."""
        scores = features @ self.weight.T + self.bias
        return self.classes[scores.argmax(1)] if len(self.classes) else scores[:, 0]

    def score(self, features: Floats, targets: Sequence[str]) -> dict[str, float]:
        """The accuracy in percent or, for regression, the mean absolute error and R²."""
        guesses = self.predict(features)
        if len(self.classes):
            return {"accuracy": 100 * float((guesses == _names(targets)).mean())}
        truth = _numbers(targets)
        scores = {"mean_absolute_error": float(mean_absolute_error(truth, guesses))}
        return scores | {"r2": float(r2_score(truth, guesses))} if len(truth) > 1 else scores


def _names(targets: Sequence[str]) -> NDArray[np.str_]:
    """pandas writes the class 1 as 1.0 in a column that has gaps."""
    return np.array([target.removesuffix(".0") for target in targets])


def _numbers(targets: Sequence[str]) -> Floats:
    try:
        return np.asarray_chkfinite(targets, float)
    except ValueError as error:
        raise DataError(f"regression needs a finite number as each target: {error}") from None
