"""Importance sampling with no control variate."""

from dataclasses import dataclass
from typing import ClassVar

from gym_ope.evaluators.checks import concluded
from gym_ope.evaluators.weighted import WeightedEvaluator
from gym_ope.inference import Estimate
from gym_ope.nuisance.problem import Problem


@dataclass(frozen=True, kw_only=True)
class IS(WeightedEvaluator[Estimate]):
    """Importance sampling: the mean of `w * return`, with `w = prod_t target / behaviour`.

    Unbiased if the propensities are right and the behaviour can take every action that the target
    does. `weighted=True` divides by the mean weight, which trades a small bias for less variance.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("DenseGrid-v0", "uniform")
    >>> data = gym_ope.collect("DenseGrid-v0", uniform, 100, seed=0)
    >>> bool(abs(IS().evaluate(data, uniform).value - data.returns().mean()) < 1e-9)
    True
    """

    whole_episode: ClassVar[bool] = True

    def estimate(self, problem: Problem) -> Estimate:
        return concluded(problem, self._evidence_with(problem, None))


@dataclass(frozen=True, kw_only=True)
class PDIS(WeightedEvaluator[Estimate]):
    """Per-decision importance sampling: the mean of `sum_t gamma^t w_t r_t`.

    `w_t` is the product of ratios up to step t. The assumptions are those of `IS`.
    `weighted=True` divides by the mean weight at each step.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("DenseGrid-v0", "uniform")
    >>> data = gym_ope.collect("DenseGrid-v0", uniform, 100, seed=0)
    >>> round(PDIS(weighted=True).evaluate(data, uniform).effective_sample_size)
    100
    """

    def estimate(self, problem: Problem) -> Estimate:
        return concluded(problem, self._evidence_with(problem, None))
