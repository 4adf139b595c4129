"""The default evaluator: the best model that the log offers, checked against that log."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from gym_ope.data import Dataset
from gym_ope.data.dataset import PathName
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.checking import referee_of
from gym_ope.evaluators.checks import concluded
from gym_ope.inference import Estimate
from gym_ope.learners.designs import Training
from gym_ope.nuisance.log import Log
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.tabulation import is_tabular

_MOST_EFFORT = 1000


@dataclass(frozen=True, kw_only=True)
class Auto(Evaluator[Estimate]):
    """A model's value plus its bias, `E[sum_t gamma^t w_t (r_t + gamma v_{t+1} - q_t)]`.

    The model is a table where states recur, and otherwise the dynamics with the least held-out
    error. The weights w start as the ratio of state-action frequencies, and trust the model less
    as far as the log refutes it, up to those of weighted `DR`. If the past predicts the residuals,
    the model is fitted again with it. One-step logs get cross-fitted `DR`. It assumes that the log
    holds all that the behaviour saw. `diagnostics["method"]` says what was used.

    Args:
        effort: A factor on how long networks train. More helps on physics and on large logs.
        device: Where they run, as torch names it, such as "cuda".

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> estimate = Auto().evaluate(data, target, gamma=0.98)
    >>> round(estimate.value), estimate.verdict
    (45, 'reliable')
    """

    effort: float = 1.0
    device: str = "cpu"

    def __post_init__(self) -> None:
        if not isinstance(self.effort, Real) or not 0 < self.effort <= _MOST_EFFORT:
            raise ValueError(
                f"effort={self.effort!r} is not a number above 0 and at most {_MOST_EFFORT}. "
                "Give 4 for four times the default's training, or 0.25 for a quarter."
            )
        if self.device != "cpu":
            from gym_ope.learners.network import checked_device

            checked_device(self.device)

    def estimate(self, problem: Problem) -> Estimate:
        training = Training(self.effort, str(self.device))
        if training != problem.log.training and not is_tabular(problem):
            problem = Problem(problem.log.shared(Log.trained_with, training), problem.policy)
        return concluded(problem, referee_of(problem).evidence)


def evaluate(
    data: Dataset | PathName,
    policy: Any,
    *,
    gamma: float = 1.0,
    seed: int | None = 0,
    n_jobs: int | None = None,
) -> Estimate:
    """Estimate what `policy` is worth from a log, or its path, with the `Auto` evaluator."""
    return Auto().evaluate(data, policy, gamma=gamma, seed=seed, n_jobs=n_jobs)
