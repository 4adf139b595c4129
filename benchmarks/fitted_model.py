"""What a kept model costs on Hopper: a new process with a warm cache, and a step of its env.

    python benchmarks/fitted_model.py CHECKOUT

CHECKOUT is as for zoo.py, whose pooled log this uses. Run it with OMP_NUM_THREADS=1.
"""

import argparse
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import zoo
from speed_tools import best_times, in_new_process, print_head, print_row, timed

import gym_ope
from gym_ope.evaluators import Auto

ENVS, STEPS = 1024, 20


def fit_and_score(folder: Path, target) -> tuple[float, float, float, tuple]:
    """Seconds to import torch, to get the model and to score the target; and the answer."""
    data, auto = gym_ope.load(folder / "log"), Auto(cache=folder / "fits")
    importing, _ = timed(lambda: __import__("torch"))
    fitting, _ = timed(lambda: gym_ope.fit(data, cache=folder / "fits"))
    policy = gym_ope.as_policy(target, data.action_space, batched=True)
    scoring, found = timed(lambda: auto.evaluate(data, policy))
    return importing, fitting, scoring, (found.value, *found.interval)


def stepper(envs):
    envs.reset(seed=0)
    actions = np.random.default_rng(0).uniform(-1, 1, envs.action_space.shape).astype("f")
    return lambda: [envs.step(actions) for _ in range(STEPS)]


def real_steps(env: gym.Env, actions: np.ndarray) -> None:
    env.reset(seed=0)
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--folder", type=Path, help="Keeps the log and the cache.")
    arguments = parser.parse_args()
    env = gym.make("Hopper-v5", max_episode_steps=zoo.HORIZON)
    loggers, targets = zoo.cast(arguments.checkout, env.spec.id, "pooled")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        if not (folder / "log").exists():
            zoo.noisy_log(env, loggers, 100_000, seed=1).save(folder / "log")
        print_head("Cache", "Importing torch", "Fit or load", "Scoring", "Value and interval")
        for name in ("cold", "warm"):
            *seconds, answer = in_new_process(fit_and_score, folder, targets[4])
            print_row(name, *(f"{x:.2f}" for x in seconds), ", ".join(map(repr, answer)))
        model = gym_ope.fit(folder / "log", cache=folder / "fits")
        print(f"\nThe entry has {next((folder / 'fits').iterdir()).stat().st_size / 1e6:.0f} MB.")
    print(model)
    actions = np.random.default_rng(0).uniform(-1, 1, (2000, 3))
    runs = stepper(model.vector_env(ENVS)), stepper(model.vector_env(1))
    seconds = best_times(*runs, lambda: real_steps(env, actions), repeats=5)
    rates = np.divide([ENVS * STEPS, STEPS, len(actions)], seconds)
    print_head("Env", "Steps a second", "Against Hopper-v5")
    for name, rate in zip((f"vector_env({ENVS})", "one episode", "Hopper-v5"), rates, strict=True):
        print_row(name, f"{rate:,.0f}", f"{rate / rates[-1]:.2f}x")


if __name__ == "__main__":
    main()
