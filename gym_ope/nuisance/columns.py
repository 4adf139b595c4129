"""A log's rows under the names that users know, and what they pick out by those names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Batch, take
from gym_ope.data import Column, Dataset, Layout
from gym_ope.data.layout import in_leaf_order, unpack, width
from gym_ope.display.privacy import FEWEST_EPISODES, count_episodes
from gym_ope.errors import LogError

MOST_SEGMENTS = 200
AS_IF_LAST = "reward as if last"  # a key of `infos`
_FEW_NUMBERS = 20  # more than this are cut at their quartiles
_WIDEST = 2000  # columns; an image's pixels have no names worth listing
_KNOWN_AT_START = {
    *("episode", "step", "time", "cluster"),
    *("observations", "masks", "behaviour_probabilities"),
}


def named_layout(data: Dataset) -> Layout:
    """A table's own names. An env's are its Dict's keys, or else observation_0, ..."""
    if data.layout is not None:
        return data.layout
    layout, space = (
        Layout.unnamed(data.observation_space, data.action_space),
        data.observation_space,
    )
    if not isinstance(space, spaces.Dict):
        return layout
    alone = {f"{key}_0": key for key, part in space.items() if width(part) == 1}
    names = (column.name.removeprefix("observation_") for column in layout.observations)
    return replace(layout, observations=tuple(Column(alone.get(name, name)) for name in names))


def observation_columns(data: Dataset) -> Sequence[Column]:
    """In the order of an observation's entries."""
    if data.layout is None:
        return named_layout(data).observations
    return in_leaf_order(data.layout.observations, data.observation_space)


def named_observations(data: Dataset, observations: Batch) -> dict[str, Array]:
    if width(data.observation_space) > _WIDEST:
        return {}
    return unpack(observations, named_layout(data).observations, data.observation_space)


def id_columns(data: Dataset) -> set[str]:
    """The names of the columns that hold ids of episodes or clusters, also as observations."""
    from gym_ope.data.tables.columns import name_key

    layout = named_layout(data)
    ids = {layout.names.get(role, role) for role in ("episode", "cluster")}
    keys = {name_key(part) for name in ids for part in (name, *name.split("/"))}
    return ids | {column.name for column in layout.observations if name_key(column.name) in keys}


def shareable_observations(data: Dataset, rows: Array | slice) -> dict[str, Array]:
    """The named observations at these rows, without ids and with "(rare)" for rare labels."""
    columns, ids = named_observations(data, take(data.observations, rows)), id_columns(data)
    for name, values in columns.items():
        if values.dtype.kind in "UO":
            codes = np.unique(texts := values.astype(str), return_inverse=True)[1]
            is_common = count_episodes(codes, data.episodes[rows]) >= FEWEST_EPISODES
            columns[name] = np.where(is_common[codes], texts, "(rare)")
    return {name: values for name, values in columns.items() if name not in ids}


def with_reward(data: Dataset, reward: str | Callable[..., Any]) -> Dataset:
    """The log with another reward: a column, or a function of a DataFrame of its rows."""
    name = reward if isinstance(reward, str) else getattr(reward, "__name__", "the function")
    is_info = isinstance(reward, str) and reward in data.infos
    values = data.infos[name] if is_info else _picked(data, reward, "reward", at_start=False)
    if np.shape(values) != (data.n_steps,) or np.asarray(values).dtype.kind not in "biuf":
        raise LogError(
            f"The reward {name!r} gives {np.asarray(values).dtype} of shape {np.shape(values)}. "
            f"Give one number for each of the log's {data.n_steps:,} steps."
        )
    values, ends = np.asarray(values, float), np.zeros(data.n_steps, bool)
    ends[data.offsets[1:] - 1] = True
    ends &= data.terminated | (data.steps == data.horizon - 1)
    if (bad := np.isinf(values) | (np.isnan(values) & ~ends)).any():
        row = int(bad.argmax())
        raise LogError(
            f"In episode {data.episode_ids[data.episodes[row]].item()!r}, step {data.steps[row]}: "
            f"the reward {name!r} is {values[row]}. Only an episode's last may be unknown. If a "
            f"blank means 0, give `lambda rows: rows[{name!r}].fillna(0)`."
        )
    firsts = values[data.offsets[:-1]]
    is_repeated = (values == firsts[data.episodes]).all() and data.n_steps > 2 * len(data)
    if isinstance(reward, str) and is_repeated and np.ptp(firsts) and len(data) > 1:
        raise LogError(
            f"{name!r} is the same on all rows of each episode, so it may be a repeated outcome. "
            f"To count it once give `lambda rows: rows[{name!r}] * rows['terminated']`, and to "
            f"add it up give `lambda rows: rows[{name!r}]`."
        )
    known = ~np.isnan(values)
    if not is_info and data.rewards_known is not None:  # It may be made of the unknown outcome.
        known &= data.rewards_known
    infos = {key: column for key, column in data.infos.items() if key != AS_IF_LAST}
    if (
        callable(reward)
        and known.all()
        and values[data.steps > 0].any()
        and not values[~ends].any()
    ):
        infos[AS_IF_LAST] = _as_if_last(data, reward, values)
    rewards = np.where(known, values, 0.0)
    return replace(data, rewards=rewards, reward_range=None, rewards_known=known, infos=infos)


