"""Number the states and actions of a log in which they recur."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from gymnasium import spaces

from gym_ope.batches import (
    Array,
    Batch,
    Space,
    chunks,
    distinct_rows,
    is_finite_space,
    leaves,
    read_entries,
    some_rows,
    take,
)
from gym_ope.nuisance.columns import gap_entries, observation_columns
from gym_ope.policies import Distribution
from gym_ope.policies.distributions.discrete import MANY_ACTIONS, choices

if TYPE_CHECKING:
    from gym_ope.data import Dataset
    from gym_ope.nuisance.log import FittedLog

_WIDEST_STATE = 256
_SAMPLE = 4000


class States(NamedTuple):
    """The first point in each distinct state, and each point's state."""

    examples: Array
    codes: Array


def number_states(log: FittedLog) -> States | None:
    """The log's states, or None where too many of them occur only once for a table to learn."""
    space, n_points = log.data.observation_space, log.data.n_steps + len(log.open_ends)
    if sum(leaf[0].size for leaf in leaves(log.data.observations)) > _WIDEST_STATE:
        return None
    if _has_stale_numbers(log):
        return None
    if not is_finite_space(space):
        sample = some_rows(log.data.n_steps, _SAMPLE, log.rng("states"))
        if _lone_share(number_rows(take(log.data.observations, sample)).codes) > 0.5:
            return None
    states = number_rows(log.points)
    if isinstance(space, spaces.Discrete):
        return states
    allowed = 0.2 if is_finite_space(space) else 0.01
    few = len(states.examples) < n_points
    return states if few and _lone_share(states.codes) <= allowed else None


def number_rows(batch: Batch) -> States:
    bits = tuple(
        np.add(leaf, 0.0, dtype=np.float64).view(np.int64) if leaf.dtype.kind == "f" else leaf
        for leaf in leaves(batch)
    )
    examples, codes = distinct_rows(bits)
    examples[codes[::-1]] = np.arange(len(codes))[::-1]
    return States(examples, codes)


def count_actions(space: Space) -> int | None:
    """How many actions there are; None for a Box, and where there are too many to list."""
    if not is_finite_space(space):
        return None
    count = math.prod(choices(space)[0])
    return count if count <= MANY_ACTIONS or isinstance(space, spaces.Discrete) else None


def number_actions(actions: Array, space: Space) -> Array:
    """Each action's place, from 0, in the list of all actions. Leading axes are kept."""
    if isinstance(space, spaces.Discrete):
        return np.asarray(np.subtract(actions, space.start, dtype=np.int64))
    sizes, starts = choices(space)
    leading = actions.shape[: actions.ndim - len(space.shape or ())]
    digits = actions.reshape(*leading, len(sizes)).astype(np.int64) - starts
    return np.asarray(np.ravel_multi_index(tuple(np.moveaxis(digits, -1, 0)), sizes))


def numbered_actions(numbers: Array, space: Space) -> Array:
    """The inverse of `number_actions`."""
    sizes, starts = choices(space)
    digits = np.stack(np.unravel_index(numbers, sizes), axis=-1) + starts
    return np.asarray(digits.reshape(*numbers.shape, *(space.shape or ())), space.dtype)


def listed_probabilities(
    distribution: Distribution, space: Space, rng: np.random.Generator, draws: int
) -> Array:
    """(N, A), for actions that can be listed; frequencies if they can only be sampled."""
    actions, weights = distribution.support(rng, draws)
    count = count_actions(space) or 0
    cells = number_actions(actions, space) + count * np.arange(len(weights))[:, None]
    return np.bincount(cells.ravel(), weights.ravel(), len(weights) * count).reshape(-1, count)


def fingerprints(observations: Batch) -> Array:
    """A 64-bit hash of each row's values, whatever their dtype."""
    from pandas.util import hash_array

    columns = [leaf.reshape(len(leaf), -1) for leaf in leaves(observations)]
    width, parts = sum(column.shape[1] for column in columns), []
    salts = hash_array(np.arange(1, width + 1))
    for rows in chunks(len(columns[0]), width):
        matrix = np.concatenate([column[rows] for column in columns], axis=1, dtype=np.float64)
        bits = (matrix + 0.0).view(np.uint64) ^ salts
        parts.append(hash_array(bits.ravel()).reshape(bits.shape).sum(axis=1))
    return np.concatenate(parts)


class EpisodeIndex:
    """Recognises a log's episodes in another log by a hash of each, and keeps nothing else."""

    def __init__(self, data: Dataset) -> None:
        keys = self._keys_of(data)
        order = np.argsort(keys)
        self._keys, self._firsts = keys[order], data.offsets[order]

    def locate(self, data: Dataset) -> Array:
        """For each row of `data`, the same row of the indexed log; -1 in a new episode."""
        keys = self._keys_of(data)
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        is_known = (self._keys[places] == keys)[data.episodes]
        return np.where(is_known, self._firsts[places][data.episodes] + data.steps, -1)

    @staticmethod
    def _keys_of(data: Dataset) -> Array:
        """Equal episodes are told apart by their order."""
        import pandas as pd

        rows = fingerprints((data.observations, data.actions, data.rewards, data.steps))
        keys = pd.Series(np.add.reduceat(rows, data.offsets[:-1]))
        return np.asarray(keys.to_numpy() + keys.groupby(keys).cumcount().to_numpy(np.uint64))


def _has_stale_numbers(log: FittedLog) -> bool:
    """A number that was carried over a gap is no state, however often rounding makes it recur."""
    data, measured = log.data, gap_entries(log.data)[0]
    if log.is_one_step or not len(measured):
        return False
    columns = observation_columns(data)
    numbers = read_entries(data.observations, [k for k in measured if columns[k].labels is None])
    return any(len(np.unique(column)) > 2 for column in numbers.T)


def _lone_share(codes: Array) -> float:
    return np.count_nonzero(np.bincount(codes) == 1) / len(codes)
