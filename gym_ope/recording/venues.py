"""Where `collect` plays its episodes: the quickest batch of envs that acts like the one given."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, Protocol

import gymnasium as gym
import joblib
import numpy as np
from gymnasium.vector import VectorEnv

from gym_ope.batches import Array
from gym_ope.policies import as_policy
from gym_ope.recording.behaviour import Behaviour
from gym_ope.recording.facts import Facts, describe, is_vec_env, layers
from gym_ope.recording.frozen import freezer, thaw
from gym_ope.recording.lanes import Lanes, Outcome
from gym_ope.recording.masks import mask_reader, stack_masks
from gym_ope.recording.native import Factory, Maker, native_form, twin_factory
from gym_ope.recording.steps import pick_infos
from gym_ope.recording.vector import VectorFeed

_NATIVE_LANES = 2048
_FEWEST_COPIES, _MOST_COPIES = 32, 128
_FAR_SEED = 2**30 + 12345  # unlike any that an env may have been built with
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_ROUNDS_A_WAVE = 256


class Feed(Protocol):
    env: Any  # the vector env, or the first of the single ones

    def start(self, seed: int) -> None: ...

    def advance(self, actions: Array) -> None: ...


class Venue(ABC):
    """Plays up to `wave_size` episodes at a time in `n_lanes` envs, or in as many as it needs."""

    wave_size: int
    n_lanes: int | None = None

    @property
    def travels(self) -> bool:
        """Whether other processes can make its envs too."""
        return self.n_lanes is None

    @abstractmethod
    def feed(self, lanes: Lanes, made: list[Any]) -> Feed:
        """`made` holds the envs that this worker has made so far, and will close."""


def arrange(
    env: Any, factory: Factory | None, policy: Any, n_episodes: int, keeps_infos: bool
) -> tuple[Venue, Facts, Behaviour]:
    if is_vec_env(env):
        from gym_ope.recording.vec_env import VecFeed, follow_through, raw_layer

        venue: Venue = _Given(env.num_envs, lambda lanes: VecFeed(env, lanes))
        return venue, describe(raw_layer(env)), follow_through(policy, env)
    facts = describe(env)
    policy = as_policy(policy, facts.action_space)  # workers get this, not a model and its env
    behaviour = Behaviour(policy, facts.observation_space, facts.action_space)
    if isinstance(env, VectorEnv):
        venue = _Given(env.num_envs, lambda lanes: VectorFeed(env, lanes))
    elif not keeps_infos and (make := native_form(env, facts.horizon)):
        venue = _Native(make)
    elif twins := twin_factory(env, facts.horizon):
        # Four waves where there are episodes enough, so that workers have something to share.
        venue = _Copies(twins, min(max(-(-n_episodes // 4), _FEWEST_COPIES), _MOST_COPIES))
    elif factory and _makes_independent_envs(factory):
        venue = _Copies(factory, _FEWEST_COPIES)
    else:
        venue = _Given(1, lambda lanes: _SideBySide([env], lanes))
    return venue, facts, behaviour


def _makes_independent_envs(factory: Factory) -> bool:
    """False if two of its envs are one, or hold generators that would make the same draws."""
    with closing(factory()) as first, closing(factory()) as second:
        shared = _generator_states(first, _FAR_SEED) & _generator_states(second, _FAR_SEED + 1)
        return first.unwrapped is not second.unwrapped and not shared


def _generator_states(env: gym.Env[Any, Any], seed: int) -> set[str]:
    env.reset(seed=seed)
    values = (value for layer in layers(env) for value in vars(layer).values())
    return {joblib.hash(value) for value in values if isinstance(value, _GENERATORS)}


class _Given(Venue):
    def __init__(self, n_lanes: int, feed: Callable[[Lanes], Feed]) -> None:
        self.n_lanes, self.wave_size, self._feed = n_lanes, n_lanes * _ROUNDS_A_WAVE, feed

    def feed(self, lanes: Lanes, made: list[Any]) -> Feed:
        return self._feed(lanes)


class _Native(Venue):
    wave_size = _NATIVE_LANES

    def __init__(self, make: Maker) -> None:
        self._make = make

    def feed(self, lanes: Lanes, made: list[Any]) -> Feed:
        made[:] = [self._make(len(lanes))]
        return VectorFeed(made[0], lanes)


class _Copies(Venue):
    def __init__(self, make: Factory, wave_size: int) -> None:
        self._make, self.wave_size = make, wave_size

    def feed(self, lanes: Lanes, made: list[Any]) -> Feed:
        made += [self._make() for _ in range(len(lanes) - len(made))]
        return _SideBySide(made[: len(lanes)], lanes)


class _SideBySide:
    """Steps single envs in turn. Unlike a vector env, it rests those that owe no episode."""

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], lanes: Lanes) -> None:
        self._envs, self._lanes, self._space = envs, lanes, envs[0].observation_space
        self._freeze = freezer(self._space)
        self.env = envs[0]
        self._mask_readers = [mask_reader(env) for env in envs]
        self._observations: list[Any] = [None] * len(envs)
        self._masks: list[Array | None] = [None] * len(envs)

    def start(self, seed: int) -> None:
        self._reset(np.arange(len(self._envs)), seed)

    def advance(self, actions: Array) -> None:
        lanes, n_lanes = self._lanes, len(self._envs)
        rewards, endings = np.zeros(n_lanes), np.zeros((2, n_lanes), bool)
        infos: list[dict[str, Any]] = [{}] * n_lanes
        choices = actions.tolist() if actions.ndim == 1 else actions
        for lane in np.flatnonzero(lanes.live).tolist():
            result = self._envs[lane].step(choices[lane])
            observation, rewards[lane], terminated, truncated, infos[lane] = result
            self._observations[lane] = self._freeze(observation)
            if terminated or truncated:
                endings[:, lane] = terminated, truncated
            else:
                self._masks[lane] = self._mask_readers[lane](infos[lane])
        observations = thaw(self._observations, self._space)
        picked = pick_infos(infos, lanes.info_keys)
        ended = lanes.record(Outcome(rewards, observations, endings[0], endings[1], picked))
        lanes.show(observations, stack_masks(self._masks))
        if len(owing := ended[lanes.quotas[ended] > 0]):
            self._reset(owing, None)

    def _reset(self, rows: Array, seed: int | None) -> None:
        for lane in rows.tolist():
            observation, info = self._envs[lane].reset(seed=None if seed is None else seed + lane)
            self._observations[lane] = self._freeze(observation)
            self._masks[lane] = self._mask_readers[lane](info)
        self._lanes.show(thaw(self._observations, self._space), stack_masks(self._masks))
        self._lanes.begin(rows)
