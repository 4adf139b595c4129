"""A log's rows under the names that users know, and what they pick out by those names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Batch, take
from gym_ope.data import Column, Dataset, Layout
from gym_ope.data.layout import in_leaf_order, unpack, width
from gym_ope.errors import LogError

if TYPE_CHECKING:
    import pandas as pd

MOST_SEGMENTS = 200
_FEW_NUMBERS = 20  # more than this are cut at their quartiles
_WIDEST = 2000  # columns; an image's pixels have no names worth listing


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


def rows_frame(data: Dataset, rows: Array | slice, *, whole: bool) -> "pd.DataFrame":
    """The observations, infos and cluster; if `whole`, also all that followed them."""
    import pandas as pd

    layout, infos = named_layout(data), take(dict(data.infos), rows)
    columns = {key: values for key, values in infos.items() if values.ndim == 1}
    if data.clusters is not None:
        columns[layout.names.get("cluster", "cluster")] = data.clusters[rows]
    if whole:
        later = named_observations(data, take(data.next_observations, rows))
        columns |= {f"next_{name}": values for name, values in later.items()}
        columns |= {"step": data.steps[rows], "terminated": data.terminated[rows]}
        columns |= dict.fromkeys(
            ["reward", layout.names.get("reward", "reward")], data.rewards[rows]
        )
        columns |= unpack(data.actions[rows], layout.actions, data.action_space)
    return pd.DataFrame(columns | named_observations(data, take(data.observations, rows)))


def with_reward(data: Dataset, reward: str | Callable[..., Any]) -> Dataset:
    """The log with another reward: a column, or a function of a DataFrame of its rows."""
    name = reward if isinstance(reward, str) else getattr(reward, "__name__", "the function")
    is_info = isinstance(reward, str) and reward in data.infos
    values = data.infos[name] if is_info else _picked(data, slice(None), reward, "reward", True)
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
    return replace(
        data, rewards=np.where(known, values, 0.0), reward_range=None, rewards_known=known
    )


def segment_members(data: Dataset, segment: Any) -> dict[Any, Array]:
    """Each segment's label, with a flag for each episode that starts in it."""
    import pandas as pd

    keys = []
    for part in segment if isinstance(segment, list | tuple) else [segment]:
        values = _picked(data, data.offsets[:-1], part, "segment", False)
        if np.shape(values) != (len(data),):
            raise LogError(
                f"The segments have the shape {np.shape(values)}. Return one label for each of "
                f"the {len(data):,} rows."
            )
        key = pd.Series(getattr(values, "array", values))
        if isinstance(part, str) and key.dtype.kind in "iuf" and key.nunique() > _FEW_NUMBERS:
            is_cluster = part == named_layout(data).names.get("cluster", "cluster")
            key = key if is_cluster else pd.qcut(key, 4, duplicates="drop").map(str)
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


def _picked(data: Dataset, rows: Array | slice, choice: Any, keyword: str, whole: bool) -> Any:
    frame = rows_frame(data, rows, whole=whole)
    if callable(choice):
        return choice(frame)
    if not isinstance(choice, str) or choice not in frame:
        raise _no_column(choice, keyword, list(frame))
    return frame[choice]


def _no_column(name: Any, keyword: str, known: list[str]) -> LogError:
    listed = dict.fromkeys([*get_close_matches(str(name), known), *known])
    return LogError(
        f"The log has no column {name!r:.100} to use as {keyword}. Choose from "
        f"{list(listed)[:30]}, or keep others with `infos=` or a recorder's `info_keys=`."
    )
