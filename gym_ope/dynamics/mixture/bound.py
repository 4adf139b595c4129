"""The return-error bound of Gottesman et al. (2019), and each step's weight in it.

    d(0) = 0,   d(t + 1) = L_t d(t) + e_t(t),   bound = sum_t gamma^t (L_r d(t) + e_r(t))

Errors come in pairs, along a last axis: that of the transition, e_t, and that of the reward, e_r.
"""

from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array

_FARTHEST = 1e150
_TINY = 1e-300


class Lipschitz(NamedTuple):
    """How far the next state, and the reward, can move when the state moves by 1."""

    transition: float
    reward: float


def return_bounds(
    errors: Array, offsets: Array, constants: Lipschitz, gamma: float, reward_span: float
) -> Array:
    """The bound of each episode, whose (steps, 2) errors are rows `offsets[i]:offsets[i + 1]`.

    No step counts for more than `reward_span`, the most by which two rewards can differ.

    >>> errors = np.array([[1.0, 0.0], [0.0, 0.0], [0.0, 0.5]])
    >>> return_bounds(errors, np.array([0, 3]), Lipschitz(2.0, 1.0), 1.0, 10.0)
    array([3.5])
    """
    lengths = np.diff(offsets)
    drift, bounds = np.zeros((2, len(lengths)))
    for step in range(lengths.max()):
        running = np.flatnonzero(lengths > step)
        transition, reward = errors[offsets[running] + step].T
        gap = constants.reward * drift[running] + reward
        bounds[running] += gamma**step * np.minimum(gap, reward_span)
        drift[running] = np.minimum(constants.transition * drift[running] + transition, _FARTHEST)
    return np.asarray(bounds)


class StepWeights:
    """The bound is linear in the errors. These are its coefficients, kept in log space."""

    def __init__(self, constants: Lipschitz, gamma: float, horizon: int) -> None:
        growth, slope, self._log_gamma = np.log(np.maximum([*constants, gamma], _TINY))
        later = slope + self._log_gamma + np.arange(horizon - 1) * (growth + self._log_gamma)
        self._log_reach = np.r_[np.logaddexp.accumulate(later)[::-1], -np.inf]

    def window(self, step: int, depth: int) -> Array:
        """(steps, 2) weights of the errors from `step` on, relative to the largest.

        A transition error is weighed by its effect up to the horizon, however short the window.

        >>> StepWeights(Lipschitz(1.0, 1.0), 1.0, 5).window(0, 2).round(2)
        array([[1.  , 0.25],
               [0.75, 0.25]])
        """
        reach = self._log_reach[step : step + depth]
        logs = np.column_stack([reach, np.zeros(len(reach))])
        logs += self._log_gamma * np.arange(len(reach))[:, None]
        return np.asarray(np.exp(logs - logs.max()))
