"""Action masks, from an `action_masks` method (as for MaskablePPO) or `info["action_mask"]`."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from gym_ope.batches import Array
from gym_ope.recording.facts import caller

_METHOD, _KEY = "action_masks", "action_mask"


def mask_reader(env: gym.Env[Any, Any]) -> Callable[[Mapping[str, Any]], Array | None]:
    """A function from the latest info to the mask that now holds."""
    space = env.action_space
    if not isinstance(space, gym.spaces.Box) and env.has_wrapper_attr(_METHOD):
        return lambda _: _flags(_value(env.get_wrapper_attr(_METHOD)))
    is_discrete = isinstance(space, gym.spaces.Discrete)
    return lambda info: _flags(info[_KEY]) if _KEY in info and is_discrete else None


def vector_mask_reader(env: Any, space: gym.Space[Any]) -> Callable[[Any], Array | None]:
    """The same for a vector env or a `VecEnv`, whose infos are a dict of arrays or a list."""
    call, core = caller(env), env.unwrapped
    if not isinstance(space, gym.spaces.Box):
        if call and all(call("has_wrapper_attr", _METHOD)):
            return lambda _: np.stack([_flags(mask) for mask in call(_METHOD)])
        if not call and hasattr(core, _METHOD):
            return lambda _: _flags(_value(getattr(core, _METHOD))).reshape(env.num_envs, -1)
    return _from_infos if isinstance(space, gym.spaces.Discrete) else lambda _: None


def stack_masks(masks: list[Array | None]) -> Array | None:
    """One row a mask. A missing one allows everything."""
    example = next((mask for mask in masks if mask is not None), None)
    if example is None:
        return None
    everything = np.ones_like(example)
    return np.array([everything if mask is None else mask for mask in masks])


def _from_infos(infos: Any) -> Array | None:
    if not isinstance(infos, Mapping):
        return stack_masks([_flags(info[_KEY]) if _KEY in info else None for info in infos])
    if _KEY not in infos:
        return None
    given = infos.get(f"_{_KEY}", np.ones(len(infos[_KEY]), bool))
    return stack_masks([_flags(m) if g else None for m, g in zip(infos[_KEY], given, strict=True)])


def _value(attribute: Any) -> Any:
    return attribute() if callable(attribute) else attribute


def _flags(mask: Any) -> Array:
    return np.array(mask, bool).ravel()
