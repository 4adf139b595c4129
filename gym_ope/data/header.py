"""What a log says about itself besides its columns, as plain JSON values."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Space, leaves
from gym_ope.data.episodes import OPTIONAL, REQUIRED, STEP_FIELDS, Episodes, identity
from gym_ope.data.layout import Layout

KEY = "gym_ope"


def describe(data: Episodes) -> dict[str, Any]:
    return {
        **identity(data),
        "observation_space": space_to_json(data.observation_space),
        "action_space": space_to_json(data.action_space),
        "layout": data.layout and data.layout.to_json(),
        "reward_range": data.reward_range and _compact(np.array(data.reward_range)),
        "longest_episode": int(data.lengths.max()) if data.horizon_declared else data.horizon,
        "final_observations_known": data.final_observations_known,
    }


def interpret(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `describe`. Other entries are kept as they are."""
    bounds = stored["reward_range"]
    return {
        **stored,
        "observation_space": space_from_json(stored["observation_space"]),
        "action_space": space_from_json(stored["action_space"]),
        "layout": stored["layout"] and Layout.from_json(stored["layout"]),
        "reward_range": None if bounds is None else tuple(_expand(bounds, (2,), "f8").tolist()),
    }


def build(header: Mapping[str, Any], **columns: Any) -> Episodes:
    """Check `columns` against an interpreted header."""
    checked = ("observation_space", "action_space", "horizon", "env_id", "reward_range")
    data = Episodes.from_arrays(**columns, **{key: header[key] for key in checked})
    return replace(
        data,
        horizon=horizon_of(data, header),
        layout=header["layout"],
        final_observations_known=header["final_observations_known"],
    )


def revalidate(data: Episodes) -> None:
    """Check `data` as reading will, since `dataclasses.replace` checks nothing."""
    columns = {name: getattr(data, name) for name in STEP_FIELDS}
    build(interpret(describe(data)), episode=data.episodes, **columns)


def horizon_of(data: Episodes, header: Mapping[str, Any]) -> int:
    """A slice keeps the horizon of its whole log, or cut episodes would look whole."""
    return data.horizon if data.horizon_declared else max(data.horizon, header["longest_episode"])


def fingerprint(data: Episodes) -> str:
    """A SHA-256 prefix of all that an evaluator reads. Saving and loading leave it the same."""
    described = [
        space_to_json(data.observation_space),
        space_to_json(data.action_space),
        int(data.horizon),
        data.reward_range and [float(end) for end in data.reward_range],
        data.final_observations_known,
    ]
    if data.layout and data.layout.counters:
        described.append(data.layout.counters)
    digest = hashlib.sha256(json.dumps(described).encode())
    for name in ("offsets", *REQUIRED, *OPTIONAL):
        for leaf in leaves(getattr(data, name)):
            if leaf.dtype.kind == "U":  # a slice keeps the width of its log's longest text
                leaf = np.array(leaf.tolist())
            digest.update(f"{name} {leaf.dtype.str} {leaf.shape}".encode())
            digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()[:16]


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[k, space_to_json(part)] for k, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [space_to_json(part) for part in space]}
    common = {"shape": list(space.shape or ()), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": _compact(space.low), "high": _compact(space.high), **common}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **common}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"n": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **sizes, **common}
    assert isinstance(space, spaces.MultiBinary)
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist(), **common}


def space_from_json(stored: Mapping[str, Any]) -> Space:
    dtype = stored.get("dtype", "int64")
    match stored["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(part)) for key, part in stored["parts"]])
        case "Tuple":
            return spaces.Tuple([space_from_json(part) for part in stored["parts"]])
        case "Box":
            low, high = (_expand(stored[end], stored["shape"], dtype) for end in ("low", "high"))
            return spaces.Box(low, high, dtype=dtype)
        case "Discrete":
            narrow = {} if dtype == "int64" else {"dtype": dtype}
            return spaces.Discrete(stored["n"], start=stored["start"], **narrow)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(stored["n"], start=stored["start"], dtype=dtype)
        case "MultiBinary":
            return spaces.MultiBinary(stored["n"])
    raise ValueError(f"unknown space type {stored['type']!r}")


def _compact(bounds: Array) -> list[Any]:
    """A flat list, of one value where all are equal. JSON has no infinity, so that is text."""
    flat = bounds.ravel()
    values = (flat[:1] if (flat == flat[:1]).all() else flat).tolist()
    return [str(value) if abs(value) == np.inf else value for value in values]


def _expand(values: list[Any], shape: Any, dtype: str) -> Array:
    numbers = [float(value) if isinstance(value, str) else value for value in values]
    flat = np.array(numbers, dtype=dtype)
    return np.full(shape, flat[0]) if len(flat) == 1 else flat.reshape(shape)
