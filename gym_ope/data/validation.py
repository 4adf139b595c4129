"""The checks behind `Dataset.from_arrays`. Each returns a fresh column, grouped by episode."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Batch, Space
from gym_ope.errors import LogError

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_DROP_MISSION = " minigrid.wrappers.ImgObsWrapper(env) drops MiniGrid's mission text."


class StepError(LogError):
    """A bad value at one step. `row` is its position once the rows are grouped by episode."""

    row: int


@dataclass(frozen=True)
class Rows:
    """Episode `ids[i]` is the input's rows `order[offsets[i]:offsets[i + 1]]`."""

    ids: Array
    offsets: Array
    order: Array | None  # None where the input is already grouped

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def gather(self, name: str, values: Any) -> Array:
        """A fresh copy of one column, grouped by episode."""
        array = as_array(name, values)
        if array.ndim == 0 or len(array) != len(self):
            found = f"{len(array)} rows" if array.ndim else "no rows"
            raise LogError(
                f"`{name}` has {found}, but `episode` has {len(self)}. "
                "Give every column one row for each step."
            )
        return np.array(array, order="C") if self.order is None else array[self.order]

    def require(self, good: Array, problem: Callable[[int], str], remedy: str) -> None:
        """Raise for the first row of `good` that holds a false value."""
        if good.all():
            return
        bad = np.flatnonzero(~good.reshape(len(self), -1).all(axis=1))
        row = int(bad[0])
        episode = int(np.searchsorted(self.offsets, row, side="right")) - 1
        others = f" ({len(bad)} steps have this fault)" if len(bad) > 1 else ""
        error = StepError(
            f"In episode {self.ids[episode].item()!r}, step {row - self.offsets[episode]}: "
            f"{problem(row)}{others}. {remedy}"
        )
        error.row = row
        raise error


def as_array(name: str, values: Any) -> Array:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise LogError(f"The rows of `{name}` differ in shape. Give each one shape.") from error


def group_rows(episode: Any) -> Rows:
    """Episodes in order of first appearance, each with its rows in the order given."""
    ids = as_ids("episode", episode)
    starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]])
    _, first_runs, run_codes = np.unique(ids[starts], return_index=True, return_inverse=True)
    run_offsets = np.r_[starts, len(ids)]
    if len(first_runs) == len(starts):
        return Rows(ids[starts], run_offsets, None)
    codes = np.repeat(np.argsort(np.argsort(first_runs))[run_codes], np.diff(run_offsets))
    offsets = np.r_[0, np.cumsum(np.bincount(codes))]
    return Rows(ids[starts[np.sort(first_runs)]], offsets, np.argsort(codes, kind="stable"))


def distinct_ids(ids: Array) -> Array:
    """`ids` if none repeats. Otherwise numbers start again from 0, and text gains '#2', '#3'."""
    ordered = np.sort(ids)
    if (ordered[1:] != ordered[:-1]).all():
        return ids
    if ids.dtype.kind != "U":
        return np.arange(len(ids))
    taken, copies, renamed = set(ids.tolist()), dict[str, int](), []
    for name in ids.tolist():
        copy = copies.get(name, 0) + 1
        while copy > 1 and f"{name}#{copy}" in taken:
            copy += 1
        copies[name] = copy
        renamed.append(name if copy == 1 else f"{name}#{copy}")
    return np.array(renamed)


def as_ids(name: str, values: Any) -> Array:
    """The ids as int64 where they are whole numbers, and as text otherwise."""
    ids = as_array(name, values)
    if ids.ndim != 1:
        raise LogError(f"`{name}` has shape {ids.shape}. Give one {name} id for each step.")
    if len(ids) == 0:
        raise LogError("The log is empty. Give it at least one episode of one step.")
    if ids.dtype.kind in "OfM":
        _require_present(name, ids)
    if ids.dtype.kind in "iuf" and np.abs(ids).max() < 2**63:
        whole = ids.astype(np.int64, copy=False)
        if ids.dtype.kind != "f" or np.array_equal(whole, ids):
            return whole
    return np.array(ids.tolist(), dtype=str) if ids.dtype.kind == "T" else ids.astype(str)


def _require_present(name: str, ids: Array) -> None:
    from pandas import isna

    if (missing := isna(ids)).any():
        raise LogError(f"Row {missing.argmax()} has no {name} id. Give every step its {name}.")


