"""Fitted Q evaluation."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.checking import referee_of
from gym_ope.evaluators.checks import concluded
from gym_ope.inference import Estimate, Evidence, ladder
from gym_ope.nuisance.fitting import check_regressor, fit_chosen_values
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.tabulation import is_tabular
from gym_ope.nuisance.values import Fitted, bellman_residuals


@dataclass(frozen=True, kw_only=True)
class FQE(Evaluator[Estimate]):
    """Fitted Q evaluation: `Q_t(s, a) = E[r + gamma V_{t+1}(s')]`, backwards from the horizon.

    Where states recur this is solved exactly in a table. Otherwise each step is a regression:
    ridge by default, any scikit-learn `regressor`, or "neural". It needs no propensities and
    takes targets that can only be sampled. The value is `v_0` plus its bias as the log's Bellman
    residuals show it; `diagnostics["model_value"]` is `v_0` alone.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> round(FQE().evaluate(data, target, gamma=0.98).value)
    45
    """

    regressor: Any = None

    def estimate(self, problem: Problem) -> Estimate:
        referee = referee_of(problem)
        if self.regressor is None and is_tabular(problem):
            return concluded(problem, referee.evidence)
        check_regressor(self.regressor)
        posed = problem if referee.is_bandit else referee.model.posed
        if self.regressor is None:
            values: Fitted = posed.held_out_values()
        else:
            values = fit_chosen_values(posed, posed.log.everything, self.regressor)
        evidence = referee.spanned_by(_corrected(problem, values))
        return concluded(problem, evidence.noting(method=f"Q from {values.name}"))


def _corrected(problem: Problem, values: Fitted) -> Evidence:
    """`v_0`, plus the residuals under the action's ratio and the past ones' to first order."""
    log, data, shifts = problem.log, problem.data, problem.action_weights.shifts
    starts, count = values.control.v[data.offsets[:-1]], len(data)
    weights = log.discounts[data.steps] * (1 + shifts) * (1 + ladder.so_far(shifts, data.steps))
    scores = ladder.by_episode(
        weights * bellman_residuals(log, values.control), data.episodes, count
    )
    value, bias = float(starts.mean()), float(scores.mean())
    model = Evidence(value=value, influence=starts - value, size=count)
    evidence = ladder.with_bias(model, bias, scores - bias, log.returns.deviation)
    possible = float(np.clip(evidence.value, *log.returns.possible))
    return replace(evidence, value=possible).noting(model_value=value)
