"""The default evaluator: the best model that the log offers, checked against that log."""

from dataclasses import dataclass
from typing import Any

from gym_ope.data import Dataset
from gym_ope.data.dataset import PathName
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.checking import referee_of
from gym_ope.evaluators.checks import concluded
from gym_ope.inference import Estimate
from gym_ope.nuisance.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Auto(Evaluator[Estimate]):
    """A model's value plus its bias, `E[sum_t gamma^t w_t (r_t + gamma v_{t+1} - q_t)]`.

    The model is a table where states recur, and otherwise the dynamics with the least held-out
    error. The weights w start as the ratio of state-action frequencies, and trust the model less
    as far as the log refutes it, up to those of weighted `DR`. If the past predicts the residuals,
    the model is fitted again with it. One-step logs get cross-fitted `DR`. It assumes that the log
    holds all that the behaviour saw. `diagnostics["method"]` says what was used.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> estimate = Auto().evaluate(data, target, gamma=0.98)
    >>> round(estimate.value), estimate.verdict
    (45, 'reliable')
    """

    def estimate(self, problem: Problem) -> Estimate:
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
