"""The whole distribution of a policy's returns."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.data import Dataset
from gym_ope.evaluators.auto import Auto
from gym_ope.evaluators.base import Evaluator, answer, solve
from gym_ope.evaluators.checker import checker_of
from gym_ope.evaluators.weighted import weighted_estimate
from gym_ope.inference import Concern, Estimate
from gym_ope.inference.conclusion import design_effect
from gym_ope.inference.constants import ENOUGH_EPISODES
from gym_ope.inference.distribution import ReturnDistribution, around_simulated
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import Ratios, weights_from
from gym_ope.nuisance.stream import scored_log
from gym_ope.parallel import thrifty_threads
from gym_ope.policies.randomness import seeded_globals

_NO_EPISODES = Concern(
    "unsupported",
    "A distribution of returns needs many episodes, and this log is a few long ones. "
    "`evaluate(..., average=True)` gives the reward per step.",
)


def return_distribution(
    data: Dataset, policy: Any, *, gamma: float = 1.0, seed: int | None = 0, reward: Any = None
) -> ReturnDistribution:
    """The CDF `F(x) = sum_i w_i [return_i <= x] / sum_i w_i`, with its quantiles and CVaR.

    `w_i` is a whole episode's importance weight, so the assumptions are those of `IS`. Where the
    weights say little, the returns are simulated in `Auto`'s model and moved to its estimate.
    `reward` is as in `evaluate`.

    >>> import gym_ope
    >>> def safe(epsilon):
    ...     return gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=epsilon)
    >>> data = gym_ope.collect("SparseGrid-v0", safe(0.3), 1000, seed=0)
    >>> returns = return_distribution(data, safe(0.1), gamma=0.98)
    >>> bool(returns.cvar(0.1) < returns.quantile(0.1) < returns.quantile(0.5))
    True
    """
    log = scored_log(data, gamma, seed, reward)
    with closing(Problem(log, policy)) as problem, seeded_globals(log.seed), thrifty_threads():
        found = distribution_of(problem)
    if not log.is_endless:
        return found
    return replace(
        found, estimate=replace(found.estimate, concerns=(_NO_EPISODES, *found.estimate.concerns))
    )


def distribution_of(problem: Problem, by_model: Estimate | None = None) -> ReturnDistribution:
    """By weights if they are worth enough episodes, or give the narrower interval."""
    log, weighed = problem.log, None
    _ = problem.target
    if not problem.policy.samples_only:
        estimate, logs, missing = weigh_episodes(problem, problem.ratios)
        weights = np.exp(logs - logs.max(axis=1, keepdims=True, initial=-1e300))
        dilution = design_effect(estimate.evidence)
        weighed = ReturnDistribution(log.episode_returns, weights, missing, estimate, dilution)
        enough = np.clip(len(log.data) / 4, ENOUGH_EPISODES, 10 * ENOUGH_EPISODES)
        is_sound = estimate.verdict != "unsupported" and estimate.effective_sample_size >= enough
        if is_sound or len(log.data) < ENOUGH_EPISODES:
            return weighed
        if not checker_of(problem).valuation.has_dynamics:
            return weighed
    estimate = by_model or answer(Auto(), log, problem)
    if weighed is not None:
        ours, theirs = (high - low for low, high in (estimate.interval, weighed.estimate.interval))
        if estimate.verdict == "unsupported" or not 2 * ours < theirs:
            return weighed
    found = checker_of(problem).valuation.summary
    size = min(len(log.data) / design_effect(estimate.evidence), len(found.returns))
    return around_simulated(found.returns, estimate, found.spreads, log.episode_returns, size)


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
        for logs in (ratios.logs, *ratios.alternatives(problem.log))
    ]
    missing = max(estimate.diagnostics[key] for key in ("mass_outside_data", "untried_action_mass"))
    return WeighedEpisodes(estimate, np.stack(log_weights), 1.0 if ratios.invalid else missing)
