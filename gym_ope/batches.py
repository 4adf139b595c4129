"""Batches of observations or actions: an array, or a dict or tuple of batches, rows first."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Batch = Any
type Space = gym.Space[Any]
_VALUES_AT_ONCE = 2**21


def map_leaves(function: Callable[..., Any], batch: Batch, *others: Batch) -> Batch:
    """Apply `function` to the matching arrays of batches that share one structure."""
    if isinstance(batch, dict):
        return {key: map_leaves(function, batch[key], *(o[key] for o in others)) for key in batch}
    if isinstance(batch, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(batch, *others, strict=True))
    return None if batch is None else function(batch, *others)


def leaves(batch: Batch) -> list[Array]:
    """The arrays of a batch, with dict keys in sorted order."""
    if isinstance(batch, dict):
        return [leaf for key in sorted(batch) for leaf in leaves(batch[key])]
    if isinstance(batch, tuple):
        return [leaf for part in batch for leaf in leaves(part)]
    return [] if batch is None else [batch]


def leaf_spaces(space: Space) -> list[Space]:
    """The spaces of the arrays that `leaves` returns, in the same order."""
    if isinstance(space, gym.spaces.Dict):
        return [leaf for key in sorted(space.spaces) for leaf in leaf_spaces(space[key])]
    if isinstance(space, gym.spaces.Tuple):
        return [leaf for part in space.spaces for leaf in leaf_spaces(part)]
    return [space]


def count_rows(batch: Batch) -> int:
    return len(leaves(batch)[0])


def take(batch: Batch, rows: Any) -> Batch:
    """Index the rows of a batch. An integer gives one unbatched element."""
    if type(batch) is not np.ndarray:
        return None if batch is None else map_leaves(lambda leaf: _take(leaf, rows), batch)
    return _take(batch, rows)


def _take(leaf: Any, rows: Any) -> Any:
    """On whole rows `take` is several times as quick as indexing, unless the array has gaps."""
    are_positions = type(leaf) is type(rows) is np.ndarray and rows.dtype.kind == "i"
    is_block = are_positions and leaf.ndim > 1 and leaf.flags.c_contiguous
    return leaf.take(rows, 0) if is_block else leaf[rows]


def concatenate(batches: Sequence[Batch]) -> Batch:
    return map_leaves(lambda *parts: np.concatenate(parts), *batches)


def stack(elements: Sequence[Any], space: Space) -> Batch:
    """Copy single elements of `space` into one batch."""
    if isinstance(space, gym.spaces.Dict):
        return {key: stack([e[key] for e in elements], part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(stack([e[i] for e in elements], part) for i, part in enumerate(space.spaces))
    return np.array(elements, dtype=space.dtype).reshape(len(elements), *(space.shape or ()))


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def read_entries(batch: Batch, entries: Sequence[int] | Array) -> Array:
    """(N, K) floats. Entries number the scalars of a row, in the order of `leaves`."""
    columns = _columns(batch)
    picked = np.array([columns[entry] for entry in entries], float)
    return picked.reshape(len(entries), len(columns[0])).T


def with_entries(batch: Batch, entries: Sequence[int] | Array, values: Array) -> Batch:
    copied = map_leaves(lambda leaf: np.array(leaf, order="C"), batch)
    columns = _columns(copied)
    for entry, column in zip(entries, values.T, strict=True):
        columns[entry][:] = column
    return copied


def _columns(batch: Batch) -> list[Array]:
    return [column for leaf in leaves(batch) for column in leaf.reshape(len(leaf), -1).T]


def is_finite_space(space: Space) -> bool:
    """Whether `space` is made only of categories, so that its elements recur."""
    finite = (gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)
    return all(isinstance(leaf, finite) for leaf in leaf_spaces(space))


def distinct_rows(batch: Batch) -> tuple[Array, Array]:
    """Number the distinct rows of an integer or boolean batch, in sorted order.

    Returns one row index for each distinct row, and each row's number. Time and memory
    follow the rows present, not the size of their space.
    """
    n_rows = count_rows(batch)
    if n_rows == 0:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    columns = iter(_columns(batch))
    codes, count = _renumber(next(columns))
    for column in columns:
        digits, base = _renumber(column)
        codes, count = _renumber(codes * base + digits)
    examples = np.empty(count, np.int64)
    examples[codes] = np.arange(n_rows)
    return examples, codes


def _renumber(values: Array) -> tuple[Array, int]:
    values = values.astype(np.int64, copy=False)
    low, high = int(values.min()), int(values.max())
    if high - low > 4 * len(values) + 1024:
        distinct, codes = np.unique(values, return_inverse=True)
        return codes, len(distinct)
    shifted = values - low if low else values
    ranks = np.cumsum(np.bincount(shifted) > 0) - 1
    return ranks[shifted], int(ranks[-1]) + 1


def chunks(n_rows: int, width: int) -> Iterator[slice]:
    """Slices of rows small enough that a matrix of this width stays a few megabytes."""
    size = max(_VALUES_AT_ONCE // max(width, 1), 1)
    return (slice(first, min(first + size, n_rows)) for first in range(0, n_rows, size))


def some_rows(n_rows: int, most: int, rng: np.random.Generator) -> Array:
    """All the rows, or a sorted random choice of `most` of them."""
    return np.sort(rng.choice(n_rows, most, replace=False)) if n_rows > most else np.arange(n_rows)


def by_value(keys: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct key, with the places that hold it."""
    return ((int(key), np.flatnonzero(keys == key)) for key in np.flatnonzero(np.bincount(keys)))
