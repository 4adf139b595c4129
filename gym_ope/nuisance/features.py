"""Observations and actions of any space as numbers that a regression can use."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from gym_ope.batches import (
    Array,
    Batch,
    Space,
    count_rows,
    is_finite_space,
    leaf_spaces,
    leaves,
    take,
)
from gym_ope.nuisance.states import count_actions, number_actions
from gym_ope.policies import Distribution

if TYPE_CHECKING:
    from gym_ope.nuisance.log import Log

_SAMPLE = 2000
_MOST_LEVELS = 128
_MOST_DIMENSIONS = 48
_VALUES_AT_ONCE = 2**22
DRAWS = 16


def chunks(n_rows: int, width: int) -> Iterator[slice]:
    """Slices of rows small enough that a matrix of this width stays a few megabytes."""
    size = max(_VALUES_AT_ONCE // max(width, 1), 1)
    return (slice(first, min(first + size, n_rows)) for first in range(0, n_rows, size))


def some_rows(n_rows: int, most: int, rng: np.random.Generator) -> Array:
    """All the rows, or a sorted random choice of `most` of them."""
    return np.sort(rng.choice(n_rows, most, replace=False)) if n_rows > most else np.arange(n_rows)


class Encoder:
    """Standardised numbers and one-hot categories; principal components where those are many."""

    def __init__(self, batch: Batch, space: Space | None, rng: np.random.Generator) -> None:
        sample = take(batch, some_rows(count_rows(batch), _SAMPLE, rng))
        parts = leaves(sample)
        finite = [False] * len(parts) if space is None else map(is_finite_space, leaf_spaces(space))
        self._levels = [
            [common_levels(column) for column in _matrix(leaf).T] if is_finite else None
            for leaf, is_finite in zip(parts, finite, strict=True)
        ]
        raw = self._raw(sample)
        numeric = np.concatenate(
            [
                np.full(leaf[0].size if levels is None else sum(map(len, levels)), levels is None)
                for leaf, levels in zip(parts, self._levels, strict=True)
            ]
        )
        self._mean, deviation = raw.mean(axis=0), raw.std(axis=0)
        varies = deviation > 1e-12 * np.abs(self._mean)
        self._scale = np.where(numeric & varies, deviation, 1.0)
        self._axes = None
        if raw.shape[1] > _MOST_DIMENSIONS and numeric.sum() > _MOST_DIMENSIONS:
            from sklearn.utils.extmath import randomized_svd

            standard = (raw - self._mean) / self._scale
            _, sizes, axes = randomized_svd(standard, _MOST_DIMENSIONS, n_iter=2, random_state=0)
            self._axes = axes.T * math.sqrt(len(raw)) / max(sizes[0], 1e-12)
        self.sample = self(sample)

    def __call__(self, batch: Batch) -> Array:
        parts = []
        for rows in chunks(count_rows(batch), len(self._mean)):
            standard = (self._raw(take(batch, rows)) - self._mean) / self._scale
            parts.append(standard if self._axes is None else standard @ self._axes)
        width = len(self._mean) if self._axes is None else self._axes.shape[1]
        return np.concatenate([np.zeros((0, width)), *parts])

    def _raw(self, batch: Batch) -> Array:
        columns = []
        for leaf, levels in zip(leaves(batch), self._levels, strict=True):
            matrix = _matrix(leaf)
            columns += (
                [matrix]
                if levels is None
                else [column[:, None] == own for column, own in zip(matrix.T, levels, strict=True)]
            )
        return np.concatenate(columns, axis=1, dtype=np.float64)


def encode_observations(log: Log) -> Encoder:
    return Encoder(log.data.observations, log.data.observation_space, log.rng("encoder"))


class RadialBasis:
    """About `size` features: a constant, the inputs, and Gaussian bumps that sum to 1.

    Bumps alone are too coarse in many dimensions, so where there is room, each input's waves and
    the inputs' products take up to half of it.
    """

    def __init__(self, sample: Array, size: int, rng: np.random.Generator) -> None:
        width = sample.shape[1]
        self._waves = 2 * width <= size // 2
        spare = size // 2 - 2 * width * self._waves
        self._products = np.triu_indices(width if width * (width + 1) // 2 <= spare else 0)
        n_bumps = size - 2 * width * self._waves - len(self._products[0])
        centres: list[Array] = []
        distances = np.ones(len(sample))
        while len(centres) < max(n_bumps, 1) and distances.sum() > 0:
            centre = sample[rng.choice(len(sample), p=distances / distances.sum())]
            to_centre = ((sample - centre) ** 2).sum(axis=1)
            distances = np.minimum(distances, to_centre) if centres else to_centre
            centres.append(centre)
        self._centres = np.array(centres)
        gaps = ((self._centres[:, None] - self._centres) ** 2).sum(axis=2)
        spacing = np.median(np.sort(gaps, axis=1)[:, 1]) if len(centres) > 1 else 1.0
        self._sharpness = 1 / spacing
        self._low, self._high = sample.min(axis=0) - 1, sample.max(axis=0) + 1

    def __call__(self, inputs: Array) -> Array:
        """In the precision of the `inputs`."""
        inputs = np.clip(inputs, self._low, self._high, dtype=inputs.dtype)
        slopes, levels = 2 * self._centres.T, (self._centres**2).sum(axis=1)
        bumps = inputs @ (self._sharpness * slopes).astype(inputs.dtype)
        bumps -= (self._sharpness * levels).astype(inputs.dtype)
        bumps -= bumps.max(axis=1, keepdims=True)
        np.exp(np.maximum(bumps, -20, out=bumps), out=bumps)
        bumps /= bumps.sum(axis=1, keepdims=True)
        waves = [0.2 * wave(1.5 * inputs) for wave in (np.sin, np.cos) if self._waves]
        products = 0.1 * inputs[:, self._products[0]] * inputs[:, self._products[1]]
        ones = np.ones((len(inputs), 1), inputs.dtype)
        return np.hstack([ones, 0.2 * inputs, *waves, products, bumps])


class ActionBasis:
    """A constant, then one-hot actions or polynomials of continuous ones.

    A value that is linear in these needs only their mean under a policy.
    """

    def __init__(self, log: Log) -> None:
        self._space, actions = log.data.action_space, log.data.actions
        count = count_actions(self._space)
        self._listed = None
        if count is not None and (count <= 32 or isinstance(self._space, spaces.Discrete)):
            self._listed = common_levels(number_actions(actions, self._space))
        self._encoder = Encoder(actions, self._space, log.rng("actions"))
        size = self._encoder.sample.shape[1]
        degree = 1 if is_finite_space(self._space) else {1: 3, 2: 2, 3: 2}.get(size, 1)
        self._terms = [
            list(term)
            for power in range(1, degree + 1)
            for term in combinations_with_replacement(range(size), power)
        ]
        self.width = self(actions[:1]).shape[1]

    def __call__(self, actions: Array) -> Array:
        ones = np.ones((len(actions), 1))
        if self._listed is not None:
            return np.hstack([ones, number_actions(actions, self._space)[:, None] == self._listed])
        encoded = self._encoder(actions) / 2
        return np.column_stack([ones, *(encoded[:, term].prod(axis=1) for term in self._terms)])

    def mean(self, distribution: Distribution, rng: np.random.Generator) -> Array:
        actions, weights = distribution.support(rng, DRAWS)
        if actions.strides[0] == 0:  # one list of actions serves every row
            return np.asarray(weights @ self(actions[0]))
        columns = range(weights.shape[1])
        return np.asarray(sum(weights[:, k, None] * self(actions[:, k]) for k in columns))


def _matrix(leaf: Array) -> Array:
    return leaf.reshape(len(leaf), math.prod(leaf.shape[1:]))


def common_levels(column: Array) -> Array:
    levels, counts = np.unique(column, return_counts=True)
    return np.sort(levels[np.argsort(-counts, kind="stable")[:_MOST_LEVELS]])
