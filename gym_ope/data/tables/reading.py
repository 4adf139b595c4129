"""A DataFrame with one row for each step, as a Dataset."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from gym_ope.batches import Array, Batch, take
from gym_ope.data import header
from gym_ope.data.episodes import Episodes
from gym_ope.data.layout import Layout
from gym_ope.data.tables.columns import Table, TableColumn, as_list, from_arrow
from gym_ope.data.tables.features import (
    Timeline,
    find_gaps,
    read_actions,
    read_observations,
    with_action_labels,
)
from gym_ope.data.tables.options import TableOptions, complete
from gym_ope.data.tables.parsing import NumberReader, read_flags
from gym_ope.data.tables.rewards import read_outcomes, read_rewards, refuse_totals
from gym_ope.data.tables.steps import RowOrder, Steps, find_steps, read_ids, sort_rows
from gym_ope.data.validation import StepError
from gym_ope.errors import LogError


def read_frame(frame: Any, given: Mapping[str, Any], decimal: str | None = ".") -> Episodes:
    """`decimal` is the mark that the table's format usually has."""
    if not isinstance(frame, pd.DataFrame):
        if not hasattr(frame, "__arrow_c_stream__"):
            raise TypeError(
                f"Expected a pandas, Polars, Arrow or DuckDB table, not {type(frame).__name__}. "
                "Convert it, or read a file with Dataset.from_table."
            )
        frame = from_arrow(pa.table(frame))
    table = Table(frame)
    stored = frame.attrs.get(header.KEY)
    options = complete(given, table, stored)
    data = _read(table, options, decimal, is_export=stored is not None)
    return data if stored is None else _restored(data, stored)


def _read(table: Table, options: TableOptions, decimal: str | None, is_export: bool) -> Episodes:
    features = table.find("observations", options.observations)
    choices = table.find("action", options.action)
    options = with_action_labels(choices, options)
    outcome = None if options.outcome is None else table.one("outcome", options.outcome)
    has_reward = options.reward is not None or outcome is None
    advice = ", or an episode's one result with `outcome=`"
    reward = table.one("reward", options.reward, advice) if has_reward else None
    scored = [column for column in (reward, outcome) if column is not None]
    _require_distinct([*features, *choices], options, "observations", "action")
    _require_distinct(scored, options, "reward", "outcome")
    others = [c for name in as_list(options.propensity) for c in table.find("propensity", name)]
    numbers = NumberReader([*features, *choices, *scored, *others], options.decimal, decimal)
    if not is_export:
        refuse_totals(table, options, choices, scored[0], numbers)

    order = sort_rows(table, options, numbers)
    columns, following = _observation_columns(table, features, order, options)
    observed, counts = read_observations(columns, Timeline(order.last, following), options, numbers)
    outcomes = None
    if outcome is not None:
        outcomes = read_outcomes(outcome[order.rows], order, options.final_observation_row, numbers)
    needed = choices if reward is None else [*choices, reward]
    incomplete = np.any([find_gaps(column, options) for column in needed], axis=0)[order.rows]
    steps = find_steps(table, options, order, following, incomplete, outcomes)
    actions = read_actions([column[steps.rows] for column in choices], options, numbers)
    optional = _optional_columns(table, options, order, steps, numbers)
    optional["infos"] |= take(counts, steps.now)
    optional |= read_rewards(reward, outcomes, optional["rewards_known"], options, steps, numbers)
    try:
        data = Episodes.from_arrays(
            episode=steps.ids,
            observations=take(observed.batch, steps.now),
            actions=actions.batch,
            next_observations=take(observed.batch, steps.after),
            terminated=steps.terminated,
            truncated=steps.truncated,
            observation_space=observed.space,
            action_space=actions.space,
            horizon=steps.horizon,
            env_id=options.env_id,
            **optional,
        )
    except StepError as error:
        raise LogError(f"Row {scored[0].series.index[steps.rows[error.row]]}. {error}") from None
    named = {"episode": options.episode, "reward": scored[0].name, "cluster": options.cluster}
    names = {role: "/".join(as_list(name)) for role, name in named.items() if name is not None}
    layout = Layout(observed.columns, actions.columns, names, order.first_step)
    return replace(data, layout=layout, final_observations_known=steps.final_observations_known)


def _require_distinct(columns: list[TableColumn], options: TableOptions, *keywords: str) -> None:
    names = pd.Index([column.name for column in columns])
    if not names.is_unique:
        given = " and ".join(f"{keyword}={getattr(options, keyword)!r}" for keyword in keywords)
        raise LogError(
            f"Column {names[names.duplicated()][0]!r} is named twice in {given}. Name it once."
        )


