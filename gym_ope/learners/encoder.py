"""Observations and actions of any space as standardised vectors, and back."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from gym_ope.batches import (
    Array,
    Batch,
    Space,
    chunks,
    count_rows,
    is_finite_space,
    leaf_spaces,
    leaves,
    take,
)

WIDEST = 512  # more columns than this are reduced to principal components
_COMPONENTS = 64
MOST_LEVELS = 128
_SAMPLE = 2000
_ROUNDING = 1e-4  # a chance so small is an error of arithmetic


class Leaf(NamedTuple):
    """One array of an observation. `levels` lists each column's categories, if it has them."""

    space: Space | None
    dtype: np.dtype
    shape: tuple[int, ...]
    levels: list[Array] | None

    @property
    def widths(self) -> list[int]:
        """How many columns stand for each of its entries."""
        return [1] * math.prod(self.shape) if self.levels is None else list(map(len, self.levels))

    def columns(self, values: Array) -> list[Array]:
        matrix = values.reshape(len(values), math.prod(self.shape))
        if self.levels is None:
            return [matrix]
        return [column[:, None] == own for column, own in zip(matrix.T, self.levels, strict=True)]

    def values(self, columns: Array, rng: np.random.Generator | None) -> Array:
        shape = (len(columns), *self.shape)
        if self.levels is not None:
            parts = np.split(columns, np.cumsum(self.widths)[:-1], axis=1)
            picked = [own[_pick(part, rng)] for own, part in zip(self.levels, parts, strict=True)]
            return np.column_stack(picked).reshape(shape)
        assert isinstance(self.space, spaces.Box)
        values = columns.reshape(shape).clip(self.space.low, self.space.high)
        return (values if self.dtype.kind == "f" else np.rint(values)).astype(self.dtype)


