"""`collect`: run a policy for a fixed number of whole episodes, in the quickest batch of envs."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import joblib
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from joblib import delayed, effective_n_jobs
from joblib.parallel import ThreadingBackend, get_active_backend

from gym_ope.batches import Array
from gym_ope.data import Dataset
from gym_ope.data.episodes import end_truncated, shows_time_limit
from gym_ope.envs import checks
from gym_ope.parallel import pool
from gym_ope.policies.randomness import seeded_globals
from gym_ope.progress import track
from gym_ope.recording.behaviour import tracker_for
from gym_ope.recording.buffers import EpisodeBuffer, VectorEpisodeBuffer
from gym_ope.recording.metadata import (
    describe,
    is_vec_env,
    layers,
    mask_reader,
    raw_layer,
    skip_meter_for,
    stack_masks,
)
from gym_ope.recording.native import Factory, Maker, limited, native_form, stock_factory
from gym_ope.recording.steps import chosen_keys, packer, pick_infos, unpack
from gym_ope.recording.vector import Driver, VectorEnvDriver

LONGEST_EPISODE = 100_000  # where the env has no time limit
_NATIVE_ENVS = 2048
_FEWEST_COPIES, _MOST_COPIES = 32, 128
_FAR_SEED = 2**30 + 12345  # unlike any that an env may have been built with
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_ROUNDS_A_WAVE = 256


class FoundRandomError(Exception):
    """A function turned out to sample, so its actions so far were wrongly logged as certain."""


def collect(
    env_or_id: Any,
    policy: Any,
    n_episodes: int,
    *,
    seed: int | None = None,
    n_jobs: int | None = None,
    info_keys: Sequence[str] = (),
    horizon: int | None = None,
) -> Dataset:
    """A log of exactly `n_episodes` whole episodes of `policy`.

    Each env of the batch owes a fixed number of episodes, so short ones are not favoured. The
    log depends on `seed` and not on `n_jobs`.

    Args:
        env_or_id: An id, an env with its wrappers, a Gymnasium vector env, an SB3 `VecEnv`, or
            a function that makes a new env at each call, whose episodes are independent.
        policy: Anything that `as_policy` takes.
        n_jobs: Worker processes, which share out the episodes of a stock env or a function.
            None means one, unless `joblib.parallel_config` says otherwise.
        info_keys: The entries of each step's `info` to keep.
        horizon: A time limit to put on a single env.

    >>> data = collect("FrozenLake-v1", np.full((16, 4), 0.25), 50, seed=0)
    >>> len(data), data.horizon, bool(data.finished.all())
    (50, 100, True)
    """
    with opened(env_or_id, horizon) as (env, factory):
        logs = play(env, factory, policy, n_episodes, seed, n_jobs, lambda data: data, info_keys)
    # The last wave has seen the most of any frame skip.
    limit = max(logs[-1].horizon, *(int(log.lengths.max()) for log in logs))
    logs = [replace(log, horizon=limit) for log in logs]
    data = logs[0] if len(logs) == 1 else Dataset.concatenate(logs)
    if shows_time_limit(data):  # the env counts its own steps
        return end_truncated(replace(data, horizon=int(data.lengths.max())))
    return end_truncated(data, at_horizon_too=not data.horizon_declared)


@contextmanager
def opened(env_or_id: Any, horizon: int | None = None) -> Iterator[tuple[Any, Factory | None]]:
    """The env within `horizon` steps, and the user's factory. An env made here is closed."""
    factory = env_or_id if callable(env_or_id) and not _is_env(env_or_id) else None
    env = gym.make(env_or_id) if isinstance(env_or_id, str | EnvSpec) else env_or_id
    env = factory() if factory else env
    is_made = env is not env_or_id
    if not _is_env(env):
        raise TypeError(
            f"{env!r:.100} is not an env. Give an id, an env, a vector env or a function that "
            "makes one."
        )
    if horizon is not None:
        if not isinstance(env, gym.Env):
            raise ValueError("horizon needs a single env. Make a vector env with its time limit.")
        horizon = checks.count("horizon", horizon)
        env = gym.wrappers.TimeLimit(env, horizon)
    try:
        yield env, partial(limited, factory, horizon) if factory else None
    finally:
        if is_made:
            env.close()


def _is_env(obj: Any) -> bool:
    return isinstance(obj, gym.Env | VectorEnv) or is_vec_env(obj)


def play[Result](
    env: Any,
    factory: Factory | None,
    policy: Any,
    n_episodes: int,
    seed: int | None,
    n_jobs: int | None,
    summarise: Callable[[Dataset], Result],
    info_keys: Sequence[str] = (),
) -> list[Result]:
    """Play the episodes in waves, each with its own seed, and `summarise` each wave's log."""
    n_episodes = checks.count("n_episodes", n_episodes)
    runner = EnvRunner(env, factory, policy, n_episodes, info_keys)
    sizes = _wave_sizes(n_episodes, runner.wave_size, runner.metadata.horizon)
    waves = list(zip(sizes, np.random.SeedSequence(seed).spawn(len(sizes)), strict=True))
    n_workers = min(_count_processes(n_jobs), len(waves))
    # Each worker would get a copy of a sampling function's generator, and repeat its draws.
    if n_workers > 1 and runner.n_envs is None and not runner.behaviour.policy.samples_only:
        shares = np.array_split(np.arange(len(waves)), n_workers)
        tasks = (delayed(runner.run)([waves[i] for i in share], summarise) for share in shares)
        with suppress(FoundRandomError):
            return [result for results in pool(n_jobs)(tasks) for result in results]
    with suppress(FoundRandomError):
        return runner.run(track(waves, "Playing"), summarise)
    return runner.run(track(waves, "Playing"), summarise)  # the policy now knows that it samples


def _count_processes(n_jobs: int | None) -> int:
    """Threads would share the policy's network and the global generators, and gain nothing."""
    backend, _ = get_active_backend()
    return 1 if isinstance(backend, ThreadingBackend) else int(effective_n_jobs(n_jobs))


def _wave_sizes(n_episodes: int, most: int, horizon: int | None) -> list[int]:
    """Without a time limit, one episode goes first, so that an endless one is found cheaply."""
    pilot = [1] * (horizon is None)
    n_full, rest = divmod(n_episodes - len(pilot), most)
    return pilot + [most] * n_full + [rest] * (rest > 0)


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

    def run[Result](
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
    """Steps single envs in turn. Unlike a vector env, it rests those that owe no episode."""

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
