"""The logged transitions that a dynamics model learns from, and how they are resampled."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, take
from gym_ope.dynamics.coordinates import Coordinates
from gym_ope.nuisance.features import Encoder, chunks, some_rows
from gym_ope.nuisance.folds import FOLDS
from gym_ope.nuisance.log import Log
from gym_ope.nuisance.states import count_actions, number_actions

MOST_ROWS = 20_000
# Member 0 is fitted on everything, and the next FOLDS each leave a fold out.
_MOST_CELLS = 8


class Inputs(NamedTuple):
    """What a regression sees. `cells` numbers the action where there are few, and is else 0."""

    states: Array
    actions: Array
    cells: Array

    def take(self, rows: Array | slice) -> "Inputs":
        return Inputs(self.states[rows], self.actions[rows], self.cells[rows])

    def joined(self) -> Array:
        return np.concatenate([self.states, self.actions], axis=1)


class Examples(NamedTuple):
    """A regression problem. Member m learns from the rows of the groups `training[m]`."""

    inputs: Inputs
    targets: Array
    groups: Array
    training: Array
    n_cells: int
    weights: Array | None = None

    def take(self, rows: Array | slice) -> "Examples":
        weights = None if self.weights is None else self.weights[rows]
        picked = self.inputs.take(rows), self.targets[rows], self.groups[rows]
        return Examples(*picked, self.training, self.n_cells, weights)

    def variables(self, inputs: Inputs) -> Array:
        """Listed actions are left out, since each has a fit of its own."""
        return inputs.states if self.n_cells > 1 else inputs.joined()

    def rows_of(self, member: int) -> Array:
        """Falls back on every row where the member would have none."""
        rows = np.flatnonzero(self.training[member, self.groups])
        return rows if len(rows) else np.arange(len(self.groups))

    @property
    def held_out_members(self) -> Array:
        return np.asarray(1 + self.groups)


class Transitions:
    """The rows of a log, in groups that are left out together."""

    def __init__(self, log: Log) -> None:
        self.log, self.coordinates, data = log, Coordinates(log), log.data
        self.has_successor = data.final_observations_known | ~data.terminated
        self.groups = log.rng("folds").permutation(len(data))[data.episodes] % FOLDS
        if len(data) < FOLDS:  # Stretches of an episode stand in for episodes.
            self.groups = np.arange(data.n_steps) * min(FOLDS, data.n_steps) // data.n_steps
        self.held_out_members = 1 + self.groups
        folds = np.arange(self.groups.max() + 1)
        self.training = folds != np.arange(-1, FOLDS)[:, None]
        count = count_actions(data.action_space)
        self.n_cells = count if count is not None and count <= _MOST_CELLS else 1
        self._actions = Encoder(data.actions, data.action_space, log.rng("actions"))

    @cached_property
    def rows(self) -> Array:
        """A sample of the rows, of the size that regressions are fitted on."""
        return self.some(np.ones(self.log.data.n_steps, bool), MOST_ROWS)

    def some(self, among: Array, most: int) -> Array:
        """At most this many of the rows that are flagged."""
        rows = np.flatnonzero(among)
        return np.asarray(rows[some_rows(len(rows), most, self.log.rng("transitions"))])

    def in_chunks(self, rows: Array) -> Iterator[Array]:
        return (rows[part] for part in chunks(len(rows), max(self.coordinates.size, 256)))

    def inputs(self, states: Array, actions: Array) -> Inputs:
        if self.n_cells == 1:
            return Inputs(states, self._actions(actions), np.zeros(len(states), np.int64))
        cells = number_actions(actions, self.log.data.action_space)
        return Inputs(states, np.eye(self.n_cells)[cells], cells)

    def before(self, rows: Array) -> Inputs:
        data = self.log.data
        states = self.coordinates.encode(take(data.observations, rows))
        return self.inputs(states, data.actions[rows])

    def after(self, rows: Array) -> Array:
        return self.coordinates.encode(take(self.log.data.next_observations, rows))

    def examples(self, rows: Array, inputs: Inputs, targets: Array) -> Examples:
        return Examples(inputs, targets, self.groups[rows], self.training, self.n_cells)
