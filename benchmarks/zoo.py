"""Rank trained RL Zoo agents from a log of theirs. It needs mujoco and Box2D.

    python benchmarks/zoo.py CHECKOUT [--envs Hopper-v5] [--kinds pooled] [--methods Auto d3rlpy]

CHECKOUT is a clone of DLR-RM/rl-trained-agents. In a pooled log all of an env's agents take turns,
and the targets are those agents and a perturbed copy of each. In a deployed log one agent acts, and
the targets are ten perturbed successors. With gaps, every other agent logs, and the rest are the
targets. Logs have exploration noise and no propensities.
Errors and widths are shares of the spread: the best target's value less the worst's.
"""

import argparse
import pickle
import tempfile
from collections import Counter
from itertools import count, product
from pathlib import Path

import gymnasium as gym
import numpy as np
from scipy.stats import spearmanr
from speed_tools import peer, print_head, print_row, process_megabytes, timed
from zoo_agents import Actor, cast

import gym_ope
from gym_ope.benchmark.baselines import NeuralFQE
from gym_ope.evaluators import Auto, MCTSMoE, ModelRollout

GAMMA, HORIZON, NOISE = 0.99, 500, 0.2
ENVS = ["Hopper-v5", "HalfCheetah-v5", "LunarLander-v3", "BipedalWalker-v3"]
METHODS = {
    "Auto": lambda _: Auto(),
    "Auto, effort 4": lambda _: Auto(effort=4),
    "MCTSMoE": lambda _: MCTSMoE(),
    "simulator": lambda env: ModelRollout(model=heavier(env), n_rollouts=32),
    "MCTSMoE with the simulator": lambda env: MCTSMoE(
        experts=["auto", "nearest", heavier(env)], n_rollouts=32
    ),
    "neural FQE": lambda _: NeuralFQE(),
    "d3rlpy": None,
}


def heavier(env: gym.Env):
    """A MuJoCo env's own step, with every body 10% too heavy."""
    wrong = gym.make(env.spec.id).unwrapped
    wrong.reset(seed=0)
    wrong.model.body_mass[:] *= 1.1

    def simulator(observation, action):
        positions, velocities = np.split(observation, [wrong.model.nq - 1])
        wrong.set_state(np.r_[0, positions], velocities)
        return wrong.step(action)[:3]

    return simulator


def play(env: gym.Env, choose, seed: int):
    """Each step's observation, action, next observation, reward and two flags."""
    observation, ended = env.reset(seed=seed)[0], False
    while not ended:
        action = choose(observation[None])
        successor, reward, terminated, truncated, _ = env.step(action)
        yield observation, action, successor, reward, terminated, truncated
        observation, ended = successor, terminated or truncated


def noisy_log(env: gym.Env, loggers: list[Actor], n_steps: int, seed: int) -> gym_ope.Dataset:
    rng, episodes, total = np.random.default_rng(seed), [], 0

    def explore(observations):
        action = loggers[len(episodes) % len(loggers)](observations)[0]
        if env.action_space.shape:
            return (action + NOISE * rng.standard_normal(action.shape)).clip(-1, 1).astype("f")
        return rng.integers(env.action_space.n) if rng.random() < NOISE else action

    for number in count():
        steps = list(play(env, explore, int(rng.integers(2**31))))
        episodes.append([np.full(len(steps), number), *map(np.array, zip(*steps, strict=True))])
        if (total := total + len(steps)) >= n_steps:
            break
    names = "episode observations actions next_observations rewards terminated truncated"
    return gym_ope.Dataset.from_arrays(
        **dict(zip(names.split(), map(np.concatenate, zip(*episodes, strict=True)), strict=True)),
        observation_space=env.observation_space,
        action_space=env.action_space,
        horizon=HORIZON,
    )


def true_value(env: gym.Env, target: Actor) -> tuple[float, float]:
    """With its standard error."""
    returns = []
    for seed in range(1000, 1030 if env.action_space.shape else 1100):
        rewards = [step[3] for step in play(env, lambda seen: target(seen)[0], seed)]
        returns.append(GAMMA ** np.arange(len(rewards)) @ rewards)
    return np.mean(returns), np.std(returns) / np.sqrt(len(returns))


def d3rlpy_values(data: gym_ope.Dataset, targets: list[Actor]) -> tuple[float, list[float]]:
    names = "observations", "actions", "rewards", "terminated", "truncated"
    with tempfile.TemporaryDirectory() as folder:
        arrays = [getattr(data, name) for name in names]
        (path := Path(folder, "task")).write_bytes(pickle.dumps((arrays, data.offsets, targets)))
        return peer("d3rlpy_zoo", path, GAMMA)


def score(
    method: str, env: gym.Env, data: gym_ope.Dataset, targets: list[Actor], truths: np.ndarray
) -> list:
    (values, errors), spread, intervals = truths, np.ptp(truths[0]), ["", "", ""]
    if method == "d3rlpy":
        seconds, guesses = d3rlpy_values(data, targets)
    else:
        policies = [gym_ope.as_policy(each, data.action_space, batched=True) for each in targets]
        seconds, found = timed(
            lambda: gym_ope.compare(data, policies, gamma=GAMMA, evaluator=METHODS[method](env))
        )
        estimates = [found[f"policy {place}"] for place in range(len(targets))]
        guesses, (low, high) = (
            [e.value for e in estimates],
            np.array([e.interval for e in estimates]).T,
        )
        covers = (low - 2 * errors <= values) & (values <= high + 2 * errors)
        unsupported = Counter(estimate.verdict for estimate in estimates)["unsupported"]
        width = np.median(high - low) / spread
        intervals = [f"{covers.sum()}/{len(covers)}", f"{width:.2f}", str(unsupported)]
    error, rank = np.abs(guesses - values).mean() / spread, spearmanr(guesses, values)[0]
    return [f"{error:.3f}", f"{rank:.2f}", *intervals, f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--envs", nargs="+", choices=ENVS, default=list(ENVS))
    parser.add_argument("--kinds", nargs="+", default=["pooled", "deployed"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["Auto"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    figures = "Error", "Spearman", "Covered", "Width", "Unsupported", "CPU seconds"
    print_head("Env", "Log", "Seed", "Method", *figures)
    for env_id, kind in product(arguments.envs, arguments.kinds):
        env = gym.make(env_id, max_episode_steps=HORIZON)
        loggers, targets = cast(arguments.checkout, env.spec.id, kind)
        truths = np.transpose([true_value(env, target) for target in targets])
        for seed in arguments.seeds:
            data = noisy_log(env, loggers, arguments.steps, seed)
            for method in arguments.methods:
                print_row(
                    env_id, kind, str(seed), method, *score(method, env, data, targets, truths)
                )
    print(f"\nPeak memory: {process_megabytes():,.0f} MB")


if __name__ == "__main__":
    main()
