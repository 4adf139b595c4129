"""The exact model of a finite env, and how to get it from ours and from Gymnasium's."""

from dataclasses import dataclass, fields
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from gym_ope.envs.base import Array

# Wrappers that leave observations, actions, rewards and termination alone. They are named as
# package.class so that none needs importing.
_TRANSPARENT_WRAPPERS = {
    "gymnasium.HumanRendering",
    "gymnasium.OrderEnforcing",
    "gymnasium.PassiveEnvChecker",
    "gymnasium.RecordEpisodeStatistics",
    "gymnasium.RecordVideo",
    "gymnasium.RenderCollection",
    "gymnasium.TimeLimit",
    "gym_ope.RecordTrajectories",
    "stable_baselines3.Monitor",
}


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

    An env offers them as a `tables` attribute, or as `P` and `initial_state_distrib` like
    Gymnasium's toy-text envs. They are not trusted under a wrapper that could change the
    dynamics, nor in a subclass that overrides `step` or `reset`.

    >>> tables_of(gym.make("FrozenLake-v1")).probabilities.shape
    (16, 4, 3)
    >>> tables_of(gym.make("CartPole-v1")) is None
    True
    """
    while isinstance(env, gym.Wrapper | VectorWrapper):
        if short_name(env) not in _TRANSPARENT_WRAPPERS:
            return None
        env = env.env
    if _is_overridden(env, "step") or _is_overridden(env, "reset"):
        return None
    tables = getattr(env, "tables", None)
    return tables if isinstance(tables, Tables) else _toy_text_tables(env)


def short_name(wrapper: object) -> str:
    """The package and the class, as in 'gymnasium.TimeLimit'."""
    return f"{type(wrapper).__module__.partition('.')[0]}.{type(wrapper).__name__}"


def _is_overridden(env: object, method: str) -> bool:
    classes = set(type(env).__mro__) - {gym.Env, VectorEnv}
    return sum(method in vars(owner) for owner in (env, *classes)) > 1


def _toy_text_tables(env: Any) -> Tables | None:
    spaces = env.observation_space, env.action_space
    if not (
        isinstance(getattr(env, "P", None), dict)
        and hasattr(env, "initial_state_distrib")
        and all(isinstance(space, gym.spaces.Discrete) and space.start == 0 for space in spaces)
        # Taxi's step() changes a fickle passenger's destination behind the back of P.
        and not getattr(env, "fickle_passenger", False)
    ):
        return None
    n_states, n_actions = (int(space.n) for space in spaces)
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
