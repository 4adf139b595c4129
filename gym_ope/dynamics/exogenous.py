"""Columns that actions cannot move: a test of that claim, and a model that replays them."""

from functools import cached_property

import numpy as np

from gym_ope.batches import Array, Batch, read_entries, some_rows, take
from gym_ope.data import Dataset
from gym_ope.dynamics.inputs import MOST_ROWS, InputEncoder
from gym_ope.dynamics.model import Member, State, Unfitted, Wrapper
from gym_ope.dynamics.neighbours import Search, searcher
from gym_ope.inference.ladder import strongest
from gym_ope.learners.ridge import Balance
from gym_ope.nuisance.features import RadialBasis
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.states import EpisodeIndex

_LAGS = 3
_JITTER = 1e-6  # of a deviation, so that rows which read the same are picked at random


class Exogenous(Wrapper):
    """Replays the logged paths of the exogenous entries, and shows the model their next values.

    Its memory is a place on those paths. A rollout follows its own episode's, and then that of a
    logged row which reads the same. It must be the outermost wrapper.
    """

    note = "exogenous columns are replayed"

    def __init__(self, log: FittedLog) -> None:
        super().__init__(Unfitted())
        data, known, entries = log.data, log.has_successor, log.knowledge.exogenous
        assert entries is not None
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


def moved_by_actions(log: FittedLog, entries: Array) -> Array:
    """For each entry, how plainly recent actions predict it, given the state, as a deviate."""
    data, rng = log.data, log.rng("exogenous test")
    rows = np.flatnonzero(data.final_observations_known | (np.roll(data.steps, -1) > 0))
    rows = rows[some_rows(len(rows), 5 * MOST_ROWS, rng)]
    basis = RadialBasis(log.encoder.sample, min(len(rows) // 40, 64), rng)
    states = basis(log.encoder.encode(take(data.observations, rows)))
    balance, now = Balance(states, np.ones(len(rows))), read_entries(data.observations, entries)
    actions = np.column_stack(
        [log.action_basis(data.actions[rows])[:, 1:33], data.actions[rows].reshape(len(rows), -1)]
    )
    actions -= balance.fitted(actions)
    later, found = read_entries(data.next_observations, entries), []
    for lag in range(_LAGS):
        ahead = np.minimum(rows + lag, data.n_steps - 1)
        changes = later[ahead] - now[rows]
        # Only those who are still there show the change, which no action may decide.
        counted = (data.episodes[ahead] == data.episodes[rows]) & (
            np.isin(ahead, rows) | (lag == 0)
        )
        for series in (changes, np.abs(changes)):
            scaled = series * counted[:, None] / np.maximum(series.std(axis=0), 1e-12)
            left = (scaled - balance.fitted(scaled)) * counted[:, None]
            noise = np.sqrt((actions**2).T @ np.maximum(left**2, 0.01 * counted[:, None])) + 1e-9
            found.append(np.abs(actions.T @ left) / noise)
    return np.array([strongest(column.tolist()) for column in np.vstack(found).T])
