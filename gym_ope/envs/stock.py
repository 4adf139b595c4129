"""Whether an env is still what its package shipped. Only then may a shortcut stand in for it."""

import inspect
from collections.abc import Collection
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorWrapper

_ENVS = (
    "gym_ope.envs.",
    *(f"gymnasium.envs.{name}." for name in ("classic_control", "toy_text", "box2d", "mujoco")),
)
_PACKAGES = {"gym_ope", "gymnasium", "stable_baselines3"}
# Wrappers that leave observations, actions, rewards and termination alone. They are named as
# package.class so that none needs importing.
PASSIVE = {
    "gymnasium.OrderEnforcing",
    "gymnasium.PassiveEnvChecker",
    "gymnasium.RecordEpisodeStatistics",
    "gymnasium.TimeLimit",
    "stable_baselines3.Monitor",
}
# These do too, but are there to see every episode.
WATCHING = {
    "gymnasium.HumanRendering",
    "gymnasium.RecordVideo",
    "gymnasium.RenderCollection",
    "gym_ope.RecordTrajectories",
}


def stock_core(env: Any, wrappers: Collection[str]) -> Any:
    """The unwrapped env, if it is ours or Gymnasium's and has only these wrappers. Else None."""
    while isinstance(env, gym.Wrapper | VectorWrapper):
        name = f"{_package(type(env).__module__)}.{type(env).__name__}"
        if name not in wrappers or not _has_own_methods(env):
            return None
        env = env.env
    return env if type(env).__module__.startswith(_ENVS) and _has_own_methods(env) else None


def _has_own_methods(layer: object) -> bool:
    """Whether no method has been replaced, on the object or on its class."""
    methods = {
        name: value
        for kind in reversed(type(layer).__mro__)
        for name, value in vars(kind).items()
        if inspect.isfunction(value)
    }
    homes = {_package(method.__globals__.get("__name__", "")) for method in methods.values()}
    return methods.keys().isdisjoint(vars(layer)) and homes <= _PACKAGES


def _package(module: str) -> str:
    return module.partition(".")[0]
