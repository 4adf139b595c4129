"""Models that answer with logged transitions, just as they happened."""

from abc import abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, by_value, distinct_rows, take
from gym_ope.dynamics.base import Dynamics, Outcome, Query
from gym_ope.dynamics.neighbours import LoggedStates, Neighbours
from gym_ope.dynamics.transitions import Transitions
from gym_ope.errors import LogError
from gym_ope.nuisance.states import count_actions, fingerprints, number_actions, number_rows
from gym_ope.parallel import Cache

_MOST_STITCHED = 100_000  # rows; a table's full fit takes them all


class Buckets(NamedTuple):
    """Logged rows by key. `typical` is a row with a bucket's commonest next observation."""

    keys: Array
    offsets: Array
    rows: Array
    typical: Array
    rewards: Array
    terminated: Array

    def find(self, keys: Array) -> tuple[Array, Array]:
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return places, self.keys[places] == keys


class Stitching(Dynamics):
    """Picks a bucket of logged rows for each query; a sample is one of its rows."""

    @cached_property
    def _closes_apart(self) -> bool:
        return not self.transitions.log.step_masks[0].all()

    @cached_property
    def _successors(self) -> Array:
        keys = fingerprints(self.transitions.log.data.next_observations)
        return np.asarray(np.unique(keys, return_inverse=True)[1])

    def predict(self, query: Query) -> Outcome:
        rows = np.empty(len(query.steps), np.int64)
        rewards, chances = np.empty((2, len(rows)))
        for places, buckets, found in self._choices(query):
            rows[places] = buckets.typical[found]
            rewards[places], chances[places] = buckets.rewards[found], buckets.terminated[found]
        return Outcome(take(self.transitions.log.data.next_observations, rows), rewards, chances)

    def sample(self, query: Query, rng: np.random.Generator) -> Outcome:
        data, rows = self.transitions.log.data, np.empty(len(query.steps), np.int64)
        chances = rng.random(len(rows))
        for places, buckets, found in self._choices(query):
            first, counts = buckets.offsets[found], np.diff(buckets.offsets)[found]
            drawn = first + (chances[places] * counts).astype(np.int64)
            rows[places] = buckets.rows[drawn]
        return Outcome(*take((data.next_observations, data.rewards, data.terminated), rows))

    @abstractmethod
    def _choose(self, query: Query, member: int, step_kind: int) -> tuple[Buckets, Array]:
        """The buckets of one member and kind of step, and the one that answers each row."""

    def _choices(self, query: Query) -> list[tuple[Array, Buckets, Array]]:
        is_last_step = (query.steps == self.transitions.log.data.horizon - 1) & self._closes_apart
        return [
            (places, *self._choose(query.take(places), *divmod(key, 2)))
            for key, places in by_value(2 * query.fits + is_last_step)
        ]

    def _train_mask(self, member: int, step_kind: int) -> Array:
        """Flags for the rows to draw on, with each restriction dropped if it leaves none."""
        transitions = self.transitions
        flags = np.ones(transitions.log.data.n_steps, bool)
        for only in (
            transitions.log.step_masks[step_kind],
            transitions.training[member, transitions.groups],
        ):
            flags = flags & only if (flags & only).any() else flags
        return flags

    def _buckets(self, rows: Array, keys: Array) -> Buckets:
        data = self.transitions.log.data
        examples, codes = distinct_rows(keys)
        distinct, counts = keys[examples], np.bincount(codes)
        offsets = np.r_[0, np.cumsum(counts)]
        firsts, outcomes = distinct_rows((codes, self._successors[rows]))
        ranks = distinct_rows((codes[firsts], -np.bincount(outcomes)))[1]
        # NumPy sorts small integers in linear time.
        order = np.argsort(ranks.astype(np.min_scalar_type(len(ranks)))[outcomes], kind="stable")
        ordered = rows[order]
        means = (np.bincount(codes, x[rows]) / counts for x in (data.rewards, data.terminated))
        return Buckets(distinct, offsets, ordered, ordered[offsets[:-1]], *means)


class Nearest(Stitching):
    """The nearest logged transition with the same action; any of them, where several tie."""

    name = "the nearest logged transition"

    def __init__(self, transitions: Transitions) -> None:
        super().__init__(transitions)
        self._index = Cache(self._build)

    def _choose(self, query: Query, member: int, step_kind: int) -> tuple[Buckets, Array]:
        buckets, neighbours = self._index(member, step_kind)
        states = self.coordinates.encode(query.observations)
        inputs = self.transitions.inputs(states, query.actions)
        return buckets, neighbours(inputs, np.zeros(len(states), np.int64))[1][:, 0]

    def _build(self, member: int, step_kind: int) -> tuple[Buckets, Neighbours]:
        rows = self.transitions.some(self._train_mask(member, step_kind), _MOST_STITCHED)
        inputs = self.transitions.before(rows)
        first, codes = number_rows(inputs.joined())
        examples = self.transitions.examples(rows[first], inputs.take(first), first)
        return self._buckets(rows, codes), Neighbours(examples)


class Tabular(Stitching):
    """A logged transition from the same state and action.

    For a pair that was never logged, any from that state; failing that, any at all.
    """

    name = "a table of logged transitions"

    def __init__(self, transitions: Transitions) -> None:
        super().__init__(transitions)
        log = transitions.log
        if (count := count_actions(log.data.action_space)) is None:
            raise LogError(
                f"A tabular model needs actions that can be listed, not {log.data.action_space}. "
                'Use model="auto".'
            )
        self._stride, self._states = count + 1, LoggedStates(transitions)
        self._index = Cache(self._build)

    def visits(self, query: Query) -> Array:
        """How often each state and action is among the rows that its member draws on."""
        codes, exact = self._states(query.observations)
        keys, counts = self._keys(codes, query.actions)[0], np.zeros(len(codes))
        for member, rows in by_value(query.fits):
            buckets = self._index(member, 0)
            places, found = buckets.find(keys[rows])
            counts[rows] = np.diff(buckets.offsets)[places] * found
        return np.asarray(counts * exact)

    def _choose(self, query: Query, member: int, step_kind: int) -> tuple[Buckets, Array]:
        buckets = self._index(member, step_kind)
        codes, exact = self._states(query.observations)
        chosen = np.zeros(len(codes), np.int64)
        for keys in self._keys(codes, query.actions)[::-1]:
            places, found = buckets.find(keys)
            chosen = np.where(found & (exact | self.coordinates.numeric.any()), places, chosen)
        return buckets, chosen

    def _keys(self, codes: Array, actions: Array) -> list[Array]:
        """The pair's key and the state's. The key -1, which sorts first, holds every row."""
        numbers = number_actions(actions, self.transitions.log.data.action_space)
        return [codes * self._stride + 1 + numbers, codes * self._stride]

    def _build(self, member: int, step_kind: int) -> Buckets:
        train_mask = self._train_mask(member, step_kind)
        rows = self.transitions.some(train_mask, _MOST_STITCHED if member else len(train_mask))
        keys = self._keys(self._states.codes[rows], self.transitions.log.data.actions[rows])
        return self._buckets(np.tile(rows, 3), np.r_[*keys, np.full(len(rows), -1)])
