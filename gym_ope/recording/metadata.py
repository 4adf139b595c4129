"""What a log reads from any kind of env: its spaces, time limit, reward range and masks."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from gym_ope.batches import Array, Space, leaf_spaces
from gym_ope.data.validation import require_array_space
from gym_ope.extras import private

# Wrappers go by name, since that is all that another process tells about them.
_KEEP_REWARDS = {
    *("OrderEnforcing", "PassiveEnvChecker", "TimeLimit", "Autoreset", "RecordTrajectories"),
    *("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    *("FrameStackObservation", "TimeAwareObservation", "DictInfoToList", "RecordVectorEnv"),
    *("Monitor", "ActionMasker", "VecMonitor", "VecCheckNan", "RecordVecEnv"),
    *("FlattenObservation", "TransformObservation", "ClipAction", "RescaleAction"),
}
_STEPS_THAT_KEEP_REWARDS = {
    gym.Wrapper.step,
    gym.ObservationWrapper.step,
    gym.ActionWrapper.step,
    VectorWrapper.step,
    gym.vector.VectorObservationWrapper.step,
    gym.vector.VectorActionWrapper.step,
}
_KNOWN_PACKAGES = ("gymnasium.", "stable_baselines3.", "sb3_contrib.", "gym_ope.")
_MONITORS = {"Monitor", "VecMonitor"}
_PREPARING = ("VecNormalize", "VecFrameStack", "VecTransposeImage")
# Enough to see the least of a skip that varies.
_READINGS = 64
_MASK_METHOD, _MASK_KEY = "action_masks", "action_mask"


@dataclass(frozen=True)
class EnvMetadata:
    """The fields are keywords of `Dataset.from_arrays`."""

    observation_space: Space
    action_space: Space
    horizon: int | None = None
    env_id: str | None = None
    reward_range: tuple[float, float] | None = None


def layers(env: Any) -> Iterator[Any]:
    """The wrappers of an env, a vector env or an SB3 `VecEnv`, outermost first, then its core."""
    while env is not None:
        yield env
        is_wrapper = isinstance(env, gym.Wrapper | VectorWrapper)
        env = env.env if is_wrapper else getattr(env, "venv", None)


def _extends(env: Any, *names: str) -> bool:
    """SB3's classes go by name, since importing them loads torch."""
    return any(kind.__name__ in names for kind in type(env).__mro__)


def is_vec_env(env: Any) -> bool:
    return _extends(env, "VecEnv")


def raw_layer(env: Any) -> Any:
    """The env that is logged. Each target policy applies its own form of what lies above it."""
    preparing = [layer for layer in layers(env) if _extends(layer, *_PREPARING)]
    return preparing[-1].venv if preparing and is_vec_env(env) else env


def spaces_of(env: Any) -> tuple[Space, Space]:
    """The observation and action spaces of one sub-env."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def local_envs(env: Any) -> list[gym.Env[Any, Any]]:
    """The sub-envs of a vector env or a `VecEnv` that live in this process."""
    found = getattr(env.unwrapped, "envs", None)
    return found if isinstance(found, list) and isinstance(found[0], gym.Env) else []


def caller(env: Any) -> Callable[..., Sequence[Any]] | None:
    """A function that calls a named method of every sub-env, where there are sub-envs."""
    core = env.unwrapped
    if isinstance(core, AsyncVectorEnv | gym.vector.SyncVectorEnv):
        return core.call
    if _extends(core, "DummyVecEnv", "SubprocVecEnv"):
        return core.env_method  # type: ignore[no-any-return]
    return None


class _SubEnvMetadata(NamedTuple):
    """What one sub-env says of itself."""

    limit: int | None
    env_id: str | None
    reward_range: tuple[float, float] | None


def describe(env: Any) -> EnvMetadata:
    """`horizon` is the time limit as the env states it. A `FrameSkipMeter` may lower it."""
    observation_space, action_space = spaces_of(env)
    for space in (action_space, *leaf_spaces(observation_space)):
        require_array_space("observations or actions", space)
    stacks = _wrappers(env)
    _warn_of_other_rewards(stacks[0])
    if isinstance(env, gym.Env) or local_envs(env):
        parts = [_single(part) for part in local_envs(env) or [env]]
    else:
        parts = _remote(call) if (call := caller(env)) else [_native(env.unwrapped)]
    limits, ids, ranges = map(set, zip(*parts, strict=True))
    has_range = None not in ranges and all(is_plain for stack in stacks for _, is_plain in stack)
    return EnvMetadata(
        observation_space,
        action_space,
        horizon=None if None in limits else int(max(limits)),
        env_id=ids.pop() if len(ids) == 1 else None,
        reward_range=(min(ranges)[0], max(high for _, high in ranges)) if has_range else None,
    )


def _time_limits(env: gym.Env[Any, Any]) -> list[Any]:
    """The `TimeLimit` wrappers, and those like them that only add a way to end."""
    return [
        layer
        for layer in layers(env)
        if isinstance(layer, gym.wrappers.TimeLimit)
        or ("TimeLimit" in type(layer).__name__ and hasattr(layer, "_max_episode_steps"))
    ]


def _remote_attribute(call: Callable[..., Sequence[Any]], name: str) -> Sequence[Any]:
    present = call("has_wrapper_attr", name)
    return call("get_wrapper_attr", name) if all(present) else [None] * len(present)


def _wrappers(env: Any) -> list[list[tuple[str, bool]]]:
    """Each sub-env's wrappers, outermost first, and whether they pass on each step and reward."""
    *outer, _ = layers(env)
    above = [(type(wrapper).__name__, _keeps_rewards(wrapper)) for wrapper in outer]
    if isinstance(env, gym.Env):
        return [above]
    if local_envs(env):
        return [above + _wrappers(part)[0] for part in local_envs(env)]
    texts = call("__str__") if (call := caller(env)) else [""]
    return [above + [(n, n in _KEEP_REWARDS) for n in _names(text)[0][:-1]] for text in texts]


