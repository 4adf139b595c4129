"""`collect`: run a policy for a fixed number of whole episodes, many at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import ThreadingBackend, get_active_backend

from gym_ope.data import Dataset
from gym_ope.data.episodes import end_truncated, shows_time_limit
from gym_ope.progress import track
from gym_ope.recording.facts import check_count, is_vec_env
from gym_ope.recording.native import Factory, limited
from gym_ope.recording.runner import EnvRunner, FoundRandomError, Result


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
        horizon = check_count("horizon", horizon)
        env = gym.wrappers.TimeLimit(env, horizon)
    try:
        yield env, partial(limited, factory, horizon) if factory else None
    finally:
        if is_made:
            env.close()


def _is_env(obj: Any) -> bool:
    return isinstance(obj, gym.Env | VectorEnv) or is_vec_env(obj)


def play(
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
    n_episodes = check_count("n_episodes", n_episodes)
    runner = EnvRunner(env, factory, policy, n_episodes, info_keys)
    sizes = _wave_sizes(n_episodes, runner.wave_size, runner.metadata.horizon)
    waves = list(zip(sizes, np.random.SeedSequence(seed).spawn(len(sizes)), strict=True))
    n_workers = min(_count_processes(n_jobs), len(waves))
    # Each worker would get a copy of a sampling function's generator, and repeat its draws.
    if n_workers > 1 and runner.n_envs is None and not runner.behaviour.policy.samples_only:
        shares = np.array_split(np.arange(len(waves)), n_workers)
        tasks = (delayed(runner.run)([waves[i] for i in share], summarise) for share in shares)
        with suppress(FoundRandomError):
            return [result for results in Parallel(n_jobs)(tasks) for result in results]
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
