"""Draws for what a log lacks: the state after a cut, and an outcome that went unrecorded.

Models learn from the completed rows. The censoring weights undo them wherever rows are averaged.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gym_ope.batches import Array, is_finite_space, leaves, map_leaves, some_rows, take
from gym_ope.data import Dataset
from gym_ope.errors import LogError
from gym_ope.learners.encoder import Encoder
from gym_ope.nuisance.states import number_rows

_MOST_DONORS = 20_000
_NEAREST = 10


def lost_rows(data: Dataset) -> Array:
    """The last rows of cut episodes whose next observation only repeats their own."""
    if data.final_observations_known:
        return np.zeros(0, np.int64)
    last = data.offsets[1:] - 1
    rows = last[~data.terminated[last]]
    pairs = zip(
        *(leaves(take(x, rows)) for x in (data.observations, data.next_observations)), strict=True
    )
    same = [(now == after).all(axis=tuple(range(1, now.ndim))) for now, after in pairs]
    return np.asarray(rows[np.all(same, axis=0)])


def completed(data: Dataset) -> Dataset:
    if len(lost := lost_rows(data)):
        data = _with_successors(data, lost, np.random.default_rng(0))
    if data.rewards_known is not None:
        data = _with_outcomes(data, data.rewards_known, np.random.default_rng(1))
    return data


def _with_successors(data: Dataset, lost: Array, rng: np.random.Generator) -> Dataset:
    """That of a row with the same state and action, or else a regression's with a residual."""
    donors = np.setdiff1d(np.flatnonzero(~data.terminated), lost)
    if len(donors) < 2:
        return data
    some = donors[some_rows(len(donors), _MOST_DONORS, rng)]
    encoder = Encoder(take(data.observations, some), data.observation_space)
    before, after = (
        encoder.encode(take(x, some)) for x in (data.observations, data.next_observations)
    )
    fitted, guesses = _regression(data, some, after - before, lost)
    noise = (after - before - fitted)[rng.integers(len(some), size=len(lost))] * encoder.numeric
    drawn = encoder.decode(encoder.encode(take(data.observations, lost)) + guesses + noise, rng)

    def filled(column: Array, rows: Array, values: Array) -> Array:
        column = column.copy()
        column[rows] = values
        return column

    later = map_leaves(lambda old, new: filled(old, lost, new), data.next_observations, drawn)
    if is_finite_space(data.action_space):
        pairs = number_rows((data.observations, data.actions)).codes
        donors = donors[np.argsort(pairs[donors], kind="stable")]
        first, end = (np.searchsorted(pairs[donors], pairs[lost], x) for x in ("left", "right"))
        twins = donors[rng.integers(first[end > first], end[end > first])]
        later = map_leaves(lambda old: filled(old, lost[end > first], old[twins]), later)
    return replace(data, next_observations=later)


def _with_outcomes(data: Dataset, known: Array, rng: np.random.Generator) -> Dataset:
    """Predictive mean matching: the outcome of an episode with the same expected one."""
    donors, unknown = data.offsets[1:][data.finished] - 1, np.flatnonzero(~known)
    if len(donors) < 2:
        raise LogError(f"Only {len(donors)} episodes have an outcome. Check the outcome's column.")
    donors = donors[some_rows(len(donors), _MOST_DONORS, rng)]
    fitted, guesses = _regression(data, donors, data.rewards[donors], unknown)
    order = np.lexsort((rng.random(len(donors)), fitted.round(9)))
    low, high = (np.searchsorted(fitted[order], guesses + gap) for gap in (-1e-8, 1e-8))
    room = _NEAREST // 2 * (high - low < _NEAREST)
    places = rng.integers(np.maximum(low - room, 0), np.minimum(high + room, len(donors)))
    rewards = data.rewards.copy()
    rewards[unknown] = data.rewards[donors[order[places]]]
    return replace(data, rewards=rewards, rewards_known=None)


def _regression(data: Dataset, rows: Array, targets: Array, asked: Array) -> tuple[Any, Any]:
    """Ridge on the state and action, at the `rows` that it learns from and at those `asked`."""
    from sklearn.linear_model import RidgeCV

    parts = (data.observations, data.observation_space), (data.actions, data.action_space)
    both = np.r_[rows, asked]
    inputs = np.hstack([Encoder(take(x, rows), space).encode(take(x, both)) for x, space in parts])
    ridge = RidgeCV(np.geomspace(1e-6, 1e4, 6), alpha_per_target=True)
    guesses = ridge.fit(inputs[: len(rows)], targets).predict(inputs)
    guesses = guesses.reshape(len(both), *targets.shape[1:])
    return guesses[: len(rows)], guesses[len(rows) :]