def numbers(rows: Rows, name: str, values: Any, shape: tuple[int, ...] = ()) -> Array:
    """A numeric column whose rows have `shape`, give or take axes of length one."""
    array = rows.gather(name, values)
    if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise LogError(
            f"`{name}` has shape {array.shape}, but should have shape {(len(rows), *shape)}. "
            "Check the column, and the space that was given for it."
        )
    if array.dtype.kind not in "biuf":
        is_number = np.vectorize(lambda value: isinstance(value, Real | np.bool_), otypes=[bool])
        rows.require(
            is_number(array),
            lambda row: f"`{name}` holds {array[row : row + 1].tolist()[0]!r}, not a number",
            "Give numbers, or read named values with Dataset.from_dataframe.",
        )
        array = array.astype(np.float64)
    return array.reshape(len(rows), *shape)


def floats(rows: Rows, name: str, values: Any, shape: tuple[int, ...] = ()) -> Array:
    return numbers(rows, name, values, shape).astype(np.float64, copy=False)


def flags(rows: Rows, name: str, values: Any, shape: tuple[int, ...] = ()) -> Array:
    array = numbers(rows, name, values, shape)
    if array.dtype != bool:
        is_flag = (array == 0) | (array == 1)
        rows.require(is_flag, lambda row: f"`{name}` is {array[row]}", "Give True or False.")
    return array.astype(bool, copy=False)


def elements(rows: Rows, name: str, values: Any, space: Space) -> Batch:
    """A batch of `space`. A Box's bounds are not enforced, because real envs overstep them."""
    values = _as_columns(values, space)
    if isinstance(space, spaces.Dict):
        if not isinstance(values, Mapping) or set(values) != set(space.spaces):
            raise LogError(
                f"Give `{name}` as a dict of columns with the keys {list(space.spaces)}."
            )
        return {k: elements(rows, f"{name}[{k!r}]", values[k], part) for k, part in space.items()}
    if isinstance(space, spaces.Tuple):
        if not isinstance(values, tuple) or len(values) != len(space):
            raise LogError(f"Give `{name}` as a tuple of {len(space)} columns, as in {space}.")
        return tuple(elements(rows, f"{name}[{i}]", values[i], s) for i, s in enumerate(space))
    return array_elements(rows, name, values, space)


def _as_columns(values: Any, space: Space) -> Any:
    """A list of one dict or tuple a step, as an env returns them, as a dict or tuple of columns."""
    if not isinstance(values, list):
        return values
    if isinstance(space, spaces.Dict):
        keys = set(space.spaces)
        if all(isinstance(row, Mapping) and set(row) == keys for row in values):
            return {key: [row[key] for row in values] for key in keys}
    elif isinstance(space, spaces.Tuple) and all(
        isinstance(row, tuple) and len(row) == len(space) for row in values
    ):
        return tuple(map(list, zip(*values, strict=True)))
    return values


def require_array_space(name: str, space: Space) -> None:
    if not isinstance(space, ARRAY_SPACES):
        raise LogError(
            f"A log cannot hold {name} from the space {space}. Convert them to Box, Discrete, "
            "MultiDiscrete or MultiBinary; observations may also be a Dict or Tuple of these."
            + (_DROP_MISSION if type(space).__name__ == "MissionSpace" else "")
        )


def array_elements(rows: Rows, name: str, values: Any, space: Space) -> Array:
    require_array_space(f"`{name}`", space)
    given = numbers(rows, name, values, space.shape or ())
    with np.errstate(invalid="ignore", over="ignore"):
        cast = given.astype(
            np.int64 if isinstance(space, spaces.Discrete) else space.dtype, copy=False
        )
    rows.require(
        _belongs(given, cast, space),
        lambda row: f"`{name}` holds {np.array2string(given[row], threshold=12)}, not in {space}",
        "Correct the value, or give the space that the data came from.",
    )
    return cast


def _belongs(given: Array, cast: Array, space: Space) -> Array:
    if cast.dtype.kind == "f":
        return np.asarray(np.isfinite(cast))
    good = np.True_ if cast is given else cast == given
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        size = space.n if isinstance(space, spaces.Discrete) else space.nvec
        good = good & (cast >= space.start) & (cast <= space.start + (size - 1))
    elif isinstance(space, spaces.MultiBinary):
        good = good & ((cast == 0) | (cast == 1))
    return np.asarray(good)


