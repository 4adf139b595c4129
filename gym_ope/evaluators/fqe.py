"""Fitted Q evaluation."""

from dataclasses import dataclass
from typing import Any

from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.direct import doubting_history, vouched_for
from gym_ope.evaluators.table import tabular_estimate
from gym_ope.inference import Estimate
from gym_ope.models.fitting import fit_values, full_values, start_value
from gym_ope.models.problem import Problem
from gym_ope.models.tabular import TabularValues


@dataclass(frozen=True, kw_only=True)
class FQE(Evaluator[Estimate]):
    """Fitted Q evaluation: `Q_t(s, a) = E[r + gamma V_{t+1}(s')]`, backwards from the horizon.

    Where states recur this is solved exactly in a table. Otherwise each step is a regression:
    ridge by default, any scikit-learn `regressor`, or "neural". It needs no propensities and
    takes targets that can only be sampled, but assumes that observations are Markov.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> round(FQE().evaluate(data, target, gamma=0.98).value)
    45
    """

    regressor: Any = None

    def estimate(self, problem: Problem) -> Estimate:
        values = (
            problem.shared(full_values)
            if self.regressor is None
            else fit_values(problem, problem.log.everything, self.regressor)
        )
        if isinstance(values, TabularValues):
            return doubting_history(problem, problem.shared(tabular_estimate))
        value = start_value(problem, values)
        return vouched_for(problem, value).noting(method=f"Q from {values.name}")
