"""From weights and a control variate to an estimate whose interval survives heavy tails."""

from dataclasses import dataclass

import numpy as np

from gym_ope.batches import Array
from gym_ope.inference.diagnostics import overlap_concerns, weight_diagnostics
from gym_ope.inference.estimate import Estimate
from gym_ope.inference.kernel import Control, episode_scores
from gym_ope.inference.returns import ReturnRange
from gym_ope.inference.uncertainty import Uncertainty, error_of_mean, shift_across, shift_towards
from gym_ope.inference.weights import Weights

_UNSEEN_EPISODES = 3.5  # an outcome this many episodes' worth of mass can be absent from a sample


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

    def estimate(self, control: Control | None, *, normalised: bool) -> Estimate:
        """The mean score, or its self-normalised form."""
        scores = None if normalised else self.scores(control)
        return self.summary(*self.normalised(control), scores)

    def summary(self, value: float, influence: Array, scores: Array | None) -> Estimate:
        """The estimate from the result of `normalised`, or from the plain `scores` if given.

        A sample that missed the large weights has a small variance and a mean weight below 1.
        The plain form cannot see that, so its interval also spans the self-normalised one.
        """
        missing = self._missing_mass()
        uncertainties = [self._uncertainty(value, influence, missing)]
        if scores is not None:
            value = float(scores.mean())
            influence = scores - value
            uncertainties.insert(0, Uncertainty(value, error_of_mean(scores), len(scores) - 1))
        diagnostics = weight_diagnostics(self.weights, self.discounts, missing)
        return Estimate(
            value=value,
            uncertainties=tuple(uncertainties),
            influence=influence,
            diagnostics=diagnostics,
            concerns=overlap_concerns(diagnostics, len(influence)),
            limits=self.returns.possible,
        )

    def _run(self, scale: Array, control: Control | None) -> tuple[Array, Array]:
        weights, factors = self.weights, self.discounts * scale
        return episode_scores(
            weights.offsets, weights.scaled, factors, self.rewards, control, self.gamma
        )

    def _missing_mass(self) -> Array:
        """By each step, the share of the target's episodes that the log plainly lacks."""
        weights = self.weights
        size = np.maximum(weights.effective_size, 1.0)
        error = weights.mean * np.sqrt(np.maximum(1 / size - 1 / len(weights), 0))
        gap = 1 - weights.mean
        lacking = np.clip(2 * (gap - 2 * error), 0, np.maximum(gap + 2 * error, 0))
        collapsed = np.where(size < 10, (2 / size) ** 2, 0)
        mass = np.minimum(np.maximum(lacking * (lacking > 1e-4), collapsed), 1.0)
        if len(mass) < len(self.returns.discounts) and not weights.final.any():
            mass = np.r_[mass, 1.0]
        return np.maximum.accumulate(mass)

    def _uncertainty(self, value: float, influence: Array, missing: Array) -> Uncertainty:
        returns, sizes = self.returns, np.maximum(self.weights.effective_size, 1.0)
        rare = np.maximum.accumulate(np.minimum(_UNSEEN_EPISODES / sizes, 1.0))
        # With equal weights, the standard error already speaks for two deviations of the tails.
        usual = 2 * returns.deviation * sizes.min() / len(influence)
        tails = (returns.seen[0] + usual, returns.seen[1] - usual)
        return Uncertainty(
            value,
            error_of_mean(influence),
            float(sizes.min()) - 1 if sizes.min() > 5 else 4.0,
            unseen=returns.discounted(shift_towards(tails, value, rare[-1]), rare),
            ignorance=returns.discounted(shift_across(returns.possible, missing[-1]), missing),
        )
