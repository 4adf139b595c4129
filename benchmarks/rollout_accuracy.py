"""How accurate `ModelRollout` is, and how often its interval covers the true value.

    python benchmarks/rollout_accuracy.py --agents DIRECTORY [--seeds 20] [--tasks CartPole Cancer]

Agents that the directory lacks are trained and saved there, which takes about a minute.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import gym_ope
from gym_ope import as_policy, reference_policy
from gym_ope.evaluators import ModelRollout


class Task(NamedTuple):
    env: gym.Env
    behaviour: Any
    targets: dict[str, Any]
    n_episodes: int
    gamma: float


def agent(directory: Path, env_id: str, algorithm: str) -> Any:
    from stable_baselines3 import DQN, PPO
    from stable_baselines3.common.env_util import make_vec_env

    path = directory / f"{env_id}-{algorithm}.zip"
    if path.exists():
        return {"PPO": PPO, "DQN": DQN}[algorithm].load(path, device="cpu")
    if algorithm == "DQN":
        model = DQN(
            "MlpPolicy", env_id, 2.3e-3, learning_starts=1000, batch_size=64, train_freq=256,
            gradient_steps=128, target_update_interval=10, exploration_fraction=0.3, seed=0,
        ).learn(16_000)  # fmt: skip
    elif env_id == "CartPole-v1":
        envs = make_vec_env(env_id, 8, seed=0)
        model = PPO("MlpPolicy", envs, 1e-3, 128, 256, seed=0).learn(30_000)
    else:
        envs = make_vec_env(env_id, 16, seed=0)
        model = PPO("MlpPolicy", envs, 2e-3, 128, 256, 4, gae_lambda=0.94, seed=0).learn(70_000)
    model.save(path)
    return model


def around_agent(directory: Path, env_id: str, algorithms: list[str], n_episodes: int) -> Task:
    agents = {name: agent(directory, env_id, name) for name in algorithms}
    targets = {f"greedy {name}": as_policy(a, deterministic=True) for name, a in agents.items()}
    behaviour = as_policy(agents["PPO"], deterministic=True, epsilon=0.3)
    return Task(gym.make(env_id), behaviour, targets, n_episodes, 0.99)


def swing_up(observations: np.ndarray) -> np.ndarray:
    """Pump energy into the pendulum, then balance it."""
    cos, sin, speed = observations.T
    pump = np.where(speed >= 0, 1, -1) * (15 * (1 - cos) - speed**2 / 2)
    return np.where(cos > 0.85, -10 * np.arctan2(sin, cos) - 2 * speed, pump).clip(-2, 2)[:, None]


def with_momentum(observations: np.ndarray) -> np.ndarray:
    return np.where(observations[:, 1] > 0, 2, 0)


def around_rule(env: gym.Env, rule: Callable[..., Any], **exploration: float) -> Task:
    behaviour = as_policy(rule, env.action_space, batched=True, **exploration)
    return Task(
        env, behaviour, {"rule": as_policy(rule, env.action_space, batched=True)}, 100, 0.99
    )


def around_reference(env: gym.Env, names: list[str], gamma: float, epsilon: float = 0.4) -> Task:
    targets = {name: reference_policy(env, name) for name in names}
    return Task(env, reference_policy(env, names[0], epsilon=epsilon), targets, 50, gamma)


def cancer(noise: float) -> Task:
    env = gym.make("Cancer-v0", start_variation=0.1, noise=noise)
    return around_reference(env, ["first_10", "every_third", "always"], 0.95)


def hiv(target: str, epsilon: float) -> Task:
    return around_reference(gym.make("HIV-v0", start_variation=0.05), [target], 0.98, epsilon)


TASKS: dict[str, Callable[[Path], Task]] = {
    "CartPole": lambda agents: around_agent(agents, "CartPole-v1", ["PPO", "DQN"], 200),
    "Acrobot": lambda agents: around_agent(agents, "Acrobot-v1", ["PPO"], 100),
    "Pendulum": lambda _: around_rule(gym.make("Pendulum-v1"), swing_up, noise=1.0),
    "MountainCar": lambda _: around_rule(gym.make("MountainCar-v0"), with_momentum, epsilon=0.3),
    "Cancer": lambda _: cancer(0.0),
    "NoisyCancer": lambda _: cancer(0.05),
    "HIV-feedback-0.05": lambda _: hiv("feedback", 0.05),
    "HIV-feedback-0.4": lambda _: hiv("feedback", 0.4),
    "HIV-cycle-0.4": lambda _: hiv("cycle", 0.4),
}


def measure(name: str, task: Task, seeds: range) -> None:
    results: dict[str, list[tuple[float, ...]]] = {target: [] for target in task.targets}
    for seed in seeds:
        data = gym_ope.collect(task.env, task.behaviour, task.n_episodes, seed=seed)
        for target, policy in task.targets.items():
            started = time.process_time()
            estimate = ModelRollout().evaluate(data, policy, gamma=task.gamma, seed=seed)
            seconds = time.process_time() - started
            results[target].append((estimate.value, *estimate.interval, seconds, data.n_steps))
    for target, policy in task.targets.items():
        truth = gym_ope.true_value(task.env, policy, gamma=task.gamma, n_episodes=4000, seed=10**6)
        values, lows, highs, seconds, steps = np.array(results[target]).T
        size = abs(truth)
        covered = np.count_nonzero((lows <= truth) & (truth <= highs))
        print(
            f"| {name}, {target} | {steps.mean():,.0f} | {float(truth):.4g} "
            f"| {np.sqrt(np.mean((values - truth) ** 2)) / size:.2%} | {covered}/{len(seeds)} "
            f"| {np.median(highs - lows) / size:.1%} | {np.median(seconds):.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--agents", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print("| Task, target | Steps | Value | Relative RMSE | Covered | Median width | CPU seconds |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.tasks:
        measure(name, TASKS[name](arguments.agents), seeds)


if __name__ == "__main__":
    main()
