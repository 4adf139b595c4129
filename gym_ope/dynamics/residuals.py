"""A dynamics model's held-out Bellman residuals, and the weights that carry them to the target.

With V the model's own value function, a logged row's residual at step t is

    delta_t = r - E_model[r] + gamma * (V_{t+1}(s') - E_model[V_{t+1}(s')]).

V is a regression on simulated returns, `sum_j b_j(t) V_j(s)`. So each row has a few errors, one for
the reward and one for each V_j, and its residual at any step is a weighted sum of them. An exact
model has none, however rough V is.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, by_value, chunks, leaves, some_rows, take
from gym_ope.data import Dataset
from gym_ope.dynamics.base import Dynamics
from gym_ope.dynamics.extrapolation import returns_to_go
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.history import HistoryLog
from gym_ope.dynamics.neighbours import searcher
from gym_ope.dynamics.simulation import Rollouts, explore
from gym_ope.inference.constants import NOTICEABLE_MASS
from gym_ope.inference.ladder import Balance, Residuals
from gym_ope.nuisance.features import RadialBasis, time_basis
from gym_ope.nuisance.log import Log
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import ActionWeights
from gym_ope.nuisance.states import number_actions

MOST_ROWS, _MOST_VALUES = 400_000, 2**27  # of the log, and of its observations
_SIMULATED_ROWS = 12_000
_ROWS_A_FEATURE, _MOST_FEATURES = 40, 64
_DRAWS = 200_000  # in all, for the model's expectations
_PENALTIES = np.geomspace(1e-2, 1e5, 15)


class Correction(NamedTuple):
    """The bias under the ratio of frequencies, those `ratios` by row, and the residuals left."""

    bias: float
    influence: Array
    ratios: Array
    residuals: Residuals


class Features:
    """Functions of the state, and of the state and action, on which weights balance the log."""

    def __init__(self, log: Log) -> None:
        self._log, self._base = log, log.base if isinstance(log, HistoryLog) else log
        data, transitions = log.data, models_of(log).transitions
        most = min(MOST_ROWS, _MOST_VALUES // transitions.coordinates.size)
        order = log.rng("checked").permutation(len(data))
        chosen = order[np.cumsum(data.lengths[order]) - data.lengths[order] < most]
        self.rows: Array = np.flatnonzero(np.isin(data.episodes, chosen) & (data.steps < most))
        self.n_linear: int = self._base.encoder.sample.shape[1]
        size = min(len(self.rows) // _ROWS_A_FEATURE, _MOST_FEATURES)
        self._basis = RadialBasis(self._base.encoder.sample, size, log.rng("balance"))
        if log is not self._base:
            history = data.observations[1]
            self._history = history.mean(axis=0), np.maximum(history.std(axis=0), 1e-9)

    def states(self, observations: Batch) -> Array:
        return self._parts(observations)[0]

    def inside(self, observations: Batch) -> Array:
        """1 within the logged range of every coordinate, falling to 0 a deviation past it."""
        seen = self._plain(observations)
        return np.asarray(1 - np.minimum(models_of(self._base).support.overshoots(seen), 1))

    def pairs(self, data: Dataset, rows: Array) -> Array:
        states, linear = self._parts(take(data.observations, rows))
        actions = self._base.action_basis(data.actions[rows])[:, 1:]
        columns = [states, actions]
        if actions.shape[1] * linear.shape[1] <= _MOST_FEATURES:
            columns.append((actions[:, :, None] * linear[:, None]).reshape(len(rows), -1))
        if not self._log.pools[0].all():
            is_last = (data.steps[rows] == data.horizon - 1)[:, None]
            columns.append(is_last * np.column_stack([np.ones(len(rows)), actions, linear]))
        return np.hstack(columns)

    @cached_property
    def logged_pairs(self) -> Array:
        data = self._log.data
        pairs = np.empty((len(self.rows), self.pairs(data, self.rows[:1]).shape[1]))
        for part in chunks(len(pairs), 8 * pairs.shape[1]):
            pairs[part] = self.pairs(data, self.rows[part])
        return pairs

    def _parts(self, observations: Batch) -> tuple[Array, Array]:
        """All the features, and the linear ones. The history counts only as a sum of effects."""
        encoded = self._base.encoder.encode(self._plain(observations)).astype(np.float32)
        if self._log is self._base:
            return self._basis(encoded), encoded / 2
        history = (observations[1] - self._history[0]) / self._history[1]
        return np.hstack([self._basis(encoded), history]), np.hstack([encoded / 2, history])

    def _plain(self, observations: Batch) -> Batch:
        return observations if self._log is self._base else observations[0]


def correction(
    problem: Problem, models: Sequence[Dynamics], rollouts: Rollouts, weights: ActionWeights
) -> Correction:
    """The bias of `rollouts`. Where `models` took turns, `infos["expert"]` names each row's."""
    log, data, features = problem.log, problem.data, problem.log.shared(Features)
    rows, simulated = features.rows, rollouts.trajectories
    experts = simulated.infos.get("expert", np.zeros(simulated.n_steps, np.int64))
    values = _value_coefficients(problem, models[int(np.bincount(experts).argmax())], simulated)
    errors = np.empty((len(rows), 1 + values.shape[1]))
    for expert, own in by_value(_experts_at(log, simulated, experts)):
        misses = log.shared(_misses, models[expert])[own]
        errors[own] = np.column_stack([misses[:, 0], misses[:, 1:] @ values])

    # Each feature's discounted sum over the target's episodes, for each of the errors.
    # No weights on the log can stand for rows outside it, which have a bound of their own.
    some = some_rows(simulated.n_steps, 2 * _SIMULATED_ROWS, log.rng("occupancy"))
    steps, inside = simulated.steps[some], features.inside(take(simulated.observations, some))
    mass = inside * log.discounts[steps] * simulated.n_steps / len(some) / len(simulated)
    totals = features.pairs(simulated, some).T @ (mass[:, None] * _loadings(log, steps))

    # The tests of the past weigh the present action only as far as that doubles their variance.
    # So does the correction among many actions, where models share strength across them.
    full = weights.ratios[rows]
    tempered = 1 + (full - 1) / max(full.std(), 1)
    if count := models_of(log).transitions.n_items:
        tempered = _item_ratios(data, rows, simulated, count)
    shares_strength = models_of(log).transitions.n_cells == 1
    balance = Balance(features.logged_pairs, tempered if shares_strength else full)
    ratios, left = balance.ratios(totals), errors - balance.fitted(errors)
    terms = np.einsum("nc,nc->n", ratios, left) / np.maximum(1 - balance.leverage(), 0.1)
    influence = np.bincount(data.episodes[rows], terms, len(data)) * len(data)
    if full.std() > 1 and not shares_strength:
        balance = Balance(features.logged_pairs, tempered)
        left = errors - balance.fitted(errors)
    loadings = _loadings(log, data.steps[rows])
    residuals = Residuals(
        episodes=data.episodes[rows],
        steps=data.steps[rows],
        discounts=log.discounts[data.steps[rows]],
        own=np.einsum("nc,nc->n", loadings, left),
        pooled=left @ loadings.mean(axis=0),
        weights=tempered,
        shifts=weights.shifts[rows],
        fitted=balance.fitted,
    )
    return Correction(
        float((ratios * errors).sum()), influence - influence.mean(), ratios[:, 0], residuals
    )


