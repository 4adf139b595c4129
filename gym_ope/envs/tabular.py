"""The exact model of a finite env, and how to get it from ours and from Gymnasium's."""

from dataclasses import dataclass, fields
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from gym_ope.envs.base import Array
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
