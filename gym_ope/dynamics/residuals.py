"""A dynamics model's held-out Bellman residuals, and the weights that carry them to the target.

With V the model's own value function, a logged row's residual at step t is

    delta_t = r - E_model[r] + gamma * (V_{t+1}(s') - E_model[V_{t+1}(s')]).

V is a regression on simulated returns, `sum_j b_j(t) V_j(s)`. So each row has a few errors, one for
the reward and one for each V_j, and its residual at any step is a weighted sum of them. An exact
model has none, however rough V is.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gym_ope.batches import (
    Array,
    chunks,
    concatenate,
    read_entries,
    some_rows,
    with_entries,
)
from gym_ope.data import Dataset
from gym_ope.dynamics.extrapolation import SupportDistance, returns_to_go
from gym_ope.dynamics.features import Features
from gym_ope.dynamics.gaps import Gaps
from gym_ope.dynamics.model import Outcome, State
from gym_ope.dynamics.simulation import Rollouts
from gym_ope.dynamics.transitions import Transitions
from gym_ope.inference.constants import NOTICEABLE_MASS, SHARED_ERROR
from gym_ope.inference.ladder import Residuals
from gym_ope.inference.weights import capped_exp
from gym_ope.learners.ridge import Balance, cross_validated
from gym_ope.nuisance.features import time_basis
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.states import number_actions

_SIMULATED_ROWS = 12_000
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


class Corrector:
    """What the bias of the `simulated` rollouts needs, whatever the reward.

    `explored` rollouts start all over the log, so that V is known there too.
    """

    def __init__(
        self,
        problem: Problem,
        logged: Transitions,
        support: SupportDistance,
        simulated: Rollouts,
        explored: Rollouts,
    ) -> None:
        log, episodes, features = problem.log, simulated.trajectories, logged.shared(Features)
        self._logged, self.rows = logged, (rows := features.rows)
        self._regression = _ValueRegression(logged, (simulated, explored))

        # Each feature's discounted sum over the target's episodes, for each of the errors.
        # No weights on the log can stand for rows outside it, which have a bound of their own.
        some = some_rows(episodes.n_steps, 2 * _SIMULATED_ROWS, log.rng("occupancy"))
        state, steps = simulated.states.take(some), episodes.steps[some]
        inside = 1 - np.minimum(support.overshoots(state.observations), 1)
        mass = inside * log.discounts[steps] * episodes.n_steps / len(some) / len(episodes)
        pairs = features.pairs(logged.model.view(state), episodes.actions[some])
        totals = pairs.T @ (mass[:, None] * _loadings(log, steps))

        # Rows are weighted by the target's ratio for their action. Uneven weights make tests noisy,
        # so `tempered` ones are shrunk towards 1 until their variance is at most 1.
        full, self._shifts = (part[rows] for part in problem.action_weights)
        self._followed, recorded = (part[rows] for part in log.presence)
        tempered, self._unchecked = 1 + (full - 1) / max(full.std(), 1), np.zeros(0)
        if count := logged.encoder.n_items:
            self._unchecked = _unchecked_share(problem, rows) * mass.sum()
            if log.knowledge.action_features is None:
                tempered = _item_ratios(log.data, rows, episodes, count)
            else:  # The features test most of it.
                self._unchecked *= SHARED_ERROR
        # The correction takes the full weights only where each action has a fit of its own.
        self._weights, is_listed = tempered * recorded, logged.encoder.n_listed > 1
        self._balance = self._tested = Balance(
            features.checked, full * recorded if is_listed else self._weights
        )
        if full.std() > 1 and is_listed:
            self._tested = Balance(features.checked, self._weights)
        self._ratios = self._balance.ratios(totals)
        # A residual from a regression is too small by 1 less its row's leverage.
        self._room = np.maximum(1 - self._balance.leverage(), 0.1)

    def __call__(
        self, simulated: Dataset, explored: Dataset, reward_misses: Array | None = None
    ) -> Correction:
        """For the rewards of these episodes, which are the model's own unless `reward_misses`
        gives their held-out errors."""
        log, rows, ratios = self._logged.log, self.rows, self._ratios
        data, values = log.data, self._regression.coefficients((simulated, explored))
        paid, onward = self._logged.shared(_state_misses)
        errors = np.empty((len(rows), 1 + values.shape[1]))
        errors[:, 0] = paid if reward_misses is None else reward_misses
        for part in chunks(len(rows), len(values)):
            errors[part, 1:] = onward[part] @ values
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


def state_values(logged: Transitions, values: Array, state: State) -> Array:
    """V(s), for a V with these coefficients."""
    features = logged.shared(Features).states(logged.model.view(state))
    return np.asarray((features @ values * time_basis(logged.log, state.steps)).sum(axis=1))


def backed_up(logged: Transitions, values: Array, after: State, outcome: Outcome) -> Array:
    """`r + gamma V(s')`."""
    onward = logged.log.gamma * state_values(logged, values, after)
    return np.asarray(outcome.rewards + ~outcome.terminated * onward)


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


def held_out_draws(logged: Transitions) -> Iterator[tuple[Array, list[tuple[State, Outcome]]]]:
    """For each chunk of the checked rows, enough of the model's draws to give its means."""
    checked, rng = logged.shared(Features).rows, logged.log.rng("expectations")
    budget = _DRAWS // (5 if logged.model.is_slow else 1)
    count = int(np.clip(budget // len(checked), 2, 32)) if logged.is_random else 1
    for part in chunks(len(checked), max(logged.coordinates.size, 512)):
        yield checked[part], [logged.step(checked[part], rng) for _ in range(count)]


def _state_misses(logged: Transitions) -> tuple[Array, Array]:
    """Logged less expected, at the checked rows: (N,) of the reward, (N, F) of the next state."""
    features, view, parts = logged.shared(Features), logged.model.view, []

    def measured(seen: State, outcome: Outcome) -> Array:
        onward = features.states(seen) * ~outcome.terminated[:, None]
        return np.column_stack([outcome.rewards, onward])

    for rows, draws in held_out_draws(logged):
        real = logged.seen_next.take(rows)
        if (gaps := logged.model.layer(Gaps)) is not None:  # What was not measured refutes nothing.
            sides = view(logged.step(rows, None)[0]).observations, real.observations
            is_missing = read_entries(real.observations, gaps.counters) > 0
            known = np.where(is_missing, *(read_entries(x, gaps.estimated) for x in sides))
            real = real._replace(observations=with_entries(sides[1], gaps.estimated, known))
        expected = sum(measured(view(after), outcome) for after, outcome in draws) / len(draws)
        misses = measured(real, logged.outcomes(rows)) - expected
        # An ending by the clock says nothing of where other steps lead.
        misses[~logged.log.step_masks[0][rows], 1:] = 0
        parts.append((misses[:, 0].copy(), misses[:, 1:].astype(np.float32)))
    paid, onward = concatenate(parts)
    return paid, onward


def _loadings(log: FittedLog, steps: Array) -> Array:
    """What each of a row's errors adds to its residual at these steps."""
    return np.column_stack([np.ones(len(steps)), log.gamma * time_basis(log, steps + 1)])


class _ValueRegression:
    """Ridge regression of simulated returns. The odd episodes choose the penalty."""

    def __init__(self, logged: Transitions, simulated: Sequence[Rollouts]) -> None:
        log, features = logged.log, logged.shared(Features)
        rng, self._gamma, self._rows, parts = log.rng("values"), log.gamma, list[Array](), []
        for episodes, _, visited, *_ in simulated:
            chances = rng.random(episodes.n_steps) - (episodes.steps == 0) * 0.5
            count = min(_SIMULATED_ROWS, len(chances))
            self._rows.append(rows := np.sort(np.argpartition(chances, count - 1)[:count]))
            states = features.states(logged.model.view(visited.take(rows)))
            parts.append(
                (states, time_basis(log, visited.steps[rows]), episodes.episodes[rows] % 2)
            )
        self._states, self._clock, odd = concatenate(parts)
        self._halves, grams = (odd == 1, odd == 0), []
        for own in self._halves:
            design = self._states[own, :, None] * self._clock[own, None]
            design = design.reshape(-1, design.shape[1] * design.shape[2])
            grams.append(design.T @ design)
        self._grams = np.array([sum(grams), grams[1]])
        # The constant and the linear features are hardly shrunk.
        sizes = np.ones(self._states.shape[1])
        sizes[0], sizes[1 : 1 + features.n_linear] = 1e2, 5
        self._penalties = np.outer(_PENALTIES, sizes.repeat(self._clock.shape[1]) ** -2.0)

    def coefficients(self, simulated: Sequence[Dataset]) -> Array:
        """(features, time scales), for the rewards that the same episodes have here."""
        pairs = zip(simulated, self._rows, strict=True)
        returns = np.concatenate([returns_to_go(each, self._gamma)[rows] for each, rows in pairs])
        odd, even = (self._states.T @ (self._clock * (returns * x)[:, None]) for x in self._halves)
        moments = np.array([odd + even, even]).reshape(2, -1, 1)
        slopes = cross_validated(self._grams, moments, self._penalties, patience=len(_PENALTIES))
        return np.asarray(slopes[0].reshape(odd.shape))
