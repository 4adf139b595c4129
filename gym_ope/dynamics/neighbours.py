"""Searches among logged rows."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from gym_ope.batches import Array, Batch, by_value, some_rows, take
from gym_ope.dynamics.transitions import MOST_ROWS, Transitions
from gym_ope.learners.cross_fitting import Examples, Inputs
from gym_ope.nuisance.states import fingerprints, number_rows
from gym_ope.parallel import Cache

TREE_DIMENSIONS = 10  # beyond this a k-d tree is slower than comparing every pair


def searcher(points: Array) -> Callable[[Array, int], tuple[Array, Array]]:
    """`search(queries, k)` gives the distances to the k nearest points, and their places."""
    if points.shape[1] <= TREE_DIMENSIONS:
        tree = KDTree(points, leafsize=32, balanced_tree=False)
        return lambda queries, k: tree.query(queries, np.arange(1, k + 1))
    from sklearn.neighbors import NearestNeighbors

    return NearestNeighbors(algorithm="brute").fit(points).kneighbors  # type: ignore[no-any-return]


class Neighbours:
    """The examples nearest to a state that took its action, or any action if none did.

    Distances are taken after multiplying by `metric`. With `distinct`, equal examples count once.
    """

    def __init__(
        self, examples: Examples, metric: Array | None = None, *, distinct: bool = False
    ) -> None:
        self._examples, self._metric, self._index = examples, metric, Cache(self._build)
        self.known = self.points(examples.inputs)
        self._codes = number_rows(self.known).codes if distinct else np.arange(len(self.known))

    def points(self, inputs: Inputs) -> Array:
        variables = self._examples.variables(inputs)
        return variables if self._metric is None else variables @ self._metric

    def __call__(self, inputs: Inputs, members: Array, k: int = 1) -> tuple[Array, Array]:
        """(N, k) distances and rows. Where there are fewer than k, the furthest repeats."""
        points, n_listed = self.points(inputs), self._examples.n_listed
        distances, rows = np.empty((len(points), k)), np.empty((len(points), k), np.int64)
        for key, places in by_value(members * n_listed + inputs.action_index):
            own, search = self._index(*divmod(key, n_listed))
            gaps, found = search(points[places], min(k, len(own)))
            columns = np.minimum(np.arange(k), len(own) - 1)
            distances[places], rows[places] = gaps[:, columns], own[found[:, columns]]
        return distances, rows

    def _build(
        self, member: int, action: int
    ) -> tuple[Array, Callable[[Array, int], tuple[Array, Array]]]:
        rows = self._examples.rows_of(member)
        alike = rows[self._examples.inputs.action_index[rows] == action]
        rows = alike if len(alike) else rows
        rows = rows[np.unique(self._codes[rows], return_index=True)[1]]
        return rows, searcher(self.known[rows])


class LoggedStates:
    """Finds the logged row with the same observation, or else with the nearest."""

    def __init__(self, transitions: Transitions) -> None:
        log, self._coordinates = transitions.log, transitions.coordinates
        observations = log.data.observations
        self._keys, self.first_rows, self.codes = np.unique(
            fingerprints(observations), return_index=True, return_inverse=True
        )
        self._some = some_rows(len(self._keys), MOST_ROWS, log.rng("logged states"))
        states = self._coordinates.encode(take(observations, self.first_rows[self._some]))
        self._search = searcher(states)

    def __call__(self, observations: Batch) -> tuple[Array, Array]:
        """Each observation's state number, and whether the match is exact."""
        keys = fingerprints(observations)
        codes = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        exact = self._keys[codes] == keys
        if not exact.all():
            states = self._coordinates.encode(take(observations, ~exact))
            codes[~exact] = self._some[self._search(states, 1)[1][:, 0]]
        return codes, exact
