"""Copies of an env, and whether they can play its episodes without changing what one is."""

import copy
import pickle
from typing import Any, TypeAlias

import cloudpickle
import gymnasium as gym
import joblib
import numpy as np
from gymnasium.utils import EzPickle

from gym_ope.policies.randomness import seeded_globals
from gym_ope.recording.facts import layers
from gym_ope.recording.masks import mask_reader

Env: TypeAlias = gym.Env[Any, Any]

# Wrappers whose whole purpose is to see every episode.
_WATCHERS = {"RecordTrajectories", "RecordVideo", "HumanRendering"}
_TRIAL_STEPS = 32


class Blueprint:
    """A pickled env. Its copies share its read-only arrays, which may be large tables."""

    def __init__(self, env: Env) -> None:
        self._shared: list[bytes] = []
        self.pickled: bytes = cloudpickle.dumps(env, 5, buffer_callback=self._goes_in_band)

    def make(self) -> Any:
        return pickle.loads(self.pickled, buffers=self._shared)

    def _goes_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().readonly:
            self._shared.append(buffer.raw().tobytes())
        return not buffer.raw().readonly


def blueprint(env: Env) -> Blueprint | None:
    """The pickled env, if copies of it can stand in for it.

    They cannot where an episode depends on those before it, as with running statistics or a
    private random generator. That is tested by playing one short episode twice from one seed.
    """
    if env.render_mode == "human" or any(type(part).__name__ in _WATCHERS for part in layers(env)):
        return None
    try:
        plan = Blueprint(env)
        twin = plan.make()
        # EzPickle rebuilds an env from its arguments, which forgets any later change to it.
        first = _trial(env if isinstance(env.unwrapped, EzPickle) else twin)
        is_faithful = first == _trial(twin)
        twin.close()
    except Exception:  # open files, locks and sockets fail in many ways; the env itself is run
        return None
    return plan if is_faithful else None


def _trial(env: Env) -> tuple[str, bytes]:
    """A digest of one short seeded episode, and the state that it leaves behind."""
    actions, read_mask = copy.deepcopy(env.action_space), mask_reader(env)
    actions.seed(0)
    with seeded_globals(0):
        observation, info = env.reset(seed=0)
        seen = [copy.deepcopy(observation)]
        for _ in range(_TRIAL_STEPS):
            *outcome, info = env.step(_any_allowed(actions, read_mask(info)))
            seen.append(copy.deepcopy(outcome))
            if any(outcome[2:]):
                break
    state = b"" if isinstance(env.unwrapped, EzPickle) else Blueprint(env.unwrapped).pickled
    return joblib.hash(seen), state


def _any_allowed(space: gym.Space[Any], mask: Any) -> Any:
    if mask is None:
        return space.sample()
    allowed = np.asarray(mask, np.int8).ravel()
    if isinstance(space, gym.spaces.Discrete):
        return space.sample(allowed)
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space.sample(tuple(np.split(allowed, np.cumsum(space.nvec)[:-1])))
    return allowed.reshape(*space.shape or (), 2).argmax(axis=-1).astype(space.dtype)
