"""Checks on keyword arguments and actions. Each returns the value that it accepted."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high):
        raise ValueError(f"{name} must be a finite number in [{low:g}, {high:g}], not {value!r}.")
    return float(value)


def count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name}={value!r} is not a count. Give a whole number, 1 or more.")
    return int(value)


def choice[T](name: str, value: T, allowed: Collection[Any]) -> T:
    if value not in list(allowed):
        raise ValueError(f"{name} must be one of {list(allowed)}, not {value!r}.")
    return value


def actions(values: Any, shape: tuple[int, ...], n_actions: int) -> NDArray[np.int64]:
    array = np.asarray(values)
    if array.shape != shape or array.dtype.kind not in "iub":
        raise ValueError(
            f"Actions must be integers of shape {shape}, not {array.dtype} of shape {array.shape}."
        )
    if array.size and not 0 <= array.min() <= array.max() < n_actions:
        wrong = array[(array < 0) | (array >= n_actions)][0]
        raise ValueError(f"Action {wrong} does not exist: use 0 to {n_actions - 1}.")
    return array.astype(np.int64, copy=False)
