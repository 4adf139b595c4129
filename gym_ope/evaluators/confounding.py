"""Bounds on a value when the behaviour policy saw something that the log does not hold."""

from dataclasses import replace
from typing import Any

import numpy as np

from gym_ope.batches import Array, is_finite_space
from gym_ope.data import Dataset
from gym_ope.evaluators.distribution import weigh_episodes
from gym_ope.inference.confounding import Sensitivity, check_odds_ratio, log_corrections, weakest
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import Ratios
from gym_ope.nuisance.stream import scored_log
from gym_ope.nuisance.support import inflated_ratios


def sensitivity(
    data: Dataset,
    policy: Any,
    odds_ratio: float = 2.0,
    *,
    dropout_odds_ratio: float | None = None,
    gamma: float = 1.0,
    seed: int | None = 0,
    reward: Any = None,
) -> Sensitivity:
    """The least and greatest `sum_i w_i return_i / sum_i w_i` that hidden confounding allows.

    At each step, the odds of the logged action, given all that the behaviour policy saw, may be
    up to `odds_ratio` times greater or less than those of the recorded or estimated propensity p.
    That multiplies the step's ratio by `p + (1 - p) * c`, for c from `1 / odds_ratio` to
    `odds_ratio`. For Box actions the factor is c itself. What is hidden may last a whole episode.

    The odds of being lost at each step may be off by `dropout_odds_ratio` in the same way, for
    reasons that the log does not hold. By default that is `odds_ratio` too. `reward` is as in
    `evaluate`.

    >>> import gym_ope
    >>> clinician = gym_ope.reference_policy("Sepsis-v0", "clinician", epsilon=0.05)
    >>> data = gym_ope.collect("Sepsis-v0", clinician, 1000, seed=0)
    >>> result = sensitivity(data, gym_ope.reference_policy("Sepsis-v0", "clinician"), 1.5)
    >>> result.bounds[0] < result.estimate.value < result.bounds[1]
    True
    """
    check_odds_ratio(odds_ratio)
    problem = Problem(log := scored_log(data, gamma, seed, reward), policy)
    ratios, data = problem.ratios, log.data
    propensities = _propensities(problem, ratios)

    def explains_ratios(strength: float) -> bool:
        return inflated_ratios(ratios.logs + log_corrections(propensities[0], 1 / strength)) is None

    # Ratios that average more than 1 are a sign of the very fault that is being allowed for.
    inflation = inflated_ratios(ratios.logs)
    doubts = tuple(doubt for doubt in ratios.concerns if doubt != inflation)
    estimate, log_weights, missing = weigh_episodes(problem, replace(ratios, concerns=doubts))
    rows = data.finished[data.episodes]
    return Sensitivity(
        odds_ratio=odds_ratio,
        dropout_odds_ratio=dropout_odds_ratio,
        staying=np.exp(-log.censoring.logs[rows].clip(min=0))
        if log.is_censored
        else np.ones(rows.sum()),
        least_odds_ratio=1.0 if doubts == ratios.concerns else weakest(explains_ratios),
        estimate=estimate,
        returns=problem.log.episode_returns,
        log_weights=log_weights,
        propensities=propensities[:, rows],
        episodes=(data.finished.cumsum() - 1)[data.episodes[rows]],
        missing=missing,
    )


def _propensities(problem: Problem, ratios: Ratios) -> Array:
    """Those behind the ratios and each of their rivals; 0 for a density, which has no odds."""
    others = len(ratios.alternatives(problem.log)) - len(ratios.rivals)  # models of dropout
    logs = np.stack([ratios.logs, *ratios.rivals, *[ratios.logs] * others])
    if not is_finite_space(problem.data.action_space):
        return np.zeros(logs.shape)
    target = problem.target.log_prob(problem.data.actions)
    # A step that the target never takes has no weight, whatever its propensity.
    return np.asarray(np.exp(np.minimum(target - np.where(np.isinf(logs), 0.0, logs), 0.0)))
