"""Choose how to represent action values, and fit them once for each problem."""

from functools import partial
from typing import Any

from gym_ope.models.fitted_q import FittedQ
from gym_ope.models.learners import RegressorLearner
from gym_ope.models.log import FOLDS, Split
from gym_ope.models.problem import Problem
from gym_ope.models.regressors import is_regressor
from gym_ope.models.tabular import TabularValues
from gym_ope.models.tabulation import is_tabular
from gym_ope.models.values import Values


def fit_values(problem: Problem, split: Split, regressor: Any = None) -> Values:
    """A table where states recur and ridge otherwise, unless a regressor or "neural" is given."""
    if regressor is None:
        return TabularValues(problem, split) if is_tabular(problem) else FittedQ(problem, split)
    if isinstance(regressor, str) and regressor == "neural":
        from gym_ope.models.neural import NeuralLearner

        return FittedQ(problem, split, NeuralLearner)
    if not is_regressor(regressor):
        raise ValueError(
            f"regressor={regressor!r} is not a scikit-learn regressor. "
            'Give one, or "neural", or leave it out.'
        )
    return FittedQ(problem, split, partial(RegressorLearner, regressor=regressor))


def full_values(problem: Problem) -> Values:
    """The default values, fitted on every episode."""
    return fit_values(problem, problem.log.everything)


def table_values(problem: Problem) -> TabularValues:
    """`full_values`, for a problem that `is_tabular`."""
    values = problem.shared(full_values)
    assert isinstance(values, TabularValues)
    return values


def held_out_values(problem: Problem, folds: int = FOLDS) -> Values:
    """The default values, cross-fitted."""
    return problem.shared(_cross_fitted, folds)


def start_value(problem: Problem, values: Values) -> float:
    return float(values.control.v[problem.data.offsets[:-1]].mean())


def _cross_fitted(problem: Problem, folds: int) -> Values:
    return fit_values(problem, problem.log.folds(folds))
