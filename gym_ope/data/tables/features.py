"""Turn observation and action columns into numbers, and give them their spaces."""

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
from gym_ope.data.tables.cells import Cells, name_key
from gym_ope.data.tables.gaps import Timeline
from gym_ope.data.tables.labels import encode, find_labels, infer_labels, plain_labels
from gym_ope.data.tables.numbers import NumberReader
from gym_ope.data.tables.options import MAX_ACTIONS, TableOptions, as_list
from gym_ope.errors import LogError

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


def read_observations(
    columns: list[Cells], timeline: Timeline, options: TableOptions, numbers: NumberReader
) -> tuple[Encoded, dict[str, Array]]:
    """Also gives the counts of missing steps for which a given space has no room."""
    space, features, counters = options.observation_space, [], []
    taken = set(map(name_key, [*(cells.name for cells in columns), *as_list(options.action)]))
    for cells in columns:
        if (gaps := find_gaps(cells, options)).all():
            raise LogError(f"Column {cells.name!r} is empty. Leave it out of `observations=`.")
        feature = _read_feature(cells.without(gaps), options, numbers, space)
        missing_for = np.zeros(len(cells))
        if gaps.any():
            are_labels = bool(feature.finite or feature.column.labels)
            values, missing_for = timeline.carry(feature.values, gaps, are_labels)
            feature = replace(feature, values=values)
        features.append(feature)
        if missing_for.any() or _is_listed(cells.name, options.gaps_in):
            name = stem = counter_name(cells.name)
            copies = itertools.count(2)
            while space is None and name_key(name) in taken:
                name = f"{stem}{next(copies)}"
            counters.append(Feature(Column(name, gaps_in=cells.name), missing_for, False))
    if space is not None:
        counts = {counter.column.name: counter.values for counter in counters}
        return _assemble(features, space, "observation_space"), counts
    features += counters
    return _assemble(features, _observation_space(features), "observation_space"), {}


def find_gaps(cells: Cells, options: TableOptions) -> Array:
    """The cells that hold no value. A word for that, such as 'NA', may be listed as a label."""
    labels = _declared_labels(cells, options)
    if labels is None and isinstance(cells.series.dtype, pd.CategoricalDtype):
        labels = cells.series.dtype.categories.tolist()
    if labels is None or not cells.missing.any():
        return cells.missing
    codes, texts = cells.distinct
    return np.asarray(cells.missing & (find_labels(texts.tolist(), labels) < 0)[codes])


def with_action_labels(columns: list[Cells], options: TableOptions) -> TableOptions:
    if options.action_labels is None:
        return options
    if len(columns) > 1:
        raise LogError("Give the labels of several action columns in `categories`.")
    categories = {**options.categories, columns[0].name: options.action_labels}
    return replace(options, categories=categories)


def read_actions(columns: list[Cells], options: TableOptions, numbers: NumberReader) -> Encoded:
    space = options.action_space
    features = [_read_feature(cells, options, numbers, space) for cells in columns]
    return _assemble(features, space or _action_space(features, options), "action_space")


def _is_listed(name: str, names: Any) -> bool:
    """Whether `names` holds this name, or the stem of a numbered one."""
    stem, _, number = name.rpartition("_")
    keys = {name_key(listed) for listed in as_list(names)}
    return name_key(name) in keys or (number.isdigit() and name_key(stem) in keys)


def _declared_labels(cells: Cells, options: TableOptions) -> Sequence[Any] | None:
    return next((v for name, v in options.categories.items() if _is_listed(cells.name, name)), None)


def _read_feature(
    cells: Cells, options: TableOptions, numbers: NumberReader, space: Space | None
) -> Feature:
    categorical = _is_listed(cells.name, options.categorical)
    continuous = _is_listed(cells.name, options.continuous)
    labels = _declared_labels(cells, options)
    if labels is None and not continuous:
        labels = _text_labels(cells, numbers, categorical)
    if labels is None:
        values = numbers.read(cells)
        whole = bool((values == values.round()).all() and np.abs(values).max() < 2**53)
        if whole or not categorical:
            finite = False if continuous or not whole else categorical or None
            is_bool = cells.series.dtype.kind == "b" and space is None and not continuous
            column = Column(cells.name, (False, True) if is_bool else None)
            return Feature(column, values, finite)
        labels = np.unique(values).tolist()
    labels = plain_labels(cells.name, labels)
    finite = categorical or not isinstance(labels[0], bool) or None  # flags are 0 and 1 in a Box
    return Feature(Column(cells.name, labels), encode(cells, labels, numbers), finite)


def _text_labels(cells: Cells, numbers: NumberReader, categorical: bool) -> Sequence[Any] | None:
    """The labels of a column of names, and None for a column of numbers."""
    if cells.is_numeric:
        return None
    if isinstance(dtype := cells.series.dtype, pd.CategoricalDtype):
        is_named = not pd.api.types.is_numeric_dtype(dtype.categories)
        return dtype.categories.tolist() if is_named else None
    is_number = ~np.isnan(numbers.attempt(cells))
    if (is_number | cells.missing).all():
        return None
    if not categorical:
        _require_names(cells, is_number)
    return infer_labels(cells)


def _require_names(cells: Cells, is_number: Array) -> None:
    """Numbers that could not be read must not pass for labels."""
    codes, texts = cells.distinct
    remedy = f"or give categorical=[{cells.name!r}] if the column holds labels."
    if is_number.any() or texts.str.fullmatch(_NUMBER_LIKE).any():
        cells.require(is_number | cells.missing, "is not a number", f"Correct it, {remedy}")
    cells.require(
        ~texts.str.fullmatch(r"(?s)\[.*\]|\{.*\}").to_numpy(bool)[codes],
        "holds several values, as text or in a shape that other rows do not share",
        f"Give each number its own column, {remedy}",
    )
    if len(texts) > FEW and texts.str.match(r"[-+]?[.,]?\d").all():
        problem = "looks like a measurement with a unit, or a date"
        cells.require(is_number, problem, f"Write it as a plain number, {remedy}")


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
        if count <= min(FEW, len(feature.values) / 5) and not _is_listed(name, options.continuous):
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