def _as_if_last(data: Dataset, reward: Callable[..., Any], values: Array) -> Array:
    """What a reward that only comes at the end would be, if the time were up after each row."""
    clock = {"step": data.horizon - 1, "truncated": ~data.terminated}
    try:
        found = _picked(data, lambda rows: reward(rows.assign(**clock)), "reward", at_start=False)
    except Exception:  # A user's function need not make sense of such rows.
        return values
    is_sound = np.shape(found) == values.shape and np.isfinite(np.asarray(found, float)).all()
    return np.asarray(found, float) if is_sound else values


def segment_members(data: Dataset, segment: Any) -> dict[Any, Array]:
    """Each segment's label, with a flag for each episode that starts in it."""
    import pandas as pd

    keys = []
    for part in segment if isinstance(segment, list | tuple) else [segment]:
        values = _picked(data, part, "segment", at_start=True)
        if np.shape(values) != (len(data),):
            raise LogError(
                f"The segments have the shape {np.shape(values)}. Return one label for each of "
                f"the {len(data):,} rows."
            )
        key = pd.Series(getattr(values, "array", values))
        is_amount = isinstance(part, str) and key.dtype.kind in "iuf"
        if is_amount and key.nunique() > _FEW_NUMBERS and part not in id_columns(data):
            # The ends are open, because the least and greatest values are single episodes'.
            edges = [-np.inf, *key.quantile([0.25, 0.5, 0.75]), np.inf]
            key = pd.cut(key, edges, duplicates="drop").map(str)
        keys.append(key)
    groups = keys[0].groupby(keys if keys[1:] else keys[0], dropna=False, observed=True)
    if groups.ngroups > MOST_SEGMENTS:
        raise LogError(
            f"That makes {groups.ngroups:,} segments, and the limit is {MOST_SEGMENTS}. Give a "
            'function that groups them, such as `lambda rows: rows["age"] > 65`.'
        )
    codes, labels = groups.ngroup().to_numpy(), groups.size().index.tolist()
    return {label: codes == code for code, label in enumerate(labels)}


def entries_named(data: Dataset, names: Any, keyword: str) -> Array:
    """The entries of an observation that these positions, names or Dict keys stand for."""
    known, entries = [column.name for column in observation_columns(data)], list[int]()
    for name in [names] if isinstance(names, str | int) else names:
        if not isinstance(name, str):
            listed = named_layout(data).observations
            name = listed[name].name if 0 <= name < len(listed) else str(name)
        own = [k for k, each in enumerate(known) if name in (each, each.rpartition("_")[0])]
        entries += [known.index(name)] if name in known else own
        if not own:
            raise _no_column(name, keyword, known)
    return np.unique(entries)


def gap_entries(data: Dataset) -> tuple[Array, Array]:
    """The entries of the measurements that have gaps, and of the counts of those gaps."""
    columns = () if data.layout is None else observation_columns(data)
    places = {column.name: place for place, column in enumerate(columns)}
    pairs = [(places[c.gaps_in], places[c.name]) for c in columns if c.gaps_in in places]
    measured, counts = np.array(pairs, np.int64).reshape(-1, 2).T
    return measured, counts


def cluster_codes(data: Dataset) -> Array | None:
    if data.clusters is None:
        return None
    return np.unique(data.clusters[data.offsets[:-1]], return_inverse=True)[1]


def is_cluster_observed(data: Dataset) -> bool:
    """Whether the cluster is one of the observations, which models are then to adjust for."""
    name = data.layout and data.layout.names.get("cluster")
    return data.layout is not None and any(c.name == name for c in data.layout.observations)


def _picked(data: Dataset, choice: Any, keyword: str, *, at_start: bool) -> Any:
    """A column of `to_dataframe`, or a function of it, at every row or at the first ones.

    Infos and a Dict's entries also go by their own keys.
    """
    import pandas as pd

    from gym_ope.data.tables.columns import as_list
    from gym_ope.data.tables.rules import in_row_order
    from gym_ope.data.tables.writing import named_columns

    rows = data.offsets[:-1] if at_start else slice(None)
    own = {key: values[rows] for key, values in data.infos.items() if values.ndim == 1}
    own |= named_observations(data, take(data.observations, rows))
    layout = data.layout or Layout.unnamed(data.observation_space, data.action_space)
    if width(data.observation_space) > _WIDEST:
        layout = replace(layout, observations=())
    exported, roles, _ = named_columns(data, layout, rows)
    later = []
    if at_start:
        later = [name for role in roles.keys() - _KNOWN_AT_START for name in as_list(roles[role])]
        exported = {name: values for name, values in exported.items() if name not in later}
    else:
        following = named_observations(data, data.next_observations)
        aliases = {f"next_{name}": values for name, values in following.items()}
        exported = {"reward": data.rewards, **aliases, **exported}
    frame = pd.DataFrame(own | exported if callable(choice) else exported | own)
    known, count = list(frame), len(frame)
    try:
        values = choice(frame) if callable(choice) else frame[str(choice)]
    except (KeyError, AttributeError) as error:
        name = getattr(error, "name", None) or next(iter(error.args), None)
        if name in later:
            raise LogError(
                f"{name!r} follows from an episode's first action, which a policy may change, so "
                "it cannot define a segment. Split by what was known before, such as observations."
            ) from None
        if callable(choice):
            error.add_note(f"The rows have the columns {known[:30]}.")
            raise
        raise _no_column(choice, keyword, known) from None
    return in_row_order(values, count, LogError)


def _no_column(name: Any, keyword: str, known: list[str]) -> LogError:
    listed = dict.fromkeys([*get_close_matches(str(name), known), *known])
    return LogError(
        f"The log has no column {name!r:.100} to use as {keyword}. Choose from "
        f"{list(listed)[:30]}, or keep others with `infos=` or a recorder's `info_keys=`."
    )
