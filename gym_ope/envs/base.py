"""A simulator's dynamics, and the single and vector envs that run any of them.

An env is a simulator mixed with one of the two: `class GridEnv(SingleEnv, Grid)` and
`class GridVectorEnv(NativeVectorEnv, Grid)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from gym_ope.envs import checks

type Array = NDArray[Any]
type StepResult = tuple[Array, Array, Array]
type Info = dict[str, Any]
type Policies = dict[str, Array | Callable[..., Array]]

_METADATA: Info = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}


class Simulator(ABC):
    """Dynamics that keep no episode of their own.

    The same code serves a batch, rows first, and one state with no batch axis, which spares a
    single env the cost of one-row arrays. Every method returns fresh arrays.
    """

    space: gym.Space[Any]
    n_actions: int

    @abstractmethod
    def sample_start(self, rng: np.random.Generator, size: int | None) -> Array:
        """`size` start states, or one with no batch axis for None."""

    @abstractmethod
    def advance(self, states: Array, actions: Any, rng: np.random.Generator) -> StepResult:
        """The next states, the rewards, and whether each episode terminated."""

    @abstractmethod
    def observe(self, states: Array) -> Array:
        """What an agent sees of each state, as elements of `space`."""

    def describe(self, state: Array) -> str:
        """One state as text."""
        return str(state)

    def draw(self, state: Array) -> Array:
        """One state as a (height, width, 3) uint8 image."""
        raise gym.error.UnsupportedMode("This env has no picture. Use render_mode='ansi'.")

    def reference_policies(self) -> Policies:
        """Named policies: probability tables, or callables from batches to probabilities."""
        return {}


class _Stateful(Simulator):
    state: Any = None
    render_mode: str | None

    def __init__(self, render_mode: str | None, **options: Any) -> None:
        super().__init__(**options)
        modes = [None, *_METADATA["render_modes"]]
        self.render_mode = checks.choice("render_mode", render_mode, modes)

    def _current(self) -> Any:
        if self.state is None:
            raise gym.error.ResetNeeded("The env has no episode yet: call reset() first.")
        return self.state

    def _frame(self, state: Array) -> Any:
        if self.render_mode is None:
            return None
        return self.describe(state) if self.render_mode == "ansi" else self.draw(state)


class SingleEnv(_Stateful, gym.Env[Any, Any]):
    """One episode at a time. `state` holds the simulator's state, and may be assigned."""

    metadata = _METADATA

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        super().__init__(render_mode, **options)
        self.observation_space = self.space
        self.action_space = gym.spaces.Discrete(self.n_actions)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        self.state = self.sample_start(self.np_random, None)
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        if not (isinstance(action, int | np.integer) and 0 <= action < self.n_actions):
            action = checks.actions(action, (), self.n_actions)
        self.state, reward, terminated = self.advance(self._current(), int(action), self.np_random)
        return self._observation(), float(reward), bool(terminated), False, {}

    def render(self) -> Any:
        return self._frame(self._current())

    def _observation(self) -> Any:
        observation = self.observe(self.state)
        return observation if observation.ndim else int(observation)


class NativeVectorEnv(_Stateful, VectorEnv[Any, Any, Any]):
    """Many episodes advanced as arrays on one random stream, with next-step autoreset."""

    metadata = _METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(render_mode, **options)
        self.num_envs = checks.count("num_envs", num_envs)
        if max_episode_steps not in (None, -1):
            checks.count("max_episode_steps", max_episode_steps)
        self._limit = max_episode_steps
        self.single_observation_space = self.space
        self.single_action_space = gym.spaces.Discrete(self.n_actions)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._steps = np.zeros(num_envs, np.int64)
        self._finished = np.zeros(num_envs, bool)

    @property
    def max_episode_steps(self) -> int | None:
        """The time limit. As in `gym.make`, None asks for the registered one and -1 for none."""
        if self._limit is None and self.spec is not None:
            return self.spec.max_episode_steps
        return None if self._limit == -1 else self._limit

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        """Start every episode, or only those marked in `options["reset_mask"]`."""
        super().reset(seed=seed)
        mask = (options or {}).get("reset_mask")
        if mask is None:
            self.state = self.sample_start(self.np_random, self.num_envs)
            self._steps[:], self._finished[:] = 0, False
        elif np.shape(mask) == (self.num_envs,):
            self._restart(np.flatnonzero(mask))
        else:
            raise ValueError(f"reset_mask must hold one flag for each of {self.num_envs} envs.")
        return self.observe(self.state), {}

    def step(self, actions: Any) -> tuple[Array, Array, Array, Array, Info]:
        actions = checks.actions(actions, (self.num_envs,), self.n_actions)
        self.state, rewards, terminated = self.advance(self._current(), actions, self.np_random)
        self._steps += 1
        (restarting,) = self._finished.nonzero()
        if len(restarting):
            self._restart(restarting)
            rewards[restarting], terminated[restarting] = 0.0, False
        truncated = self._steps >= (self.max_episode_steps or np.inf)
        self._finished = terminated | truncated
        return self.observe(self.state), rewards, terminated, truncated, {}

    def render(self) -> tuple[Any, ...]:
        return tuple(self._frame(state) for state in self._current())

    def _restart(self, rows: Array) -> None:
        self._current()[rows] = self.sample_start(self.np_random, len(rows))
        self._steps[rows], self._finished[rows] = 0, False
