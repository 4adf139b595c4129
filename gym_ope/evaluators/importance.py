"""Importance sampling, and what the evaluators that add a control variate to it share."""

from dataclasses import dataclass, replace
from typing import ClassVar

from gym_ope.evaluators.allowances import concluded
from gym_ope.evaluators.base import Evaluator, finished
from gym_ope.evaluators.streaming import Weigher, weigh_all
from gym_ope.evaluators.weighted import weighted_evidence
from gym_ope.inference import Estimate, Evidence
from gym_ope.inference.kernel import Control
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.stream import Stream


@dataclass(frozen=True, kw_only=True)
class WeightedEvaluator[Result: Estimate](Evaluator[Result]):
    """A choice of weights and of a control variate, which a stream repeats on each piece."""

    weighted: bool = False
    whole_episode: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return f"weighted {super().name}" if self.weighted else super().name

    def control(self, problem: Problem) -> Control | None:
        return None

    def on_stream(self, stream: Stream, sample: Problem) -> Result:
        estimate = super().on_stream(stream, sample)
        if not self._is_a_sum:
            return estimate
        weigher = Weigher(stream.whole, sample.policy, self.control, self.whole_episode)
        evidence = weigh_all(stream, sample, weigher, estimate.as_evidence(), self.weighted)
        return replace(estimate, **vars(finished(self, sample, evidence)))

    @property
    def _is_a_sum(self) -> bool:
        """Whether it sums over all episodes. A user's subclass may estimate in a way of its own."""
        return type(self).__module__.startswith("gym_ope.")

    def _evidence_with(self, problem: Problem, control: Control | None) -> Evidence:
        return weighted_evidence(
            problem, control, normalised=self.weighted, whole_episode=self.whole_episode
        )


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
