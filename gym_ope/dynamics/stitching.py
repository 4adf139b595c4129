"""Models that answer with logged transitions, just as they happened."""

from abc import abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, by_value, concatenate, distinct_rows, is_finite_space, take
from gym_ope.dynamics.model import Generator, Member, Model, Outcome, State, advanced, each_member
from gym_ope.dynamics.neighbours import KnownStates, Neighbours
from gym_ope.dynamics.transitions import Transitions
from gym_ope.fits import Fits
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.states import count_actions, fingerprints, number_actions, number_rows

_MOST_STITCHED = 100_000  # rows; a table's member 0 takes them all
_PRIOR_VISITS = np.geomspace(0.25, 1000, 13)


class Buckets(NamedTuple):
    """Rows by key, with their means. Each bucket starts with its commonest next observation."""

    keys: Array
    offsets: Array
    rows: Array
    rewards: Array
    terminated: Array

    def find(self, keys: Array) -> tuple[Array, Array]:
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return places, self.keys[places] == keys


class Stitching(Model, Fits):
    """Picks a bucket of these logged `rows` for each state and action, and draws one from it."""

    def __init__(self, log: FittedLog, rows: Array | slice) -> None:
        data = log.data
        self._outcomes = Outcome(
            *take((data.next_observations, data.rewards, data.terminated), rows)
        )
        self._folds, self._step_masks = take((log.row_folds, log.step_masks), rows)
        self._last_step = -1 if log.step_masks[0].all() else data.horizon - 1

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        rows, (rewards, chances) = np.empty(len(actions), np.int64), np.empty((2, len(actions)))
        draws = np.zeros(len(rows)) if rng is None else rng.random(len(rows))
        kinds = 2 * each_member(state, member) + (state.steps == self._last_step)
        for kind, own in by_value(kinds):
            buckets, found = self._choose(state.take(own), actions[own], *divmod(kind, 2))
            first, counts = buckets.offsets[found], np.diff(buckets.offsets)[found]
            rows[own] = buckets.rows[first + (draws[own] * counts).astype(np.int64)]
            rewards[own], chances[own] = buckets.rewards[found], buckets.terminated[found]
        drawn = Outcome(*take(self._outcomes, rows))
        return advanced(state, drawn if rng else Outcome(drawn.observations, rewards, chances))

    @abstractmethod
    def _choose(
        self, state: State, actions: Array, member: int, is_last_step: int
    ) -> tuple[Buckets, Array]:
        """The buckets of one member and kind of step, and the one that answers each row."""

    def _training_rows(self, member: int, is_last_step: int) -> Array:
        """Each restriction is dropped if it leaves none."""
        flags = np.ones(len(self._folds), bool)
        for only in (self._step_masks[is_last_step], self._folds != member - 1):
            flags = flags & only if (flags & only).any() else flags
        return np.flatnonzero(flags)

    @cached_property
    def _successors(self) -> Array:
        return np.unique(fingerprints(self._outcomes.observations), return_inverse=True)[1]

    def _buckets(self, rows: Array, keys: Array) -> Buckets:
        examples, codes = distinct_rows(keys)
        counts = np.bincount(codes)
        firsts, outcomes = distinct_rows((codes, self._successors[rows]))
        ranks = distinct_rows((codes[firsts], -np.bincount(outcomes)))[1]
        # NumPy sorts small integers in linear time.
        order = np.argsort(ranks.astype(np.min_scalar_type(len(ranks)))[outcomes], kind="stable")
        means = (np.bincount(codes, column[rows]) / counts for column in self._outcomes[1:])
        return Buckets(keys[examples], np.r_[0, np.cumsum(counts)], rows[order], *means)


class Nearest(Stitching):
    """The nearest logged transition with the same action; any of them, where several tie."""

    name = "the nearest logged transition"

    def __init__(self, log: FittedLog) -> None:
        plain, count = Transitions(log), log.data.n_steps
        rows = plain.some(np.ones(count, bool), _MOST_STITCHED)
        super().__init__(log, rows if len(rows) < count else slice(None))
        self._encoder, states = plain.encoder, plain.coordinates.encode
        inputs = self._encoder.pairs(
            states(take(log.data.observations, rows)), log.data.actions[rows]
        )
        self._examples = plain.examples(rows, inputs, rows)

    def _choose(
        self, state: State, actions: Array, member: int, is_last_step: int
    ) -> tuple[Buckets, Array]:
        buckets, neighbours = self.shared(Nearest._index, member, is_last_step)
        inputs = self._encoder.pairs(self._encoder.coordinates.encode(state.observations), actions)
        return buckets, neighbours(inputs, np.zeros(len(actions), np.int64))[1][:, 0]

    def _index(self, member: int, is_last_step: int) -> tuple[Buckets, Neighbours]:
        rows = self._training_rows(member, is_last_step)
        first, codes = number_rows(self._examples.inputs.take(rows).joined())
        return self._buckets(rows, codes), Neighbours(self._examples.take(rows[first]))


