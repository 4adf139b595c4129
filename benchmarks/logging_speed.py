"""How fast `collect` is, and what `RecordTrajectories` adds to a loop, on CartPole.

Run with `python benchmarks/logging_speed.py`. Times are CPU seconds on one thread, the best of
several runs, and include building the `Dataset`.
"""

import tempfile
import time
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from stable_baselines3 import PPO

import gym_ope

ENV = "CartPole-v1"
REPEATS = 7


def seconds_a_step(*runs):
    """The best time of each run, which returns its step count. They take turns, to share noise."""
    best = [np.inf] * len(runs)
    for _ in range(REPEATS):
        for index, run in enumerate(runs):
            start = time.process_time()
            n_steps = run()
            best[index] = min(best[index], (time.process_time() - start) / n_steps)
    return best


def predict_loop(model, n_steps=2000):
    env = gym.make(ENV)
    observation, _ = env.reset(seed=0)
    for _ in range(n_steps):
        observation, _, terminated, truncated, _ = env.step(model.predict(observation)[0])
        if terminated or truncated:
            observation, _ = env.reset()
    return n_steps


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


def main():
    torch.set_num_threads(1)
    model = PPO("MlpPolicy", ENV, seed=0).learn(8192)

    table = Table("collect with a PPO agent", "steps/s", "times the predict loop")
    cases = {
        "from an id, 1,000 episodes": (partial(str, ENV), 1000),
        "from an id, 100 episodes": (partial(str, ENV), 100),
        "a wrapped env, 500 episodes": (lambda: gym.wrappers.ClipReward(gym.make(ENV), 0, 1), 500),
    }
    runs = [partial(collected, make, model, count) for make, count in cases.values()]
    times = seconds_a_step(partial(predict_loop, model), *runs)
    for name, seconds in zip(["the predict loop", *cases], times, strict=True):
        table.add_row(name, f"{1 / seconds:,.0f}", f"{times[0] / seconds:.0f}")
    Console().print(table)

    policy, places = gym_ope.as_policy(model, epsilon=0.1, seed=0), ("in memory", "on disk")
    table = Table("RecordTrajectories", "bare step, microseconds", *(f"ratio {p}" for p in places))
    for name, n_envs, n_steps in (("one env", None, 50_000), ("8 sync envs", 8, 6000)):
        predictions = rehearse(policy, n_envs, n_steps)
        runs = [partial(replayed, policy, predictions, n_envs, place) for place in (None, *places)]
        bare, *recorded = seconds_a_step(*runs)
        table.add_row(name, f"{bare * 1e6:.1f}", *(f"{time / bare:.2f}" for time in recorded))
    Console().print(table)


if __name__ == "__main__":
    main()
