"""Turn observation and action columns into numbers, fill their gaps, and give them spaces."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from gym_ope.batches import Array, Batch, Space
from gym_ope.data.layout import Column, counter_name, pack, width
from gym_ope.data.tables.columns import TableColumn, as_list, is_listed, name_key
from gym_ope.data.tables.options import TableOptions
from gym_ope.data.tables.parsing import (
    NumberReader,
    encode,
    find_labels,
    infer_labels,
    plain_labels,
)
from gym_ope.errors import LogError

MAX_ACTIONS = 10_000
FEW = 32  # a column with more values than this looks like a measurement
_NUMBER_LIKE = r"[-+(<>$€£]? ?[\d.,' ]*\d[\d.,' ]*[-)%$€£]?|(?i:-?inf(?:inity)?)"


@dataclass(frozen=True)
class Feature:
    """A column's numbers. `finite` is None for whole numbers that might be either kind."""

    column: Column
    values: Array
    finite: bool | None

    @property
    def span(self) -> range:
        """The numbers that a finite column may hold: from 0, unless some are negative."""
        if self.column.labels:
            return range(len(self.column.labels))
        return range(min(int(self.values.min()), 0), max(int(self.values.max()), 0) + 1)


@dataclass(frozen=True)
class Encoded:
    columns: tuple[Column, ...]
    space: Space
    batch: Batch


class Timeline:
    """A column's cells in order of time: the sorted rows, then any stated next observations.

    `last` marks each episode's last row. `following` is the cell that holds each row's next
    observation, and -1 where there is none.
    """

    def __init__(self, last: Array, following: Array) -> None:
        closed = np.flatnonzero(last & (following >= 0))
        self._positions = np.insert(np.arange(len(last)), closed + 1, following[closed])
        first = np.insert(np.roll(last, 1), closed + 1, False)
        self._starts = np.maximum.accumulate(np.where(first, np.arange(len(first)), 0))
        # A stated next observation and the following row describe one moment.
        inner = np.flatnonzero(following * ~last >= len(last))
        self._rows, self._twins = inner + 1, following[inner]

    def carry(self, measured: Array, gaps: Array, are_labels: bool) -> tuple[Array, Array]:
        """Each cell's latest value in its episode, and for how many steps it has been missing."""
        values, missing_for = np.full(len(gaps), np.nan), np.zeros(len(gaps))
        values[~gaps] = measured
        unstated = gaps[self._rows]
        values[self._rows[unstated]] = values[self._twins[unstated]]
        line, places = values[self._positions], np.arange(len(self._positions))
        known = ~np.isnan(line)
        latest = np.maximum.accumulate(np.where(known, places, self._starts - 1))
        opening = known & (places == self._starts)
        usual = _usual(line[opening if opening.any() else known], are_labels)
        values[self._positions] = np.where(latest < self._starts, usual, line[latest])
        missing_for[self._positions] = places - latest
        unstated = gaps[self._twins]
        for column in (values, missing_for):
            column[self._twins[unstated]] = column[self._rows[unstated]]
        return values, missing_for


def read_observations(
    columns: list[TableColumn], timeline: Timeline, options: TableOptions, numbers: NumberReader
) -> tuple[Encoded, dict[str, Array]]:
    """Also gives the counts of missing steps for which a given space has no room."""
    space, features, counters = options.observation_space, [], []
    taken = set(map(name_key, [*(column.name for column in columns), *as_list(options.action)]))
    for column in columns:
        if (gaps := find_gaps(column, options)).all():
            raise LogError(f"Column {column.name!r} is empty. Leave it out of `observations=`.")
        feature = _read_feature(column.without(gaps), options, numbers, space)
        missing_for = np.zeros(len(column))
        if gaps.any():
            are_labels = bool(feature.finite or feature.column.labels)
            values, missing_for = timeline.carry(feature.values, gaps, are_labels)
            feature = replace(feature, values=values)
        features.append(feature)
        if missing_for.any() or is_listed(column.name, options.gaps_in):
            name = stem = counter_name(column.name)
            copies = itertools.count(2)
            while space is None and name_key(name) in taken:
                name = f"{stem}{next(copies)}"
            counters.append(Feature(Column(name, gaps_in=column.name), missing_for, False))
    if space is not None:
        counts = {counter.column.name: counter.values for counter in counters}
        return _assemble(features, space, "observation_space"), counts
    features += counters
    return _assemble(features, _observation_space(features), "observation_space"), {}


