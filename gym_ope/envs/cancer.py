"""Low-grade glioma under chemotherapy. A research benchmark, not a clinical tool."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from gym_ope.compiled import compiled
from gym_ope.envs import checks, drawing
from gym_ope.envs.base import Array, NativeVectorEnv, Policies, SingleEnv
from gym_ope.envs.continuous import ContinuousSimulator, run_kernel
from gym_ope.envs.ode import Slopes, inlined, integrate

# Rates are per month, and sizes in mm of mean tumour diameter.
_DRUG_DECAY = 0.24
_GROWTH = 0.121
_QUIESCENCE = 0.0295
_REPAIR = 0.0031
_ELIMINATION = 0.00867
_EFFICACY = 0.729
_CAPACITY = 100.0
_START = np.array([0.0, 7.13, 41.2, 0.0])
_IS_TISSUE = np.array([0.0, 1.0, 1.0, 1.0])

# Without noise the drug stays below 1 / decay and the tumour below its capacity.
_CEILING = np.array([1 / _DRUG_DECAY, _CAPACITY, _CAPACITY, _CAPACITY])
_NOISY_CEILING = 10 * _CEILING
_FASTEST_GROWTH = _GROWTH * (1 + _QUIESCENCE) * _CAPACITY / 4


@inlined
def _rates(state: Array, _: None) -> Slopes:
    drug, proliferative, quiescent, damaged = state[0], state[1], state[2], state[3]
    kill = _EFFICACY * _DRUG_DECAY * drug
    growth = _GROWTH * (1 - (proliferative + quiescent + damaged) / _CAPACITY)
    return (
        -_DRUG_DECAY * drug,
        (growth - _QUIESCENCE - kill) * proliferative + _REPAIR * damaged,
        _QUIESCENCE * proliferative - kill * quiescent,
        kill * quiescent - (_REPAIR + _ELIMINATION) * damaged,
    )


@partial(compiled, error_model="numpy")
def _continuous_month(states: Array, doses: Array) -> Array:
    after = states.copy()
    for row in range(len(after)):
        after[row, 0] += doses[row]
        integrate(_rates, after[row], None, 1.0)
    return after


@compiled
def _discrete_month(states: Array, doses: Array) -> Array:
    """One unit step for each variable in turn, which sees the new values of those before it."""
    after = states.copy()
    for row in range(len(after)):
        after[row, 0] += doses[row]
        for i in range(len(_START)):
            after[row, i] += _rates(after[row], None)[i]
    return after


_MONTHS = {"discrete": _discrete_month, "ode": _continuous_month}


class Cancer(ContinuousSimulator):
    """Each month, give a dose (action 1) or not (action 0).

        reward = diameter before - diameter after - dose_penalty * drug level after

    where the diameter is the sum of the three tissues. `dynamics` is "discrete", the monthly map
    of the off-policy literature, or "ode", the continuous model. `noise` then scales each variable
    by its own 1 + noise * N(0, 1), within the observation space; the reward ignores that.
    `start_variation` scales each start value by its own 1 + U(-p, p).

    >>> env = CancerEnv()
    >>> _ = env.reset(seed=0)
    >>> round(sum(env.step(1)[1] for month in range(30)), 4)
    27.263
    """

    variables = ("drug", "proliferative", "quiescent", "damaged_quiescent")
    n_actions = 2

    def __init__(
        self,
        *,
        dynamics: str = "discrete",
        noise: float = 0.0,
        dose_penalty: float = 0.0,
        start_variation: float = 0.0,
    ) -> None:
        self._month = _MONTHS[checks.choice("dynamics", dynamics, _MONTHS)]
        self._noise = checks.number("noise", noise, 0, 1)
        self._dose_penalty = checks.number("dose_penalty", dose_penalty, 0)
        self._variation = checks.number("start_variation", start_variation, 0, 1)
        self.space = gym.spaces.Box(0.0, _NOISY_CEILING if noise else _CEILING, dtype=np.float64)
        if not noise:
            self.reward_range = (-_FASTEST_GROWTH - self._dose_penalty / _DRUG_DECAY, _CAPACITY)

    def sample_start(self, rng: np.random.Generator, size: int | None) -> Array:
        return self._scaled(_START, rng, size, self._variation)

    def reference_policies(self) -> Policies:
        """Dosing schedules: `never`, `always`, `first_10`, `first_16` and `every_third`."""
        return {
            "never": self._schedule([0]),
            "always": self._schedule([1]),
            "first_10": self._schedule([1] * 10 + [0]),
            "first_16": self._schedule([1] * 16 + [0]),
            "every_third": self._schedule([1, 0, 0], repeat=True),
        }

    def draw(self, state: Array) -> Array:
        return drawing.bars(state / _CEILING)

    def _move(self, states: Array, actions: Any) -> tuple[Array, Array]:
        after = run_kernel(self._month, states, actions)
        shrinkage = (states - after) @ _IS_TISSUE
        return after, shrinkage - self._dose_penalty * after.T[0]

    def _disturb(self, states: Array, rng: np.random.Generator) -> Array:
        if not self._noise:
            return states
        noisy: Array = states * (1 + self._noise * rng.standard_normal(states.shape))
        return noisy.clip(0.0, _NOISY_CEILING)


class CancerEnv(SingleEnv, Cancer):
    """`Cancer-v0`. See `Cancer` for the rules and options."""


class CancerVectorEnv(NativeVectorEnv, Cancer):
    """The vector form of `CancerEnv`."""
