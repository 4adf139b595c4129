"""Choose how to represent action values, and fit them once for each problem."""

from functools import partial
from typing import TYPE_CHECKING, Any

from gym_ope.learners.cross_fitting import Split
from gym_ope.learners.scikit import is_regressor
from gym_ope.nuisance.fitted_q import FittedQ, ScikitQ
from gym_ope.nuisance.tabular import TabularValues, is_tabular
from gym_ope.nuisance.values import Fitted, Values

if TYPE_CHECKING:
    from gym_ope.nuisance.problem import Problem


def check_regressor(regressor: Any) -> None:
    is_named = isinstance(regressor, str) and regressor == "neural"
    if not (regressor is None or is_named or is_regressor(regressor)):
        raise ValueError(
            f"regressor={regressor!r} is not a scikit-learn regressor. "
            'Give one, or "neural", or leave it out.'
        )


def fit_values(problem: Problem, split: Split) -> Values:
    """A table where states recur, and ridge otherwise."""
    return TabularValues(problem, split) if is_tabular(problem) else FittedQ(problem, split)


def fit_chosen_values(problem: Problem, split: Split, regressor: Any) -> Fitted:
    """With a scikit-learn regressor, or "neural"."""
    check_regressor(regressor)
    if isinstance(regressor, str):
        from gym_ope.nuisance.neural_q import NeuralQ

        return NeuralQ(problem, split)
    return FittedQ(problem, split, partial(ScikitQ, regressor=regressor))


def full_values(problem: Problem) -> Values:
    """The default values, fitted on every episode."""
    return fit_values(problem, problem.log.everything)


def table_values(problem: Problem) -> TabularValues:
    """`full_values`, for a problem that `is_tabular`."""
    values = problem.values
    assert isinstance(values, TabularValues)
    return values
