"""How `collect` plays its episodes: in the quickest batch of envs that acts like the one given."""

import copy
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
import joblib
import numpy as np
from gymnasium.vector import VectorEnv

from gym_ope.batches import Array
from gym_ope.data import Dataset
from gym_ope.policies.randomness import seeded_globals
from gym_ope.recording.behaviour import tracker_for
from gym_ope.recording.buffers import EpisodeBuffer, VectorEpisodeBuffer
from gym_ope.recording.facts import (
    describe,
    is_vec_env,
    layers,
    raw_layer,
    skip_meter_for,
)
from gym_ope.recording.masks import mask_reader, stack_masks
from gym_ope.recording.native import Factory, Maker, native_form, stock_factory
from gym_ope.recording.steps import chosen_keys, packer, pick_infos, unpack
from gym_ope.recording.vector import Driver, VectorEnvDriver

Result = TypeVar("Result")

LONGEST_EPISODE = 100_000  # where the env has no time limit
_NATIVE_ENVS = 2048
_FEWEST_COPIES, _MOST_COPIES = 32, 128
_FAR_SEED = 2**30 + 12345  # unlike any that an env may have been built with
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_ROUNDS_A_WAVE = 256


class FoundRandomError(Exception):
    """A function turned out to sample, so its actions so far were wrongly logged as certain."""


