"""Recorded steps as unchecked columns, on their way to a `Dataset`."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, concatenate, take
from gym_ope.data import Dataset
from gym_ope.errors import LogError
from gym_ope.recording.facts import Facts

IDLE = -1  # the episode id of a row that belongs to no episode


class Steps(NamedTuple):
    """One row a step. The fields are keywords of `Dataset.from_arrays`."""

    episode: Array
    observations: Batch
    actions: Array
    rewards: Array
    next_observations: Batch
    terminated: Array
    truncated: Array
    log_propensities: Array | None = None
    behaviour_probabilities: Array | None = None
    reference_log_propensities: Array | None = None
    masks: Array | None = None
    infos: dict[str, Array] | None = None  # object arrays, with None where a key was absent

    def take(self, rows: Array | slice) -> "Steps":
        return Steps._make([take(column, rows) for column in self])

    def without_idle(self) -> "Steps":
        (used,) = (self.episode != IDLE).nonzero()
        return self if len(used) == len(self.episode) else self.take(used)

    def to_dataset(self, facts: Facts) -> Dataset:
        infos = {key: _info_column(key, values) for key, values in (self.infos or {}).items()}
        present = {key: column for key, column in infos.items() if column is not None}
        return Dataset.from_arrays(**self._replace(infos=present)._asdict(), **vars(facts))


def join(blocks: Sequence[Steps]) -> Steps:
    """The rows of all the blocks, less the idle ones."""
    if len(blocks) == 1:
        return blocks[0].without_idle()
    lengths = [len(block.episode) for block in blocks]
    return Steps(*(filled(parts, lengths) for parts in zip(*blocks, strict=True))).without_idle()


def filled(parts: Sequence[Any], lengths: Sequence[int]) -> Any:
    """One column from its parts. A missing part is NaN, or a mask that allows everything."""
    present = [part for part in parts if part is not None]
    if len(present) in (0, len(parts)):
        return concatenate(present) if present else None
    shape, filler = present[0].shape[1:], True if present[0].dtype == bool else np.nan
    return np.concatenate(
        [
            np.full((length, *shape), filler) if part is None else part
            for part, length in zip(parts, lengths, strict=True)
        ]
    )


def chosen_keys(keys: Sequence[str]) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)


def pick_infos(infos: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, Array] | None:
    """Copies of the chosen entries of one info dict a row."""
    return {
        key: np.fromiter((deepcopy(info.get(key)) for info in infos), object, len(infos))
        for key in keys
    } or None


def _info_column(key: str, values: Array) -> Array | None:
    """Numbers with NaN, or text with '', at the steps that lacked the key."""
    present = np.array([value is not None for value in values])
    try:
        found = np.array(values[present].tolist())
    except ValueError as error:
        raise LogError(
            f"info[{key!r}] changes shape between steps. Give it one shape, or leave it out."
        ) from error
    if present.all() or not present.any():
        return found if present.any() else None
    is_text = found.dtype.kind == "U"
    kind = np.float64 if found.dtype.kind in "biuf" else found.dtype
    column = np.full((len(values), *found.shape[1:]), "" if is_text else np.nan, kind)
    column[present] = found
    return column
