"""A log's rows as one model meets them: what it learns from, and what it is tested on."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gym_ope.batches import Array, Batch, chunks, leaves, read_entries, some_rows, take
from gym_ope.dynamics.gaps import Gaps
from gym_ope.dynamics.history import History, are_many
from gym_ope.dynamics.inputs import MOST_ROWS, InputEncoder
from gym_ope.dynamics.model import Generator, Model, Outcome, State, Unfitted
from gym_ope.fits import Fits
from gym_ope.learners.cross_fitting import FOLDS, Examples, Inputs
from gym_ope.learners.encoder import Encoder
from gym_ope.nuisance.log import FittedLog

_NARROW = 6  # columns


class Transitions(Fits):
    """The `model`'s state before and after each of the N rows of a `log`.

    `members` names, for each row, a member of the model that has not learned from it.
    """

    def __init__(
        self, log: FittedLog, model: Model | None = None, members: Array | None = None
    ) -> None:
        self.log, self.model = log, model or Unfitted()
        if members is not None:
            self.members = members

    def of(self, model: Model) -> Transitions:
        """For another model inside the same wrappers, which need not replay the log again."""
        other = Transitions(self.log, self.model.around(model))
        self.lend(other, "states", "successors", "seen", "seen_next", "_hints")
        return other

    @cached_property
    def members(self) -> Array:
        return np.asarray(1 + self.log.row_folds)

    @cached_property
    def states(self) -> State:
        return self.model.replay(self.log.data)

    @cached_property
    def successors(self) -> State:
        data = self.log.data
        return self.model.observe(self.states, data.actions, data.next_observations)

    @cached_property
    def seen(self) -> State:
        """The `states` as regressions read them."""
        return self.model.view(self.states)

    @cached_property
    def seen_next(self) -> State:
        return self.model.view(self.successors)

    def step(
        self, rows: Array, rng: Generator, state: State | None = None
    ) -> tuple[State, Outcome]:
        """A held-out step with the logged actions, from the logged state or from another."""
        state = self.states.take(rows) if state is None else state
        return self.model.step(state, self.log.data.actions[rows], rng, self.members[rows])

    def outcomes(self, rows: Array) -> Outcome:
        """What really followed."""
        data = self.log.data
        return Outcome(*take((data.next_observations, data.rewards, data.terminated), rows))

    @cached_property
    def is_random(self) -> bool:
        rows, rng = self.rows[:: len(self.rows) // 256 + 1], self.log.rng("randomness")
        once, again = (leaves(tuple(self.step(rows, rng)[1])) for _ in range(2))
        return not all(map(np.array_equal, once, again, strict=True))

    @cached_property
    def encoder(self) -> InputEncoder:
        return self.log.shared(InputEncoder)

    @property
    def coordinates(self) -> Encoder:
        return self.encoder.coordinates

    @cached_property
    def rows(self) -> Array:
        """A sample of the rows, of the size that regressions are fitted on."""
        return self.some(np.ones(self.log.data.n_steps, bool), MOST_ROWS)

    @property
    def is_dense(self) -> bool:
        """Whether the model is shown the many traces of a NARX model."""
        history = self.model.layer(History)
        return history is not None and are_many(history.traces)

    @property
    def most_rows(self) -> int:
        """For a regression of the dynamics. A NARX model of a few noisy columns gains from more."""
        is_cheap = self.is_dense and self.coordinates.width <= _NARROW
        return MOST_ROWS * (5 if is_cheap else 1)

    def some(self, among: Array, most: int) -> Array:
        """At most this many of the rows that are flagged."""
        rows = np.flatnonzero(among)
        return np.asarray(rows[some_rows(len(rows), most, self.log.rng("transitions"))])

    def some_episodes(self, most: int) -> Array:
        """The rows of random whole episodes, about so many in all. A longer episode is cut."""
        data = self.log.data
        order = self.log.rng("checked").permutation(len(data))
        chosen = order[np.cumsum(data.lengths[order]) - data.lengths[order] < most]
        return np.flatnonzero(np.isin(data.episodes, chosen) & (data.steps < most))

    def in_chunks(self, rows: Array) -> Iterator[Array]:
        return (rows[part] for part in chunks(len(rows), max(self.coordinates.size, 256)))

    def inputs(self, rows: Array) -> Inputs:
        pairs = self.encoder.pairs(self.before(rows), self.log.data.actions[rows])
        return pairs._replace(hints=take(self._hints, rows))

    def before(self, rows: Array) -> Array:
        """(rows, D) states in standard coordinates."""
        return self._encoded(self.seen.observations, rows)

    def after(self, rows: Array) -> Array:
        return self._encoded(self.seen_next.observations, rows)

    def unmeasured(self, rows: Array) -> Array:
        """(rows, D): which coordinates of the next state are only a filter's estimate."""
        flags = np.zeros((len(rows), self.coordinates.width), bool)
        if (gaps := self.model.layer(Gaps)) is not None:
            counts = read_entries(take(self.log.data.next_observations, rows), gaps.counters)
            flags[:, np.searchsorted(self.coordinates.entries, gaps.estimated)] = counts > 0
        return flags

    def examples(self, rows: Array, inputs: Inputs, targets: Array) -> Examples:
        folds = self.log.row_folds
        training = np.arange(folds.max() + 1) != np.arange(-1, FOLDS)[:, None]
        return Examples(inputs, targets, folds[rows], training, self.encoder.n_listed)

    @cached_property
    def _hints(self) -> Array | None:
        if self.encoder.simulator is None:
            return self.seen.covariates
        parts, actions = self.in_chunks(np.arange(self.log.data.n_steps)), self.log.data.actions
        return np.concatenate([self.encoder.hints(self.seen.take(x), actions[x]) for x in parts])

    def _encoded(self, observations: Batch, rows: Array) -> Array:
        parts = (self.coordinates.encode(take(observations, part)) for part in self.in_chunks(rows))
        return np.concatenate([np.zeros((0, self.coordinates.width)), *parts])
