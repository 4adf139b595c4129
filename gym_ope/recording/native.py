"""Vector envs that step as arrays, and when one is sure to follow the law of a single env."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import gymnasium as gym
import joblib
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from gym_ope.batches import Array
from gym_ope.envs.base import NativeVectorEnv
from gym_ope.envs.finite import FiniteSimulator
from gym_ope.envs.tabular import short_name, tables_of
from gym_ope.recording.facts import layers

Env: TypeAlias = gym.Env[Any, Any]
Maker: TypeAlias = Callable[[int], VectorEnv[Any, Any, Any]]

# Packages whose vector envs, or whose tables, are known to follow their single envs.
_FAITHFUL_VECTORS = ("gym_ope.envs.", "gymnasium.envs.classic_control.")
_FAITHFUL_TABLES = "gymnasium.envs.toy_text."
_PASSIVE = {
    "gymnasium.OrderEnforcing",
    "gymnasium.PassiveEnvChecker",
    "gymnasium.RecordEpisodeStatistics",
    "gymnasium.TimeLimit",
    "stable_baselines3.Monitor",
}


def native_form(env: Env, horizon: int | None) -> Maker | None:
    """A maker of that many envs in one, unless wrappers or edits rule it out. It gives no infos."""
    *wrappers, core = layers(env)
    if (
        not all(map(_is_passive, wrappers))
        or core.render_mode == "human"
        or env.has_wrapper_attr("action_masks")
    ):
        return None
    limit = horizon or 2**31 - 1
    return _registered(core, limit) or _tabulated(core, limit)


def _is_passive(wrapper: Env) -> bool:
    return (
        short_name(wrapper) in _PASSIVE
        and vars(wrapper).keys().isdisjoint(("step", "reset"))
        and getattr(wrapper, "results_writer", None) is None  # a Monitor's file wants each episode
    )


def _registered(core: Env, limit: int) -> Maker | None:
    spec = core.spec
    if spec is None or not str(spec.vector_entry_point).startswith(_FAITHFUL_VECTORS):
        return None
    is_unedited = _same_settings(copy.copy(core), gym.make(spec).unwrapped)
    return partial(gym.make_vec, replace(spec, max_episode_steps=limit)) if is_unedited else None


def _tabulated(core: Env, limit: int) -> Maker | None:
    """The tables are read from the env as it stands, so edits to them are honoured."""
    tables = tables_of(core) if type(core).__module__.startswith(_FAITHFUL_TABLES) else None
    if tables is None or not all(map(_are_probabilities, (tables.probabilities, tables.start))):
        return None
    rule = getattr(core, "action_mask", None)
    masks = None if rule is None else np.array([rule(state) for state in range(len(tables.start))])
    return partial(_TabulatedVectorEnv, max_episode_steps=limit, tables=tables, masks=masks)


class _TabulatedVectorEnv(NativeVectorEnv, FiniteSimulator):
    def __init__(self, num_envs: int, masks: Array | None, **options: Any) -> None:
        super().__init__(num_envs, **options)
        if masks is not None:
            self.action_masks = lambda: masks.take(self.state, axis=0)


def _are_probabilities(rows: Array) -> bool:
    return bool(rows.min() >= 0 and np.abs(rows.sum(axis=-1) - 1).max() < 1e-9)


def _same_settings(first: Env, second: Env) -> bool:
    for env in (first, second):
        env.reset(seed=0)
    ours, theirs = vars(first), vars(second)
    return (
        type(first) is type(second)
        and ours.keys() == theirs.keys()
        and all(_same(ours[name], theirs[name]) for name in ours)
    )


def _same(first: Any, second: Any) -> bool:
    if first is second or isinstance(first, EnvSpec):
        return True
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, gym.Space):
        return bool(first == second)
    return type(first) is type(second) and bool(joblib.hash(first) == joblib.hash(second))
