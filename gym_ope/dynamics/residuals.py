"""A dynamics model's held-out Bellman residuals, and the weights that carry them to the target.

With V the model's own value function, a logged row's residual at step t is

    delta_t = r - E_model[r] + gamma * (V_{t+1}(s') - E_model[V_{t+1}(s')]).

V is a regression on simulated returns, `sum_j b_j(t) V_j(s)`. So each row has a few errors, one for
the reward and one for each V_j, and its residual at any step is a weighted sum of them. An exact
model has none, however rough V is.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import (
    Array,
    Batch,
    by_value,
    chunks,
    concatenate,
    leaves,
    read_entries,
    some_rows,
    take,
    with_entries,
)
from gym_ope.data import Dataset
from gym_ope.dynamics.base import Dynamics, Outcome, Query
from gym_ope.dynamics.extrapolation import returns_to_go
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.history import HistoryLog
from gym_ope.dynamics.neighbours import searcher
from gym_ope.dynamics.simulation import explore
from gym_ope.inference.constants import NOTICEABLE_MASS, SHARED_ERROR
from gym_ope.inference.ladder import Residuals
from gym_ope.inference.weights import capped_exp
from gym_ope.learners.ridge import Balance
from gym_ope.nuisance.features import RadialBasis, time_basis
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.states import number_actions

MOST_ROWS, _MOST_VALUES = 400_000, 2**27  # of the log, and of its observations
_SIMULATED_ROWS = 12_000
_ROWS_A_FEATURE, _MOST_FEATURES = 40, 64
_DRAWS = 200_000  # in all, for the model's expectations
_PRINTS = 4096
_LARGEST_INTERACTION = 0.5  # of a residual's deviation
_PENALTIES = np.geomspace(1e-2, 1e5, 15)


class Correction(NamedTuple):
    """The bias under the ratio of frequencies, those `ratios` by row, and the residuals left.

    `explained` is each episode's share of the bias. `values` are V's coefficients, and `unchecked`
    is how far an item may suit the target's states in ways that the weights cannot see.
    """

    bias: float
    influence: Array
    explained: Array
    ratios: Array
    residuals: Residuals
    values: Array
    unchecked: Array


class Features:
    """Functions of the state, and of the state and action, on which weights balance the log."""

    def __init__(self, log: FittedLog) -> None:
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
        if not self._log.step_masks[0].all():
            is_last = (data.steps[rows] == data.horizon - 1)[:, None]
            columns.append(is_last * np.column_stack([np.ones(len(rows)), actions, linear]))
        return np.hstack(columns)

    @cached_property
    def logged_pairs(self) -> Array:
        data = self._log.data
        pairs = np.empty((len(self.rows), self.pairs(data, self.rows[:1]).shape[1]), np.float32)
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


class Corrector:
    """What the bias of `simulated` episodes needs, whatever the reward.

    Where `models` took turns, `infos["expert"]` names each row's.
    """

    def __init__(
        self, posed: Problem, problem: Problem, models: Sequence[Dynamics], simulated: Dataset
    ) -> None:
        log, data, features = posed.log, posed.data, posed.log.shared(Features)
        self._log, self._models, self.rows = log, models, (rows := features.rows)
        experts = simulated.infos.get("expert", np.zeros(simulated.n_steps, np.int64))
        self.leader = models[int(np.bincount(experts).argmax())]
        self.explored = explore(posed, self.leader)
        self._experts = _experts_at(log, simulated, experts)
        self._regression = _ValueRegression(log, (simulated, self.explored))

        # Each feature's discounted sum over the target's episodes, for each of the errors.
        # No weights on the log can stand for rows outside it, which have a bound of their own.
        some = some_rows(simulated.n_steps, 2 * _SIMULATED_ROWS, log.rng("occupancy"))
        steps, inside = simulated.steps[some], features.inside(take(simulated.observations, some))
        mass = inside * log.discounts[steps] * simulated.n_steps / len(some) / len(simulated)
        totals = features.pairs(simulated, some).T @ (mass[:, None] * _loadings(log, steps))

        # The tests of the past weigh the present action only as far as that doubles their variance.
        # So does the correction among many actions, where models share strength across them.
        full, self._shifts = (part[rows] for part in problem.action_weights)
        self._followed, recorded = (part[rows] for part in problem.log.presence)
        tempered, self._unchecked = 1 + (full - 1) / max(full.std(), 1), np.zeros(0)
        if count := models_of(log).transitions.n_items:
            self._unchecked = _unchecked_share(problem, rows) * mass.sum()
            if log.knowledge.action_features is None:
                tempered = _item_ratios(data, rows, simulated, count)
            else:  # The features test most of it.
                self._unchecked *= SHARED_ERROR
        shares_strength, self._weights = (
            models_of(log).transitions.n_listed == 1,
            tempered * recorded,
        )
        self._balance = self._tested = Balance(
            features.logged_pairs, self._weights if shares_strength else full * recorded
        )
        if full.std() > 1 and not shares_strength:
            self._tested = Balance(features.logged_pairs, self._weights)
        self._ratios = self._balance.ratios(totals)
        self._room = np.maximum(1 - self._balance.leverage(), 0.1)

    def __call__(
        self, simulated: Dataset, explored: Dataset, reward_misses: Array | None = None
    ) -> Correction:
        """For the rewards of these episodes, which are the model's own unless `reward_misses`
        gives their held-out errors."""
        log, data, rows, ratios = self._log, self._log.data, self.rows, self._ratios
        values = self._regression.coefficients((simulated, explored))
        errors = np.empty((len(rows), 1 + values.shape[1]))
        for expert, own in by_value(self._experts):
            paid, onward = self._models[expert].shared(_state_misses)
            for part in chunks(len(own), len(values)):
                errors[own[part]] = np.column_stack([paid[own[part]], onward[own[part]] @ values])
        if reward_misses is not None:
            errors[:, 0] = reward_misses

        left = errors - self._balance.fitted(errors)
        terms, raw = (np.einsum("nc,nc->n", ratios, each) for each in (left, errors))
        influence, explained = (
            np.bincount(data.episodes[rows], each, len(data)) * len(data)
            for each in (terms / self._room, raw - terms / self._room)
        )
        if self._tested is not self._balance:
            left = errors - self._tested.fitted(errors)
        loadings = _loadings(log, data.steps[rows])
        residuals = Residuals(
            episodes=data.episodes[rows],
            steps=data.steps[rows],
            discounts=log.discounts[data.steps[rows]] * self._followed,
            own=np.einsum("nc,nc->n", loadings, left),
            pooled=left @ loadings.mean(axis=0),
            weights=self._weights,
            shifts=self._shifts,
            fitted=self._tested.fitted,
        )
        influence -= influence.mean()
        unchecked = self._unchecked * residuals.own.std()
        return Correction(
            float(raw.sum()), influence, explained, ratios[:, 0], residuals, values, unchecked
        )


def backed_up(log: FittedLog, values: Array, steps: Array, outcome: Outcome) -> Array:
    """`r + gamma V(s')` at these steps, for a V with these coefficients."""
    onward = (
        log.shared(Features).states(outcome.observations) @ values * _loadings(log, steps)[:, 1:]
    )
    return np.asarray(outcome.rewards + ~outcome.terminated * onward.sum(axis=1))


def _item_ratios(data: Dataset, rows: Array, simulated: Dataset, count: int) -> Array:
    """Features cannot tell so many items apart, so each row weighs as the target uses its item."""
    logged, wanted = (
        number_actions(x, data.action_space) for x in (data.actions[rows], simulated.actions)
    )
    ratios = np.bincount(wanted, minlength=count)[logged] / np.bincount(logged)[logged]
    ratios = ratios * len(logged) / len(wanted)
    return np.asarray(ratios + max(1 - ratios.mean(), NOTICEABLE_MASS))


def _unchecked_share(problem: Problem, rows: Array) -> Array:
    """Only rows with the target's own item test how it suits the state. Its norm is the share of
    a residual that they leave open, and policies that choose alike have like vectors."""
    assert problem.any_ratios is not None
    ratios = capped_exp(problem.any_ratios.logs[rows]) + 1e-12
    prints = np.bincount(np.arange(len(rows)) % _PRINTS, ratios)
    share = np.linalg.norm(ratios) / ratios.sum() if ratios.max() > 1e-9 else 1.0
    return np.asarray(min(share, _LARGEST_INTERACTION) * prints / np.linalg.norm(prints))


def misses_of(model: Dynamics, measure: Callable[[Query, Outcome, bool], Array]) -> Iterator[Array]:
    """`measure(query, outcome, is_logged)` less the model's held-out mean, for each chunk of the
    checked rows."""
    log = model.transitions.log
    data, checked, rng = log.data, log.shared(Features).rows, log.rng("expectations")
    budget = _DRAWS // (5 if model.is_slow else 1)
    draws = int(np.clip(budget // len(checked), 2, 32)) if is_random(model) else 1
    for part in chunks(len(checked), max(model.coordinates.size, 512)):
        query = model.held_out(rows := checked[part])
        samples = [model.sample(query, rng) for _ in range(draws)]
        logged = Outcome(*take((data.next_observations, data.rewards, data.terminated), rows))
        if log.gaps:  # What was not measured cannot refute the model.
            gaps, guess = log.gaps, model.predict(query).observations
            sides = (read_entries(x, gaps.values) for x in (guess, logged.observations))
            known = np.where(gaps.next_missing[rows][:, gaps.filtered], *sides)
            logged = logged._replace(
                observations=with_entries(logged.observations, gaps.values, known)
            )
        expected = sum(measure(query, outcome, False) for outcome in samples) / draws
        yield measure(query, logged, True) - expected


def is_random(model: Dynamics) -> bool:
    log = model.transitions.log
    rows, rng = log.shared(Features).rows, log.rng("randomness")
    probe = model.held_out(rows[:: len(rows) // 256 + 1])
    once, again = (leaves(tuple(model.sample(probe, rng))) for _ in range(2))
    return not all(map(np.array_equal, once, again))


def _state_misses(model: Dynamics) -> tuple[Array, Array]:
    """Of the reward, and of the next state's features."""
    states = model.transitions.log.shared(Features).states

    def measure(_: Query, outcome: Outcome, __: bool) -> Array:
        onward = states(outcome.observations) * ~outcome.terminated[:, None]
        return np.column_stack([outcome.rewards, onward])

    parts = [(x[:, 0].copy(), x[:, 1:].astype(np.float32)) for x in misses_of(model, measure)]
    paid, onward = concatenate(parts)
    return paid, onward


