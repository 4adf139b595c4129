"""Regressions that are solved afresh around each query."""

from functools import partial

import numpy as np

from gym_ope.batches import Array
from gym_ope.compiled import compiled
from gym_ope.dynamics.neighbours import Neighbours
from gym_ope.learners.cross_fitting import Examples, Inputs, Predictor

_LENGTH = 3.0  # of the kernel, in units of the distance to the furthest neighbour
_LEVEL = 100.0  # prior variance of the local mean
_NUDGE = 0.02
_LANES = 32  # queries that are solved side by side, in the processor's vector registers


class LocalLinear:
    """A ridge regression around each query, on its nearest examples, weighted by nearness."""

    def __init__(self, examples: Examples) -> None:
        self._neighbours = Neighbours(examples)

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        neighbours, width = self._neighbours, self._neighbours.known.shape[1]
        distances, rows = neighbours(inputs, members, min(4 * width + 8, 96))
        reach = distances[:, -1:] + 1e-9
        weights = np.exp(-2 * (distances / reach) ** 2)
        weights = (weights / weights.sum(axis=1, keepdims=True))[:, None]
        offsets = (neighbours.known[rows] - neighbours.points(inputs)[:, None]) / reach[:, :, None]
        centre, targets = weights @ offsets, neighbours.examples.targets[rows]
        centred = offsets - centre
        weighted = centred.transpose(0, 2, 1) * weights
        # The further the query is from its neighbours, the less their slopes are trusted.
        penalty = 1e-6 + 1e-3 * (centre**2).sum(axis=2, keepdims=True)
        lever = np.linalg.solve(weighted @ centred + penalty * np.eye(width), -centre.mT)
        return np.asarray((weights + lever.mT @ weighted) @ targets)[:, 0]


class Kriging:
    """A Gaussian process on each query's nearest examples: a plane plus a Matern 5/2 kernel."""

    def __init__(self, examples: Examples, metric: Array, noise: float = 1e-7) -> None:
        self._neighbours, self._noise = Neighbours(examples, metric, distinct=True), noise

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        neighbours, targets = self._neighbours, self._neighbours.examples.targets
        queries, width = neighbours.points(inputs), neighbours.known.shape[1]
        distances, rows = neighbours(inputs, members, k := min(5 * width + 10, 40))
        results, reaches = np.empty((len(queries), targets.shape[1])), distances[:, -1] + 1e-9
        room = np.zeros((k + 1, width, _LANES)), np.empty((k + 1, k, _LANES))
        _solve_lanes(neighbours.known, targets, queries, rows, reaches, self._noise, *room, results)
        return results


def bending_metric(examples: Examples, smooth: Predictor) -> Array:
    """Stretches the directions in which a smooth fit's slope varies, and shrinks the others."""
    inputs = examples.inputs.take(slice(None, None, len(examples.groups) // 500 + 1))
    members = np.zeros(len(inputs.action_index), np.int64)
    ends = inputs.states.shape[1], inputs.given().shape[1]
    joined, width = inputs.joined(), examples.variables(inputs).shape[1]

    def nudged(shift: Array) -> Array:
        states, hints, actions = np.split(joined + shift, ends, axis=1)
        return smooth(Inputs(states, actions, inputs.action_index, hints=hints), members)

    shifts = _NUDGE * np.eye(width, joined.shape[1])
    slopes = np.stack([nudged(shift) - nudged(-shift) for shift in shifts], axis=-1)
    slopes = (slopes - slopes.mean(axis=0)).reshape(-1, width)
    sizes, axes = np.linalg.eigh(slopes.T @ slopes)
    return np.asarray(axes * (np.abs(sizes) / max(sizes.mean(), 1e-30) + 0.01) ** 0.45)


@partial(compiled, fastmath=True, error_model="numpy")
def _solve_lanes(
    points: Array,
    targets: Array,
    queries: Array,
    rows: Array,
    reaches: Array,
    noise: float,
    offsets: Array,
    factor: Array,
    results: Array,
) -> None:
    """The query joins its k neighbours as the last row of their Cholesky factor L.

    That row is L^-1 c, for its covariances c, and gives the neighbours' weights L^-T L^-1 c.
    """
    k, plane, rest = rows.shape[1], np.empty(_LANES), np.empty(_LANES)
    for first in range(0, len(queries), _LANES):
        count = min(_LANES, len(queries) - first)
        for lane in range(count):
            query = first + lane
            for i in range(k):
                for axis in range(points.shape[1]):
                    gap = points[rows[query, i], axis] - queries[query, axis]
                    offsets[i, axis, lane] = gap / reaches[query]
        for i in range(k + 1):
            for j in range(min(i + 1, k)):
                _covariances(offsets[i], offsets[j], count, plane, rest)
                for earlier in range(j):
                    for lane in range(count):
                        rest[lane] -= factor[i, earlier, lane] * factor[j, earlier, lane]
                for lane in range(count):  # The diagonal holds reciprocals.
                    if j < i:
                        factor[i, j, lane] = rest[lane] * factor[j, j, lane]
                    else:
                        factor[i, j, lane] = 1 / np.sqrt(max(rest[lane], 0.0) + noise)
        weights = factor[k]
        for i in range(k - 1, -1, -1):
            for lane in range(count):
                weights[i, lane] *= factor[i, i, lane]
            for j in range(i):
                for lane in range(count):
                    weights[j, lane] -= factor[i, j, lane] * weights[i, lane]
        for lane in range(count):
            for target in range(targets.shape[1]):
                total = 0.0
                for i in range(k):
                    total += weights[i, lane] * targets[rows[first + lane, i], target]
                results[first + lane, target] = total


@partial(compiled, fastmath=True, inline="always")
def _covariances(first: Array, second: Array, count: int, plane: Array, out: Array) -> None:
    for lane in range(count):
        plane[lane] = out[lane] = 0.0
    for axis in range(len(first)):
        for lane in range(count):
            plane[lane] += first[axis, lane] * second[axis, lane]
            out[lane] += (first[axis, lane] - second[axis, lane]) ** 2
    for lane in range(count):
        r, decay = np.sqrt(out[lane]) / _LENGTH, 1.0
        for power in range(13, 0, -1):  # exp(-r), which this series is to rounding for r <= 2/3
            decay = 1 - r * decay * (1 / power)
        out[lane] = (1 + r + r * r / 3) * decay + _LEVEL + plane[lane]
