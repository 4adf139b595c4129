"""Rare readings that are no measurements, such as a -999 that stands for a blank.

One of them would set a column's scale, and bend every regression on it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from gym_ope.batches import Array, leaf_spaces, leaves, read_entries, with_entries
from gym_ope.data import Dataset
from gym_ope.inference import Concern
from gym_ope.inference.constants import SURPRISING
from gym_ope.nuisance.columns import observation_columns

_RARE = 0.02  # a share of the rows
_FAR, _FAR_FOR_A_CODE = 10.0, 0.5  # gaps, as multiples of the range of the other readings
_LONG_TAIL = 2.0  # a range, as a multiple of that without the rare rows
_CODES = 10.0 ** np.arange(2, 10) - 1
_FEWEST_ROWS, _MOST_ENTRIES = 100, 2000


class Stray(NamedTuple):
    """In `n_rows` rows an `entry` of the observation is not from `low` to `high`."""

    entry: int
    low: float
    high: float
    n_rows: int
    example: float


def find_strays(data: Dataset) -> tuple[Stray, ...]:
    """Those that a wide gap parts from all other readings. A run of nines needs less of one."""
    spaces, found, first = leaf_spaces(data.observation_space), [], 0
    for leaf, space in zip(leaves(data.observations), spaces, strict=True):
        columns = leaf.reshape(len(leaf), -1)
        if isinstance(space, Box) and len(leaf) >= _FEWEST_ROWS and leaf[0].size <= _MOST_ENTRIES:
            sample = columns[:: len(leaf) // 2000 + 1].astype(float)
            low, high = np.quantile(sample, [2 * _RARE, 1 - 2 * _RARE], axis=0)
            ends = np.array([columns.min(axis=0), columns.max(axis=0)], float)
            reach = np.maximum(low - ends[0], ends[1] - high)
            is_suspect = (reach > _FAR * (high - low)) | np.isin(abs(ends), _CODES).any(axis=0)
            suspects = np.flatnonzero(is_suspect & (high > low))
            found += [_stray(first + int(place), columns[:, place]) for place in suspects]
        first += columns.shape[1]
    return tuple(each for each in found if each.n_rows and not _is_real(data, each))


def _is_real(data: Dataset, stray: Stray) -> bool:
    """Whether the steps to or from such readings pay or end otherwise than the rest."""
    column = read_entries(data.observations, [stray.entry])[:, 0]
    is_stray = (column < stray.low) | (column > stray.high)
    payoffs = np.column_stack([data.rewards, data.terminated])
    for rows in (is_stray, np.roll(is_stray & (data.steps > 0), -1)):
        if rows.any():
            gaps = np.abs(payoffs[rows].mean(axis=0) - payoffs[~rows].mean(axis=0))
            if (gaps > SURPRISING * payoffs[~rows].std(axis=0) / np.sqrt(rows.sum())).any():
                return True
    return False


def _stray(entry: int, column: Array) -> Stray:
    values = np.sort(column.astype(float))
    most = int(_RARE * len(values))
    usual = values[-1 - most] - values[most]
    high = _last_reading(values, most, usual)
    low = -_last_reading(-values[::-1], most, usual)
    outside = values[(values < low) | (values > high)]
    return Stray(entry, low, high, len(outside), outside[0] if len(outside) else 0.0)


def _last_reading(ascending: Array, most: int, usual: float) -> float:
    """Of the `most` greatest, the one before a gap. A tail that is long anyway has none."""
    before, after = ascending[-1 - most : -1], ascending[-most:]
    ranges = before - ascending[most]
    is_code = np.isin(abs(after), _CODES)
    is_far = after - before > np.where(is_code, _FAR_FOR_A_CODE, _FAR) * ranges
    gaps = np.flatnonzero(is_far & (ranges > 0) & (is_code | (ranges < _LONG_TAIL * usual)))
    return float(before[gaps[0]] if len(gaps) else ascending[-1])


def without_strays(data: Dataset, strays: tuple[Stray, ...]) -> Dataset:
    """Each gives way to the episode's last reading before it, or else to the column's median."""
    if not strays:
        return data
    entries, low, high = np.transpose([each[:3] for each in strays])
    entries, rows = entries.astype(int), np.arange(data.n_steps)[:, None]
    now, later = (read_entries(x, entries) for x in (data.observations, data.next_observations))
    is_stray, is_first = (now < low) | (now > high), data.steps[:, None] == 0
    medians = np.quantile(now, 0.5, axis=0, method="nearest")
    now = np.where(is_stray & is_first, medians, now)
    now = np.take_along_axis(now, np.maximum.accumulate(rows * (~is_stray | is_first)), axis=0)
    codes = read_entries(data.observations, entries)
    is_stray_next = np.transpose(
        [np.isin(x, own[flags]) for x, own, flags in zip(later.T, codes.T, is_stray.T, strict=True)]
    )
    return replace(
        data,
        observations=with_entries(data.observations, entries, now),
        next_observations=with_entries(
            data.next_observations, entries, np.where(is_stray_next, now, later)
        ),
    )


def stray_concern(data: Dataset, strays: tuple[Stray, ...]) -> Concern | None:
    if not strays:
        return None
    columns = observation_columns(data)
    named = (
        f"{columns[each.entry].name!r} ({each.n_rows:,} row{'s' * (each.n_rows > 1)}, such as "
        f"{each.example:.{9 if abs(each.example) in _CODES else 1}g})"
        for each in strays[:5]
    )
    return Concern(
        "caution",
        f"Outliers far from all other readings were taken as blanks in {', '.join(named)}, and "
        "the reading before stood in. Correct them in the log, or leave them blank.",
    )
