"""Regressions that are solved afresh around each query."""

from functools import partial

import numpy as np

from gym_ope.batches import Array
from gym_ope.compiled import compiled
from gym_ope.models.dynamics.neighbours import Neighbours, Predictor
from gym_ope.models.dynamics.transitions import Examples, Inputs

_LENGTH = 3.0  # of the kernel, in units of the distance to the furthest neighbour
_LEVEL = 100.0  # prior variance of the local mean
_NUDGE = 0.02


def local_linear(examples: Examples) -> Predictor:
    """A ridge regression around each query, on its nearest examples, weighted by nearness."""
    neighbours = Neighbours(examples)
    points = neighbours.known
    width = points.shape[1]
    k = min(4 * width + 8, 96)

    def predict(inputs: Inputs, members: Array) -> Array:
        distances, rows = neighbours(inputs, members, k)
        reach = distances[:, -1:] + 1e-9
        weights = np.exp(-2 * (distances / reach) ** 2)
        weights = (weights / weights.sum(axis=1, keepdims=True))[:, None]
        offsets = (points[rows] - neighbours.points(inputs)[:, None]) / reach[:, :, None]
        centre, targets = weights @ offsets, examples.targets[rows]
        centred = offsets - centre
        weighted = centred.transpose(0, 2, 1) * weights
        # The further the query is from its neighbours, the less their slopes are trusted.
        penalty = 1e-6 + 1e-3 * (centre**2).sum(axis=2, keepdims=True)
        lever = np.linalg.solve(weighted @ centred + penalty * np.eye(width), -centre.mT)
        return np.asarray((weights + lever.mT @ weighted) @ targets)[:, 0]

    return predict


def kriging(examples: Examples, metric: Array, noise: float) -> Predictor:
    """A Gaussian process on each query's nearest examples: a plane plus a Matern 5/2 kernel."""
    neighbours = Neighbours(examples, metric, distinct=True)
    k = min(5 * len(metric) + 10, 40)

    def predict(inputs: Inputs, members: Array) -> Array:
        distances, rows = neighbours(inputs, members, k)
        queries, reaches = neighbours.points(inputs), distances[:, -1] + 1e-9
        return _krige(neighbours.known, examples.targets, queries, rows, reaches, noise)

    return predict


def bending_metric(examples: Examples, smooth: Predictor) -> Array:
    """Stretches the directions in which a smooth fit's slope varies, and shrinks the others."""
    inputs = examples.inputs.take(slice(None, None, len(examples.groups) // 500 + 1))
    members, n_states = np.zeros(len(inputs.cells), np.int64), inputs.states.shape[1]
    joined, width = inputs.joined(), examples.variables(inputs).shape[1]

    def nudged(shift: Array) -> Array:
        moved = np.split(joined + shift, [n_states], axis=1)
        return smooth(Inputs(moved[0], moved[1], inputs.cells), members)

    shifts = _NUDGE * np.eye(width, joined.shape[1])
    slopes = np.stack([nudged(shift) - nudged(-shift) for shift in shifts], axis=-1)
    slopes = (slopes - slopes.mean(axis=0)).reshape(-1, width)
    sizes, axes = np.linalg.eigh(slopes.T @ slopes)
    return np.asarray(axes * (np.abs(sizes) / max(sizes.mean(), 1e-30) + 0.01) ** 0.45)


@partial(compiled, fastmath=True)
def _matern(squared_distance: float) -> float:
    r = np.sqrt(max(squared_distance, 0.0)) / _LENGTH
    return float((1 + r + r * r / 3) * np.exp(-r) + _LEVEL)


@partial(compiled, fastmath=True)
def _krige(
    points: Array, targets: Array, queries: Array, rows: Array, reaches: Array, noise: float
) -> Array:
    """Builds the Cholesky factor L row by row; the result is (L^-1 k)' (L^-1 y)."""
    k, width, n_targets = rows.shape[1], points.shape[1], targets.shape[1]
    results = np.zeros((len(queries), n_targets))
    offsets, norms = np.empty((k, width)), np.empty(k)
    factor, solved = np.empty((k, k)), np.empty((n_targets + 1, k))
    for query in range(len(queries)):
        for i in range(k):
            row, norms[i] = rows[query, i], 0.0
            for axis in range(width):
                offsets[i, axis] = (points[row, axis] - queries[query, axis]) / reaches[query]
                norms[i] += offsets[i, axis] ** 2
            for j in range(i + 1):
                plane = _dot(offsets, i, offsets, j, width)
                rest = _matern(norms[i] + norms[j] - 2 * plane) + plane
                rest -= _dot(factor, i, factor, j, j)
                factor[i, j] = rest / factor[j, j] if j < i else np.sqrt(max(rest, 0.0) + noise)
            for target in range(n_targets, -1, -1):
                value = _matern(norms[i]) if target == n_targets else targets[row, target]
                solved[target, i] = (value - _dot(factor, i, solved, target, i)) / factor[i, i]
        for target in range(n_targets):
            results[query, target] = _dot(solved, n_targets, solved, target, k)
    return results


@partial(compiled, fastmath=True, inline="always")
def _dot(first: Array, i: int, second: Array, j: int, length: int) -> float:
    total = 0.0
    for column in range(length):
        total += first[i, column] * second[j, column]
    return total
