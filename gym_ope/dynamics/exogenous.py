"""Columns that actions cannot move: a test of that claim, and a model that replays them."""

from functools import cached_property
from itertools import pairwise

import numpy as np

from gym_ope.batches import Array, Batch, read_entries, some_rows, take
from gym_ope.data import Dataset
from gym_ope.dynamics.inputs import MOST_ROWS, InputEncoder
from gym_ope.dynamics.model import Member, State, Unfitted, Wrapper
from gym_ope.dynamics.neighbours import Search, searcher
from gym_ope.inference.ladder import strongest
from gym_ope.learners.ridge import Balance
from gym_ope.nuisance.columns import gap_entries, observation_columns
from gym_ope.nuisance.features import RadialBasis
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.states import EpisodeIndex

_BEHIND, _AHEAD = (1, 2, 4, 8), (0, 1, 2, 4, 8, 16, 32)  # steps
_FEWEST_ROWS, _BLOCK = 2000, 128
_MOVED, _PLAINLY_MOVED = 2.5, 12.0  # deviates
_TELLING = 0.02  # a share of a variance
_JITTER = 1e-6  # of a deviation, so that rows which read the same are picked at random


class Exogenous(Wrapper):
    """Replays the logged paths of the exogenous entries, and shows the model their next values.

    Its memory is a place on those paths. A rollout follows its own episode's, and then that of a
    logged row which reads the same. It must be the outermost wrapper.
    """

    note = "exogenous columns are replayed"

    def __init__(self, log: FittedLog) -> None:
        super().__init__(Unfitted())
        data, known, entries = log.data, log.has_successor, log.shared(replayed_entries)
        self.is_declared, columns = log.knowledge.exogenous is not None, observation_columns(data)
        self.names = [columns[entry].name for entry in entries]
        self._coordinates, self._entries = log.shared(InputEncoder).coordinates, entries
        self._episodes, self._seed = EpisodeIndex(data), log.seed
        rows = np.flatnonzero(known | ~known.any())
        self._donors = rows[some_rows(len(rows), MOST_ROWS, log.rng("exogenous"))]
        now, later = self._encoded(data.observations), self._encoded(data.next_observations)
        self._donor_values = now[self._donors]
        sources, last = np.arange(data.n_steps), log.last_rows
        sources[~known] = self._alike(now[~known])
        self._later, self._values = later[sources], read_entries(data.next_observations, entries)
        self._values = self._values[sources]
        # The blocks of one long run join up. Episodes do not.
        self._following = (np.arange(data.n_steps) + 1) % data.n_steps
        jumps = (now[self._following[last]] != self._later[last]).any(axis=1)
        breaks = last[jumps | (log.span is None)]
        self._following[breaks] = self._alike(self._later[breaks])

    def first_memory(self, observations: Batch) -> Array:
        return self._alike(self._encoded(observations))

    def next_memory(self, state: State, actions: Array, observations: Batch) -> Array:
        return np.asarray(self._following[state.memory])

    def shown(self, state: State) -> State:
        fixed = np.full((len(state.steps), self._coordinates.size), np.nan)
        fixed[:, self._entries] = self._values[state.memory]
        return state.with_covariates(self._later[state.memory])._replace(fixed=fixed)

    def replay(self, episodes: Dataset, member: Member = 0) -> State:
        """A row of an episode that it does not know takes the place of the most similar step."""
        places, inside = self._episodes.locate(episodes), self.model.replay(episodes, member)
        if (is_new := places < 0).any():
            sides = take((episodes.observations, episodes.next_observations), is_new)
            search = searcher(np.hstack([self._donor_values, self._later[self._donors]]))
            nearest = search(np.hstack(list(map(self._encoded, sides))), 1)[1][:, 0]
            places[is_new] = self._donors[nearest]
        return inside._replace(memory=(places, inside.memory))

    def _encoded(self, observations: Batch) -> Array:
        columns = np.isin(self._coordinates.entries, self._entries)
        return np.asarray(self._coordinates.encode(observations)[:, columns])

    def _alike(self, values: Array) -> Array:
        jitter = np.random.default_rng([self._seed, 1]).normal(0, _JITTER, values.shape)
        return np.asarray(self._donors[self._search(values + jitter, 1)[1][:, 0]])

    @cached_property
    def _search(self) -> Search:
        jitter = np.random.default_rng([self._seed, 0]).normal(0, _JITTER, self._donor_values.shape)
        return searcher(self._donor_values + jitter)


def replayed_entries(log: FittedLog) -> Array:
    """Those that the user names, or else those that are better replayed than modelled.

    No action moves them, and some of them have a past that predicts more than their present does.
    """
    if log.knowledge.exogenous is not None:
        return log.knowledge.exogenous
    data, coordinates = log.data, log.shared(InputEncoder).coordinates
    has_room = data.lengths.mean() >= _AHEAD[-1] / 2 and data.n_steps >= _FEWEST_ROWS
    if (
        not has_room
        or log.states is not None
        or coordinates.is_reduced
        or len(gap_entries(data)[0])
    ):
        return np.zeros(0, int)
    projections, every = _Projections(log), np.arange(coordinates.size)
    entries = every[projections.changes(every).std(axis=0) > 0]
    entries = entries[projections.statistics(entries) < _MOVED]
    return entries if projections.have_a_past(entries).any() else entries[:0]


