"""What a log says about the env it came from, read from any kind of env."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from gym_ope.batches import Space

# Wrappers go by name, since that is all that another process tells about them.
_KEEP_REWARDS = {
    *("OrderEnforcing", "PassiveEnvChecker", "TimeLimit", "Autoreset", "RecordTrajectories"),
    *("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    *("FrameStackObservation", "TimeAwareObservation", "DictInfoToList", "RecordVectorEnv"),
    *("Monitor", "ActionMasker", "VecMonitor", "VecCheckNan", "RecordVecEnv"),
}
_STEPS_THAT_KEEP_REWARDS = {
    gym.Wrapper.step,
    gym.ObservationWrapper.step,
    gym.ActionWrapper.step,
    VectorWrapper.step,
    gym.vector.VectorObservationWrapper.step,
    gym.vector.VectorActionWrapper.step,
}
# Frame-skipping wrappers, and the attribute that says how many steps they take at a time.
_SKIPS = {"MaxAndSkipObservation": "_skip", "MaxAndSkipEnv": "_skip", "RepeatAction": "num_repeats"}


@dataclass(frozen=True)
class Facts:
    """The fields are keywords of `Dataset.from_arrays`."""

    observation_space: Space
    action_space: Space
    horizon: int | None = None
    env_id: str | None = None
    reward_range: tuple[float, float] | None = None

    def with_horizon(self, horizon: int | None) -> "Facts":
        """These facts with the user's own time limit, if there is one."""
        return self if horizon is None else replace(self, horizon=check_count("horizon", horizon))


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
    if isinstance(env, gym.Env):
        return _single(env)
    observation_space, action_space = (
        (env.single_observation_space, env.single_action_space)
        if isinstance(env, VectorEnv)
        else (env.observation_space, env.action_space)
    )
    blank = Facts(observation_space, action_space)
    if local_envs(env):
        parts = [_single(part) for part in local_envs(env)]
    elif call := caller(env):
        parts = _remote(call, blank)
    else:
        parts = [_native(env.unwrapped, blank)]
    *wrappers, _ = layers(env)
    shared = ("horizon", "env_id", "reward_range")
    limits, ids, ranges = ({getattr(part, name) for part in parts} for name in shared)
    has_range = None not in ranges and all(map(_keeps_rewards, wrappers))
    return replace(
        blank,
        horizon=None if None in limits else max(limits),
        env_id=ids.pop() if len(ids) == 1 else None,
        reward_range=(min(ranges)[0], max(high for _, high in ranges)) if has_range else None,
    )


def _single(env: gym.Env[Any, Any]) -> Facts:
    *wrappers, core = layers(env)
    is_raw = all(map(_keeps_rewards, wrappers))
    return Facts(
        env.observation_space,
        env.action_space,
        horizon=_limit([(type(w).__name__, partial(getattr, w)) for w in wrappers], core.spec),
        env_id=core.spec and core.spec.id,
        reward_range=_finite(getattr(core, "reward_range", None)) if is_raw else None,
    )


def _remote(call: Callable[..., Sequence[Any]], blank: Facts) -> list[Facts]:
    """Only text and numbers are asked for, since a failure to pickle would kill the worker."""

    def attribute(name: str) -> Sequence[Any]:
        present = call("has_wrapper_attr", name)
        return call("get_wrapper_attr", name) if all(present) else [None] * len(present)

    values = {name: attribute(name) for name in ("_max_episode_steps", *_SKIPS.values())}
    parts = []
    for lane, (text, bounds) in enumerate(
        zip(call("__str__"), attribute("reward_range"), strict=True)
    ):
        names = re.findall(r"<([^<>]+)", text)
        env_id = names.pop() if names and not names[-1].endswith(" instance") else None
        own = {name: column[lane] for name, column in values.items()}
        is_raw = bool(names) and _KEEP_REWARDS.issuperset(names[:-1])
        parts.append(
            replace(
                blank,
                horizon=_limit([(name, own.get) for name in names], None),
                env_id=env_id,
                reward_range=_finite(bounds) if is_raw else None,
            )
        )
    return parts


def _native(core: Any, blank: Facts) -> Facts:
    spec = getattr(core, "spec", None)
    limit = getattr(core, "max_episode_steps", spec and spec.kwargs.get("max_episode_steps"))
    return replace(
        blank,
        horizon=int(limit) if limit and limit > 0 else None,
        env_id=spec and spec.id,
        reward_range=_finite(getattr(core, "reward_range", None)),
    )


def _limit(wrappers: list[tuple[str, Callable[..., Any]]], spec: Any) -> int | None:
    """The tightest time limit, in steps of the outermost wrapper."""
    limit = spec and spec.max_episode_steps
    for name, attribute in reversed(wrappers):
        if own := attribute("_max_episode_steps", None) if "TimeLimit" in name else None:
            limit = min(limit or own, own)
        elif limit and name in _SKIPS:
            limit = math.ceil(limit / attribute(_SKIPS[name]))
    return int(limit) if limit else None


def _keeps_rewards(wrapper: Any) -> bool:
    return type(wrapper).__name__ in _KEEP_REWARDS or type(wrapper).step in _STEPS_THAT_KEEP_REWARDS


def _finite(bounds: Any) -> tuple[float, float] | None:
    if bounds is None or not all(map(math.isfinite, bounds)):
        return None
    return float(bounds[0]), float(bounds[1])
