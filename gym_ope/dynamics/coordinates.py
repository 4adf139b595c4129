"""Observations of any space as standardised vectors, and back."""

from typing import NamedTuple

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
from gym_ope.nuisance.features import chunks, common_levels, some_rows
from gym_ope.nuisance.log import Log

WIDEST = 512  # more columns than this are reduced to principal components
_COMPONENTS = 64
_SAMPLE_VALUES = 2**24


class Leaf(NamedTuple):
    """One array of an observation. `levels` lists each column's categories, if it has them."""

    space: Space
    dtype: np.dtype
    levels: list[Array] | None

    @property
    def width(self) -> int:
        size = int(np.prod(self.space.shape or ()))
        return size if self.levels is None else sum(map(len, self.levels))

    def columns(self, values: Array) -> list[Array]:
        matrix = values.reshape(len(values), int(np.prod(values.shape[1:])))
        if self.levels is None:
            return [matrix]
        return [column[:, None] == own for column, own in zip(matrix.T, self.levels, strict=True)]

    def values(self, columns: Array, rng: np.random.Generator | None) -> Array:
        shape = (len(columns), *(self.space.shape or ()))
        if self.levels is not None:
            parts = np.split(columns, np.cumsum([len(own) for own in self.levels])[:-1], axis=1)
            picked = [own[_pick(part, rng)] for own, part in zip(self.levels, parts, strict=True)]
            return np.column_stack(picked).reshape(shape)
        assert isinstance(self.space, spaces.Box)
        values = columns.reshape(shape).clip(self.space.low, self.space.high)
        return (values if self.dtype.kind == "f" else np.rint(values)).astype(self.dtype)


class Coordinates:
    """Standardised numbers and one-hot categories; principal components of images."""

    def __init__(self, log: Log) -> None:
        self._space = log.data.observation_space
        self.size = sum(leaf[0].size for leaf in leaves(log.data.observations))
        most = max(_SAMPLE_VALUES // self.size, 256)
        rows = some_rows(log.data.n_steps, min(most, 50_000) // 2, log.rng("coordinates"))
        pair = (
            leaves(take(log.data.observations, rows)),
            leaves(take(log.data.next_observations, rows)),
        )
        sample = [np.concatenate(both) for both in zip(*pair, strict=True)]
        self._leaves = [
            Leaf(space, leaf.dtype, _levels(leaf) if is_finite_space(space) else None)
            for leaf, space in zip(sample, leaf_spaces(self._space), strict=True)
        ]
        widths = [leaf.width for leaf in self._leaves]
        self._ends = np.cumsum(widths)
        self.numeric = np.repeat([leaf.levels is None for leaf in self._leaves], widths)
        raw = self._raw(tuple(sample))
        self.mean, deviation = raw.mean(axis=0), raw.std(axis=0)
        varies = deviation > 1e-12 * np.abs(self.mean)
        self.scale = np.where(self.numeric & varies, deviation, 1.0)
        self._axes: Array | None = None
        if raw.shape[1] > WIDEST:
            self._reduce(raw)
        self.width = len(self.numeric)

    @property
    def is_reduced(self) -> bool:
        return self._axes is not None

    def encode(self, observations: Batch) -> Array:
        """(N, width) float64."""
        if self._axes is None:
            return np.asarray((self._raw(observations) - self.mean) / self.scale)
        parts = [
            (self._raw(take(observations, rows)) - self.mean) / self.scale @ self._axes.T
            for rows in chunks(count_rows(observations), len(self.mean))
        ]
        return np.concatenate([np.zeros((0, self.width)), *parts])

    def decode(self, states: Array, rng: np.random.Generator | None = None) -> Batch:
        """The nearest valid observations. With `rng`, categories are drawn by their chances."""
        raw = (states if self._axes is None else states @ self._axes) * self.scale + self.mean
        arrays = (
            leaf.values(raw[:, end - leaf.width : end], rng)
            for leaf, end in zip(self._leaves, self._ends, strict=True)
        )
        return _assemble(self._space, list(arrays))

    def _raw(self, observations: Batch) -> Array:
        pairs = zip(self._leaves, leaves(observations), strict=True)
        columns = [column for leaf, values in pairs for column in leaf.columns(values)]
        return np.concatenate(columns, axis=1, dtype=np.float64)

    def _reduce(self, raw: Array) -> None:
        """Scaled so that the first component has deviation 1."""
        from sklearn.utils.extmath import randomized_svd

        standard = (raw - self.mean) / self.scale
        _, sizes, axes = randomized_svd(standard, _COMPONENTS, n_iter=2, random_state=0)
        self._axes = axes[: max(np.count_nonzero(sizes > 1e-6 * sizes[0]), 1)]
        self.scale = self.scale * (sizes[0] / np.sqrt(len(raw)) or 1.0)
        self.numeric = np.ones(len(self._axes), bool)


def _levels(leaf: Array) -> list[Array]:
    return [common_levels(column) for column in leaf.reshape(len(leaf), -1).T]


def _pick(chances: Array, rng: np.random.Generator | None) -> Array:
    if rng is None:
        return np.asarray(chances.argmax(axis=1))
    totals = np.cumsum(np.maximum(chances, 1e-12), axis=1)
    return np.asarray((totals < rng.random((len(totals), 1)) * totals[:, -1:]).sum(axis=1))


def _assemble(space: Space, arrays: list[Array]) -> Batch:
    """The inverse of `leaves`. It uses up `arrays`."""
    if isinstance(space, spaces.Dict):
        return {key: _assemble(space[key], arrays) for key in sorted(space.spaces)}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, arrays) for part in space.spaces)
    return arrays.pop(0)
