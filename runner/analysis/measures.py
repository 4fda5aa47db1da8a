"""Measures of a feature matrix [n, d], whose rows are states. See docs/analysis.md."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from agents.learning.interventions import dormant_units

RANK_THRESHOLD = 1e-5
DORMANCY_THRESHOLDS = (0.0, 0.1)


class Spectrum:
    """One SVD, in float64, and every measure that follows from it."""

    def __init__(self, matrix: npt.ArrayLike, thresh: float = RANK_THRESHOLD) -> None:
        matrix = np.asarray(matrix, np.float64)
        if matrix.ndim != 2 or not matrix.size:
            raise ValueError(f"Expected a matrix [states, features], and got shape {matrix.shape}.")
        if not np.isfinite(matrix).all():
            raise ValueError("The matrix holds NaN or infinite values.")
        self.shape = matrix.shape
        # A dead unit adds a singular value of 0 and nothing else, and often half are dead.
        live = matrix[:, matrix.any(axis=0)] if matrix.any() else matrix[:, :1]
        left, values, _ = np.linalg.svd(live, full_matrices=False)
        self.singular_values = np.pad(values, (0, min(self.shape) - len(values)))
        self.rank = max(int(np.sum(values >= thresh)), 1)
        # The diagonal of the projector onto the features, without the n x n projector.
        self.norms: np.ndarray = np.einsum("nr,nr->n", left[:, : self.rank], left[:, : self.rank])

    def measures(self) -> dict[str, float]:
        values, num_states = self.singular_values, self.shape[0]
        dimension = num_states * float(self.norms.max())
        median, q90, q99 = np.quantile(self.norms, [0.5, 0.9, 0.99]).tolist()
        rounding = values[0] * max(self.shape) * np.finfo(np.float32).eps
        shares = values[values > 0] / values.sum()  # Empty for a zero matrix, whose ranks are 0.
        return {
            "coherence": dimension / self.rank,
            "effective_dimension": dimension,
            "rank": self.rank,
            "relative_rank": int(np.sum(values > rounding)),
            "srank": int(np.sum(np.cumsum(shares) - shares < 0.99 - 1e-12)),
            "feature_rank": int(np.sum(values / np.sqrt(num_states) > 0.01)),
            "effective_rank": float(np.exp(-np.sum(shares * np.log(shares))))
            if len(shares)
            else 0.0,
            "leverage_median": median,
            "leverage_q90": q90,
            "leverage_q99": q99,
        }


def calculate_coherence(
    matrix: npt.ArrayLike, thresh: float = RANK_THRESHOLD
) -> tuple[float, np.ndarray]:
    """The coherence n * max(norms) / rank, and the leverages `norms` [n] (Le Lan et al. 2022)."""
    spectrum = Spectrum(matrix, thresh)
    return spectrum.measures()["coherence"], spectrum.norms


def feature_measures(matrix: npt.ArrayLike, thresh: float = RANK_THRESHOLD) -> dict[str, float]:
    """Every measure of the matrix alone, named as in diagnostics.csv, for the price of one SVD."""
    return Spectrum(matrix, thresh).measures()


def effective_dimension(matrix: npt.ArrayLike, thresh: float = RANK_THRESHOLD) -> float:
    """The effective dimension, n * max(norms) (Le Lan et al. 2022)."""
    return feature_measures(matrix, thresh)["effective_dimension"]


def rank(matrix: npt.ArrayLike, thresh: float = RANK_THRESHOLD) -> int:
    """The number of singular values that reach `thresh`. At least 1."""
    return Spectrum(matrix, thresh).rank


def relative_rank(matrix: npt.ArrayLike) -> int:
    """The number of singular values that are too large to be float32 rounding."""
    return int(feature_measures(matrix)["relative_rank"])


def srank(matrix: npt.ArrayLike) -> int:
    """The fewest singular values that make up 99% of their sum (Kumar et al. 2021)."""
    return int(feature_measures(matrix)["srank"])


def feature_rank(matrix: npt.ArrayLike) -> int:
    """The number of singular values above 0.01 * sqrt(n) (Lyle et al. 2022)."""
    return int(feature_measures(matrix)["feature_rank"])


def effective_rank(matrix: npt.ArrayLike) -> float:
    """The exponential of the normalised singular values' entropy (Roy and Vetterli 2007)."""
    return feature_measures(matrix)["effective_rank"]


def leverage_quantiles(matrix: npt.ArrayLike) -> tuple[float, float, float]:
    """The median, 90% and 99% points of the norms."""
    measures = feature_measures(matrix)
    return measures["leverage_median"], measures["leverage_q90"], measures["leverage_q99"]


def dormant_ratio(activations: npt.ArrayLike, tau: float = 0.0) -> float:
    """The share of units whose mean |activation| is at most `tau` times the layer's mean.

    `activations` is [..., units], so a channel is one unit (Sokar et al. 2023).
    """
    return float(np.mean(dormant_units(np.asarray(activations), tau)))


def dormancy(activations: Mapping[str, Any]) -> dict[str, float]:
    """The dormant ratios of each layer, and of all hidden units together."""
    ratios = {}
    for tau in DORMANCY_THRESHOLDS if activations else ():
        by_layer = {layer: dormant_units(values, tau) for layer, values in activations.items()}
        ratios[f"dormant_ratio_{tau:g}"] = float(np.concatenate(list(by_layer.values())).mean())
        ratios |= {f"dormant_ratio_{tau:g}_{n}": float(d.mean()) for n, d in by_layer.items()}
    return ratios


def co_adaptation(features: npt.ArrayLike, next_features: npt.ArrayLike) -> float:
    """The mean dot product of features [n, d] with the next state's (Kumar et al. 2022)."""
    return float(np.einsum("nd,nd->n", features, next_features, dtype=np.float64).mean())  # type: ignore[arg-type]


def policy_change(actions: npt.ArrayLike, previous_actions: npt.ArrayLike) -> float:
    """The share of states [n] whose greedy action differs."""
    return float(np.mean(np.not_equal(actions, previous_actions)))


def residual_features(
    features: npt.ArrayLike,
    next_features: npt.ArrayLike,
    terminals: npt.ArrayLike,
    gamma: float = 0.99,
) -> np.ndarray:
    """The TD residual [n, d], features - gamma * next_features. At a terminal, features alone."""
    following = np.where(
        np.asarray(terminals, bool)[:, None], 0, np.asarray(next_features, np.float64)
    )
    return np.asarray(features, np.float64) - gamma * following