def _experts_at(log: FittedLog, simulated: Dataset, experts: Array) -> Array:
    """For each checked row, the expert that the nearest simulated row used."""
    rows, transitions = log.shared(Features).rows, models_of(log).transitions
    if not np.ptp(experts):
        return np.full(len(rows), experts[0])
    some = some_rows(len(experts), _SIMULATED_ROWS, log.rng("experts"))
    states = transitions.coordinates.encode(take(simulated.observations, some))
    search = searcher(transitions.inputs(states, simulated.actions[some]).joined())
    return np.asarray(experts[some][search(transitions.before(rows).joined(), 1)[1][:, 0]])


def _loadings(log: FittedLog, steps: Array) -> Array:
    """What each of a row's errors adds to its residual at these steps."""
    return np.column_stack([np.ones(len(steps)), log.gamma * time_basis(log, steps + 1)])


class _ValueRegression:
    """Ridge regression of simulated returns. Half of the episodes choose the penalty."""

    def __init__(self, log: FittedLog, simulated: Sequence[Dataset]) -> None:
        features, rng, self._gamma = log.shared(Features), log.rng("values"), log.gamma
        self._parts: list[tuple[Array, Array, Array, Array]] = []
        grams: list[Any] = [0, 0]
        for episodes in simulated:
            chances = rng.random(episodes.n_steps) - (episodes.steps == 0) * 0.5
            count = min(_SIMULATED_ROWS, len(chances))
            rows = np.sort(np.argpartition(chances, count - 1)[:count])
            states = features.states(take(episodes.observations, rows))
            clock, halves = (
                time_basis(log, episodes.infos["step"][rows]),
                episodes.episodes[rows] % 2,
            )
            self._parts.append((rows, states, clock, halves))
            for half in (0, 1):
                own = halves == half
                design = (states[own, :, None] * clock[own, None]).reshape(
                    -1, states.shape[1] * clock.shape[1]
                )
                grams[half] = grams[half] + design.T @ design
        # The constant and the linear features are hardly shrunk.
        scale = np.ones(states.shape[1])
        scale[0], scale[1 : 1 + features.n_linear] = 1e2, 5
        self._grams, self._scale = grams, scale.repeat(clock.shape[1])
        sizes, axes = np.linalg.eigh(grams[0] * self._scale * self._scale[:, None])
        self._sizes, self._axes = np.maximum(sizes, 0), axes * self._scale[:, None]

    def coefficients(self, simulated: Sequence[Dataset]) -> Array:
        """(features, time scales), for the rewards that the same episodes have here."""
        moments: list[Any] = [0, 0]
        for episodes, (rows, states, clock, halves) in zip(simulated, self._parts, strict=True):
            returns = returns_to_go(episodes, self._gamma)[rows]
            for half in (0, 1):
                moments[half] += (
                    states.T @ (clock * (returns * (halves == half))[:, None])
                ).ravel()
        fits = self._axes @ (
            (moments[0] @ self._axes)[:, None] / (self._sizes[:, None] + _PENALTIES)
        )
        losses = np.einsum("kp,kp->p", fits, self._grams[1] @ fits - 2 * moments[1][:, None])
        penalty = np.diag(_PENALTIES[losses.argmin()] / self._scale**2)
        coefficients = np.linalg.solve(sum(self._grams) + penalty, sum(moments))
        return np.asarray(coefficients.reshape(states.shape[1], -1))
