"""Evaluators that weight each transition by a marginal ratio, and need no propensities."""

from dataclasses import dataclass, replace

import numpy as np

from gym_ope.batches import Array
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.fqe import FQE
from gym_ope.inference import Estimate, Uncertainty
from gym_ope.inference.uncertainty import error_of_mean
from gym_ope.models.fitting import held_out_values
from gym_ope.models.problem import Problem
from gym_ope.models.tabulation import is_tabular

_MODEL_ERROR = 0.05  # what a regression may be expected to miss, as a share of the range of returns


@dataclass(frozen=True, kw_only=True)
class DualDICE(Evaluator[Estimate]):
    """The mean of `sum_t w(s_t, a_t) r_t`, with w the target's discounted occupancy over the log's.

    w solves the finite-horizon flow equations in closed form: exactly in a table, and in the span
    of radial features otherwise. It is cross-fitted. `shaping=True` shapes the rewards with the
    fitted state value, as `SCOPE` does. It assumes that observations are Markov.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> round(DualDICE(shaping=True).evaluate(data, target, gamma=0.98).value)
    45
    """

    shaping: bool = False

    def estimate(self, problem: Problem) -> Estimate:
        occupancy = held_out_values(problem).occupancy
        terms = occupancy.ratio * problem.data.rewards
        if self.shaping:
            terms += occupancy.next_v - occupancy.v
        return _marginal_estimate(problem, terms, from_start_values=self.shaping)


@dataclass(frozen=True, kw_only=True)
class DoubleRL(Evaluator[Estimate]):
    """Double reinforcement learning: `v_0 + sum_t w(s_t, a_t) (r_t + gamma v_{t+1} - q_t)`.

    `DualDICE`'s ratios correct `FQE`'s values, and both are cross-fitted, so the error is the
    product of theirs. It assumes that observations are Markov.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> round(DoubleRL().evaluate(data, target, gamma=0.98).value)
    45
    """

    def estimate(self, problem: Problem) -> Estimate:
        terms = held_out_values(problem).occupancy.residuals(problem.data.rewards)
        return _marginal_estimate(problem, terms, from_start_values=True)


def _marginal_estimate(problem: Problem, terms: Array, *, from_start_values: bool) -> Estimate:
    """The ratios come from FQE's model, so the interval spans FQE's for their fitting error."""
    starts = problem.data.offsets[:-1]
    scores = np.add.reduceat(terms, starts)
    if from_start_values:
        scores = _trust(problem, scores) * scores + held_out_values(problem).control.v[starts]
    value = float(np.clip(scores.mean(), *problem.log.returns.possible))
    model = FQE().estimate(problem)
    own = Uncertainty(value, error_of_mean(scores), len(scores) - 1)
    return replace(
        model,
        value=value,
        uncertainties=(own, *model.uncertainties),
        influence=scores - scores.mean(),
    )


def _trust(problem: Problem, corrections: Array) -> float:
    """Ratios from features can be noisier than the error they correct; then they count for less."""
    returns = problem.log.returns
    expected = _MODEL_ERROR * float(returns.high[0] - returns.low[0])
    if is_tabular(problem) or expected == 0:
        return 1.0
    return 1 / (1 + (error_of_mean(corrections) / expected) ** 2)
