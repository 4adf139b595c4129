"""Recorded steps as unchecked columns, on their way to a `Dataset`.

A single env's values are packed as bytes. Those are safe from an env that reuses its arrays, and
several times quicker than small arrays to make, compare and join.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Batch, Space, concatenate, take
from gym_ope.data import Dataset
from gym_ope.data.episodes import OPTIONAL, join_columns
from gym_ope.errors import LogError
from gym_ope.recording.metadata import EnvMetadata

IDLE = -1  # the episode id of a row that belongs to no episode
_WIDTH = 4


class StepColumns(NamedTuple):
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

    def take(self, rows: Array | slice) -> StepColumns:
        return StepColumns._make([take(column, rows) for column in self])

    def without_idle(self) -> StepColumns:
        (used,) = (self.episode != IDLE).nonzero()
        return self if len(used) == len(self.episode) else self.take(used)

    def to_dataset(self, metadata: EnvMetadata) -> Dataset:
        infos = {key: _info_column(key, values) for key, values in (self.infos or {}).items()}
        present = {key: column for key, column in infos.items() if column is not None}
        return Dataset.from_arrays(**self._replace(infos=present)._asdict(), **vars(metadata))


def concatenate_steps(blocks: Sequence[StepColumns]) -> StepColumns:
    """The rows of all the blocks, less the idle ones."""
    if len(blocks) == 1:
        return blocks[0].without_idle()
    lengths = [len(block.episode) for block in blocks]
    columns = zip(StepColumns._fields, zip(*blocks, strict=True), strict=True)
    joined = (join_columns(parts, lengths, OPTIONAL.get(name)) for name, parts in columns)
    return StepColumns(*joined).without_idle()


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


class _Extras(NamedTuple):
    """The columns that most logs lack, packed."""

    log_propensity: Any = None
    reference_log_propensity: Any = None
    mask: Any = None
    infos: Any = None


class StepBuffer:
    """Each step adds its action, probabilities, reward and next observation to `records`.

    That list is flat, so it gives the garbage collector no work. What only some steps have is
    noted apart, by row.
    """

    def __init__(self, metadata: EnvMetadata, records: list[Any]) -> None:
        self._metadata, self.records = metadata, records
        self._starts: dict[int, tuple[int, Any]] = {}
        self._endings: list[tuple[int, Any, Any]] = []
        self._extras: dict[int, tuple[Any, ...]] = {}

    def begin(self, episode: int, observation: Any) -> None:
        """The coming step is the first of `episode`."""
        self._starts[len(self.records) // _WIDTH] = episode, observation

    def end(self, terminated: Any, truncated: Any) -> None:
        """The latest step ended its episode."""
        self._endings.append((len(self.records) // _WIDTH - 1, bool(terminated), bool(truncated)))

    def add_extras(self, *extras: Any) -> None:
        """The latest step has these fields of `_Extras`."""
        self._extras[len(self.records) // _WIDTH - 1] = extras

    def columns(self) -> StepColumns:
        """The columns of the steps so far, which the caller then clears from `records`."""
        records = self.records
        actions, probabilities, rewards, following = (records[i::_WIDTH] for i in range(_WIDTH))
        n_rows, space = len(actions), self._metadata.observation_space
        # One row more than there are steps: where the next records will take up.
        observations = [None, *following]
        for row, (_, observation) in self._starts.items():
            observations[row] = observation
        ids = [episode for episode, _ in self._starts.values()]
        flags = np.zeros((2, n_rows), bool)
        for row, *ending in self._endings:
            flags[:, row] = ending
        extras = self._extra_columns(n_rows)
        steps = StepColumns(
            np.repeat(ids, np.diff([*self._starts, n_rows])),
            unpack(observations[:-1], space),
            unpack(actions, self._metadata.action_space),
            np.fromiter(rewards, float, n_rows),
            unpack(following, space),
            flags[0],
            flags[1],
            _numbers(extras.log_propensity),
            unpack_optional(probabilities, np.nan),
            _numbers(extras.reference_log_propensity),
            unpack_optional(extras.mask, True),
            concatenate(extras.infos) if any(extras.infos) else None,
        )
        self._starts, self._endings, self._extras = {0: (ids[-1], observations[-1])}, [], {}
        return steps

    def _extra_columns(self, n_rows: int) -> _Extras:
        if not self._extras:
            return _Extras([], [], [], [])
        blank = _Extras()
        return _Extras(*zip(*[self._extras.get(row, blank) for row in range(n_rows)], strict=True))


def _numbers(packed: list[bytes | None]) -> Array | None:
    column = unpack_optional(packed, np.nan)
    return None if column is None else column[:, 0]


def packer(space: Space) -> Callable[[Any], Any]:
    """A function from an element of `space` to its bytes, or to a dict of its parts' bytes."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        packers = {key: packer(part) for key, part in _parts(space).items()}
        return lambda element: {key: pack(element[key]) for key, pack in packers.items()}
    dtype, as_array = np.dtype(space.dtype), np.asarray

    def pack_array(element: Any) -> bytes:
        return as_array(element, dtype).tobytes()

    if not isinstance(space, spaces.Discrete):
        return pack_array
    to_bytes = struct.Struct(dtype.char).pack

    def pack_integer(element: Any) -> bytes:
        try:
            return to_bytes(element)
        except TypeError, struct.error:  # such as an array of one element
            return pack_array(element)

    return pack_integer


def unpack(packed: Sequence[Any], space: Space) -> Batch:
    """The batch of these packed elements."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = {k: unpack([one[k] for one in packed], part) for k, part in _parts(space).items()}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    try:
        values = np.frombuffer(bytearray().join(packed), space.dtype)
        return values.reshape(len(packed), *(space.shape or ()))
    except ValueError:
        raise LogError(f"A recorded value does not fit {space}. Correct the env's space.") from None


def unpack_optional(packed: Sequence[bytes | None], filler: Any) -> Array | None:
    """Flat rows of the type of `filler`, which stands in for None. None if all of them are."""
    example = next(filter(None, packed), None)
    if example is None:
        return None
    one = np.array(filler)
    blank = one.tobytes() * (len(example) // one.itemsize)
    rows: Any = packed if all(packed) else [row or blank for row in packed]
    return np.frombuffer(bytearray().join(rows), one.dtype).reshape(len(packed), -1)


def _parts(space: Any) -> dict[Any, Space]:
    return dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))
