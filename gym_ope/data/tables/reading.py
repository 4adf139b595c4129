"""A DataFrame with one row for each step, as a Dataset."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gym_ope.batches import Array, Batch, take
from gym_ope.data import header
from gym_ope.data.dataset import Dataset
from gym_ope.data.layout import Layout
from gym_ope.data.rows import StepError
from gym_ope.data.tables.cells import Cells, Table
from gym_ope.data.tables.defaults import complete
from gym_ope.data.tables.endings import Steps, find_steps
from gym_ope.data.tables.features import Encoded, read_actions, read_observations
from gym_ope.data.tables.numbers import NumberReader, read_flags
from gym_ope.data.tables.options import TableOptions, as_list
from gym_ope.data.tables.order import Order, sort_rows
from gym_ope.errors import LogError


def read_frame(frame: pd.DataFrame, given: Mapping[str, Any], decimal: str | None = ".") -> Dataset:
    """`decimal` is the mark that the table's format usually has."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            f"Expected a pandas DataFrame, not {type(frame).__name__}. "
            "Convert it, or read a file with Dataset.from_table."
        )
    table = Table(frame)
    stored = frame.attrs.get(header.KEY)
    options = complete(given, table, stored)
    data = _read(table, options, decimal)
    return data if stored is None else _restored(data, stored)


def _read(table: Table, options: TableOptions, decimal: str | None) -> Dataset:
    features = table.find("observations", options.observations)
    choices = table.find("action", options.action)
    rewards = table.one("reward", options.reward)
    _require_distinct([*features, *choices], options)
    others = [c for name in as_list(options.propensity) for c in table.find("propensity", name)]
    numbers = NumberReader([*features, *choices, rewards, *others], options.decimal, decimal)

    order = sort_rows(table, options, numbers)
    observed, following = _observations(table, features, order, options, numbers)
    steps = find_steps(table, options, order, following)
    actions = read_actions([cells[steps.rows] for cells in choices], options, numbers)
    try:
        data = Dataset.from_arrays(
            episode=steps.ids,
            observations=take(observed.batch, steps.now),
            actions=actions.batch,
            rewards=numbers.read(rewards[steps.rows]),
            next_observations=take(observed.batch, steps.after),
            terminated=steps.terminated,
            truncated=steps.truncated,
            observation_space=observed.space,
            action_space=actions.space,
            horizon=steps.horizon,
            reward_range=options.reward_range,
            env_id=options.env_id,
            **_optional_columns(table, options, steps, numbers),
        )
    except StepError as error:
        raise LogError(f"Row {rewards.series.index[steps.rows[error.row]]}. {error}") from None
    names = {"episode": "/".join(as_list(options.episode)), "reward": rewards.name}
    layout = Layout(observed.columns, actions.columns, names)
    return replace(data, layout=layout, final_observations_known=steps.final_observations_known)


def _require_distinct(columns: list[Cells], options: TableOptions) -> None:
    names = pd.Index([cells.name for cells in columns])
    if not names.is_unique:
        raise LogError(
            f"Column {names[names.duplicated()][0]!r} is named twice in observations="
            f"{options.observations!r} and action={options.action!r}. Name it once."
        )


def _observations(
    table: Table, features: list[Cells], order: Order, options: TableOptions, numbers: NumberReader
) -> tuple[Encoded, Array]:
    """The sorted rows' observations and then the stated next ones, numbered together.

    Also gives the position of each row's next observation, and -1 where it has none.
    """
    columns, count = [cells[order.rows] for cells in features], len(order.rows)
    if options.next_observations is None:
        following = np.where(order.last, -1, np.arange(count) + 1)
        return read_observations(columns, options, numbers), following
    later = [c[order.rows] for c in table.find("next_observations", options.next_observations)]
    if len(later) != len(columns):
        raise LogError(
            f"There are {len(columns)} observation columns, but {len(later)} for next "
            "observations. Give one for each, in the same order."
        )
    stated = ~(order.last & np.logical_and.reduce([cells.missing for cells in later]))
    both = [_stacked(now, after[stated]) for now, after in zip(columns, later, strict=True)]
    following = np.where(stated, count + np.cumsum(stated) - 1, -1)
    return read_observations(both, options, numbers), following


def _stacked(now: Cells, after: Cells) -> Cells:
    series = pd.concat([now.series, after.series.infer_objects()]) if len(after) else now.series
    return Cells(now.name, series, continued=(len(now), after.name))


def _optional_columns(
    table: Table, options: TableOptions, steps: Steps, numbers: NumberReader
) -> dict[str, Any]:
    def block(keyword: str, names: Any, read: Callable[[Cells], Array]) -> Batch:
        if names is None:
            return None
        columns = [read(cells[steps.rows]) for cells in table.find(keyword, names)]
        return columns[0] if len(columns) == 1 else np.column_stack(columns)

    optional = partial(numbers.read, may_be_missing=True)
    readers: dict[str, tuple[str, Callable[[Cells], Array]]] = {
        "propensities": ("propensity", numbers.read),
        "log_propensities": ("log_propensity", optional),
        "behaviour_probabilities": ("behaviour_probabilities", optional),
        "reference_log_propensities": ("reference_log_propensity", optional),
        "masks": ("masks", read_flags),
    }
    infos = options.infos
    infos = infos if isinstance(infos, Mapping) else {name: name for name in as_list(infos)}
    info = partial(_read_info, numbers=numbers)
    return {
        **{name: block(key, getattr(options, key), read) for name, (key, read) in readers.items()},
        "infos": {key: block("infos", names, info) for key, names in infos.items()},
    }


def _read_info(cells: Cells, numbers: NumberReader) -> Array:
    """Numbers where all are, unless that would lose a leading zero. Otherwise text."""
    if cells.is_numeric:
        return numbers.attempt(cells) if cells.missing.any() else np.asarray(cells.series)
    codes, texts = cells.distinct
    values = numbers.attempt(cells)
    is_text = (np.isnan(values) & ~cells.missing).any() or texts.str.match(r"0\d").any()
    return texts.to_numpy(str)[codes] if is_text or cells.missing.all() else values


def _restored(data: Dataset, stored: Mapping[str, Any]) -> Dataset:
    """Add what `to_dataframe` noted and no keyword can say."""
    unnamed = Layout.unnamed(data.observation_space, data.action_space)
    return replace(
        data,
        layout=None if stored["layout"] is None and data.layout == unnamed else data.layout,
        horizon=header.horizon_of(data, stored),
        final_observations_known=data.final_observations_known
        and stored["final_observations_known"],
    )