def moved_by_actions(log: FittedLog, entries: Array) -> Array:
    """For each entry, how plainly actions move it, as a deviate."""
    return _Projections(log).statistics(entries)


class _Projections:
    """Regressions of an entry's later values on the part of an action that is left to chance.

    With e an action less its prediction from the episode so far, and u the same for the entry's
    mean over some later steps, `sum(e u) / sqrt(sum(e^2 u^2))` is about normal if actions do not
    move it. Those stretches double in length, so that a late or slow effect adds up in one.
    """

    def __init__(self, log: FittedLog) -> None:
        self._log, data, rng = log, log.data, log.rng("exogenous test")
        rows = np.flatnonzero(log.has_successor)
        self._rows = rows = rows[some_rows(len(rows), 2 * MOST_ROWS, rng)]
        ends = data.offsets[1:][data.episodes[rows]]
        self._ends = ends - ~log.has_successor[ends - 1]
        # Where several behaviours take turns, an episode's products go together.
        blocks = rows - data.steps[rows] % _BLOCK
        self._blocks = np.flatnonzero(np.diff(blocks, prepend=-1))
        basis = RadialBasis(log.encoder.sample, min(len(rows) // 40, 64), rng)
        self._states = log.encoder.encode(take(data.observations, rows))
        present = basis(self._states)
        earlier = (rows - np.minimum(lag, data.steps[rows]) for lag in _BEHIND)
        past = [log.encoder.encode(take(data.observations, each)) for each in earlier]
        self._present = Balance(present, np.ones(len(rows)))
        self._whole = Balance(np.hstack([present, *past]), np.ones(len(rows)))

    def changes(self, entries: Array, first: int = 0, end: int = 1) -> Array:
        """(rows, entries): the mean from `first` to `end` steps after the next, less the present.

        An episode's last reading stands for the later ones.
        """
        data, rows = self._log.data, self._rows
        later = read_entries(data.next_observations, entries)
        ahead = (later[np.minimum(rows + step, self._ends - 1)] for step in range(first, end))
        return np.asarray(
            sum(ahead) / (end - first) - read_entries(data.observations, entries)[rows]
        )

    def statistics(self, entries: Array) -> Array:
        """The strongest of each entry's tests.

        What a ridge misses of the behaviour can follow what it misses of an entry. So where the
        first tests leave doubt, they are made again with trees for the behaviour.
        """
        log, actions = self._log, self._log.data.actions[self._rows]
        columns = np.c_[log.action_basis(actions)[:, 1:33], actions.reshape(len(actions), -1)]
        found = self._tested(entries, columns)
        if (is_unsure := (found > _MOVED) & (found < _PLAINLY_MOVED)).any():
            chance = self._left_by_trees(log.shared(InputEncoder).pairs(actions, actions).actions)
            columns = np.c_[chance, self._left_by_trees(chance**2)]
            found[is_unsure] = self._tested(entries[is_unsure], columns)
        return found

    def _left_by_trees(self, targets: Array) -> Array:
        from sklearn.ensemble import ExtraTreesRegressor

        trees = ExtraTreesRegressor(10, min_samples_leaf=5, max_features=16, random_state=0)
        trees.fit(self._states, targets if targets.shape[1] > 1 else targets[:, 0])
        return np.asarray(targets - trees.predict(self._states).reshape(targets.shape))

    def _tested(self, entries: Array, actions: Array) -> Array:
        actions = actions - self._whole.fitted(actions)
        found, is_open = [list[float]() for _ in entries], np.ones(len(entries), bool)
        for first, end in pairwise(_AHEAD):
            places = np.flatnonzero(is_open)
            changes = self.changes(entries[places], first, end)
            for series in (changes, np.abs(changes)):
                scaled = series / np.maximum(series.std(axis=0), 1e-12)
                left = scaled - self._whole.fitted(scaled)
                for place, own in zip(places, left.T, strict=True):
                    sums = np.add.reduceat(actions * own[:, None], self._blocks)
                    by_row = np.maximum(own**2, 0.01) @ actions**2
                    noise = np.sqrt(np.maximum(by_row, len(sums) * sums.var(axis=0))) + 1e-9
                    found[place] += (np.abs(sums.sum(axis=0)) / noise).tolist()
            is_open = np.array(list(map(strongest, found))) < _PLAINLY_MOVED
        return np.array(list(map(strongest, found)))

    def have_a_past(self, entries: Array) -> Array:
        """Whether earlier observations explain a share of what the present one leaves."""
        changes = self.changes(entries)
        plain, whole = (
            (changes - x.fitted(changes)).var(axis=0) for x in (self._present, self._whole)
        )
        is_sizeable = plain > 1e-4 * changes.var(axis=0)
        chance = 2 * len(_BEHIND) * self._log.encoder.width / len(changes)
        return np.asarray(is_sizeable & (whole < (1 - _TELLING - chance) * plain))
