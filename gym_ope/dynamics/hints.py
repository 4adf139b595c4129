"""What the user's knowledge adds to a model: a simulator's answers, and exogenous futures."""

from functools import cached_property

import numpy as np

from gym_ope.batches import Array, concatenate, read_entries, some_rows, take
from gym_ope.dynamics.base import Dynamics, Outcome, Query
from gym_ope.dynamics.functions import FunctionDynamics
from gym_ope.dynamics.neighbours import searcher
from gym_ope.dynamics.stitching import Tabular
from gym_ope.dynamics.transitions import MOST_ROWS, Transitions
from gym_ope.inference.ladder import strongest
from gym_ope.learners.ridge import Balance
from gym_ope.nuisance.features import RadialBasis
from gym_ope.nuisance.log import FittedLog

_LAGS = 3
_PRIOR_VISITS = np.geomspace(0.25, 1000, 13)


class Exogenous:
    """Columns that actions cannot move, whose next values are the logged ones.

    A rollout follows its own episode's, and then those of a logged row that reads the same.
    """

    def __init__(self, transitions: Transitions, entries: Array) -> None:
        self._transitions, self._entries = transitions, entries
        self._columns = np.flatnonzero(np.isin(transitions.coordinates.entries, entries))

    def __call__(self, query: Query) -> Array:
        assert query.rows is not None
        return np.asarray(self._paths[0][query.rows])

    @property
    def following(self) -> Array:
        """The row whose future comes after each row's."""
        return self._paths[1]

    @cached_property
    def _paths(self) -> tuple[Array, Array]:
        transitions, log = self._transitions, self._transitions.log
        data, known = log.data, transitions.has_successor
        now, later = (
            np.concatenate(
                [
                    read(rows)[:, self._columns]
                    for rows in transitions.in_chunks(np.arange(len(known)))
                ]
            )
            for read in (lambda rows: transitions.before(rows).states, transitions.after)
        )
        rng, donors = log.rng("exogenous"), transitions.some(known | ~known.any(), MOST_ROWS)
        search = searcher(now[donors] + 1e-6 * rng.standard_normal(now[donors].shape))

        def alike(values: Array) -> Array:
            jittered = values + 1e-6 * rng.standard_normal(values.shape)
            return np.asarray(donors[search(jittered, 1)[1][:, 0]]) if len(values) else donors[:0]

        following, last = (np.arange(data.n_steps) + 1) % data.n_steps, log.last_rows
        later[~known] = later[alike(now[~known])]
        breaks = last[(now[following[last]] != later[last]).any(axis=1) | (log.span is None)]
        following[breaks] = alike(later[breaks])
        return later, following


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


class Hints:
    """The next exogenous values, and the simulator's mean answer, in standard units."""

    def __init__(self, transitions: Transitions, simulator: FunctionDynamics | None) -> None:
        entries = transitions.log.knowledge.exogenous
        self.exogenous = None if entries is None else Exogenous(transitions, entries)
        self._simulator, self._encode = simulator, transitions.coordinates.encode
        if simulator is not None:
            answers = self._answers(simulator, transitions.logged(transitions.rows[:2000]))
            self._mean, self._scale = answers.mean(axis=0), answers.std(axis=0)

    def __call__(self, query: Query) -> Array:
        parts = [] if self.exogenous is None else [self.exogenous(query)]
        if self._simulator is not None:
            answers, varies = self._answers(self._simulator, query), self._scale > 1e-6
            parts.append((answers - self._mean)[:, varies] / self._scale[varies])
        return np.hstack(parts)

    def _answers(self, simulator: FunctionDynamics, query: Query) -> Array:
        means = simulator.means(query)
        means[:, : simulator.coordinates.width] -= self._encode(query.observations)
        return means


class TableWithPrior(Dynamics):
    """A logged transition, or with the chance `k / (k + visits)` the simulator's.

    k, what the simulator is worth in visits, is that with the least held-out error.
    """

    def __init__(self, table: Tabular, simulator: FunctionDynamics) -> None:
        super().__init__(transitions := table.transitions)
        self._table, self._simulator, data = table, simulator, transitions.log.data
        rows, rng = transitions.rows[:5000], transitions.log.rng("prior")
        query = self.held_out(rows)

        def numbers(outcome: Outcome) -> Array:
            rewards = outcome.rewards / (data.rewards.std() or 1)
            return np.column_stack(
                [self.coordinates.encode(outcome.observations), rewards, outcome.terminated]
            )

        logged = numbers(
            Outcome(*take((data.next_observations, data.rewards, data.terminated), rows))
        )
        ours, theirs = (
            sum(numbers(model.sample(query, rng)) for _ in range(16)) / 16 - logged
            for model in (table, simulator)
        )
        shares = _PRIOR_VISITS / (_PRIOR_VISITS + table.visits(query)[:, None])
        errors = [np.square(ours + share[:, None] * (theirs - ours)).sum() for share in shares.T]
        self._worth = float(_PRIOR_VISITS[np.argmin(errors)])
        self.name = f"{table.name}, with {simulator.name} worth {self._worth:.3g} visits"

    def predict(self, query: Query) -> Outcome:
        return self._either(query, 0.5, self._table.predict(query), self._simulator.predict(query))

    def sample(self, query: Query, rng: np.random.Generator) -> Outcome:
        outcomes = self._table.sample(query, rng), self._simulator.sample(query, rng)
        return self._either(query, rng.random(len(query.steps)), *outcomes)

    def _either(
        self, query: Query, draws: Array | float, ours: Outcome, theirs: Outcome
    ) -> Outcome:
        simulated = draws * (self._worth + self._table.visits(query)) < self._worth
        rows = np.arange(len(simulated)) + len(simulated) * simulated
        return Outcome(*take(concatenate([tuple(ours), tuple(theirs)]), rows))
