"""A Dataset as a DataFrame with one row for each step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from gym_ope.batches import Array, take
from gym_ope.data import header
from gym_ope.data.episodes import Episodes
from gym_ope.data.layout import Layout, flat_columns, unpack, width
from gym_ope.data.tables.columns import require_size

_LARGEST_EXPONENT = 700  # exp() leaves float64 soon after


def table_layout(data: Episodes) -> Layout:
    require_size(0, 2 * width(data.observation_space) + width(data.action_space))
    return data.layout or Layout.unnamed(data.observation_space, data.action_space)


def to_frame(data: Episodes) -> pd.DataFrame:
    """`attrs` notes the spaces and each column's role, as plain JSON values."""
    columns, roles, infos = named_columns(data, table_layout(data))
    frame = pd.DataFrame(columns, copy=True)
    frame.attrs[header.KEY] = {**header.describe(data), "columns": roles, "infos": infos}
    return frame


def named_columns(
    data: Episodes, layout: Layout, rows: Array | slice = slice(None)
) -> tuple[dict[str, Array], dict[str, Any], dict[str, list[str]]]:
    """The columns at these rows, their names by keyword, and the infos' names by key."""
    reserved = {column.name for column in (*layout.observations, *layout.actions)}
    columns: dict[str, Array] = {}

    def add(group: Mapping[str, Array], *, own_names: bool = False) -> list[str]:
        names = []
        for name, values in group.items():
            while not own_names and (name in reserved or name in columns):
                name = f"{name}_"
            columns[name] = values
            names.append(name)
        return names

    roles: dict[str, Any] = {}
    for keyword, group in _groups(data, layout, rows).items():
        names = add(group, own_names=keyword in ("observations", "action"))
        is_list = keyword in ("observations", "action") or len(names) > 1
        roles[keyword] = names if is_list else names[0]
    infos = {key: add(_numbered(f"info_{key}", values[rows])) for key, values in data.infos.items()}
    return columns, roles, infos


def _groups(data: Episodes, layout: Layout, rows: Array | slice) -> dict[str, Mapping[str, Array]]:
    """The columns for each keyword of `from_dataframe`. A layout may leave observations out."""
    now, later = (
        unpack(take(batch, rows), layout.observations, data.observation_space)
        if layout.observations
        else {}
        for batch in (data.observations, data.next_observations)
    )
    logs = data.log_propensities
    is_plain = logs is not None and bool((np.abs(logs) < _LARGEST_EXPONENT).all())
    groups = {
        "episode": {layout.names.get("episode", "episode"): data.episode_ids[data.episodes[rows]]},
        "step": {"step": data.steps[rows]},
        "observations": now,
        "action": unpack(data.actions[rows], layout.actions, data.action_space),
        "reward": {layout.names.get("reward", "reward"): data.rewards[rows]},
        "next_observations": {f"next_{name}": values for name, values in later.items()},
        "masks": _numbered("mask", take(data.masks, rows)),
        "cluster": _numbered(layout.names.get("cluster", "cluster"), take(data.clusters, rows)),
    }
    for keyword, values in {
        "terminated": data.terminated,
        "truncated": data.truncated,
        "propensity": np.exp(logs) if logs is not None and is_plain else None,
        "log_propensity": None if is_plain else logs,
        "behaviour_probabilities": data.behaviour_probabilities,
        "reference_log_propensity": data.reference_log_propensities,
        "reward_known": data.rewards_known,
        "time": data.times,
    }.items():
        groups[keyword] = _numbered(keyword, take(values, rows))
    return {keyword: group for keyword, group in groups.items() if group}


def _numbered(name: str, values: Array | None) -> dict[str, Array]:
    if values is None:
        return {}
    if values.ndim == 1:
        return {name: values}
    return {f"{name}_{i}": column for i, column in enumerate(flat_columns(values))}