def _warn_of_other_rewards(wrappers: list[tuple[str, bool]]) -> None:
    monitor = next((place for place, (name, _) in enumerate(wrappers) if name in _MONITORS), 0)
    if changing := [name for name, is_plain in wrappers[:monitor] if not is_plain]:
        warnings.warn(
            f"The rewards that {changing[0]} returns are the ones scored. If it changes them, "
            "they differ from those of evaluate_policy, which reads the Monitor beneath it. To "
            "score those, leave the wrapper out.",
            stacklevel=2,
        )


def _single(env: gym.Env[Any, Any]) -> _SubEnvMetadata:
    core, spec = env.unwrapped, env.unwrapped.spec
    limits = [private(wrapper, "_max_episode_steps") for wrapper in _time_limits(env)]
    limits += [spec.max_episode_steps] if spec and spec.max_episode_steps else []
    bounds = _finite(getattr(core, "reward_range", None))
    return _SubEnvMetadata(min(limits, default=None), spec.id if spec else None, bounds)


def _remote(call: Callable[..., Sequence[Any]]) -> list[_SubEnvMetadata]:
    """Only text and numbers are asked for, since a failure to pickle would kill the worker."""
    private(gym.wrappers.TimeLimit(gym.Env(), 1), "_max_episode_steps")  # fails here, not there
    limits, ranges = (_remote_attribute(call, n) for n in ("_max_episode_steps", "reward_range"))
    return [
        _SubEnvMetadata(
            limit if limit and "TimeLimit" in text else None, _names(text)[1], _finite(bounds)
        )
        for text, limit, bounds in zip(call("__str__"), limits, ranges, strict=True)
    ]


def _names(text: str) -> tuple[list[str], str | None]:
    """The classes and the id in an env's text, such as '<TimeLimit<CartPoleEnv<CartPole-v1>>>'."""
    names = re.findall(r"<([^<>]+)", text)
    return (
        (names[:-1], names[-1]) if names and not names[-1].endswith(" instance") else (names, None)
    )


def _native(core: Any) -> _SubEnvMetadata:
    spec = getattr(core, "spec", None)
    limit = getattr(core, "max_episode_steps", spec and spec.kwargs.get("max_episode_steps"))
    bounds = _finite(getattr(core, "reward_range", None))
    return _SubEnvMetadata(limit if limit and limit > 0 else None, spec and spec.id, bounds)


def _keeps_rewards(wrapper: Any) -> bool:
    kind = type(wrapper)
    is_known = kind.__name__ in _KEEP_REWARDS and kind.__module__.startswith(_KNOWN_PACKAGES)
    return is_known or kind.step in _STEPS_THAT_KEEP_REWARDS


def _finite(bounds: Any) -> tuple[float, float] | None:
    if bounds is None or not all(map(math.isfinite, bounds)):
        return None
    return float(bounds[0]), float(bounds[1])


