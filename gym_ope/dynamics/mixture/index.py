"""Where a state and an action lie among the logged ones, by a metric."""

import numpy as np

from gym_ope.batches import Array, by_value, some_rows, take
from gym_ope.dynamics import Dynamics, Outcome, Query, fit_dynamics
from gym_ope.dynamics.fitting import is_finite
from gym_ope.dynamics.mixture.metric import Distance
from gym_ope.dynamics.neighbours import Neighbours
from gym_ope.dynamics.stitching import Nearest
from gym_ope.dynamics.transitions import Transitions
from gym_ope.learners.cross_fitting import Inputs
from gym_ope.nuisance.states import number_rows
from gym_ope.parallel import Cache

_FEWEST = 8


class NeighbourIndex:
    """Logged rows, of which those with the same state and action make one site.

    `sites` numbers the site of each of `rows`, and `firsts` is each site's first place in `rows`.
    """

    def __init__(self, transitions: Transitions, metric: Distance) -> None:
        self.transitions, self.metric, self.rows = transitions, metric, transitions.rows
        data, held_out = transitions.log.data, transitions.held_out_members[self.rows]
        observations, actions = take((data.observations, data.actions), self.rows)
        self.logged = Query(observations, actions, data.steps[self.rows], held_out)
        # One standard deviation of an action counts as much as one of a state's coordinates.
        self._action_scale = metric.spread / np.sqrt(2 * transitions.coordinates.width)
        self._inputs = self._embed(self.logged)
        self.firsts, self.sites = number_rows(self._inputs.joined())
        self._trees = Cache(self._build)

    def nearest(self, query: Query) -> tuple[Array, Array]:
        """The distance to the nearest row that the query's member has seen, and its place."""
        distances, places = self.around(query, self.metric.shortlist)
        best = np.arange(len(places)), distances.argmin(axis=1)
        return distances[best], places[best]

    def around(self, query: Query, count: int, thinning: int = 1) -> tuple[Array, Array]:
        """(N, count) distances and places: one row from each of the nearest sites.

        They share the query's action, if that can be listed and was ever logged. With
        `thinning`, only one site in so many is searched, which reaches further.
        """
        inputs, shape = self._embed(query), (len(query.steps), count)
        distances, places = np.empty(shape), np.empty(shape, np.int64)
        for member, rows in by_value(query.fits):
            seen, neighbours = self._trees(member, thinning)
            distances[rows], found = neighbours(inputs.take(rows), 0 * rows, count)
            places[rows] = seen[found]
        if self.metric.shortlist > 1:
            distances = self._measured(query, inputs, places)
        other_action = self._inputs.action_index[places] != inputs.action_index[:, None]
        return distances + self.metric.spread * other_action, places

    def _measured(self, query: Query, inputs: Inputs, places: Array) -> Array:
        own, found = np.arange(len(places)).repeat(places.shape[1]), places.ravel()
        pair = take(query.observations, own), take(self.logged.observations, found)
        distances = self.metric.between(*pair)
        if self.transitions.n_listed == 1:
            gaps = inputs.actions[own] - self._inputs.actions[found]
            distances = np.hypot(distances, np.linalg.norm(gaps, axis=1))
        return distances.reshape(places.shape)

    def _embed(self, query: Query) -> Inputs:
        states = self.metric.embed(query.observations)
        _, actions, cells, *_ = self.transitions.inputs(states, query.actions)
        return Inputs(states, actions * self._action_scale, cells)

    def _build(self, member: int, thinning: int) -> tuple[Array, Neighbours]:
        examples = self.transitions.examples(self.rows, self._inputs, self.rows)
        seen = examples.rows_of(member)
        seen = seen[np.unique(self.sites[seen], return_index=True)[1]]
        cells = by_value(self._inputs.action_index[seen])
        rng = self.transitions.log.rng("thinning")
        seen = np.concatenate([_thinned(seen[own], thinning, rng) for _, own in cells])
        kept = self.transitions.examples(self.rows[seen], self._inputs.take(seen), seen)
        return seen, Neighbours(kept)


def _thinned(places: Array, thinning: int, rng: np.random.Generator) -> Array:
    return np.asarray(places[some_rows(len(places), max(len(places) // thinning, _FEWEST), rng)])


class NearestTransition(Dynamics):
    """The nearest logged transition by the index's metric."""

    name = Nearest.name

    def __init__(self, index: NeighbourIndex) -> None:
        super().__init__(index.transitions)
        log, self._index = index.transitions.log, index
        self._model = fit_dynamics(log, "tabular" if is_finite(log) else "nearest")

    def predict(self, query: Query) -> Outcome:
        return self._model.predict(self._nearest_logged(query))

    def sample(self, query: Query, rng: np.random.Generator) -> Outcome:
        return self._model.sample(self._nearest_logged(query), rng)

    def _nearest_logged(self, query: Query) -> Query:
        logged = self._index.logged.take(self._index.nearest(query)[1])
        return query._replace(observations=logged.observations, actions=logged.actions)
