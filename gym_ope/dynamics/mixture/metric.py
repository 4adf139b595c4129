"""Distances between states, and between what follows them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.optimize import nnls

from gym_ope.batches import Array, Batch, count_rows, take
from gym_ope.dynamics import Outcome
from gym_ope.dynamics.functions import calling_convention, probe_size
from gym_ope.dynamics.inputs import InputEncoder
from gym_ope.nuisance.log import FittedLog

_PAIRS = 1000
_CONTRACT = (
    "A metric takes two observations, or two batches of them, and returns their distance, or one "
    "for each row: a finite number, never negative."
)


class Distance:
    """Euclidean distance in standard coordinates. `spread` is a usual distance in the log."""

    # How many of the nearest points in `embed` must be measured to find the nearest state.
    shortlist = 1

    def __init__(self, log: FittedLog) -> None:
        self._coordinates = log.shared(InputEncoder).coordinates
        rows = log.rng("pairs").integers(count_rows(log.points), size=(2, _PAIRS))
        self._pairs = take(log.points, rows[0]), take(log.points, rows[1])
        self._calibrate()
        self.spread = float(self.between(*self._pairs).mean()) or 1.0

    def embed(self, observations: Batch) -> Array:
        """Points for a k-d tree, whose Euclidean distances stand in for the metric's."""
        return self._coordinates.encode(observations)

    def between(self, first: Batch, second: Batch) -> Array:
        gaps = self.differences(first, second)
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", gaps, gaps)))

    def differences(self, first: Batch, second: Batch) -> Array:
        """(N, width) vectors whose lengths stand in for the distances."""
        return np.asarray(self.embed(first) - self.embed(second))

    def between_outcomes(self, first: Outcome, second: Outcome) -> Array:
        """(N, 2) distances of next states and of rewards. An ending is `spread` from any state."""
        ends, others = first.terminated.astype(float), second.terminated.astype(float)
        states = self.between(first.observations, second.observations)
        states = states * (1 - np.maximum(ends, others)) + self.spread * np.abs(ends - others)
        return np.column_stack([states, np.abs(first.rewards - second.rewards)])

    def energy_score(self, first: Outcome, second: Outcome, real: Outcome) -> tuple[Array, Array]:
        """(N, 2) E|X - y| - E|X - X'| / 2 from two draws, and the distance between the draws."""
        spread = self.between_outcomes(first, second)
        misses = self.between_outcomes(first, real) + self.between_outcomes(second, real)
        return np.maximum(misses - spread, 0) / 2, spread

    def _calibrate(self) -> None:
        """Learn whatever `embed` and `between` need from the sample of pairs."""


class DiscreteMetric(Distance):
    """Any two different states are 1 apart. Among those, the nearest in number comes first."""

    shortlist = 2

    def embed(self, observations: Batch) -> Array:
        return np.asarray(observations[:, None] * 1e3)  # further than any two actions are apart

    def differences(self, first: Batch, second: Batch) -> Array:
        return np.asarray(first != second, np.float64)[:, None]


class OwnMetric(Distance):
    """A user's function. Searches shortlist by the weighted Euclidean distance most like it."""

    shortlist = 8

    def __init__(self, log: FittedLog, function: Callable[..., Any]) -> None:
        self._function = function
        super().__init__(log)

    def embed(self, observations: Batch) -> Array:
        return np.asarray(super().embed(observations) * self._weights)

    def between(self, first: Batch, second: Batch) -> Array:
        distances = self._measure(first, second)
        if not (np.isfinite(distances) & (distances >= 0)).all():
            raise ValueError(f"The metric gave a negative, NaN or infinite distance. {_CONTRACT}")
        return distances

    def _calibrate(self) -> None:
        probe = take(self._pairs, slice(probe_size(self._pairs)))
        self._measure: Callable[[Batch, Batch], Array] = calling_convention(
            (self._on_batch, self._on_rows), lambda call: [call(*probe)], "The metric", _CONTRACT
        )
        first, second = map(super().embed, self._pairs)
        squares = (first - second) ** 2
        sizes = squares.sum(axis=1) + 1e-12  # so that near pairs count as much as far ones
        fitted = nnls(squares / sizes[:, None], self.between(*self._pairs) ** 2 / sizes)[0]
        self._weights = np.sqrt(fitted)

    def _on_batch(self, first: Batch, second: Batch) -> Array:
        return np.asarray(self._function(first, second), np.float64).reshape(count_rows(first))

    def _on_rows(self, first: Batch, second: Batch) -> Array:
        count = count_rows(first)
        distances = [self._function(*take((first, second), row)) for row in range(count)]
        return np.asarray(distances, np.float64).reshape(count)


def make_metric(log: FittedLog, function: Callable[..., Any] | None) -> Distance:
    if function is not None:
        return OwnMetric(log, function)
    is_discrete = isinstance(log.data.observation_space, spaces.Discrete)
    return DiscreteMetric(log) if is_discrete else Distance(log)
