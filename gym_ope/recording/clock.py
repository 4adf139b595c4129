"""The time limit in the agent's steps, where a wrapper may take several of the env's for each."""

import math
from typing import Any

import gymnasium as gym

from gym_ope.extras import private
from gym_ope.recording.facts import (
    caller,
    local_envs,
    may_skip_frames,
    remote_attribute,
    time_limits,
)

# Enough to see the least of a skip that varies.
_READINGS = 64


class Clock:
    """Watches how far each `TimeLimit` of the first env advances in one of the agent's steps.

    The horizon is the limit over the least advance, so no episode outlasts it.
    """

    def __init__(self, env: Any, horizon: int) -> None:
        self._env, self._stated, self._n_readings = env, horizon, 0
        self._elapsed: list[int] = []
        self._least: dict[int, int] = {}
        self._limits: list[int] = []

    @property
    def horizon(self) -> int:
        shorter = [
            math.ceil(self._limits[place] / pace) for place, pace in self._least.items() if pace > 1
        ]
        return min([self._stated, *shorter])

    def tick(self, step: int) -> bool:
        """Call after each step, from 1, that does not end its episode. True once it is sure."""
        self._limits, elapsed = self._read("_max_episode_steps"), self._read("_elapsed_steps")
        for place, now in enumerate(elapsed):
            if (pace := now - (self._elapsed[place] if step > 1 else 0)) > 0:
                self._least[place] = min(pace, self._least.get(place, pace))
        self._elapsed, self._n_readings = elapsed, self._n_readings + 1
        return self._n_readings >= _READINGS or set(self._least.values()) <= {1}

    def _read(self, name: str) -> list[int]:
        first = (
            self._env if isinstance(self._env, gym.Env) else next(iter(local_envs(self._env)), None)
        )
        if first is not None:
            limits = [
                each for each in time_limits(first) if isinstance(each, gym.wrappers.TimeLimit)
            ]
            return [private(each, name) for each in limits]
        value = remote_attribute(call, name)[0] if (call := caller(self._env)) else None
        return [] if value is None else [value]


def clock_for(env: Any, horizon: int | None) -> Clock | None:
    return Clock(env, horizon) if horizon is not None and may_skip_frames(env) else None
