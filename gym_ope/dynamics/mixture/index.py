"""Where a state and an action lie among the logged ones, by a metric."""

from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, by_value, some_rows, take
from gym_ope.dynamics.mixture.metric import Distance
from gym_ope.dynamics.model import Generator, Member, Model, Outcome, State, each_member
from gym_ope.dynamics.neighbours import Neighbours
from gym_ope.dynamics.stitching import Nearest
from gym_ope.dynamics.transitions import Transitions
from gym_ope.fits import Fits
from gym_ope.learners.cross_fitting import Inputs
from gym_ope.nuisance.states import number_rows

_FEWEST = 8


class Query(NamedTuple):
    """A batch of decisions, each put to one member."""

    state: State
    actions: Array
    members: Member = 0

    def take(self, rows: Array | slice) -> Query:
        members = each_member(self.state, self.members)
        return Query(self.state.take(rows), self.actions[rows], members[rows])


class NeighbourIndex(Fits):
    """Logged rows, of which those with the same state and action make one site.

    `sites` numbers the site of each of `rows`, and `firsts` is each site's first place in `rows`.
    """

    def __init__(self, transitions: Transitions, metric: Distance) -> None:
        self.transitions, self.metric, self.rows = transitions, metric, transitions.rows
        logged = Query(transitions.states, transitions.log.data.actions, transitions.members)
        self.logged = logged.take(self.rows)
        # One standard deviation of an action counts as much as one of a state's coordinates.
        self._action_scale = metric.spread / np.sqrt(2 * transitions.coordinates.width)
        self._inputs = self._embed(self.logged)
        self.firsts, self.sites = number_rows(self._inputs.joined())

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
        inputs, shape = self._embed(query), (len(query.actions), count)
        distances, places = np.empty(shape), np.empty(shape, np.int64)
        for member, rows in by_value(each_member(query.state, query.members)):
            seen, neighbours = self.shared(NeighbourIndex._tree, member, thinning)
            distances[rows], found = neighbours(inputs.take(rows), 0 * rows, count)
            places[rows] = seen[found]
        if self.metric.shortlist > 1:
            distances = self._measured(query, inputs, places)
        other_action = self._inputs.action_index[places] != inputs.action_index[:, None]
        return distances + self.metric.spread * other_action, places

    def _measured(self, query: Query, inputs: Inputs, places: Array) -> Array:
        own, found = np.arange(len(places)).repeat(places.shape[1]), places.ravel()
        pair = take(query.state.observations, own), take(self.logged.state.observations, found)
        distances = self.metric.between(*pair)
        if self.transitions.encoder.n_listed == 1:
            gaps = inputs.actions[own] - self._inputs.actions[found]
            distances = np.hypot(distances, np.linalg.norm(gaps, axis=1))
        return distances.reshape(places.shape)

    def _embed(self, query: Query) -> Inputs:
        states = self.metric.embed(query.state.observations)
        _, actions, cells, *_ = self.transitions.encoder.pairs(states, query.actions)
        return Inputs(states, actions * self._action_scale, cells)

    def _tree(self, member: int, thinning: int) -> tuple[Array, Neighbours]:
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


class NearestByMetric(Model):
    """What a model of logged transitions gives at the nearest logged row by the index's metric."""

    name = Nearest.name

    def __init__(self, index: NeighbourIndex, model: Model) -> None:
        self._index, self._model = index, model

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        logged = self._index.logged.take(self._index.nearest(Query(state, actions, member))[1])
        return self._model.step(
            logged.state._replace(steps=state.steps), logged.actions, rng, member
        )
