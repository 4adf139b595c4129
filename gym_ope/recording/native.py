"""Quicker ways to play a stock env that nobody has changed: as arrays, or as newly built envs."""

import copy
import pickle
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import joblib
import numpy as np
from gymnasium.utils import EzPickle
from gymnasium.vector import VectorEnv

from gym_ope.batches import Array
from gym_ope.envs.base import NativeVectorEnv
from gym_ope.envs.stock import PASSIVE, stock_core
from gym_ope.envs.tabular import FiniteSimulator, tables_of
from gym_ope.recording.metadata import layers

type Env = gym.Env[Any, Any]
type Factory = Callable[[], Env]
type Maker = Callable[[int], VectorEnv[Any, Any, Any]]

# Attributes that say nothing of how an env acts once it is reset. The last two are MuJoCo's.
_NO_SETTINGS = {"spec", "data", "mujoco_renderer"}
_NO_LIMIT = 2**31 - 1


def native_form(env: Env, horizon: int | None) -> Maker | None:
    """A maker of that many envs in one, unless wrappers or edits rule it out. It gives no infos."""
    if (core := _replaceable_core(env)) is None:
        return None
    kind, spec, limit = type(core), core.spec, horizon or _NO_LIMIT
    if kind.__module__.startswith("gymnasium.envs.toy_text."):
        return _tabulated(core, limit)
    own_form = f"{kind.__module__}:{kind.__name__.removesuffix('Env')}VectorEnv"
    if spec is None or spec.vector_entry_point != own_form or not _is_as_built(core):
        return None
    return partial(gym.make_vec, replace(spec, max_episode_steps=limit))


def stock_factory(env: Env, horizon: int | None) -> Factory | None:
    """A maker of new envs like this one, unless wrappers or edits rule it out."""
    core = _replaceable_core(env)
    if core is None or not _is_as_built(core):
        return None
    return partial(limited, _constructor(core), horizon)


def limited(make: Factory, horizon: int | None) -> Env:
    return make() if horizon is None else gym.wrappers.TimeLimit(make(), horizon)


def _replaceable_core(env: Env) -> Any:
    core = stock_core(env, PASSIVE)
    # A window and a Monitor's file each want every episode.
    has_file = any(getattr(layer, "results_writer", None) for layer in layers(env))
    if has_file or env.render_mode == "human" or env.has_wrapper_attr("action_masks"):
        return None
    return core


def _constructor(core: Env) -> Factory:
    return partial(type(core), **(core.spec.kwargs if core.spec else {}))


def _tabulated(core: Env, limit: int) -> Maker | None:
    """The tables are read from the env as it stands, so edits to them are honoured."""
    if (tables := tables_of(core)) is None:
        return None
    rule = getattr(core, "action_mask", None)
    masks = None if rule is None else np.array([rule(state) for state in range(len(tables.start))])
    return partial(_TabulatedVectorEnv, max_episode_steps=limit, tables=tables, masks=masks)


class _TabulatedVectorEnv(NativeVectorEnv, FiniteSimulator):
    def __init__(self, num_envs: int, masks: Array | None, **options: Any) -> None:
        super().__init__(num_envs, **options)
        if masks is not None:
            self.action_masks = lambda: masks.take(self.state, axis=0)


def _is_as_built(core: Env) -> bool:
    """Whether, after a reset, every attribute equals that of a newly built env."""
    # Copying an EzPickle would rebuild it, and forget the very edits that are looked for.
    given, new = core if isinstance(core, EzPickle) else copy.copy(core), _constructor(core)()
    for env in (given, new):
        env.reset(seed=0)
    ours, theirs = vars(given), vars(new)
    names = ours.keys() - _NO_SETTINGS
    return names == theirs.keys() - _NO_SETTINGS and all(_same(ours[n], theirs[n]) for n in names)


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, gym.Space):
        return bool(first == second)
    if isinstance(first, list) and first and _is_box2d(first[0]):
        return True  # bodies, which each reset makes anew
    if _is_box2d(first):  # cannot be pickled, but prints its properties
        return len({re.sub("0x[0-9a-fA-F]+", "", repr(each)) for each in (first, second)}) == 1
    try:
        # Equal pickles settle it quickly. Hashing also sees past the order of a dict or a set.
        is_equal = pickle.dumps(first) == pickle.dumps(second)
        return is_equal or bool(joblib.hash(first) == joblib.hash(second))
    except pickle.PicklingError, AttributeError, TypeError:
        return False


def _is_box2d(value: Any) -> bool:
    return any(kind.__module__.startswith("Box2D") for kind in type(value).__mro__)
