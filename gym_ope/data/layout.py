"""How a table's columns and labels map onto observations and actions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Batch, Space, leaf_spaces, leaves


@dataclass(frozen=True)
class Column:
    """One column of a table. With `labels`, a value is stored as its position among them.

    With `gaps_in`, it counts the steps for which the column of that name has been missing.
    """

    name: str
    labels: tuple[Any, ...] | None = None
    gaps_in: str | None = None

    def decode(self, values: Array) -> Array:
        if self.labels is None:
            return values
        is_mixed = len({type(label) for label in self.labels}) > 1
        labels = np.array(self.labels, dtype=object if is_mixed else None)
        return np.asarray(labels[values.astype(np.int64)])


@dataclass(frozen=True)
class Layout:
    """The columns that hold observations and actions, and the `names` of the other columns.

    `first_step` is the number at which all of the table's episodes start, and None if they share
    none, as where steps are dates.
    """

    observations: tuple[Column, ...]
    actions: tuple[Column, ...]
    names: Mapping[str, str] = field(default_factory=dict, compare=False)
    first_step: int | None = field(default=0, compare=False)

    @classmethod
    def unnamed(cls, observation_space: Space, action_space: Space) -> Layout:
        """The layout of a log that did not come from a table."""
        return cls(
            tuple(map(Column, column_names("observation", observation_space))),
            tuple(map(Column, column_names("action", action_space))),
        )

    @property
    def counters(self) -> dict[str, str]:
        """For each column whose gaps are counted, the name of the column that counts them."""
        return {column.gaps_in: column.name for column in self.observations if column.gaps_in}

    def observation_columns(self, batch: Batch, space: Space) -> dict[str, Array]:
        return unpack(batch, self.observations, space)

    def to_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=lambda items: dict(filter(_is_stored, items)))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Layout:
        observations, actions = (
            tuple(
                Column(**c | {"labels": c["labels"] and tuple(c["labels"])}) for c in stored[part]
            )
            for part in ("observations", "actions")
        )
        return cls(observations, actions, stored["names"], stored.get("first_step", 0))


def _is_stored(item: tuple[str, Any]) -> bool:
    """Stored logs may lack these entries, which then have these values."""
    return item not in (("gaps_in", None), ("first_step", 0))


def counter_name(name: str) -> str:
    return f"{name}_missing_for"


def column_names(prefix: str, space: Space) -> list[str]:
    """One name for each number in an element of `space`, in the order of its leaves."""
    if isinstance(space, spaces.Dict):
        keys = sorted(space.spaces)
        return [name for key in keys for name in column_names(f"{prefix}_{key}", space[key])]
    if isinstance(space, spaces.Tuple):
        return [
            name for i, part in enumerate(space) for name in column_names(f"{prefix}_{i}", part)
        ]
    return [f"{prefix}_{i}" for i in range(width(space))] if space.shape else [prefix]


def width(space: Space) -> int:
    """How many numbers an element of `space` holds."""
    return sum(math.prod(leaf.shape or ()) for leaf in leaf_spaces(space))


def is_joint(columns: Sequence[Column], space: Space) -> bool:
    """Whether several labelled columns share one `Discrete` space of all their combinations."""
    labelled = all(column.labels for column in columns)
    return isinstance(space, spaces.Discrete) and len(columns) > 1 and labelled


def pack(values: Mapping[str, Array], columns: Sequence[Column], space: Space) -> Batch:
    """Assemble encoded columns into a batch of `space`."""
    ordered = [values[column.name] for column in in_leaf_order(columns, space)]
    if is_joint(columns, space):
        return np.ravel_multi_index(ordered, _sizes(columns))
    return _fill(iter(ordered), space)


def unpack(batch: Batch, columns: Sequence[Column], space: Space) -> dict[str, Array]:
    """Spread a batch of `space` over its columns, with labels in place of codes."""
    flat: list[Any]
    if is_joint(columns, space):
        flat = list(np.unravel_index(batch, _sizes(columns)))
    else:
        flat = [column for leaf in leaves(batch) for column in flat_columns(leaf)]
    values = dict(zip(in_leaf_order(columns, space), flat, strict=True))
    return {column.name: column.decode(values[column]) for column in columns}


def flat_columns(array: Array) -> list[Array]:
    return list(array.reshape(len(array), math.prod(array.shape[1:])).T)


def _sizes(columns: Sequence[Column]) -> list[int]:
    return [len(column.labels or ()) for column in columns]


def in_leaf_order(columns: Sequence[Column], space: Space) -> Sequence[Column]:
    if isinstance(space, spaces.Dict) and set(space.spaces) == {c.name for c in columns}:
        return sorted(columns, key=lambda column: column.name)
    return columns


def _fill(columns: Iterator[Array], space: Space) -> Batch:
    if isinstance(space, spaces.Dict):
        return {key: _fill(columns, space[key]) for key in sorted(space.spaces)}
    if isinstance(space, spaces.Tuple):
        return tuple(_fill(columns, part) for part in space)
    block = np.column_stack([next(columns) for _ in range(width(space))])
    return block.reshape(len(block), *(space.shape or ()))
