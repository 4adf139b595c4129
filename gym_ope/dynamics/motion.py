"""The change of state in one step, learned by regression and held near the logged range."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.dynamics.neighbours import Predictor
from gym_ope.dynamics.transitions import MOST_ROWS, Examples, Inputs, Transitions
from gym_ope.errors import LogError

Learner = Callable[[Examples], Predictor]
_MOST_CIRCLE_COLUMNS = 64
_MOST_RESIDUALS = 8000
_ARRIVALS_AT_A_WALL = 20
_DRAWS_AT_A_WALL = 8


class Family(NamedTuple):
    """`is_slow` marks a costly prediction. One that `interpolates` repeats the log's own noise."""

    name: str
    learner: Learner
    is_slow: bool = False
    interpolates: bool = False


class Changes:
    """The logged changes of state, scaled to deviation 1, and the region where states stay."""

    def __init__(self, transitions: Transitions) -> None:
        self.transitions = transitions
        self.rows = transitions.some(transitions.has_successor, MOST_ROWS)
        if not len(self.rows):  # Every episode ends at once, so no next state matters.
            if transitions.log.data.lengths.max() > 1:
                raise LogError("These episodes show no next observation. Fit on longer ones.")
            self.rows = transitions.rows
        inputs, self.after = transitions.before(self.rows), transitions.after(self.rows)
        changes = self.after - inputs.states
        deviation = changes.std(axis=0)
        self.scale = np.where(deviation > 1e-9, deviation, 1e-9)
        self.centre = changes.mean(axis=0)
        self.examples = transitions.examples(
            self.rows, inputs, (changes - self.centre) / self.scale
        )
        self._walls = _walls(inputs.states, self.after)
        self._state_limits = _padded(np.vstack([inputs.states, self.after]), 3.0)
        for side, column, place in self._walls:
            self._state_limits[side][column] = place
        self._change_limits = _padded(self.examples.targets, 1.0)
        self._circles = _circles(self.after, transitions)

    @property
    def n_draws(self) -> int:
        """How many draws of noise `apply` needs."""
        return _DRAWS_AT_A_WALL if self._walls else 1

    def apply(self, states: Array, scaled_changes: Array) -> Array:
        """The next states, from the first of (draws, N, D) changes.

        Stopping noise at a wall would move its mean, so the gap to the wall shrinks by the share
        that all the draws overshoot. A pair of columns that the log keeps on a circle stays on it.
        """
        after = _clip(self._moved(states, scaled_changes[0], slice(None)), *self._state_limits)
        for side, column, place in self._walls if len(scaled_changes) > 1 else ():
            gaps = (1 - 2 * side) * (self._moved(states, scaled_changes, column) - place)
            room = np.maximum(gaps, 0).sum(axis=0)
            kept = np.maximum(gaps.sum(axis=0), 0) / np.maximum(room, 1e-300)
            after[:, column] -= (1 - kept) * (after[:, column] - place)
        for pair, origin, radii in self._circles:
            unit = (after[:, pair] - origin) / radii
            length = np.maximum(np.hypot(*unit.T), 1e-12)
            after[:, pair] = origin + radii * unit / length[:, None]
        return after

    def _moved(self, states: Array, scaled_changes: Array, columns: int | slice) -> Array:
        low, high = (limit[columns] for limit in self._change_limits)
        changes = self.scale[columns] * _clip(scaled_changes[..., columns], low, high)
        return np.asarray(states[:, columns] + (self.centre[columns] + changes))


class Motion:
    """One family's fit to the changes."""

    def __init__(self, changes: Changes, family: Family) -> None:
        self.changes, self.family = changes, family
        self.predictor = family.learner(changes.examples)
        step = len(changes.rows) // _MOST_RESIDUALS + 1
        self.checked = np.arange(0, len(changes.rows), step)

    def __call__(self, inputs: Inputs, members: Array, noise: Array | float = 0.0) -> Array:
        return self.changes.apply(inputs.states, self.predictor(inputs, members)[None] + noise)

    @cached_property
    def residuals(self) -> Array:
        """Held-out errors of the scaled changes, at the `checked` examples."""
        examples = self.changes.examples
        guesses = held_out(self.predictor, examples, self.checked)
        return np.asarray(examples.targets[self.checked] - guesses)


def held_out(predictor: Predictor, examples: Examples, rows: Array | None = None) -> Array:
    """Predictions by the members that have not seen these examples."""
    rows = np.arange(len(examples.groups)) if rows is None else rows
    members = examples.held_out_members
    parts = np.array_split(rows, len(rows) // 2048 + 1)
    return np.concatenate([predictor(examples.inputs.take(part), members[part]) for part in parts])


def _clip(values: Array, low: Array, high: Array) -> Array:
    return np.asarray(np.minimum(np.maximum(values, low), high))


def _walls(before: Array, after: Array) -> list[tuple[int, int, float]]:
    """The side (0 is low), column and place of each extreme that many different values lead to.

    An empty stock is such a wall.
    """
    states = np.vstack([before, after])
    return [
        (side, column, extremes[column])
        for side, extremes in enumerate((states.min(axis=0), states.max(axis=0)))
        for column, arrives in enumerate((after == extremes).T)
        if len(np.unique(before[arrives, column])) >= _ARRIVALS_AT_A_WALL
    ]


def _padded(values: Array, share: float) -> tuple[Array, Array]:
    margin = share * np.ptp(values, axis=0)
    return values.min(axis=0) - margin, values.max(axis=0) + margin


def _circles(states: Array, transitions: Transitions) -> list[tuple[list[int], Array, Array]]:
    """The cosine and sine of one angle: their columns, and the circle's centre and radii."""
    coordinates = transitions.coordinates
    if coordinates.is_reduced or coordinates.width > _MOST_CIRCLE_COLUMNS:
        return []
    squares = (states[:: len(states) // 200 + 1] * coordinates.scale + coordinates.mean) ** 2
    on_circle = np.abs(squares[:, :, None] + squares[:, None] - 1).max(axis=0) < 1e-5
    free = coordinates.numeric & np.array([len(set(column)) > 2 for column in squares.T])
    pairs = np.argwhere(np.triu(on_circle & free & free[:, None], 1)).tolist()
    origin, radii = -coordinates.mean / coordinates.scale, 1 / coordinates.scale
    return [(pair, origin[pair], radii[pair]) for pair in pairs]
