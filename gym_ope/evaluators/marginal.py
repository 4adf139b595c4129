"""Evaluators that weight each transition by a marginal ratio, and need no propensities."""

from dataclasses import dataclass, replace

import numpy as np

from gym_ope.batches import Array
from gym_ope.evaluators.allowances import concluded
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.checker import checker_of
from gym_ope.inference import Estimate, Evidence
from gym_ope.nuisance.problem import Problem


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
        occupancy = problem.held_out_values().occupancy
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
        terms = problem.held_out_values().occupancy.residuals(problem.data.rewards)
        return _marginal_estimate(problem, terms, from_start_values=True)


def _marginal_estimate(problem: Problem, terms: Array, *, from_start_values: bool) -> Estimate:
    """Nothing in the scores shows the error of the ratios, so the interval spans `Auto`'s."""
    starts = problem.data.offsets[:-1]
    scores = np.add.reduceat(terms, starts)
    if from_start_values:
        scores += problem.held_out_values().control.v[starts]
    value = float(scores.mean())
    own = Evidence(value=value, influence=scores - value, size=len(scores))
    checker = checker_of(problem)
    return concluded(
        problem,
        replace(checker.spanned_by(own, is_corrected=False), limits=checker.evidence.limits),
    )
