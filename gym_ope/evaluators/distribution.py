"""The whole distribution of a policy's returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.data import Dataset
from gym_ope.evaluators.base import Evaluator, solve
from gym_ope.evaluators.weighted import weighted_estimate
from gym_ope.inference import Estimate
from gym_ope.inference.distribution import ReturnDistribution
from gym_ope.nuisance.log import Log
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import Ratios, weights_from


def return_distribution(
    data: Dataset, policy: Any, *, gamma: float = 1.0, seed: int | None = 0
) -> ReturnDistribution:
    """The CDF `F(x) = sum_i w_i [return_i <= x] / sum_i w_i`, with its quantiles and CVaR.

    `w_i` is a whole episode's importance weight, so the assumptions are those of `IS`.

    >>> import gym_ope
    >>> def safe(epsilon):
    ...     return gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=epsilon)
    >>> data = gym_ope.collect("SparseGrid-v0", safe(0.3), 1000, seed=0)
    >>> returns = return_distribution(data, safe(0.1), gamma=0.98)
    >>> bool(returns.cvar(0.1) < returns.quantile(0.1) < returns.quantile(0.5))
    True
    """
    problem = Problem(Log(data, gamma, seed), policy)
    estimate, log_weights, missing = weigh_episodes(problem, problem.ratios)
    weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True, initial=-1e300))
    return ReturnDistribution(problem.log.episode_returns, weights, missing, estimate)


class WeighedEpisodes(NamedTuple):
    """The finished episodes' log-weights, with a row for the ratios and for each of their rivals.

    `missing` is the share of the target's episodes that they do not stand for.
    """

    estimate: Estimate
    log_weights: Array
    missing: float


@dataclass(frozen=True)
class _WeightedMean(Evaluator[Estimate]):
    ratios: Ratios

    @property
    def name(self) -> str:
        return "weighted IS"

    def estimate(self, problem: Problem) -> Estimate:
        return weighted_estimate(
            problem, None, normalised=True, whole_episode=True, ratios=self.ratios
        )


def weigh_episodes(problem: Problem, ratios: Ratios) -> WeighedEpisodes:
    estimate = solve(_WeightedMean(ratios), problem)
    log_weights = [
        weights_from(problem.log, logs, whole_episode=True).log_final[problem.data.finished]
        for logs in (ratios.logs, *ratios.rivals)
    ]
    missing = max(estimate.diagnostics[key] for key in ("mass_outside_data", "untried_action_mass"))
    return WeighedEpisodes(estimate, np.stack(log_weights), 1.0 if ratios.false else missing)
