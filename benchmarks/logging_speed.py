"""How fast `collect` is, what `RecordTrajectories` adds to a loop, and how fast a CSV is read.

Run with `python benchmarks/logging_speed.py [collect] [envs] [record] [tables]`. Times are CPU
seconds on one thread, the best of several runs, and include building the `Dataset`.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import torch
from rich.console import Console
from rich.table import Table
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor

import gym_ope

ENV = "CartPole-v1"
# Each env, and the largest number of episodes that is quick enough to time.
OTHER_ENVS = {
    "FrozenLake-v1": 10_000,
    "Taxi-v4": 1000,
    "SparseGrid-v0": 10_000,
    "Sepsis-v0": 10_000,
    "Cancer-v0": 10_000,
    "HIV-v0": 100,
    "Pendulum-v1": 100,
    "Acrobot-v1": 100,
}


def seconds_a_step(*runs, repeats=7):
    """The best time of each run, which returns its step count. They take turns, to share noise."""
    best = [np.inf] * len(runs)
    for _ in range(repeats):
        for index, run in enumerate(runs):
            start = time.process_time()
            n_steps = run()
            best[index] = min(best[index], (time.process_time() - start) / n_steps)
    return best


def predict_loop(model, env_id, n_steps=1000):
    def act(observation):
        return model.predict(observation)[0][()]

    return loop(gym.make(env_id), act, n_steps)


def bare_loop(make, n_steps=4000):
    env = make()
    action = env.action_space.sample()
    return loop(env, lambda _: action, n_steps)


def collected(make_env, model, n_episodes):
    return gym_ope.collect(make_env(), model, n_episodes, seed=0).n_steps


def make_env(n_envs):
    return gym.make(ENV) if n_envs is None else gym.make_vec(ENV, n_envs, "sync")


def rehearse(policy, n_envs, n_steps):
    """The policy's predictions along one run, so that timed runs can leave its own time out."""
    predictions = []

    def act(observation):
        action, _ = policy.predict(observation)
        predictions.append((action, policy.last_prediction))
        return action

    loop(make_env(n_envs), act, n_steps)
    return predictions


def loop(env, act, n_steps):
    is_single = isinstance(env, gym.Env)
    observation, _ = env.reset(seed=0)
    for _ in range(n_steps):
        observation, _, terminated, truncated, _ = env.step(act(observation))
        if is_single and (terminated or truncated):
            observation, _ = env.reset()
    return n_steps


def replayed(policy, predictions, n_envs, recording):
    """The rehearsed run again: bare, or recorded "in memory" or "on disk"."""
    env, upcoming = make_env(n_envs), iter(predictions)

    def act(_):
        action, policy.last_prediction = next(upcoming)
        return action

    with tempfile.TemporaryDirectory() as path:
        if recording:
            env = gym_ope.RecordTrajectories(
                env, policy, path=path if recording == "on disk" else None
            )
        loop(env, act, len(predictions))
        if recording == "in memory":
            assert env.dataset.reference_log_propensities is None  # no second network pass
        env.close()
    return len(predictions)


def live(policy, n_steps=50_000):
    """CPU seconds in each env: bare, recorded in memory and on disk. The policy really runs.

    The envs take turns, and a fourth turn does nothing, to measure the cost of the clock.
    """
    seconds, clock = np.zeros(4), time.thread_time
    with tempfile.TemporaryDirectory() as path:
        recorders = [
            gym_ope.RecordTrajectories(gym.make(ENV), policy, path=p) for p in (None, path)
        ]
        envs = [gym.make(ENV), *recorders, None]
        observations = [env.reset(seed=0)[0] for env in [*envs[:3], gym.make(ENV)]]
        for _ in range(n_steps):
            for index, env in enumerate(envs):
                action, _ = policy.predict(observations[index])
                start = clock()
                if env:
                    observation, _, terminated, truncated, _ = env.step(action)
                    observations[index] = env.reset()[0] if terminated or truncated else observation
                elapsed = clock() - start
                seconds[index] += elapsed
        for index, finish in ((1, lambda: envs[1].dataset), (2, envs[2].close)):
            start = clock()
            finish()
            seconds[index] += clock() - start
    return (seconds[:3] - seconds[3]) / n_steps


