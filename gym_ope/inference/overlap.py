"""What importance weights say about the overlap of a log and a policy."""

from math import sqrt
from typing import Any

import numpy as np

from gym_ope.batches import Array
from gym_ope.inference.constants import ENOUGH_EPISODES, SURPRISING, SUSPICIOUS
from gym_ope.inference.weights import Weights

NEGLIGIBLE_DISCOUNT = 0.01


def last_step_that_counts(discounts: Array) -> int:
    return int(np.count_nonzero(discounts >= NEGLIGIBLE_DISCOUNT)) - 1


def weight_diagnostics(weights: Weights, last: int) -> dict[str, Any]:
    return {
        "effective_sample_size_by_step": weights.effective_size,
        "mean_weight": float(weights.mean[last]),
        "weight_tail_shape": tail_shape(weights.final),
    }


def missing_mass(weights: Weights, horizon: int) -> Array:
    """By each step, the share of the target's episodes that the log plainly lacks.

    Weights average 1. They show less where the large ones are missing, and show nothing where a
    few episodes carry them all.
    """
    size = np.maximum(weights.effective_size, 1.0)
    unevenness = np.maximum(1 / size - 1 / len(weights), 0)
    # The error of a mean of few weights is itself understated, so less of a gap is put down to it.
    errors = SUSPICIOUS + (SURPRISING - SUSPICIOUS) * np.minimum(size / ENOUGH_EPISODES**2, 1)
    gap, margin = 1 - weights.mean, errors * weights.mean * np.sqrt(unevenness)
    lacking = np.clip(2 * (gap - margin), 0, np.maximum(gap + margin, 0))
    collapsed = (SUSPICIOUS * unevenness) ** 2
    mass = np.minimum(np.maximum(lacking * (lacking > 1e-4), collapsed), 1.0)
    if len(mass) < horizon and not weights.final.any():
        mass = np.r_[mass, 1.0]
    return np.maximum.accumulate(mass)


def tail_shape(weights: Array) -> float:
    """Hill's estimate of k in P(w > x) ~ x^(-1/k). Above 0.5 the variance is infinite."""
    positive = weights[weights > 0]
    size = int(min(len(positive) / 5, 3 * sqrt(len(positive))))
    if size < 2:
        return 0.0
    tail = np.log(np.partition(positive, -size - 1)[-size - 1 :])
    return float(tail[1:].mean() - tail[0])