def _observation_columns(
    table: Table, features: list[TableColumn], order: RowOrder, options: TableOptions
) -> tuple[list[TableColumn], Array]:
    """The sorted rows' observations and then the stated next ones, to be numbered together.

    Also gives the position of each row's next observation, and -1 where it has none.
    """
    columns, count = [column[order.rows] for column in features], len(order.rows)
    if options.next_observations is None:
        return columns, np.where(order.last, -1, np.arange(count) + 1)
    later = [c[order.rows] for c in table.find("next_observations", options.next_observations)]
    if len(later) != len(columns):
        raise LogError(
            f"There are {len(columns)} observation columns, but {len(later)} for next "
            "observations. Give one for each, in the same order."
        )
    named = (replace(after, name=now.name) for now, after in zip(columns, later, strict=True))
    blank = [find_gaps(column, options) for column in named]
    stated = ~(order.last & np.logical_and.reduce(blank))
    both = [_stacked(now, after[stated]) for now, after in zip(columns, later, strict=True)]
    return both, np.where(stated, count + np.cumsum(stated) - 1, -1)


def _stacked(now: TableColumn, after: TableColumn) -> TableColumn:
    series = pd.concat([now.series, after.series.infer_objects()]) if len(after) else now.series
    return TableColumn(now.name, series, continued=(len(now), after.name))


def _optional_columns(
    table: Table, options: TableOptions, order: RowOrder, steps: Steps, numbers: NumberReader
) -> dict[str, Any]:
    def block(keyword: str, names: Any, read: Callable[[TableColumn], Array]) -> Batch:
        if names is None:
            return None
        columns = [read(column[steps.rows]) for column in table.find(keyword, names)]
        return columns[0] if len(columns) == 1 else np.column_stack(columns)

    optional = partial(numbers.read, may_be_missing=True)
    readers: dict[str, tuple[str, Callable[[TableColumn], Array]]] = {
        "propensities": ("propensity", numbers.read),
        "log_propensities": ("log_propensity", optional),
        "behaviour_probabilities": ("behaviour_probabilities", optional),
        "reference_log_propensities": ("reference_log_propensity", optional),
        "masks": ("masks", read_flags),
        "rewards_known": ("reward_known", read_flags),
        "times": ("time", optional),
    }
    infos = options.infos
    infos = infos if isinstance(infos, Mapping) else {name: name for name in as_list(infos)}
    info = partial(_read_info, numbers=numbers)
    found = {
        **{name: block(key, getattr(options, key), read) for name, (key, read) in readers.items()},
        "infos": {key: block("infos", names, info) for key, names in infos.items()},
    }
    if options.time is None:
        found["times"] = take(order.times, steps.now)
    if options.cluster is not None:
        columns = [column[steps.rows] for column in table.find("cluster", options.cluster)]
        ranks, ids = read_ids(columns, options)
        found["clusters"] = ids[ranks]
    return found


def _read_info(column: TableColumn, numbers: NumberReader) -> Array:
    """Numbers where all are, unless that would lose a leading zero. Otherwise text."""
    if column.is_numeric:
        return numbers.attempt(column) if column.missing.any() else np.asarray(column.series)
    codes, texts = column.distinct
    values = numbers.attempt(column)
    is_text = (np.isnan(values) & ~column.missing).any() or texts.str.match(r"0\d").any()
    return texts.to_numpy(str)[codes] if is_text or column.missing.all() else values


def _restored(data: Episodes, stored: Mapping[str, Any]) -> Episodes:
    """Add what `to_dataframe` noted and no keyword can say."""
    unnamed = Layout.unnamed(data.observation_space, data.action_space)
    layout = None if stored["layout"] is None and data.layout == unnamed else data.layout
    if layout and stored["layout"]:
        noted, present = Layout.from_json(stored["layout"]), {c.name for c in layout.observations}
        counters = {c.name: c for c in noted.observations if c.gaps_in in present}
        names = dict(layout.names)
        if "cluster" in noted.names and names.get("cluster") == stored["columns"].get("cluster"):
            names["cluster"] = noted.names["cluster"]
        observed = tuple(counters.get(c.name, c) for c in layout.observations)
        layout = replace(layout, observations=observed, names=names)
    return replace(
        data,
        layout=layout,
        horizon=header.horizon_of(data, stored),
        final_observations_known=data.final_observations_known
        and stored["final_observations_known"],
    )