def _item_ratios(data: Dataset, rows: Array, simulated: Dataset, count: int) -> Array:
    """Features cannot tell so many items apart, so each row weighs as the target uses its item."""
    logged, wanted = (
        number_actions(x, data.action_space) for x in (data.actions[rows], simulated.actions)
    )
    ratios = np.bincount(wanted, minlength=count)[logged] / np.bincount(logged)[logged]
    ratios = ratios * len(logged) / len(wanted)
    return np.asarray(ratios + max(1 - ratios.mean(), NOTICEABLE_MASS))


def _misses(log: Log, model: Dynamics) -> Array:
    """Each row's reward and next state's features, less the model's held-out expectation."""
    data, features, rng = log.data, log.shared(Features), log.rng("expectations")

    def outcome(successors: Batch, rewards: Array, terminated: Array) -> Array:
        return np.column_stack([rewards, features.states(successors) * ~terminated[:, None]])

    probe = model.held_out(features.rows[:: len(features.rows) // 256 + 1])
    once, again = (leaves(tuple(model.sample(probe, rng))) for _ in range(2))
    is_random = not all(map(np.array_equal, once, again))
    budget = _DRAWS // (5 if model.is_slow else 1)
    draws, parts = int(np.clip(budget // len(features.rows), 2, 32)) if is_random else 1, []
    for part in chunks(len(features.rows), max(model.coordinates.size, 512)):
        rows = features.rows[part]
        query = model.held_out(rows)
        expected = sum(outcome(*model.sample(query, rng)) for _ in range(draws)) / draws
        logged = take((data.next_observations, data.rewards, data.terminated), rows)
        parts.append(outcome(*logged) - expected)
    return np.concatenate(parts)


def _experts_at(log: Log, simulated: Dataset, experts: Array) -> Array:
    """For each checked row, the expert that the nearest simulated row used."""
    rows, transitions = log.shared(Features).rows, models_of(log).transitions
    if not np.ptp(experts):
        return np.full(len(rows), experts[0])
    some = some_rows(len(experts), _SIMULATED_ROWS, log.rng("experts"))
    states = transitions.coordinates.encode(take(simulated.observations, some))
    search = searcher(transitions.inputs(states, simulated.actions[some]).joined())
    return np.asarray(experts[some][search(transitions.before(rows).joined(), 1)[1][:, 0]])


def _loadings(log: Log, steps: Array) -> Array:
    """What each of a row's errors adds to its residual at these steps."""
    return np.column_stack([np.ones(len(steps)), log.gamma * time_basis(log, steps + 1)])


def _value_coefficients(problem: Problem, model: Dynamics, simulated: Dataset) -> Array:
    """(features, time scales): ridge regression of simulated returns, from logged states too."""
    log, features, rng = problem.log, problem.log.shared(Features), problem.log.rng("values")
    grams, moments = [], []
    for episodes, first_steps in ((simulated, 0), explore(problem, model)):
        chances = rng.random(episodes.n_steps) - (episodes.steps == 0) * 0.5
        rows = np.sort(
            np.argpartition(chances, min(_SIMULATED_ROWS, len(chances)) - 1)[:_SIMULATED_ROWS]
        )
        steps = (
            np.repeat(np.broadcast_to(first_steps, len(episodes)), episodes.lengths)
            + episodes.steps
        )[rows]
        states, clock = features.states(take(episodes.observations, rows)), time_basis(log, steps)
        returns, halves = returns_to_go(episodes, log.gamma)[rows], episodes.episodes[rows] % 2
        for half in (halves == 0, halves == 1):
            design = (states[half, :, None] * clock[half, None]).reshape(
                half.sum(), states.shape[1] * clock.shape[1]
            )
            grams.append(design.T @ design)
            moments.append(design.T @ returns[half])
    (gram, other_gram), (moment, other_moment) = (np.add(x[:2], x[2:]) for x in (grams, moments))
    # The constant and the linear features are hardly shrunk.
    scale = np.ones(states.shape[1])
    scale[0], scale[1 : 1 + features.n_linear] = 1e2, 5
    scale = scale.repeat(clock.shape[1])
    sizes, axes = np.linalg.eigh(gram * scale * scale[:, None])
    axes = axes * scale[:, None]
    fits = axes @ ((moment @ axes)[:, None] / (np.maximum(sizes, 0)[:, None] + _PENALTIES))
    losses = np.einsum("kp,kp->p", fits, other_gram @ fits - 2 * other_moment[:, None])
    penalty = np.diag(_PENALTIES[losses.argmin()] / scale**2)
    coefficients = np.linalg.solve(gram + other_gram + penalty, moment + other_moment)
    return np.asarray(coefficients.reshape(states.shape[1], -1))
