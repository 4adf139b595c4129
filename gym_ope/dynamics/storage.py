"""Fitted objects as arrays and plain values, and a folder that keeps those.

Nothing is pickled. Reading fills in the fields of this package's own classes, and calls nothing
that a file names.
"""

import json
import tempfile
import warnings
import zipfile
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from gym_ope.data.header import space_from_json, space_to_json

_HOMES = ("gym_ope.dynamics.", "gym_ope.learners.", "gym_ope.nuisance.", "gym_ope.inference.")
_TREE = "tree"


class NotPlainError(TypeError):
    """The object holds code, such as a user's function or a scikit-learn estimator."""


def flatten(root: Any) -> dict[str, Any]:
    """Arrays by name, and under "tree" the nested plain values that refer to them.

    What an object can work out again, its cached properties, is left out.
    """
    names, arrays = dict[int, str](), dict[str, Any]()

    def plain(value: Any) -> Any:
        kind = type(value)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            arrays[name := names.setdefault(id(value), str(len(names)))] = value
            return ["array" if isinstance(value, np.ndarray) else "scalar", name]
        if value is None or kind in (bool, int, float, str):
            return ["value", value]
        if kind in (list, tuple):
            return [kind.__name__, *map(plain, value)]
        if kind is dict:
            return ["dict", *map(plain, value.items())]
        if isinstance(value, np.dtype):
            return ["dtype", value.str]
        if isinstance(value, gym.Space):
            return ["space", space_to_json(value)]
        if not kind.__module__.startswith(_HOMES):
            raise NotPlainError(
                f"The model holds a {kind.__name__}, which is code and not data. Keep it in memory."
            )
        fields = tuple(value) if isinstance(value, tuple) else _lasting(value)
        return ["object", kind.__module__, kind.__name__, plain(fields)]

    return {_TREE: plain(root), **arrays}


def unflatten(flat: dict[str, Any]) -> Any:
    """The inverse of `flatten`."""

    def built(node: Any) -> Any:
        match node:
            case ["value", value]:
                return value
            case ["array" | "scalar" as kind, name]:
                return flat[name] if kind == "array" else flat[name][()]
            case ["list" | "tuple" | "dict" as kind, *parts]:
                return {"list": list, "tuple": tuple, "dict": dict}[kind](map(built, parts))
            case ["dtype", name]:
                return np.dtype(name)
            case ["space", stored]:
                return space_from_json(stored)
            case ["object", str(home), name, fields] if home.startswith(_HOMES):
                if (kind := getattr(import_module(home), name)).__module__ == home:
                    return _filled(kind, built(fields))
        raise ValueError(f"{node!r:.100} is no part of a model.")

    return built(flat[_TREE])


def _lasting(value: Any) -> Any:
    fields = (value.__getstate__() or {}).items()
    return {k: x for k, x in fields if not isinstance(getattr(type(value), k, 0), cached_property)}


def _filled(kind: Any, fields: Any) -> Any:
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields)
    value = object.__new__(kind)
    getattr(value, "__setstate__", vars(value).update)(fields)
    return value


def read_entry(folder: Path, key: str) -> Any:
    """What was written under this key. None if nothing was, or if it is not whole."""
    try:
        with zipfile.ZipFile(path := folder / f"{key}.npz") as archive:
            if archive.testzip() is not None:
                return None
        with np.load(path, allow_pickle=False) as stored:
            flat = dict(stored)
        own_key, tree = json.loads(flat[_TREE].tobytes())
        return unflatten({**flat, _TREE: tree}) if own_key == key else None
    except Exception:  # A damaged file may fail in any way, and each means a refit.
        return None


def write_entry(folder: Path, key: str, root: Any) -> None:
    """The file takes its name once it is whole, and only its owner may read it."""
    try:
        flat = flatten(root)
        flat[_TREE] = np.frombuffer(json.dumps([key, flat[_TREE]]).encode(), np.uint8)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            np.savez(draft := Path(scratch, "entry.npz"), **flat)
            draft.chmod(0o600)
            draft.replace(folder / f"{key}.npz")
    except NotPlainError:
        return
    except OSError as error:
        warnings.warn(f"The fit was not kept in {folder}: {error}", stacklevel=2)
