"""Importance sampling with a fitted Q-function as its control variate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gym_ope.batches import Array, Batch
from gym_ope.evaluators.allowances import concluded
from gym_ope.evaluators.importance import WeightedEvaluator
from gym_ope.evaluators.weighted import scorer
from gym_ope.inference import Estimate
from gym_ope.inference.kernel import Control
from gym_ope.learners.cross_fitting import FOLDS
from gym_ope.nuisance.fitting import fit_chosen_values
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.shaping import LinearControl, ScoreDesign, least_variance, state_features
from gym_ope.nuisance.values import Fitted


@dataclass(frozen=True, kw_only=True)
class DR(WeightedEvaluator[Estimate]):
    """Doubly robust: the mean of `v_0 + sum_t gamma^t w_t (r_t + gamma v_{t+1} - q_t)`.

    Q is cross-fitted as in `FQE`, with any `regressor`. It is unbiased under the assumptions of
    `IS`, however poor Q is; a good Q removes most of the variance.

    >>> import gym_ope
    >>> behaviour = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.3)
    >>> data = gym_ope.collect("SparseGrid-v0", behaviour, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> round(DR().evaluate(data, target, gamma=0.98).value)
    45
    """

    regressor: Any = None
    n_folds: int = FOLDS

    def estimate(self, problem: Problem) -> Estimate:
        _ = problem.weights  # Refuse a target without probabilities before any fitting.
        values = self._values(problem)
        evidence = self._evidence_with(problem, values.control)
        return concluded(problem, evidence.noting(method=f"Q from {values.name}"))

    def control(self, problem: Problem) -> Control:
        return self._values(problem).control

    def _values(self, problem: Problem) -> Fitted:
        if self.regressor is None:
            return problem.held_out_values(self.n_folds)
        return fit_chosen_values(problem, problem.log.folds(self.n_folds), self.regressor)


@dataclass(frozen=True, kw_only=True)
class MRDR(WeightedEvaluator[Estimate]):
    """More robust doubly robust: `DR` with Q chosen to minimise the variance of the score.

    Q is the fitted Q-function plus a term that is linear in state-action features, found by
    cross-fitted ridge regression on the episodes' scores. `baseline=False` keeps only that term.
    `features` are as in `SCOPE`. The assumptions are those of `IS`.

    >>> import gym_ope
    >>> behaviour = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.3)
    >>> data = gym_ope.collect("SparseGrid-v0", behaviour, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> round(MRDR().evaluate(data, target, gamma=0.98).value)
    45
    """

    features: Callable[[Batch], Array] | None = None
    baseline: bool = True
    n_folds: int = FOLDS

    def estimate(self, problem: Problem) -> Estimate:
        return concluded(problem, self._evidence_with(problem, self.control(problem)))

    def control(self, problem: Problem) -> Control:
        log, split = problem.log, problem.log.folds(self.n_folds)
        weights = problem.weights
        base = problem.held_out_values(self.n_folds).control if self.baseline else None
        scores = scorer(problem).scores(base)
        design = ScoreDesign(log, weights)
        linear = LinearControl(design, state_features(log, self.features), problem)
        fits = [
            least_variance(linear.gains[used], scores[used], one_se_rule=self.baseline)
            for used in split.training.T
        ]
        return linear.control(np.array(fits), split.scorer).plus(base)
