"""The logged transitions that a dynamics model learns from, and how they are resampled."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, chunks, concatenate, leaves, some_rows, take
from gym_ope.learners.cross_fitting import FOLDS, Examples, Inputs
from gym_ope.learners.encoder import MOST_LEVELS, Encoder
from gym_ope.nuisance.censoring import lost_rows
from gym_ope.nuisance.features import narrow_encoder, telling_columns
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.states import count_actions, number_actions

MOST_ROWS = 20_000
_MOST_LISTED = 8
_SAMPLE_VALUES = 2**23


class Query(NamedTuple):
    """A batch of decisions. `members` picks a refit for each row; None is the fit on all rows.

    `rows` are the logged rows whose exogenous columns they replay.
    """

    observations: Batch
    actions: Array
    steps: Array
    members: Array | None = None
    rows: Array | None = None

    def take(self, rows: Array | slice) -> "Query":
        return Query(*take(tuple(self), rows))

    @property
    def fits(self) -> Array:
        return np.zeros(len(self.steps), np.int64) if self.members is None else self.members


def state_encoder(log: FittedLog) -> Encoder:
    """Fitted on observations and next observations alike."""
    data = log.data
    most = max(_SAMPLE_VALUES // sum(leaf[0].size for leaf in leaves(data.observations)), 256)
    rows = some_rows(data.n_steps, min(most, 50_000) // 2, log.rng("coordinates"))
    sample = concatenate([take(data.observations, rows), take(data.next_observations, rows)])
    return Encoder(sample, data.observation_space, screen=partial(telling_columns, log))


class Transitions:
    """The rows of a log, in groups that are left out together."""

    def __init__(self, log: FittedLog) -> None:
        self.log, self.coordinates, data = log, log.shared(state_encoder), log.data
        self.has_successor = data.final_observations_known | ~data.terminated
        self.has_successor[lost_rows(log.given)] = False
        self.groups = log.folds().scorer[data.episodes]
        self.hints: Callable[[Query], Array] | None = None
        if len(data) < FOLDS:  # Stretches of an episode stand in for episodes.
            self.groups = np.arange(data.n_steps) * min(FOLDS, data.n_steps) // data.n_steps
        self.held_out_members = 1 + self.groups
        folds = np.arange(self.groups.max() + 1)
        self.training = folds != np.arange(-1, FOLDS)[:, None]
        count = count_actions(data.action_space)
        self._described = log.knowledge.action_features
        is_few = count is not None and count <= _MOST_LISTED and self._described is None
        self.n_listed = count if count is not None and is_few else 1
        self.n_items = count if count is not None and count > MOST_LEVELS else 0
        self.actions = narrow_encoder(data.actions, data.action_space, log.rng("actions"))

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
        if self.n_listed == 1:
            items = number_actions(actions, self.log.data.action_space) if self.n_items else None
            if self._described is None:
                encoded = self.actions.encode(actions)
            else:
                encoded = self._described[number_actions(actions, self.log.data.action_space)]
            return Inputs(states, encoded, np.zeros(len(states), np.int64), items)
        index = number_actions(actions, self.log.data.action_space)
        return Inputs(states, np.eye(self.n_listed)[index], index)

    @property
    def action_ranks(self) -> Array:
        if self._described is not None:
            return self._described.T[:, :0]
        return self.actions.ranks if self.n_listed == 1 else np.linspace([-2], [2], self.n_listed)

    def before(self, rows: Array) -> Inputs:
        data = self.log.data
        return self.inputs(self._encoded(data.observations, rows), data.actions[rows])

    def logged(self, rows: Array) -> Query:
        data = self.log.data
        return Query(
            take(data.observations, rows), data.actions[rows], data.steps[rows], None, rows
        )

    def asked(self, query: Query) -> Inputs:
        """All that a regression is given."""
        inputs = self.inputs(self.coordinates.encode(query.observations), query.actions)
        return inputs if self.hints is None else inputs._replace(hints=self.hints(query))

    def hinted(self, rows: Array) -> Inputs:
        """The same for logged rows."""
        inputs = self.before(rows)
        return inputs if self.hints is None else inputs._replace(hints=self._logged_hints[rows])

    @cached_property
    def _logged_hints(self) -> Array:
        assert self.hints is not None
        parts = self.in_chunks(np.arange(self.log.data.n_steps))
        return np.concatenate([self.hints(self.logged(rows)) for rows in parts])

    def after(self, rows: Array) -> Array:
        return self._encoded(self.log.data.next_observations, rows)

    def _encoded(self, observations: Batch, rows: Array) -> Array:
        parts = (self.coordinates.encode(take(observations, part)) for part in self.in_chunks(rows))
        return np.concatenate([np.zeros((0, self.coordinates.width)), *parts])

    def examples(self, rows: Array, inputs: Inputs, targets: Array) -> Examples:
        return Examples(inputs, targets, self.groups[rows], self.training, self.n_listed)
