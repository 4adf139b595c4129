"""Fitted Q evaluation."""

from dataclasses import dataclass
from typing import Any

from gym_ope.evaluators.allowances import concluded
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.checker import checker_of
from gym_ope.evaluators.streaming import give_whole_table
from gym_ope.evaluators.valuations.fitted_q import FittedQValuation, with_memory
from gym_ope.evaluators.valuations.table import TableValuation
from gym_ope.inference import Estimate
from gym_ope.nuisance.fitting import check_regressor, fit_chosen_values
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.stream import Stream
from gym_ope.nuisance.tabular import is_tabular
from gym_ope.nuisance.values import Fitted


@dataclass(frozen=True, kw_only=True)
class FQE(Evaluator[Estimate]):
    """Fitted Q evaluation: `Q_t(s, a) = E[r + gamma V_{t+1}(s')]`, backwards from the horizon.

    Where states recur this is solved exactly in a table. Otherwise each step is a regression:
    ridge by default, any scikit-learn `regressor`, or "neural". It needs no propensities and
    takes targets that can only be sampled. The value is `v_0` plus its bias as the log's Bellman
    residuals show it; `diagnostics["model_value"]` is `v_0` alone. It reads the memory that
    `Auto`'s model has. Its value owes nothing else to that model, though its interval spans both.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> round(FQE().evaluate(data, target, gamma=0.98).value)
    45
    """

    regressor: Any = None

    def on_stream(self, stream: Stream, sample: Problem) -> Estimate:
        if self == FQE():
            give_whole_table(stream, sample)
        return super().on_stream(stream, sample)

    def estimate(self, problem: Problem) -> Estimate:
        checker = checker_of(problem)
        if self.regressor is None and is_tabular(problem):
            if (table := problem.shared(TableValuation)) is checker.valuation:
                return concluded(problem, checker.evidence)
            return concluded(problem, checker.spanned_by(checker.against_weights(table.evidence)))
        check_regressor(self.regressor)
        remembering = problem.shared(with_memory) if checker.valuation.has_dynamics else problem
        if self.regressor is None:
            values: Fitted = remembering.held_out_values()
        else:
            values = fit_chosen_values(remembering, problem.log.everything, self.regressor)
        own = FittedQValuation(problem, values).evidence
        return concluded(problem, checker.spanned_by(own, is_corrected=False))