class FrameSkipMeter:
    """Watches how far each `TimeLimit` of the first env advances in one of the agent's steps.

    The horizon is the limit over the least advance, so no episode outlasts it.
    """

    def __init__(self, env: Any, horizon: int) -> None:
        self._env, self._stated, self._n_readings = env, horizon, 0
        self._elapsed: list[int] = []
        self._least: dict[int, int] = {}
        self._limits: list[int] = []

    @property
    def horizon(self) -> int:
        shorter = [
            math.ceil(self._limits[place] / pace) for place, pace in self._least.items() if pace > 1
        ]
        return min([self._stated, *shorter])

    def tick(self, step: int) -> bool:
        """Call after each step, from 1, that does not end its episode. True once it is sure."""
        self._limits, elapsed = self._read("_max_episode_steps"), self._read("_elapsed_steps")
        for place, now in enumerate(elapsed):
            if (pace := now - (self._elapsed[place] if step > 1 else 0)) > 0:
                self._least[place] = min(pace, self._least.get(place, pace))
        self._elapsed, self._n_readings = elapsed, self._n_readings + 1
        return self._n_readings >= _READINGS or set(self._least.values()) <= {1}

    def _read(self, name: str) -> list[int]:
        env = self._env
        env = env if isinstance(env, gym.Env) else next(iter(local_envs(env)), env)
        if isinstance(env, gym.Env):
            limits = (each for each in layers(env) if isinstance(each, gym.wrappers.TimeLimit))
            return [private(each, name) for each in limits]
        value = _remote_attribute(call, name)[0] if (call := caller(env)) else None
        return [] if value is None else [value]


def skip_meter_for(env: Any, horizon: int | None) -> FrameSkipMeter | None:
    """None unless there is a time limit, and a wrapper that may skip frames."""
    if horizon is None or all(is_plain for _, is_plain in _wrappers(env)[0]):
        return None
    return FrameSkipMeter(env, horizon)


def mask_reader(env: gym.Env[Any, Any]) -> Callable[[Mapping[str, Any]], Array | None]:
    """A function from the latest info to the mask that now holds.

    That is from an `action_masks` method, as for MaskablePPO, or `info["action_mask"]`.
    """
    space = env.action_space
    if not isinstance(space, gym.spaces.Box) and env.has_wrapper_attr(_MASK_METHOD):
        return lambda _: _flags(_value(env.get_wrapper_attr(_MASK_METHOD)))
    is_discrete = isinstance(space, gym.spaces.Discrete)
    return lambda info: _flags(info[_MASK_KEY]) if _MASK_KEY in info and is_discrete else None


def vector_mask_reader(env: Any, space: gym.Space[Any]) -> Callable[[Any], Array | None]:
    """The same for a vector env or a `VecEnv`, whose infos are a dict of arrays or a list."""
    call, core = caller(env), env.unwrapped
    if not isinstance(space, gym.spaces.Box):
        if call and all(call("has_wrapper_attr", _MASK_METHOD)):
            return lambda _: np.stack([_flags(mask) for mask in call(_MASK_METHOD)])
        if not call and hasattr(core, _MASK_METHOD):
            return lambda _: _flags(_value(getattr(core, _MASK_METHOD))).reshape(env.num_envs, -1)
    return _masks_in if isinstance(space, gym.spaces.Discrete) else lambda _: None


def stack_masks(masks: list[Array | None]) -> Array | None:
    """One row a mask. A missing one allows everything."""
    example = next((mask for mask in masks if mask is not None), None)
    if example is None:
        return None
    everything = np.ones_like(example)
    return np.array([everything if mask is None else mask for mask in masks])


def _masks_in(infos: Any) -> Array | None:
    if not isinstance(infos, Mapping):
        return stack_masks(
            [_flags(info[_MASK_KEY]) if _MASK_KEY in info else None for info in infos]
        )
    if _MASK_KEY not in infos:
        return None
    given = infos.get(f"_{_MASK_KEY}", np.ones(len(infos[_MASK_KEY]), bool))
    return stack_masks(
        [_flags(m) if g else None for m, g in zip(infos[_MASK_KEY], given, strict=True)]
    )


def _value(attribute: Any) -> Any:
    return attribute() if callable(attribute) else attribute


def _flags(mask: Any) -> Array:
    return np.array(mask, bool).ravel()
