"""One part of a stored log: a Dataset as the bytes of a Parquet file, and back."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import spaces

from gym_ope.batches import Array, Batch, Space
from gym_ope.data import header
from gym_ope.data.dataset import Dataset

FORMAT = 1
_NAMES = {
    "observations": "observation",
    "actions": "action",
    "rewards": "reward",
    "next_observations": "next_observation",
    "terminated": "terminated",
    "truncated": "truncated",
    "log_propensities": "log_propensity",
    "behaviour_probabilities": "behaviour_probabilities",
    "reference_log_propensities": "reference_log_propensity",
    "masks": "mask",
}
# An absent column is written as nulls, so that all the parts of a log have one schema.
_ABSENT_TYPES = {
    "log_propensities": pa.float64(),
    "behaviour_probabilities": pa.large_list(pa.float64()),
    "reference_log_propensities": pa.float64(),
    "masks": pa.large_list(pa.bool_()),
}
_GROUP_BYTES = 64 * 2**20


class NewerFormatError(Exception):
    """The file has a format version that this code does not know."""


def encode(data: Dataset, stamp: str) -> Any:
    """The file's bytes. `stamp` is unique to the part, and so makes its `episode` values unique."""
    digits = len(str(len(data)))
    keys = [f"{stamp}-{number:0{digits}d}" for number in range(len(data))]
    columns = {
        "episode": _by_episode(data, keys),
        "episode_id": _by_episode(data, data.episode_ids.astype(str).tolist()),
        "step": pa.array(data.steps),
        **{name: _field_to_arrow(data, field) for field, name in _NAMES.items()},
        **{f"info_{key}": _to_arrow(column) for key, column in data.infos.items()},
    }
    table = pa.table(columns, metadata={header.KEY: json.dumps(_describe(data))})
    sink = pa.BufferOutputStream()
    group_rows = max(1, data.n_steps * _GROUP_BYTES // table.nbytes)
    pq.write_table(table, sink, compression="zstd", row_group_size=group_rows)
    return sink.getvalue()


def read_header(source: Any) -> dict[str, Any]:
    """The interpreted header of a file, given by its path or its bytes."""
    metadata = pq.read_metadata(pa.BufferReader(source) if isinstance(source, bytes) else source)
    stored = json.loads((metadata.metadata or {})[header.KEY.encode()])
    if stored["format"] > FORMAT:
        raise NewerFormatError(stored["format"])
    return header.interpret(stored)


def decode(content: bytes) -> Dataset:
    facts = read_header(content)
    table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    starts = np.flatnonzero(table["step"].to_numpy() == 0)
    ids = table["episode_id"].take(starts).to_pylist()
    ids = np.array(ids, dtype=str).astype(str if facts["text_ids"] else np.int64)
    space_of = dict.fromkeys(("observations", "next_observations"), facts["observation_space"])
    space_of["actions"] = facts["action_space"]
    columns = {
        field: _batch(table[name].combine_chunks(), space_of.get(field))
        for field, name in _NAMES.items()
        if table[name].null_count == 0
    }
    infos = {
        key: _from_arrow(table[f"info_{key}"].combine_chunks()).reshape(len(table), *shape)
        for key, shape in facts["infos"].items()
    }
    episode = np.repeat(ids, np.diff(starts, append=len(table)))
    return header.build(facts, episode=episode, infos=infos, **columns)


def _describe(data: Dataset) -> Mapping[str, Any]:
    return {
        "format": FORMAT,
        **header.describe(data),
        "text_ids": data.episode_ids.dtype.kind == "U",
        "infos": {key: column.shape[1:] for key, column in data.infos.items()},
    }


def _by_episode(data: Dataset, values: list[str]) -> Any:
    return pa.DictionaryArray.from_arrays(data.episodes.astype(np.int32), values)


def _field_to_arrow(data: Dataset, field: str) -> Any:
    batch = getattr(data, field)
    return pa.nulls(data.n_steps, _ABSENT_TYPES[field]) if batch is None else _to_arrow(batch)


def _to_arrow(batch: Batch) -> Any:
    if isinstance(batch, dict | tuple):
        parts = sorted(batch.items()) if isinstance(batch, dict) else list(enumerate(batch))
        names = [str(key) for key, _ in parts]
        return pa.StructArray.from_arrays([_to_arrow(part) for _, part in parts], names)
    flat, size = batch.ravel(), math.prod(batch.shape[1:])
    if batch.ndim > 2 and batch.dtype == np.uint8:  # images are far faster as bytes than as lists
        return pa.Array.from_buffers(pa.binary(size), len(batch), [None, pa.py_buffer(flat)])
    values = (
        pa.array(flat.tolist(), pa.large_string()) if flat.dtype.kind == "U" else pa.array(flat)
    )
    if batch.ndim == 1:
        return values
    return pa.LargeListArray.from_arrays(np.arange(len(batch) + 1) * size, values)


def _batch(column: Any, space: Space | None) -> Batch:
    if isinstance(space, spaces.Dict):
        return {key: _batch(column.field(str(key)), part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_batch(column.field(i), part) for i, part in enumerate(space))
    rows = _from_arrow(column)
    return rows if space is None else rows.reshape(len(column), *(space.shape or ()))


def _from_arrow(column: Any) -> Array:
    """One flat row for each step."""
    if pa.types.is_fixed_size_binary(column.type):
        size = len(column) * column.type.byte_width
        flat = np.frombuffer(column.buffers()[1], np.uint8, size)
    else:
        values = column.flatten() if pa.types.is_large_list(column.type) else column
        flat = values.to_numpy(zero_copy_only=False)
    return flat.reshape(len(column), len(flat) // len(column))