def time_collect(model):
    def clipped():
        return gym.wrappers.ClipReward(gym.make(ENV), 0, 1)

    counts = (10, 100, 1000, 10_000)
    cases = {f"from an id, {count:,} episodes": (partial(str, ENV), count) for count in counts}
    cases["a gym.make instance, 1,000 episodes"] = partial(gym.make, ENV), 1000
    cases["under Monitor, 1,000 episodes"] = lambda: Monitor(gym.make(ENV)), 1000
    cases["under ClipReward, from a factory, 500 episodes"] = lambda: clipped, 500
    runs = {"the predict loop": partial(predict_loop, model, ENV)}
    runs |= {name: partial(collected, make, model, count) for name, (make, count) in cases.items()}
    runs["that wrapped env alone, with no policy"] = partial(bare_loop, clipped)
    times = seconds_a_step(*runs.values())
    table = Table("collect with a PPO agent", "steps/s", "times the predict loop")
    for name, seconds in zip(runs, times, strict=True):
        table.add_row(name, f"{1 / seconds:,.0f}", f"{times[0] / seconds:.0f}")
    return table


def time_envs(_):
    counts = (10, 100, 1000, 10_000)
    names = (f"{count:,}" for count in counts)
    table = Table("times the predict loop", "the env alone", *names, title="episodes")
    for env_id, most in OTHER_ENVS.items():
        model = PPO("MlpPolicy", env_id, seed=0)
        runs = [partial(collected, partial(str, env_id), model, n) for n in counts if n <= most]
        alone = partial(bare_loop, partial(gym.make, env_id))
        slow, *times = seconds_a_step(partial(predict_loop, model, env_id), alone, *runs, repeats=3)
        table.add_row(env_id, *(f"{slow / seconds:.1f}" for seconds in times))
    return table


def time_recorder(model):
    policy, places = gym_ope.as_policy(model, epsilon=0.1, seed=0), ("in memory", "on disk")
    table = Table("RecordTrajectories", "bare step, microseconds", *(f"ratio {p}" for p in places))
    rows = {}
    for name, n_envs, n_steps in (("one env", None, 50_000), ("8 sync envs", 8, 6000)):
        predictions = rehearse(policy, n_envs, n_steps)
        runs = [partial(replayed, policy, predictions, n_envs, place) for place in (None, *places)]
        rows[f"{name}, replayed"] = seconds_a_step(*runs)
    rows["one env, live"] = live(policy)
    for name, (bare, *recorded) in rows.items():
        table.add_row(name, f"{bare * 1e6:.1f}", *(f"{time / bare:.2f}" for time in recorded))
    return table


def frames(n_rows):
    """Tables of episodes of 20 steps, by what their cells hold."""
    rng, (episode, step) = np.random.default_rng(0), np.divmod(np.arange(n_rows), 20)
    common = {"episode": episode, "step": step, "action": rng.integers(4, size=n_rows)}
    reals = [f"{stem}_{i}" for stem in ("observation", "next_observation") for i in range(4)]
    counts = {name: rng.integers(100, size=n_rows) for name in ("observation", "reward")}
    clinic = {
        "episode": np.char.add("P", episode.astype(str)),
        "step": np.datetime64("2024-01-01", "s") + 14_400 * step + 61 * episode,
        "observation_0": rng.choice(["icu", "general", "home"], n_rows),
        "observation_1": rng.normal(80, 10, n_rows).round(1),
        "action": rng.choice(["none", "antibiotic"], n_rows),
        "reward": rng.normal(size=n_rows).round(2),
    }
    return {
        "whole numbers": pd.DataFrame(common | counts),
        "reals": pd.DataFrame(common | {n: rng.normal(size=n_rows) for n in [*reals, "reward"]}),
        "labels and times, shuffled": pd.DataFrame(clinic).sample(frac=1, random_state=0),
    }


def time_tables(_):
    def read(reader, path):
        reader(path)
        return 1

    table = Table("CSV", "rows", "from_table, ms", "times pandas.read_csv")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.csv"
        runs = [partial(read, reader, path) for reader in (gym_ope.Dataset.from_table, pd.read_csv)]
        for n_rows in (10_000, 1_000_000):
            for name, frame in frames(n_rows).items():
                pyarrow.csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False), path)
                ours, plain = seconds_a_step(*runs, repeats=3)
                table.add_row(name, f"{n_rows:,}", f"{ours * 1e3:,.0f}", f"{ours / plain:.1f}")
    return table


def main():
    torch.set_num_threads(1)
    model = PPO("MlpPolicy", ENV, seed=0).learn(8192)
    parts = {
        "collect": time_collect,
        "envs": time_envs,
        "record": time_recorder,
        "tables": time_tables,
    }
    for name in sys.argv[1:] or parts:
        Console().print(parts[name](model))


if __name__ == "__main__":
    main()
