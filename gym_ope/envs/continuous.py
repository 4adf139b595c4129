"""What the simulators with real-valued states share."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gym_ope.envs import checks
from gym_ope.envs.base import Array, Simulator, StepResult


class ContinuousSimulator(Simulator):
    """States are float64 vectors with one entry for each of `variables`."""

    variables: tuple[str, ...]

    @abstractmethod
    def _move(self, states: Array, actions: Any) -> tuple[Array, Array]:
        """The next states and the rewards, before any noise."""

    def _disturb(self, states: Array, rng: np.random.Generator) -> Array:
        return states

    def _state_behind(self, observations: Array) -> Array:
        return observations

    def advance(self, states: Array, actions: Any, rng: np.random.Generator) -> StepResult:
        states, rewards = self._move(np.asarray(states, np.float64), actions)
        return self._disturb(states, rng), rewards, np.zeros(rewards.shape, bool)

    def observe(self, states: Array) -> Array:
        return states.copy()

    def transition(self, observations: Any, actions: Any) -> StepResult:
        """The true model without its noise: next observations, rewards and terminated flags.

        Takes (N, D) observations and (N,) actions, and leaves the env's episode alone.
        """
        return self._predict(self._move, observations, actions)

    def describe(self, state: Array) -> str:
        pairs = zip(self.variables, state, strict=True)
        return "\n".join(f"{name:<22}{value:>12.6g}" for name, value in pairs)

    def _predict(
        self, move: Callable[[Array, Array], tuple[Array, Array]], observations: Any, actions: Any
    ) -> StepResult:
        observations = np.asarray(observations, np.float64)
        width = len(self.variables)
        if observations.ndim != 2 or observations.shape[1] != width:
            raise ValueError(
                f"Observations must have shape (N, {width}), not {observations.shape}."
            )
        if not np.isfinite(observations).all():
            raise ValueError("Observations must be finite, but some are NaN or infinite.")
        actions = checks.actions(actions, (len(observations),), self.n_actions)
        states, rewards = move(self._state_behind(observations), actions)
        return self.observe(states), rewards, np.zeros(len(states), bool)

    def _spread(self, rng: np.random.Generator, size: int | None, variation: float) -> Array:
        """Independent U(-variation, variation) draws, one for each variable of each state."""
        width = len(self.variables)
        return rng.uniform(-variation, variation, width if size is None else (size, width))

    def _scaled(
        self, state: Array, rng: np.random.Generator, size: int | None, variation: float
    ) -> Array:
        """Copies of `state` with each variable scaled by its own 1 + U(-variation, variation)."""
        return np.asarray(state * (1 + self._spread(rng, size, variation)))

    def _schedule(self, actions: list[int], *, repeat: bool = False) -> Callable[..., Array]:
        """The policy that takes `actions` in turn, then repeats them or keeps to the last."""
        return partial(_follow, np.eye(self.n_actions)[actions], repeat)


def run_kernel(kernel: Callable[..., Array], states: Array, actions: Any, *args: Any) -> Array:
    """Call compiled code that takes (N, D) states and (N,) actions, on a batch or one state."""
    rows = np.ascontiguousarray(states).reshape(-1, states.shape[-1])
    return kernel(rows, np.array(actions, ndmin=1), *args).reshape(states.shape)


def _follow(plan: Array, repeat: bool, observations: Array, step: Array) -> Array:
    steps = np.broadcast_to(step, np.shape(observations)[:-1])
    return plan.take(steps, axis=0, mode="wrap" if repeat else "clip")
