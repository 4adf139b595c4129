"""The exact tables of a finite env: reading ours and Gymnasium's, and simulating from them."""

from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from gym_ope.envs.base import Array, Simulator, StepResult
from gym_ope.envs.stock import PASSIVE, WATCHING, stock_core


@dataclass(frozen=True, eq=False)
class Tables:
    """Every outcome of a finite env, as read-only arrays.

    Action `a` in state `s` has K outcomes. Outcome `k` occurs with `probabilities[s, a, k]`, pays
    `rewards[s, a, k]`, leads to `next_states[s, a, k]` and ends the episode if
    `terminated[s, a, k]`. Unused outcomes have probability 0. Episodes begin in `s` with
    probability `start[s]`, and an agent in `s` sees `observations[s]`. No time limit is included.
    """

    probabilities: Array
    next_states: Array
    rewards: Array
    terminated: Array
    start: Array
    observations: Array

    def __post_init__(self) -> None:
        for field in fields(self):
            getattr(self, field.name).setflags(write=False)

    def action_values(self, next_values: Array) -> Array:
        """Q(s, a) = E[r + next_values[s']], with nothing added after termination."""
        future = np.where(self.terminated, 0.0, next_values[self.next_states])
        return np.asarray((self.probabilities * (self.rewards + future)).sum(axis=2))


def tables_of(env: gym.Env[Any, Any] | VectorEnv[Any, Any, Any]) -> Tables | None:
    """The env's exact tables, or None where it has none or they might not describe it.

    Our finite envs and Gymnasium's toy-text envs have them. A subclass, a replaced method or a
    wrapper that could change the dynamics rules them out.

    >>> tables_of(gym.make("FrozenLake-v1")).probabilities.shape
    (16, 4, 3)
    >>> tables_of(gym.make("CartPole-v1")) is None
    True
    """
    if (core := stock_core(env, PASSIVE | WATCHING)) is None:
        return None
    tables: Tables | None = getattr(core, "tables", None) or _toy_text_tables(core)
    if tables is None or not all(map(_are_probabilities, (tables.probabilities, tables.start))):
        return None
    return tables


def _are_probabilities(rows: Array) -> bool:
    return bool(rows.min() >= 0 and np.abs(rows.sum(axis=-1) - 1).max() < 1e-9)


def _toy_text_tables(env: Any) -> Tables | None:
    # Taxi's step() changes a fickle passenger's destination behind the back of P.
    if not hasattr(env, "P") or getattr(env, "fickle_passenger", False):
        return None
    n_states, n_actions = int(env.observation_space.n), int(env.action_space.n)
    rows = [env.P[state][action] for state in range(n_states) for action in range(n_actions)]
    outcomes = np.zeros((len(rows), max(map(len, rows)), 4))
    for padded, row in zip(outcomes, rows, strict=True):
        padded[: len(row)] = row
    probabilities, next_states, rewards, terminated = np.moveaxis(
        outcomes.reshape(n_states, n_actions, -1, 4), 3, 0
    )
    return Tables(
        probabilities.copy(),
        next_states.astype(np.int64),
        rewards.copy(),
        terminated.astype(bool),
        start=np.array(env.initial_state_distrib, dtype=np.float64),
        observations=np.arange(n_states),
    )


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

    def advance(self, states: Array, actions: Any, rng: np.random.Generator) -> StepResult:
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