def find_gaps(column: TableColumn, options: TableOptions) -> Array:
    """The cells that hold no value. A word for that, such as 'NA', may be listed as a label."""
    labels = _declared_labels(column, options)
    if labels is None and isinstance(column.series.dtype, pd.CategoricalDtype):
        labels = column.series.dtype.categories.tolist()
    if labels is None or not column.missing.any():
        return column.missing
    codes, texts = column.distinct
    return np.asarray(column.missing & (find_labels(texts.tolist(), labels) < 0)[codes])


def with_action_labels(columns: list[TableColumn], options: TableOptions) -> TableOptions:
    if options.action_labels is None:
        return options
    if len(columns) > 1:
        raise LogError("Give the labels of several action columns in `categories`.")
    categories = {**options.categories, columns[0].name: options.action_labels}
    return replace(options, categories=categories)


def read_actions(
    columns: list[TableColumn], options: TableOptions, numbers: NumberReader
) -> Encoded:
    space = options.action_space
    features = [_read_feature(column, options, numbers, space) for column in columns]
    return _assemble(features, space or _action_space(features, options), "action_space")


def _declared_labels(column: TableColumn, options: TableOptions) -> Sequence[Any] | None:
    return next((v for name, v in options.categories.items() if is_listed(column.name, name)), None)


def _read_feature(
    column: TableColumn, options: TableOptions, numbers: NumberReader, space: Space | None
) -> Feature:
    categorical = is_listed(column.name, options.categorical)
    continuous = is_listed(column.name, options.continuous)
    labels = _declared_labels(column, options)
    if labels is None and not continuous:
        labels = _text_labels(column, numbers, categorical)
    if labels is None:
        values = numbers.read(column)
        whole = bool((values == values.round()).all() and np.abs(values).max() < 2**53)
        if whole or not categorical:
            finite = False if continuous or not whole else categorical or None
            is_bool = column.series.dtype.kind == "b" and space is None and not continuous
            return Feature(Column(column.name, (False, True) if is_bool else None), values, finite)
        labels = np.unique(values).tolist()
    labels = plain_labels(column.name, labels)
    finite = categorical or not isinstance(labels[0], bool) or None  # flags are 0 and 1 in a Box
    return Feature(Column(column.name, labels), encode(column, labels, numbers), finite)


def _text_labels(
    column: TableColumn, numbers: NumberReader, categorical: bool
) -> Sequence[Any] | None:
    """The labels of a column of names, and None for a column of numbers."""
    if column.is_numeric:
        return None
    if isinstance(dtype := column.series.dtype, pd.CategoricalDtype):
        is_named = not pd.api.types.is_numeric_dtype(dtype.categories)
        return dtype.categories.tolist() if is_named else None
    is_number = ~np.isnan(numbers.attempt(column))
    if (is_number | column.missing).all():
        return None
    if not categorical:
        _require_names(column, is_number)
    return infer_labels(column)


def _require_names(column: TableColumn, is_number: Array) -> None:
    """Numbers that could not be read must not pass for labels."""
    codes, texts = column.distinct
    remedy = f"or give categorical=[{column.name!r}] if the column holds labels."
    if is_number.any() or texts.str.fullmatch(_NUMBER_LIKE).any():
        column.require(is_number | column.missing, "is not a number", f"Correct it, {remedy}")
    column.require(
        ~texts.str.fullmatch(r"(?s)\[.*\]|\{.*\}").to_numpy(bool)[codes],
        "holds several values, as text or in a shape that other rows do not share",
        f"Give each number its own column, {remedy}",
    )
    if len(texts) > FEW and texts.str.match(r"[-+]?[.,]?\d").all():
        problem = "looks like a measurement with a unit, or a date"
        column.require(is_number, problem, f"Write it as a plain number, {remedy}")