def reward_range(bounds: Any) -> tuple[float, float] | None:
    if bounds is None:
        return None
    if np.shape(bounds) != (2,) or not float(bounds[0]) <= float(bounds[1]):
        raise LogError(
            f"reward_range={bounds!r} is not a range. Give the least and the greatest reward."
        )
    return float(bounds[0]), float(bounds[1])


def rewards(
    rows: Rows, values: Any, reward_range: tuple[float, float] | None, known: Array | None
) -> Array:
    column = floats(rows, "rewards", values)
    unknown = np.zeros(len(rows), bool) if known is None else ~known
    column[unknown] = 0

    def problem(row: int) -> str:
        return f"the reward is {column[row]}"

    rows.require(np.isfinite(column), problem, "Give a finite reward.")
    if reward_range is not None:
        low, high = reward_range
        slack = 1e-6 * np.abs(column)  # rewards are often rounded to float32
        inside = (column + slack >= low) & (column - slack <= high)
        rows.require(
            inside | unknown, problem, f"Correct it, or widen reward_range={reward_range}."
        )
    return column


def rewards_known(rows: Rows, values: Any, terminated: Array, horizon: int) -> Array | None:
    if values is None:
        return None
    known, ended = flags(rows, "rewards_known", values), terminated.copy()
    ended[rows.offsets[1:] - 1] |= np.diff(rows.offsets) >= horizon
    rows.require(
        known | ended,
        lambda _: "`rewards_known` is false, but the episode does not end there",
        "Only the last reward of an episode that ended may be unknown.",
    )
    return known


def clusters(rows: Rows, values: Any) -> Array | None:
    if values is None:
        return None
    column = rows.gather("clusters", as_ids("cluster", values))
    rows.require(column != "", lambda _: "the cluster is blank", "Give every step its cluster.")
    first = np.repeat(column[rows.offsets[:-1]], np.diff(rows.offsets))
    rows.require(
        column == first,
        lambda row: f"the cluster changes from {first[row].item()!r} to {column[row].item()!r}",
        "Give all of an episode's rows one cluster, such as the one where it began.",
    )
    return column


def times(rows: Rows, values: Any) -> Array | None:
    if values is None:
        return None
    column = floats(rows, "times", values)
    rows.require(~np.isinf(column), lambda _: "the time is infinite", "Give NaN if it is unknown.")
    return column


def endings(rows: Rows, terminated: Any, truncated: Any) -> tuple[Array, Array]:
    """Both flags, which only a last step may set. Where both are set, termination wins."""
    terminal, cut = flags(rows, "terminated", terminated), flags(rows, "truncated", truncated)
    in_place = ~(terminal | cut)
    in_place[rows.offsets[1:] - 1] = True
    rows.require(
        in_place,
        lambda row: f"`{'terminated' if terminal[row] else 'truncated'}` is set, but steps follow",
        "Give the steps after an ending a new episode id, and keep each episode's steps in order.",
    )
    return terminal, cut & ~terminal


def horizon(rows: Rows, declared: int | None) -> int:
    lengths = np.diff(rows.offsets)
    longest = int(lengths.max())
    if declared is None:
        return longest
    if not isinstance(declared, Integral) or declared < 1:
        raise LogError(f"horizon={declared!r} is not a number of steps. Give 1 or more, or None.")
    if longest > declared:
        inside = np.ones(len(rows), bool)
        inside[rows.offsets[:-1][lengths > declared] + declared] = False
        rows.require(
            inside,
            lambda _: f"the episode runs past horizon={declared}",
            f"Give the env's real time limit; the longest episode has {longest} steps.",
        )
    return int(declared)


def infos(rows: Rows, columns: Mapping[str, Any]) -> dict[str, Array]:
    return {str(key): _info(rows, f"infos[{key!r}]", values) for key, values in columns.items()}


def _info(rows: Rows, name: str, values: Any) -> Array:
    column = rows.gather(name, values)
    if column.dtype.kind in "OT":
        column = as_array(name, column.tolist())
    if column.dtype.kind not in "biufU":
        raise LogError(f"`{name}` holds {column.dtype} values. Convert them to numbers or text.")
    return column
