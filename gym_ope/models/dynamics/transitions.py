"""The logged transitions that a dynamics model learns from, and how they are resampled."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, take
from gym_ope.errors import LogError
from gym_ope.models.dynamics.coordinates import Coordinates
from gym_ope.models.features import Encoder, chunks, some_rows
from gym_ope.models.log import FOLDS, Log
from gym_ope.models.states import count_actions, number_actions

MOST_ROWS = 20_000
# Member 0 is fitted on everything, the next FOLDS each leave a fold out, and these see a half.
HALVES = np.arange(1 + FOLDS, 9 + FOLDS)
_GROUPS = 4 * FOLDS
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
        return np.asarray(1 + self.groups % FOLDS)


class Transitions:
    """The rows of some episodes, in groups that are left out together."""

    def __init__(self, log: Log, episodes: tuple[int, ...] | None) -> None:
        self.log, self.coordinates, data = log, log.shared(Coordinates), log.data
        self.usable = np.ones(data.n_steps, bool)
        if episodes is not None:
            self.usable = np.isin(data.episodes, episodes)
        if not self.usable.any():
            raise LogError("No episode was picked to fit the dynamics on. Pick at least one.")
        self.has_successor = data.final_observations_known | ~data.terminated
        self.groups = log.rng("folds").permutation(len(data))[data.episodes] % _GROUPS
        if len(data) < FOLDS:  # Stretches of an episode stand in for episodes.
            self.groups = np.arange(data.n_steps) * min(_GROUPS, data.n_steps) // data.n_steps
        self.held_out_members = 1 + self.groups % FOLDS
        self.training = _training_groups(int(self.groups.max()) + 1, log.rng("halves"))
        count = count_actions(data.action_space)
        self.n_cells = count if count is not None and count <= _MOST_CELLS else 1
        self._actions = Encoder(data.actions, data.action_space, log.rng("actions"))

    @cached_property
    def rows(self) -> Array:
        """A sample of the usable rows, of the size that regressions are fitted on."""
        return self.some(self.usable, MOST_ROWS)

    def some(self, among: Array, most: int) -> Array:
        """At most this many of the usable rows that are flagged."""
        rows = np.flatnonzero(among & self.usable)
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


def _training_groups(n_groups: int, rng: np.random.Generator) -> Array:
    folds = np.arange(n_groups) % FOLDS != np.arange(FOLDS)[:, None]
    halves = [rng.permutation(n_groups) % 2 == 0 for _ in HALVES]
    return np.vstack([np.ones(n_groups, bool), folds, *halves])
