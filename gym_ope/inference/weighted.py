"""From weights and a control variate to evidence that allows for poor overlap and heavy tails."""

from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

import numpy as np

from gym_ope.batches import Array
from gym_ope.inference.constants import ENOUGH_EPISODES, SURPRISING, SUSPICIOUS
from gym_ope.inference.evidence import OUTSIDE, SHORTFALL, Bound, Evidence, Tail
from gym_ope.inference.kernel import Control, episode_scores
from gym_ope.inference.returns import ReturnRange
from gym_ope.inference.uncertainty import shift_across
from gym_ope.inference.weights import Weights

NEGLIGIBLE_DISCOUNT = 0.01


@dataclass(frozen=True)
class Scorer:
    """The rewards of a log under one set of weights."""

    weights: Weights
    rewards: Array
    gamma: float
    returns: ReturnRange
    steps: int | None = None  # Weights count for this many steps, and the control variate after.

    @property
    def discounts(self) -> Array:
        discounts = self.returns.discounts[: len(self.weights.shift)].copy()
        if self.steps is not None:
            discounts[self.steps :] = 0
        return discounts

    def normalised(self, control: Control | None) -> tuple[float, Array]:
        """The self-normalised value, and each episode's influence on it.

        The influence is `v_0 + sum_t gamma^t w_t (term_t - mean term_t)`, less its mean.
        """
        scores, step_sums = self.normalised_terms(control)
        influence = scores - self.mean_terms(step_sums)
        return float(scores.mean()), influence - influence.mean()

    def normalised_terms(self, control: Control | None) -> tuple[Array, Array]:
        """Each episode's self-normalised score, and each step's sum of weighted terms."""
        return self._run(self.weights.normaliser, control)

    def mean_terms(self, step_sums: Array) -> Array:
        """What each episode would score if its terms were the weighted means of their steps."""
        weights = self.weights
        by_step = self.discounts * step_sums * weights.normaliser / len(weights)
        ones = np.ones(len(self.rewards))
        running, _ = episode_scores(
            weights.offsets, weights.scaled, by_step * weights.normaliser, ones, None, 1.0
        )
        return np.asarray(running + weights.carried_sums(by_step))

    def scores(self, control: Control | None) -> Array:
        """Each episode's unbiased score."""
        return self._run(self.weights.scale, control)[0]

    def evidence(self, control: Control | None, *, normalised: bool) -> Evidence:
        """The mean score, or its self-normalised form."""
        scores = None if normalised else self.scores(control)
        return self.summary(*self.normalised(control), scores)

    def summary(self, value: float, influence: Array, scores: Array | None) -> Evidence:
        """The evidence from the result of `normalised`, or from the plain `scores` if given.

        A sample that missed the large weights has a small variance and a mean weight below 1.
        The plain form cannot see that, so the self-normalised one is its rival.
        """
        weights, returns, last = self.weights, self.returns, last_step_that_counts(self.discounts)
        missing = missing_mass(weights, len(returns.discounts))
        shift = returns.discounted(shift_across(returns.possible, missing[-1]), missing)
        mass = float(missing[last if last < len(self.discounts) - 1 else -1])
        one_more = np.maximum.accumulate(1 / np.maximum(weights.effective_size, 1.0))
        stakes = returns.discounted(returns.stakes(value), one_more / one_more[-1])
        exposure = weights.final / (weights.final.mean() or 1.0)
        evidence = Evidence(
            value=value,
            influence=influence,
            size=float(weights.effective_size[: last + 1].min()),
            tails={"episodes": Tail.of(one_more[-1], stakes, exposure)},
            bounds={OUTSIDE: Bound(*shift, mass)},
            guess=value,
            by_episode={SHORTFALL: 1 - exposure},
            limits=returns.possible,
            diagnostics=weight_diagnostics(weights, last),
        )
        if scores is None:
            return evidence
        mean, rivals = float(scores.mean()), {"self-normalised": evidence}
        bounds = {OUTSIDE: Bound(0.0, 0.0, mass)}
        return replace(
            evidence, value=mean, influence=scores - mean, tails={}, bounds=bounds, rivals=rivals
        )

    def _run(self, scale: Array, control: Control | None) -> tuple[Array, Array]:
        weights, factors = self.weights, self.discounts * scale
        return episode_scores(
            weights.offsets, weights.scaled, factors, self.rewards, control, self.gamma
        )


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
