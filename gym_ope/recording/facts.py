"""What a log says about the env it came from, read from any kind of env."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from gym_ope.batches import Space, leaf_spaces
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


@dataclass(frozen=True)
class Facts:
    """The fields are keywords of `Dataset.from_arrays`."""

    observation_space: Space
    action_space: Space
    horizon: int | None = None
    env_id: str | None = None
    reward_range: tuple[float, float] | None = None


def check_count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name}={value!r} is not a count. Give a whole number, 1 or more.")
    return int(value)


def layers(env: Any) -> Iterator[Any]:
    """The wrappers of an env, a vector env or an SB3 `VecEnv`, outermost first, then its core."""
    while env is not None:
        yield env
        is_wrapper = isinstance(env, gym.Wrapper | VectorWrapper)
        env = env.env if is_wrapper else getattr(env, "venv", None)


def is_vec_env(env: Any) -> bool:
    """Whether `env` is an SB3 `VecEnv`, found without importing torch."""
    return any(kind.__name__ == "VecEnv" for kind in type(env).__mro__)


def local_envs(env: Any) -> list[gym.Env[Any, Any]]:
    """The sub-envs of a vector env or a `VecEnv` that live in this process."""
    found = getattr(env.unwrapped, "envs", None)
    return found if isinstance(found, list) and isinstance(found[0], gym.Env) else []


def caller(env: Any) -> Callable[..., Sequence[Any]] | None:
    """A function that calls a named method of every sub-env, where there are sub-envs."""
    core = env.unwrapped
    if isinstance(core, AsyncVectorEnv | gym.vector.SyncVectorEnv):
        return core.call
    if any(kind.__name__ in ("DummyVecEnv", "SubprocVecEnv") for kind in type(core).__mro__):
        return core.env_method  # type: ignore[no-any-return]
    return None


def describe(env: Any) -> Facts:
    """`horizon` is the time limit as the env states it. Under a frame skip, a `Clock` lowers it."""
    is_vector = isinstance(env, VectorEnv)
    observation_space = env.single_observation_space if is_vector else env.observation_space
    action_space = env.single_action_space if is_vector else env.action_space
    for space in (action_space, *leaf_spaces(observation_space)):
        require_array_space("observations or actions", space)
    stacks, blank = _wrappers(env), Facts(observation_space, action_space)
    _warn_of_other_rewards(stacks[0])
    if isinstance(env, gym.Env) or local_envs(env):
        parts = [_single(part, blank) for part in local_envs(env) or [env]]
    elif call := caller(env):
        parts = _remote(call, blank)
    else:
        parts = [_native(env.unwrapped, blank)]
    shared = ("horizon", "env_id", "reward_range")
    limits, ids, ranges = ({getattr(part, name) for part in parts} for name in shared)
    has_range = None not in ranges and all(is_plain for stack in stacks for _, is_plain in stack)
    return replace(
        blank,
        horizon=None if None in limits else max(limits),
        env_id=ids.pop() if len(ids) == 1 else None,
        reward_range=(min(ranges)[0], max(high for _, high in ranges)) if has_range else None,
    )


def may_skip_frames(env: Any) -> bool:
    return not all(is_plain for _, is_plain in _wrappers(env)[0])


def time_limits(env: gym.Env[Any, Any]) -> list[Any]:
    """The `TimeLimit` wrappers, and those like them that only add a way to end."""
    return [
        layer
        for layer in layers(env)
        if isinstance(layer, gym.wrappers.TimeLimit)
        or ("TimeLimit" in type(layer).__name__ and hasattr(layer, "_max_episode_steps"))
    ]


def remote_attribute(call: Callable[..., Sequence[Any]], name: str) -> Sequence[Any]:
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


def _single(env: gym.Env[Any, Any], blank: Facts) -> Facts:
    core = env.unwrapped
    limits = [private(wrapper, "_max_episode_steps") for wrapper in time_limits(env)]
    limits += [core.spec.max_episode_steps] if core.spec and core.spec.max_episode_steps else []
    return replace(
        blank,
        horizon=int(min(limits)) if limits else None,
        env_id=core.spec.id if core.spec else None,
        reward_range=_finite(getattr(core, "reward_range", None)),
    )


def _remote(call: Callable[..., Sequence[Any]], blank: Facts) -> list[Facts]:
    """Only text and numbers are asked for, since a failure to pickle would kill the worker."""
    private(gym.wrappers.TimeLimit(gym.Env(), 1), "_max_episode_steps")  # fails here, not there
    limits, ranges = (remote_attribute(call, n) for n in ("_max_episode_steps", "reward_range"))
    return [
        replace(
            blank,
            horizon=int(limit) if limit and "TimeLimit" in text else None,
            env_id=_names(text)[1],
            reward_range=_finite(bounds),
        )
        for text, limit, bounds in zip(call("__str__"), limits, ranges, strict=True)
    ]


def _names(text: str) -> tuple[list[str], str | None]:
    """The classes and the id in an env's text, such as '<TimeLimit<CartPoleEnv<CartPole-v1>>>'."""
    names = re.findall(r"<([^<>]+)", text)
    return (
        (names[:-1], names[-1]) if names and not names[-1].endswith(" instance") else (names, None)
    )


def _native(core: Any, blank: Facts) -> Facts:
    spec = getattr(core, "spec", None)
    limit = getattr(core, "max_episode_steps", spec and spec.kwargs.get("max_episode_steps"))
    return replace(
        blank,
        horizon=int(limit) if limit and limit > 0 else None,
        env_id=spec and spec.id,
        reward_range=_finite(getattr(core, "reward_range", None)),
    )


def _keeps_rewards(wrapper: Any) -> bool:
    kind = type(wrapper)
    is_known = kind.__name__ in _KEEP_REWARDS and kind.__module__.startswith(_KNOWN_PACKAGES)
    return is_known or kind.step in _STEPS_THAT_KEEP_REWARDS


def _finite(bounds: Any) -> tuple[float, float] | None:
    if bounds is None or not all(map(math.isfinite, bounds)):
        return None
    return float(bounds[0]), float(bounds[1])
