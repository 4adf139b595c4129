"""Adaptive Dormand-Prince 5(4) integration, compiled into each model that uses it."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from gym_ope.envs.base import Array

type Slopes = tuple[float, ...]

MAX_SUBSTEPS = 1_000_000
_TOLERANCE = 1e-6
_NEGLIGIBLE = 1e-300

# The weights of the earlier slopes at each stage, in the solution, and in its error.
_A2 = (1 / 5,)
_A3 = (3 / 40, 9 / 40)
_A4 = (44 / 45, -56 / 15, 32 / 9)
_A5 = (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)
_A6 = (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)
_SOLUTION = (35 / 384, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)
_ERROR = (71 / 57600, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

inlined = numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"})


@inlined
def _blend(start: float, h: float, weights: Slopes, slopes: tuple[Slopes, ...], i: int) -> float:
    for stage in range(len(weights)):
        start += h * weights[stage] * slopes[stage][i]
    return start


@inlined
def _step(state: Array, h: float, weights: Slopes, slopes: tuple[Slopes, ...], out: Array) -> Array:
    for i in range(len(slopes[0])):
        out[i] = _blend(state[i], h, weights, slopes, i)
    return out


@inlined
def _error(state: Array, trial: Array, h: float, slopes: tuple[Slopes, ...]) -> float:
    """The sum of each variable's error relative to its own size, in tolerances."""
    total = _NEGLIGIBLE
    for i in range(len(slopes[0])):
        size = abs(state[i]) + abs(trial[i]) + _NEGLIGIBLE
        total += abs(_blend(0.0, h, _ERROR, slopes, i)) / size
    return total / _TOLERANCE


@numba.njit(inline="always")
def integrate(
    rates: Callable[[Array, Any], Slopes], state: Array, constants: Any, duration: float
) -> None:
    """Move `state` on by `duration` under d(state)/dt = rates(state, constants), in place."""
    trial = np.empty(len(state))
    k1 = rates(state, constants)
    left, h = duration, duration / 64
    for _ in range(MAX_SUBSTEPS):
        k2 = rates(_step(state, h, _A2, (k1,), trial), constants)
        k3 = rates(_step(state, h, _A3, (k1, k2), trial), constants)
        k4 = rates(_step(state, h, _A4, (k1, k2, k3), trial), constants)
        k5 = rates(_step(state, h, _A5, (k1, k2, k3, k4), trial), constants)
        k6 = rates(_step(state, h, _A6, (k1, k2, k3, k4, k5), trial), constants)
        k7 = rates(_step(state, h, _SOLUTION, (k1, k3, k4, k5, k6), trial), constants)
        error = _error(state, trial, h, (k1, k3, k4, k5, k6, k7))
        if error <= 1:
            for i in range(len(k1)):
                state[i] = trial[i]
            k1, left = k7, left - h
            if left == 0:
                return
        h = min(left, h * (min(4.0, 0.85 / np.sqrt(np.sqrt(error))) if error < 300 else 0.2))
    raise ValueError(
        "The model is too stiff to integrate from this state. "
        "Keep states and parameters within a few orders of magnitude of the defaults."
    )
