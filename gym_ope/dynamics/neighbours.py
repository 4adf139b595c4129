"""Searches among logged rows."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from gym_ope.batches import Array, Batch, Space, by_value, take
from gym_ope.dynamics.inputs import MOST_ROWS
from gym_ope.fits import Fits
from gym_ope.learners.cross_fitting import Examples, Inputs
from gym_ope.learners.encoder import Encoder
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.states import fingerprints, number_rows

TREE_DIMENSIONS = 10  # beyond this a k-d tree is slower than comparing every pair
_SCALED_ON = 2000  # rows

# From (N, D) queries and k, to the (N, k) distances and places of the k nearest points.
type Search = Callable[[Array, int], tuple[Array, Array]]


def searcher(points: Array) -> Search:
    if points.shape[1] <= TREE_DIMENSIONS:
        return partial(_in_tree, KDTree(points, leafsize=32, balanced_tree=False))
    from sklearn.neighbors import NearestNeighbors

    return partial(_among_all, NearestNeighbors(algorithm="brute").fit(points), points)


def _in_tree(tree: KDTree, queries: Array, k: int) -> tuple[Array, Array]:
    return tree.query(queries, np.arange(1, k + 1))  # type: ignore[no-any-return]


def _among_all(fitted: Any, points: Array, queries: Array, k: int) -> tuple[Array, Array]:
    if len(queries) > 1:  # For one, scikit-learn's checks take longer than the search.
        return fitted.kneighbors(queries, k)  # type: ignore[no-any-return]
    distances = cdist(queries, points)
    places = distances.argpartition(np.arange(k))[:, :k]
    return np.take_along_axis(distances, places, 1), places


class Neighbours(Fits):
    """The examples nearest to a state that took its action, or any action if none did.

    Distances are taken after multiplying by `metric`. With `distinct`, equal examples count once.
    """

    def __init__(
        self, examples: Examples, metric: Array | None = None, *, distinct: bool = False
    ) -> None:
        self.examples, self._metric = examples, metric
        self._codes = number_rows(self.known).codes if distinct else np.arange(len(self.known))

    @cached_property
    def known(self) -> Array:
        return self.points(self.examples.inputs)

    def points(self, inputs: Inputs) -> Array:
        variables = self.examples.variables(inputs)
        return variables if self._metric is None else variables @ self._metric

    def __call__(self, inputs: Inputs, members: Array, k: int = 1) -> tuple[Array, Array]:
        """(N, k) distances and rows. Where there are fewer than k, the furthest repeats."""
        points, n_listed = self.points(inputs), self.examples.n_listed
        distances, rows = np.empty((len(points), k)), np.empty((len(points), k), np.int64)
        for key, places in by_value(members * n_listed + inputs.action_index):
            own, search = self.shared(Neighbours._index, *divmod(key, n_listed))
            gaps, found = search(points[places], min(k, len(own)))
            columns = np.minimum(np.arange(k), len(own) - 1)
            distances[places], rows[places] = gaps[:, columns], own[found[:, columns]]
        return distances, rows

    def _index(self, member: int, action: int) -> tuple[Array, Search]:
        rows = self.examples.rows_of(member)
        alike = rows[self.examples.inputs.action_index[rows] == action]
        rows = alike if len(alike) else rows
        rows = rows[np.unique(self._codes[rows], return_index=True)[1]]
        return rows, searcher(self.known[rows])


class KnownStates:
    """Finds the first of some `observations` that is the same, or else the nearest."""

    def __init__(self, observations: Batch, space: Space) -> None:
        self._keys, self._firsts = np.unique(fingerprints(observations), return_index=True)
        self._some = self._firsts[:: len(self._firsts) // MOST_ROWS + 1]  # Keys are in no order.
        self._sample, self._space = take(observations, self._some), space

    def __call__(self, observations: Batch) -> tuple[Array, Array]:
        """(N,) places, and whether each match is exact."""
        keys = fingerprints(observations)
        codes = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        places, exact = self._firsts[codes], self._keys[codes] == keys
        if not exact.all():
            encoder, search = self._index
            nearest = search(encoder.encode(take(observations, ~exact)), 1)[1][:, 0]
            places[~exact] = self._some[nearest]
        return places, exact

    @cached_property
    def _index(self) -> tuple[Encoder, Search]:
        encoder = Encoder(take(self._sample, slice(_SCALED_ON)), self._space)
        return encoder, searcher(encoder.encode(self._sample))


class LoggedMasks:
    """Gives a simulated observation the action mask of the nearest logged one."""

    def __init__(self, log: FittedLog) -> None:
        self._states = KnownStates(log.data.observations, log.data.observation_space)
        self._masks = log.data.masks

    def __call__(self, observations: Batch) -> Array:
        return np.asarray(take(self._masks, self._states(observations)[0]))