class Encoder:
    """Standardised numbers and one-hot categories; principal components where those are many.

    `screen(encoder)` names the columns, the most telling first, that are then kept as they are.

    Attributes:
        sample: Some of the rows that it was fitted on, encoded.
        numeric: Which columns are numbers.
        binary: Which of those take two values.
        entries: For each column, the entry of the observation that it stands for.
    """

    def __init__(
        self,
        sample: Batch,
        space: Space | None,
        most_numbers: int = WIDEST,
        screen: Callable[[Encoder], Array] | None = None,
    ) -> None:
        arrays, self._space = leaves(sample), space
        kinds = [None] * len(arrays) if space is None else leaf_spaces(space)
        self._leaves = [
            Leaf(own, leaf.dtype, leaf.shape[1:], _levels(leaf, own))
            for leaf, own in zip(arrays, kinds, strict=True)
        ]
        widths = [sum(leaf.widths) for leaf in self._leaves]
        self._ends, self.size = np.cumsum(widths), sum(leaf[0].size for leaf in arrays)
        self.numeric = np.repeat([leaf.levels is None for leaf in self._leaves], widths)
        self.entries = np.arange(self.size).repeat([n for x in self._leaves for n in x.widths])
        raw = self._raw(sample)
        self.mean, deviation = raw.mean(axis=0), raw.std(axis=0)
        varies = self.numeric & (deviation > 1e-12 * np.abs(self.mean))
        self.scale = np.where(varies, deviation, 1.0)
        self._low, self._high = raw.min(axis=0), raw.max(axis=0)
        self.binary = varies & ((raw == self._low) | (raw == self._high)).all(axis=0)
        self._counts = varies & ~self.binary & (raw == np.rint(raw)).all(axis=0)
        self._axes: Array | None = None
        if raw.shape[1] > WIDEST or self.numeric.sum() > most_numbers:
            count = min(most_numbers, _COMPONENTS)
            self._reduce(
                raw, count, np.zeros(0, int) if screen is None else screen(self)[: count // 2]
            )
        self.width = len(self.numeric)
        self.sample = self.encode(take(sample, slice(None, None, -(-len(raw) // _SAMPLE))))

    @property
    def is_reduced(self) -> bool:
        return self._axes is not None

    def encode(self, batch: Batch) -> Array:
        """(N, width) float64."""
        if self._axes is None:
            return np.asarray((self._raw(batch) - self.mean) / self.scale)
        parts = [
            (self._raw(take(batch, rows)) - self.mean) / self.scale @ self._axes.T
            for rows in chunks(count_rows(batch), len(self.mean))
        ]
        return np.concatenate([np.zeros((0, self.width)), *parts])

    def decode(self, states: Array, rng: np.random.Generator | None = None) -> Batch:
        """The nearest valid values. With `rng`, flags, counts and categories keep their means."""
        raw = (states if self._axes is None else states @ self._axes) * self.scale + self.mean
        if self._axes is None:
            self._round(raw, rng)
        arrays = (
            leaf.values(raw[:, first:end], rng)
            for leaf, first, end in zip(self._leaves, [0, *self._ends], self._ends, strict=False)
        )
        return _assemble(self._space, list(arrays))

    @cached_property
    def flags(self) -> tuple[Array, Array]:
        """Where a column is a category or binary, what it reads when off and when on."""
        if self._axes is not None:
            return np.zeros(self.width), np.ones(self.width)
        low, high = np.where(self.numeric, [self._low, self._high], [[0], [1]])
        return (low - self.mean) / self.scale, (high - self.mean) / self.scale

    @cached_property
    def ranks(self) -> Array:
        """The matrix that gives each category its place in order, from -2 to 2."""
        entries, counts = np.unique(self.entries, return_counts=True)
        own = self.entries[:, None] == entries[counts > 2]
        return np.asarray(own * (4 * (own.cumsum(axis=0) - 1) / (counts[counts > 2] - 1) - 2))

    def _raw(self, batch: Batch) -> Array:
        pairs = zip(self._leaves, leaves(batch), strict=True)
        columns = [column for leaf, values in pairs for column in leaf.columns(values)]
        return np.concatenate(columns, axis=1, dtype=np.float64)

    def _round(self, raw: Array, rng: np.random.Generator | None) -> None:
        if not len(columns := np.flatnonzero(self.binary | self._counts)):
            return
        binary, low = self.binary[columns], self._low[columns]
        gaps = np.where(binary, self._high[columns] - low, 1.0)
        shape = len(raw), len(columns)
        lift = 0.5 if rng is None else rng.uniform(_ROUNDING, 1 - _ROUNDING, shape)
        steps = np.floor((raw[:, columns] - low) / gaps + lift)
        raw[:, columns] = low + gaps * np.where(binary, steps.clip(0, 1), steps)

    def _reduce(self, raw: Array, count: int, kept: Array) -> None:
        """Scaled so that the first component has deviation 1."""
        from sklearn.utils.extmath import randomized_svd

        raw -= self.mean
        raw /= self.scale
        raw[:, kept] = 0
        _, sizes, axes = randomized_svd(raw, count - len(kept), n_iter=2, random_state=0)
        axes = axes[: max(np.count_nonzero(sizes > 1e-6 * sizes[0]), 1)]
        is_kept = kept[:, None] == np.arange(raw.shape[1])
        self._axes = np.vstack([is_kept, axes])
        factor = sizes[0] / np.sqrt(len(raw)) or 1.0
        self.scale = self.scale * np.where(is_kept.any(axis=0), 1.0, factor)
        self.entries = np.arange(len(self._axes))
        self.numeric, self.binary = self.entries >= 0, self.entries < 0


def common_levels(column: Array) -> Array:
    levels, counts = np.unique(column, return_counts=True)
    return np.sort(levels[np.argsort(-counts, kind="stable")[:MOST_LEVELS]])


def _levels(leaf: Array, space: Space | None) -> list[Array] | None:
    if space is None or not is_finite_space(space):
        return None
    return [common_levels(column) for column in leaf.reshape(len(leaf), -1).T]


def _pick(chances: Array, rng: np.random.Generator | None) -> Array:
    if rng is None:
        return np.asarray(chances.argmax(axis=1))
    totals = np.cumsum(np.maximum(chances, 1e-12), axis=1)
    return np.asarray((totals < rng.random((len(totals), 1)) * totals[:, -1:]).sum(axis=1))


def _assemble(space: Space | None, arrays: list[Array]) -> Batch:
    """The inverse of `leaves`. It uses up `arrays`."""
    if isinstance(space, spaces.Dict):
        return {key: _assemble(space[key], arrays) for key in sorted(space.spaces)}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, arrays) for part in space.spaces)
    return arrays.pop(0)
