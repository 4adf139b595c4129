"""Group one-row-a-step input by episode, and say where a bad value is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gym_ope.batches import Array
from gym_ope.errors import LogError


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
