"""Two Gaussians over the losses of all pairs: the lower one is taken for the right captions."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from scipy.stats import norm
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

Array = NDArray[np.float64]
MIN_PAIRS = 8
MAX_FITTED = 100_000
"""More losses than this are thinned to their quantiles, which tell five parameters as well."""


@dataclass(frozen=True)
class Mixture:
    """In the units of the loss. Each array is (2,), with the clean component first."""

    weights: Array
    means: Array
    deviations: Array

    @classmethod
    def fit(cls, losses: Array) -> "Mixture | None":
        """None if `losses` (N,) are too few or too alike to make two groups."""
        if len(losses) < MIN_PAIRS or (span := np.ptp(losses)) < 1e-9:
            return None
        scaled = np.sort(losses - losses.min())[:: -(-len(losses) // MAX_FITTED)] / span
        # Starting from the two halves leaves nothing to chance, or to one outlier.
        halves = np.array_split(scaled, 2)
        model = GaussianMixture(
            2,
            covariance_type="spherical",
            reg_covar=5e-4,
            init_params="random_from_data",
            random_state=0,
            weights_init=[0.5, 0.5],
            means_init=[[half.mean()] for half in halves],
            precisions_init=[1 / (half.var() + 5e-4) for half in halves],
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(scaled[:, None])
        order = model.means_[:, 0].argsort()
        means, weights = model.means_[order, 0], model.weights_[order]
        if means[1] - means[0] < 1e-3:
            return None
        mixture = cls(weights, losses.min() + span * means, span * model.covariances_[order] ** 0.5)
        return mixture if mixture.clean(losses.min(keepdims=True))[0] > 0.5 else None

    def log_densities(self, losses: Array) -> Array:
        """(N, 2) of each component, times its weight."""
        return np.log(self.weights) + norm.logpdf(losses[:, None], self.means, self.deviations)

    def clean(self, losses: Array) -> Array:
        """(N,) the posterior of the lower component. It never rises with the loss."""
        # The wider Gaussian wins in both tails, so hold the posterior from where it turns.
        precisions = self.deviations**-2
        if difference := precisions[0] - precisions[1]:
            turn = (self.means * precisions) @ [1, -1] / difference
            losses = np.maximum(losses, turn) if difference > 0 else np.minimum(losses, turn)
        return expit(self.log_densities(losses) @ [1, -1])

    @property
    def separation(self) -> float:
        """The gap between the means, in deviations (Ashman's D). Above 2 is two clear humps."""
        return float(np.diff(self.means)[0] / np.sqrt(np.mean(self.deviations**2)))


def posteriors(losses: Array) -> tuple[Array, list[Mixture | None]]:
    """Each pair's chance of being clean (M, N) and each model's mixture; 1 where there is none."""
    mixtures = [Mixture.fit(own) for own in losses]
    clean = [
        np.ones_like(own) if mixture is None else mixture.clean(own)
        for own, mixture in zip(losses, mixtures, strict=True)
    ]
    return np.stack(clean), mixtures
