"""The experts of a mixture: fitting them, drawing from them, and ranking them on the log."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gym_ope.batches import Array, by_value, concatenate, map_leaves, take
from gym_ope.dynamics import Dynamics, Outcome, Query, fit_dynamics
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.mixture.bound import Lipschitz
from gym_ope.dynamics.mixture.errors import EstimatedErrors, TrueErrors
from gym_ope.dynamics.mixture.index import NearestTransition, NeighbourIndex
from gym_ope.dynamics.mixture.metric import Distance, make_metric
from gym_ope.dynamics.residuals import is_random
from gym_ope.dynamics.stitching import Nearest
from gym_ope.dynamics.validation import Windows
from gym_ope.inference.uncertainty import error_of_mean
from gym_ope.nuisance.log import FittedLog

_NEGLIGIBLE = 1e-4  # a share of the usual distance
_SIGNIFICANT = 3.0  # in standard errors


@dataclass(frozen=True)
class Experts:
    """The models, their (N, experts, 2) errors at a query, and the bound's constants."""

    models: Sequence[Dynamics]
    errors: Callable[[Query], Array]
    constants: Lipschitz
    index: NeighbourIndex

    def sample(self, query: Query, choices: Array, rng: np.random.Generator) -> Outcome:
        """Each row's outcome, drawn from the expert chosen for it."""
        groups = list(by_value(choices))
        parts = [self.models[own].sample(query.take(rows), rng) for own, rows in groups]
        order = np.argsort(np.concatenate([rows for _, rows in groups]))
        observations, rewards, ended = take(concatenate(parts), order)
        typed = map_leaves(lambda new, old: new.astype(old.dtype), observations, query.observations)
        return Outcome(typed, rewards, ended)

    @property
    def has_ensemble(self) -> bool:
        return any(expert.is_ensemble for expert in self.models)

    @cached_property
    def is_random(self) -> bool:
        return any(is_random(expert) for expert in self.models)


def _fit_models(log: FittedLog, models: Sequence[Any] | None) -> tuple[Dynamics, ...]:
    """By default, the best model of the whole log, and then the nearest logged transition."""
    if models is not None:
        return tuple(fit_dynamics(log, model) for model in models)
    # Where numeric states recur, "auto" is a table, which would add nothing to "nearest".
    is_numeric = models_of(log).transitions.coordinates.numeric.any()
    general = models_of(log).ranked[0].model if is_numeric else fit_dynamics(log, "auto")
    return general, fit_dynamics(log, "nearest")


def fit_experts(
    log: FittedLog,
    models: Sequence[Any] | None,
    metric: Callable[..., Any] | None = None,
    true_model: Any = None,
    lipschitz: tuple[float, float] | None = None,
) -> Experts:
    """Fit the experts, and estimate whatever is not given."""
    fitted = _fit_models(log, models)
    # A function need not be hashable, but its `__call__` is.
    experts = log.shared(_estimated, fitted, metric and metric.__call__)  # type: ignore[operator]
    if lipschitz is not None:
        experts = replace(experts, constants=Lipschitz(*map(float, lipschitz)))
    if true_model is not None:
        truth = fit_dynamics(log, true_model)
        experts = replace(experts, errors=TrueErrors(experts.index, experts.models, truth))
    return experts


def _estimated(
    log: FittedLog, experts: Sequence[Dynamics], metric: Callable[..., Any] | None
) -> Experts:
    index = NeighbourIndex(experts[0].transitions, make_metric(log, metric))
    if type(index.metric) is not Distance:  # "nearest" measures in standard coordinates
        experts = [NearestTransition(index) if isinstance(own, Nearest) else own for own in experts]
    errors = EstimatedErrors(index, experts)
    return Experts(experts, errors, errors.constants, index)


def best_on_replays(index: NeighbourIndex, experts: Sequence[Dynamics]) -> int:
    """The expert with the least multi-step energy score, in the state times in the rewards.

    One that is listed later must be better by more than chance explains.
    """
    windows, rewards = Windows(index.transitions), index.transitions.log.data.rewards
    if len(windows.firsts) < 2:
        return 0
    floors = _NEGLIGIBLE * np.array([index.metric.spread, np.abs(rewards).mean() or 1.0])
    scores = np.array([_energy_scores(index, windows, expert) for expert in experts]) + floors
    means = scores.mean(axis=1, keepdims=True)
    # Each stretch's part in the logarithm of the product.
    parts, best = (np.log(means) + scores / means).sum(axis=2), 0
    for rival in range(1, len(experts)):
        gains = parts[best] - parts[rival]
        if gains.mean() > _SIGNIFICANT * error_of_mean(gains) + _NEGLIGIBLE:
            best = rival
    return best


def _energy_scores(index: NeighbourIndex, windows: Windows, expert: Dynamics) -> Array:
    """(stretches, 2). Replay the logged actions twice, feeding draws back in, summing rewards."""
    log, count = index.transitions.log, len(windows.firsts)
    data, rng = log.data, log.rng("records")
    start = Outcome(take(data.observations, windows.firsts), np.zeros(count), np.zeros(count, bool))
    first, second, real, totals = start, start, start, np.zeros((count, 2))

    def advanced(before: Outcome, rows: Array) -> Outcome:
        # Where a replay has ended and the episode has not, it goes on from the logged state.
        places = np.arange(len(rows)) + len(before.rewards) * before.terminated[: len(rows)]
        states, earned = take(concatenate([before[:2], real[:2]]), places)
        query = Query(states, data.actions[rows], data.steps[rows], windows.members[: len(rows)])
        after = expert.sample(query, rng)
        return after._replace(rewards=earned + after.rewards)

    for rows in windows.rows:
        first, second = advanced(first, rows), advanced(second, rows)
        earned = real.rewards[: len(rows)] + data.rewards[rows]
        real = Outcome(take(data.next_observations, rows), earned, data.terminated[rows])
        totals[: len(rows)] += index.metric.energy_score(first, second, real)[0]
    return totals / len(windows.rows)
