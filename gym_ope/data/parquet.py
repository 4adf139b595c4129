"""One part of a stored log: a Dataset as the bytes of a Parquet file, and back."""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import spaces

from gym_ope.batches import Array, Batch, Space, is_finite_space, leaf_spaces, leaves, take
from gym_ope.data import header
from gym_ope.data.episodes import Episodes
from gym_ope.errors import LogError

FORMAT = 2
READ_ERRORS = (pa.ArrowException, OSError, ValueError, LookupError, TypeError)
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
_FORMAT_2_NAMES = {"clusters": "cluster", "times": "time", "rewards_known": "reward_known"}
# An absent column is written as nulls, so that all the parts of a log have one schema.
_ABSENT_TYPES = {
    "log_propensities": pa.float64(),
    "behaviour_probabilities": pa.large_list(pa.float64()),
    "reference_log_propensities": pa.float64(),
    "masks": pa.large_list(pa.bool_()),
    "clusters": pa.large_string(),
    "times": pa.float64(),
    "rewards_known": pa.bool_(),
}
_GROUP_BYTES = 32 * 2**20
_GROUP_ROWS = 2**18


class NewerFormatError(LogError):
    """The file has a format version that this code does not know."""


def encode(data: Episodes, stamp: str) -> Any:
    """The file's bytes. `stamp` is unique to the part, and so makes its `episode` values unique."""
    described = _describe(data)
    columns = {
        "step": pa.array(data.steps),
        **{name: _field_to_arrow(data, field) for field, name in _names(described).items()},
        **{f"info_{key}": _to_arrow(column) for key, column in data.infos.items()},
    }
    table = pa.table(columns, metadata={header.KEY: json.dumps(described)})
    group_rows = min(data.n_steps * _GROUP_BYTES // table.nbytes + 1, _GROUP_ROWS)
    # Row groups hold whole episodes, so that each can be read alone.
    firsts = np.unique(np.r_[data.episodes[::group_rows], len(data)]).tolist()
    groups = [_group(table, data, stamp, range(*ends)) for ends in pairwise(firsts)]
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, groups[0].schema, **_packing(data.observation_space)) as writer:
        for group in groups:
            writer.write_table(group, row_group_size=len(group))
    return sink.getvalue()


def read_header(part: Path) -> dict[str, Any]:
    """A file's interpreted header, and the size of each of its row groups."""
    return _interpret(part, pq.read_metadata(part))


def read_ids(part: Path) -> Array:
    """The ids that the user gave a file's episodes, as text."""
    with pq.ParquetFile(part) as file:
        return np.array(file.read(["episode_id"])[0].unique().to_pylist(), str)


def read_groups(part: Path, groups: Iterable[int] | None) -> list[Episodes]:
    with pq.ParquetFile(part) as file:
        described = _interpret(part, file.metadata)
        wanted = [name for name in file.schema_arrow.names if name != "episode"]
        groups = range(file.num_row_groups) if groups is None else groups
        return [
            _to_log(file.read_row_group(i, wanted, use_threads=False), described) for i in groups
        ]


def _interpret(part: Path, footer: Any) -> dict[str, Any]:
    stored = json.loads((footer.metadata or {})[header.KEY.encode()])
    if stored["format"] > FORMAT:
        raise NewerFormatError(
            f"{part} has log format {stored['format']}, and this version of gym-ope reads up to "
            f"{FORMAT}. Upgrade gym-ope to read it."
        )
    groups = [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]
    return {**header.interpret(stored), "groups": groups}


def _to_log(table: Any, described: Mapping[str, Any]) -> Episodes:
    starts = np.flatnonzero(table["step"].to_numpy() == 0)
    ids = table["episode_id"].take(starts).cast(pa.string())
    ids = (
        np.array(ids.to_pylist(), str) if described["text_ids"] else ids.cast(pa.int64()).to_numpy()
    )
    space_of = dict.fromkeys(("observations", "next_observations"), described["observation_space"])
    space_of["actions"] = described["action_space"]
    columns = {
        field: _batch(_whole(table[name]), space_of.get(field))
        for field, name in _names(described).items()
        if table[name].null_count == 0
    }
    if "clusters" in columns:
        columns["clusters"] = columns["clusters"].ravel().astype(described["cluster_type"])
    infos = {
        key: _from_arrow(_whole(table[f"info_{key}"])).reshape(len(table), *shape)
        for key, shape in described["infos"].items()
    }
    episode = np.repeat(ids, np.diff(starts, append=len(table)))
    return header.build(described, episode=episode, infos=infos, **columns)


def _whole(column: Any) -> Any:
    """`combine_chunks` would copy even a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _packing(space: Space) -> dict[str, Any]:
    """Where states do not recur, a dictionary of values triples the time and saves no space.

    Nor do real numbers compress, so they get a codec that gives up quickly.
    """
    is_real = all(np.dtype(leaf.dtype).kind == "f" for leaf in leaf_spaces(space))
    return {
        "use_dictionary": is_finite_space(space) or ["episode", "episode_id"],
        "compression": "snappy" if is_real else "zstd",
        "write_statistics": ["episode"],
    }


def _describe(data: Episodes) -> Mapping[str, Any]:
    kind = None if data.clusters is None else "str" if data.clusters.dtype.kind == "U" else "int64"
    return {
        **({"format": FORMAT, "cluster_type": kind} if _needs_format_2(data) else {"format": 1}),
        **header.describe(data),
        "text_ids": data.episode_ids.dtype.kind == "U",
        "infos": {key: column.shape[1:] for key, column in data.infos.items()},
    }


def _needs_format_2(data: Episodes) -> bool:
    """Whether a reader of format 1 would lose something, or take a repeat for a real step."""
    cut = np.flatnonzero(data.truncated & (not data.final_observations_known))
    repeats = np.ones(len(cut), bool)
    now, after = (leaves(take(part, cut)) for part in (data.observations, data.next_observations))
    for before, later in zip(now, after, strict=True):
        repeats &= (before == later).all(axis=tuple(range(1, before.ndim)))
    has_fields = any(getattr(data, field) is not None for field in _FORMAT_2_NAMES)
    return bool(has_fields or (data.layout and data.layout.counters) or repeats.any())


def _names(described: Mapping[str, Any]) -> dict[str, str]:
    return _NAMES if described["format"] == 1 else _NAMES | _FORMAT_2_NAMES


def _group(table: Any, data: Episodes, stamp: str, episodes: range) -> Any:
    """The rows of some episodes, with the two columns that name them."""
    start, stop = data.offsets[episodes.start], data.offsets[episodes.stop]
    codes = (data.episodes[start:stop] - episodes.start).astype(np.int32)
    digits = len(str(len(data)))
    names = {
        "episode_id": pa.array(data.episode_ids[episodes].tolist()).cast(pa.string()),
        "episode": [f"{stamp}-{number:0{digits}d}" for number in episodes],
    }
    group = table.slice(start, stop - start)
    for name, values in names.items():
        group = group.add_column(0, name, pa.DictionaryArray.from_arrays(codes, values))
    return group


def _field_to_arrow(data: Episodes, field: str) -> Any:
    batch = getattr(data, field)
    if batch is None:
        return pa.nulls(data.n_steps, _ABSENT_TYPES[field])
    return _to_arrow(batch.astype(str) if field == "clusters" else batch)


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
        width = column.type.byte_width
        flat = np.frombuffer(column.buffers()[1], "u1", len(column) * width, column.offset * width)
    else:
        values = column.flatten() if pa.types.is_large_list(column.type) else column
        flat = values.to_numpy(zero_copy_only=False)
    return flat.reshape(len(column), len(flat) // len(column))