def _observation_space(features: list[Feature]) -> Space:
    def is_finite(feature: Feature) -> bool:
        if feature.finite is None:
            return len(features) == 1 or len(feature.span) <= FEW
        return feature.finite

    if all(map(is_finite, features)):
        spans = [feature.span for feature in features]
        if len(spans) == 1:
            return _discrete(spans[0])
        return spaces.MultiDiscrete([len(s) for s in spans], start=[s.start for s in spans])
    if not any(feature.finite for feature in features):
        return _unbounded((len(features),))
    return spaces.Dict(
        {f.column.name: _discrete(f.span) if is_finite(f) else _unbounded(()) for f in features}
    )


def _action_space(features: list[Feature], options: TableOptions) -> Space:
    measured = [feature for feature in features if feature.finite is False]
    for feature in measured:
        name, count = feature.column.name, len(pd.unique(feature.values))
        if count <= min(FEW, len(feature.values) / 5) and not is_listed(name, options.continuous):
            raise LogError(
                f"Column {name!r} holds only {count} different numbers, some of them fractions. "
                f"Give categorical=[{name!r}] if they are the only choices, "
                f"or continuous=[{name!r}] if any amount could be chosen."
            )
    if measured:
        if any(feature.finite for feature in features):
            raise LogError(
                f"The action mixes categories with the amounts in {measured[0].column.name!r}. "
                "Round those to a few levels, and list the column in `categorical`."
            )
        return _unbounded((len(features),))
    count = math.prod(len(feature.span) for feature in features)
    if count > MAX_ACTIONS:
        raise LogError(
            f"The columns {[f.column.name for f in features]} make {count:,} actions, and the "
            f"limit is {MAX_ACTIONS:,}. List amounts in `continuous`, or codes in `action_labels`."
        )
    return _discrete(features[0].span if len(features) == 1 else range(count))


def _discrete(span: range) -> Space:
    return spaces.Discrete(len(span), start=span.start)


def _unbounded(shape: tuple[int, ...]) -> Space:
    return spaces.Box(-np.inf, np.inf, shape, np.float64)


def _assemble(features: list[Feature], space: Space, keyword: str) -> Encoded:
    if isinstance(space, spaces.Discrete) and len(features) > 1:
        features = [_labelled(feature) for feature in features]
    columns = tuple(feature.column for feature in features)
    _require_fit(columns, space, keyword)
    values = {feature.column.name: feature.values for feature in features}
    return Encoded(columns, space, pack(values, columns, space))


def _labelled(feature: Feature) -> Feature:
    """One of several columns whose combinations are numbered together."""
    name, span = feature.column.name, feature.span
    if feature.column.labels:
        return replace(feature, values=feature.values.astype(np.int64))
    if feature.finite is False or len(span) > MAX_ACTIONS:
        raise LogError(f"Column {name!r} cannot be part of a Discrete space. Give `categories`.")
    return Feature(Column(name, tuple(span)), feature.values.astype(np.int64) - span.start, True)


def _require_fit(columns: Sequence[Column], space: Space, keyword: str) -> None:
    names, sizes = [c.name for c in columns], [len(c.labels or ()) for c in columns]
    if isinstance(space, spaces.Discrete) and all(sizes):
        fits = space.start == 0 and space.n == math.prod(sizes)
    elif len(columns) != width(space):
        raise LogError(
            f"{keyword}={space} holds {width(space)} numbers, but its columns are {names}. "
            "Name one column for each number."
        )
    else:
        fits = not isinstance(space, spaces.MultiDiscrete) or all(
            size in (0, n) for size, n in zip(sizes, space.nvec.ravel(), strict=True)
        )
    if not fits:
        raise LogError(
            f"The columns {names} have {sizes} labels, which do not fill {keyword}={space}. "
            "List all the labels, in the space's order, in `categories` or `action_labels`."
        )


def _usual(values: Array, are_labels: bool) -> float:
    """What stands in before an episode's first measurement. It is itself a measured value."""
    if not are_labels:
        return float(np.quantile(values, 0.5, method="lower"))
    labels, counts = np.unique(values, return_counts=True)
    return float(labels[counts.argmax()])