class Table(Stitching):
    """The empirical MDP, which `TabularValues` solves: a logged transition from the same pair.

    For a pair that was never logged, it is any from that state; failing that, any at all.
    """

    name = "a table of the logged transitions"

    def __init__(self, log: FittedLog) -> None:
        super().__init__(log, slice(None))
        data, states = log.data, log.states
        assert states is not None
        self._states = KnownStates(log.at_points(states.examples), data.observation_space)
        self._has_neighbours = not is_finite_space(data.observation_space)
        self._space, self._stride = data.action_space, (count_actions(data.action_space) or 0) + 1
        self._codes, self._actions = states.codes[: data.n_steps], data.actions

    def visits(self, state: State, actions: Array, member: Member = 0) -> Array:
        """(N,) how often each state and action is among the rows that its member draws on."""
        codes, exact = self._states(state.observations)
        keys, counts = self._keys(codes, actions)[0], np.zeros(len(codes))
        for own, rows in by_value(each_member(state, member)):
            buckets = self.shared(Table._index, own, 0)
            places, found = buckets.find(keys[rows])
            counts[rows] = np.diff(buckets.offsets)[places] * found
        return np.asarray(counts * exact)

    def _choose(
        self, state: State, actions: Array, member: int, is_last_step: int
    ) -> tuple[Buckets, Array]:
        buckets = self.shared(Table._index, member, is_last_step)
        codes, exact = self._states(state.observations)
        chosen = np.zeros(len(codes), np.int64)
        for keys in self._keys(codes, actions)[::-1]:
            places, found = buckets.find(keys)
            chosen = np.where(found & (exact | self._has_neighbours), places, chosen)
        return buckets, chosen

    def _keys(self, codes: Array, actions: Array) -> list[Array]:
        """The pair's key and the state's. The key -1, which sorts first, holds every row."""
        return [
            codes * self._stride + 1 + number_actions(actions, self._space),
            codes * self._stride,
        ]

    def _index(self, member: int, is_last_step: int) -> Buckets:
        rows = self._training_rows(member, is_last_step)
        if member and len(rows) > _MOST_STITCHED:
            rows = np.random.default_rng(member).choice(rows, _MOST_STITCHED, replace=False)
        keys = self._keys(self._codes[rows], self._actions[rows])
        return self._buckets(np.tile(rows, 3), np.r_[*keys, np.full(len(rows), -1)])


class TableWithPrior(Model):
    """A logged transition, or with the chance `k / (k + visits)` the simulator's.

    That is the posterior mean under a Dirichlet prior that is worth k visits. k has the least
    held-out error.
    """

    def __init__(self, log: FittedLog, simulator: Model) -> None:
        self._table, self._simulator = Table(log), simulator
        logged, rng = Transitions(log), log.rng("prior")
        rows = logged.rows[:5000]

        def numbers(outcome: Outcome) -> Array:
            states = logged.coordinates.encode(outcome.observations)
            rewards = outcome.rewards / (log.data.rewards.std() or 1)
            return np.column_stack([states, rewards, outcome.terminated])

        ours, theirs = (
            sum(numbers(logged.of(model).step(rows, rng)[1]) for _ in range(16)) / 16
            - numbers(logged.outcomes(rows))
            for model in (self._table, simulator)
        )
        held_out = logged.states.take(rows), log.data.actions[rows], logged.members[rows]
        shares = _PRIOR_VISITS / (_PRIOR_VISITS + self._table.visits(*held_out)[:, None])
        errors = [np.square(ours + share[:, None] * (theirs - ours)).sum() for share in shares.T]
        self._worth = float(_PRIOR_VISITS[np.argmin(errors)])
        self.name = f"{Table.name}, with {simulator.name} worth {self._worth:.3g} visits"

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        both = [
            tuple(x.step(state, actions, rng, member)[1]) for x in (self._table, self._simulator)
        ]
        draws = 0.5 if rng is None else rng.random(len(actions))
        simulated = draws * (self._worth + self._table.visits(state, actions, member)) < self._worth
        rows = np.arange(len(actions)) + len(actions) * simulated
        return advanced(state, Outcome(*take(concatenate(both), rows)))