class EnvRunner:
    """Plays episodes in waves of up to `wave_size`.

    It uses the `n_envs` envs that it was given. Where that is None it makes one for each episode
    of a wave, which it can do in another process too.
    """

    def __init__(
        self,
        env: Any,
        factory: Factory | None,
        policy: Any,
        n_episodes: int,
        info_keys: Sequence[str],
    ) -> None:
        self.metadata, self.behaviour = describe(raw_layer(env)), tracker_for(policy, env)
        self._info_keys = chosen_keys(info_keys)
        self.n_envs: int | None = None
        self._open: Callable[[VectorEpisodeBuffer, list[Any]], Driver]
        is_single, horizon = isinstance(env, gym.Env), self.metadata.horizon
        if is_single and not self._info_keys and (make := native_form(env, horizon)):
            self._open, self.wave_size = partial(_native, make), _NATIVE_ENVS
        elif is_single and (stock := stock_factory(env, horizon)):
            # Four waves where there are episodes enough, so that workers have something to share.
            size = min(max(-(-n_episodes // 4), _FEWEST_COPIES), _MOST_COPIES)
            self._open, self.wave_size = partial(_copies, stock), size
        elif is_single and factory and _makes_independent_envs(factory):
            self._open, self.wave_size = partial(_copies, factory), _FEWEST_COPIES
        else:
            self.n_envs = n_envs = 1 if is_single else int(env.num_envs)
            self._open, self.wave_size = partial(_given, env), n_envs * _ROUNDS_A_WAVE

    def run(
        self,
        waves: Iterable[tuple[int, np.random.SeedSequence]],
        summarise: Callable[[Dataset], Result],
    ) -> list[Result]:
        """Play each wave's number of episodes from its seed, and `summarise` its log."""
        made: list[Any] = []
        results, skip_meter = [], None
        try:
            for size, seeds in waves:
                n_envs, tracker = self.n_envs or size, copy.copy(self.behaviour)
                quotas = (size + np.arange(n_envs)[::-1]) // n_envs
                buffer = VectorEpisodeBuffer(
                    EpisodeBuffer(self.metadata), n_envs, tracker, self._info_keys, quotas
                )
                driver = self._open(buffer, made)
                skip_meter = buffer.episodes.skip_meter = skip_meter or skip_meter_for(
                    driver.env, self.metadata.horizon
                )
                self._play(driver, buffer, np.random.default_rng(seeds))
                results.append(summarise(buffer.episodes.as_recorded()))
        finally:
            for env in made:
                env.close()
        return results

    def _play(self, driver: Driver, buffer: VectorEpisodeBuffer, rng: np.random.Generator) -> None:
        env_seed, global_seed = rng.integers(2**31 - len(buffer), size=2).tolist()
        policy = self.behaviour.policy
        samples_only = policy.samples_only
        with seeded_globals(global_seed):
            driver.start(env_seed)
            while buffer.wants_more:
                if buffer.n_logging:  # otherwise the env is only resetting, and ignores the actions
                    actions = buffer.choose(rng)
                if policy.samples_only != samples_only:
                    raise FoundRandomError
                driver.advance(actions)
                if self.metadata.horizon is None and buffer.steps.max() > LONGEST_EPISODE:
                    raise ValueError(
                        f"An episode ran past {LONGEST_EPISODE:,} steps in an env with no time "
                        "limit. Pass horizon=..., or make the env with max_episode_steps=...."
                    )


def _native(make: Maker, buffer: VectorEpisodeBuffer, made: list[Any]) -> Driver:
    made[:] = [make(len(buffer))]
    return VectorEnvDriver(made[0], buffer)


def _copies(make: Factory, buffer: VectorEpisodeBuffer, made: list[Any]) -> Driver:
    made += [make() for _ in range(len(buffer) - len(made))]
    return _SequentialDriver(made[: len(buffer)], buffer)


def _given(env: Any, buffer: VectorEpisodeBuffer, _: list[Any]) -> Driver:
    if is_vec_env(env):
        from gym_ope.recording.vec_env import VecEnvDriver  # loads torch

        return VecEnvDriver(env, buffer)
    return (
        VectorEnvDriver(env, buffer)
        if isinstance(env, VectorEnv)
        else _SequentialDriver([env], buffer)
    )


def _makes_independent_envs(factory: Factory) -> bool:
    """False if two of its envs are one, or hold generators that would make the same draws."""
    with closing(factory()) as first, closing(factory()) as second:
        shared = _generator_states(first, _FAR_SEED) & _generator_states(second, _FAR_SEED + 1)
        return first.unwrapped is not second.unwrapped and not shared


def _generator_states(env: gym.Env[Any, Any], seed: int) -> set[str]:
    env.reset(seed=seed)
    values = (value for layer in layers(env) for value in vars(layer).values())
    return {joblib.hash(value) for value in values if isinstance(value, _GENERATORS)}


class _SequentialDriver(Driver):
    """StepColumns single envs in turn. Unlike a vector env, it rests those that owe no episode."""

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], buffer: VectorEpisodeBuffer) -> None:
        self._envs, self._buffer, self._space = envs, buffer, envs[0].observation_space
        self._pack = packer(self._space)
        self.env = envs[0]
        self._mask_readers = [mask_reader(env) for env in envs]
        self._observations: list[Any] = [None] * len(envs)
        self._masks: list[Array | None] = [None] * len(envs)

    def start(self, seed: int) -> None:
        self._reset(np.arange(len(self._envs)), seed)

    def advance(self, actions: Array) -> None:
        buffer, n_envs = self._buffer, len(self._envs)
        rewards, endings = np.zeros(n_envs), np.zeros((2, n_envs), bool)
        infos: list[dict[str, Any]] = [{}] * n_envs
        choices = actions.tolist() if actions.ndim == 1 else actions
        for row in np.flatnonzero(buffer.live).tolist():
            result = self._envs[row].step(choices[row])
            observation, rewards[row], terminated, truncated, infos[row] = result
            self._observations[row] = self._pack(observation)
            if terminated or truncated:
                endings[:, row] = terminated, truncated
            else:
                self._masks[row] = self._mask_readers[row](infos[row])
        observations = unpack(self._observations, self._space)
        picked = pick_infos(infos, buffer.info_keys)
        ended = buffer.record(rewards, observations, endings[0], endings[1], picked)
        buffer.observe(observations, stack_masks(self._masks))
        if len(owing := ended[buffer.quotas[ended] > 0]):
            self._reset(owing, None)

    def _reset(self, rows: Array, seed: int | None) -> None:
        for row in rows.tolist():
            observation, info = self._envs[row].reset(seed=None if seed is None else seed + row)
            self._observations[row] = self._pack(observation)
            self._masks[row] = self._mask_readers[row](info)
        self._buffer.observe(unpack(self._observations, self._space), stack_masks(self._masks))
        self._buffer.begin(rows)
