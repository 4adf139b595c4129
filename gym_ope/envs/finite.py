"""Simulators that are defined by their tables, so that sampling and exact values agree."""

from functools import lru_cache
from typing import Any

import gymnasium as gym
import numpy as np

from gym_ope.envs.base import Array, Outcome, Simulator
from gym_ope.envs.tabular import Tables


class FiniteSimulator(Simulator):
    """Draws each step from `tables` in constant time, by the alias method."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.space = gym.spaces.Discrete(int(tables.observations.max()) + 1)
        _, self.n_actions, self._n_outcomes = tables.probabilities.shape
        possible = tables.rewards[tables.probabilities > 0]
        self.reward_range = (float(possible.min()), float(possible.max()))
        self._thresholds, self._outcomes = _alias_tables(tables)
        self._next_states = tables.next_states.ravel()
        self._rewards = tables.rewards.ravel()
        self._terminated = tables.terminated.ravel()
        self._starts = np.flatnonzero(tables.start)
        self._start_edges = tables.start[self._starts].cumsum()[:-1]

    def sample_start(self, rng: np.random.Generator, size: int | None) -> Array:
        return self._starts[self._start_edges.searchsorted(rng.random(size), side="right")]

    def advance(self, states: Array, actions: Any, rng: np.random.Generator) -> Outcome:
        draws: Any = rng.random(getattr(actions, "shape", None)) * self._n_outcomes
        slots = (states * self.n_actions + actions) * self._n_outcomes + np.int64(draws)
        outcomes = self._outcomes[2 * slots + (self._thresholds[slots] <= draws)]
        return self._next_states[outcomes], self._rewards[outcomes], self._terminated[outcomes]

    def observe(self, states: Array) -> Array:
        observations: Array = self.tables.observations[states]
        return observations

    def _always(self, action: Any) -> Array:
        """The table of the policy that takes `action`, or `action[observation]`."""
        n_observations = self.tables.observations.max() + 1
        return np.eye(self.n_actions).take(np.broadcast_to(action, n_observations), axis=0)

    def _uniform(self) -> Array:
        return np.full_like(self._always(0), 1 / self.n_actions)


@lru_cache(maxsize=4)
def _alias_tables(tables: Tables) -> tuple[Array, Array]:
    """Split each row into K equally likely slots that hold two outcomes each.

    A uniform draw x in [0, K) falls in slot floor(x). It picks the slot's own outcome when it is
    below the slot's threshold, and the slot's alias otherwise.
    """
    width = tables.probabilities.shape[2]
    mass = tables.probabilities.reshape(-1, width) * width
    rows = np.arange(len(mass))
    unfilled = mass.copy()
    thresholds, aliases = np.empty(mass.shape), np.empty(mass.shape, np.int64)
    for _ in range(width):
        small, large = unfilled.argmin(axis=1), mass.argmax(axis=1)
        share = mass[rows, small]
        thresholds[rows, small], aliases[rows, small] = small + share, large
        mass[rows, large] -= 1 - share
        unfilled[rows, large] = mass[rows, large]
        mass[rows, small], unfilled[rows, small] = -np.inf, np.inf
    own = np.arange(mass.size).reshape(mass.shape)
    return thresholds.ravel(), np.stack([own, own[:, :1] + aliases], axis=2).ravel()
