"""The study of Gottesman et al. (2019): single models, mixtures and importance sampling.

    python benchmarks/mixture_study.py [--replications 30] [--domains Cancer HIV]

Errors are root mean squares over fresh logs, relative to the true value, with standard errors.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import gym_ope
from gym_ope import Dataset, as_policy, reference_policy
from gym_ope.evaluators import IS, PDIS, Evaluator, GreedyMoE, MCTSMoE, ModelRollout
from gym_ope.evaluators.base import solve
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem

GAP_HEIGHT = 0.0  # of Acrobot's tip, which starts at -2 and must reach 1
WHOLE_EPISODES = 10


class Domain(NamedTuple):
    env: gym.Env
    behaviour: Any
    target: Any
    gamma: float
    true_model: Callable[..., Any] | None
    n_episodes: int = 50
    parametric: Any = "linear"
    damage: Callable[[Dataset], Dataset] = lambda data: data


def medical(env_id: str, name: str, gamma: float, **options: float) -> Domain:
    env = gym.make(env_id, **options)
    policies = (reference_policy(env, name, epsilon=epsilon) for epsilon in (0.4, 0.0))
    return Domain(env, *policies, gamma, getattr(env.unwrapped, "transition", None))


def navigation() -> Domain:
    env = gym.make("Navigation-v0", start_variation=0.1, noise=0.02)
    policies = (reference_policy(env, name) for name in ("behaviour", "target"))
    return Domain(env, *policies, 1.0, env.unwrapped.transition, 50, env.unwrapped.crude_model)


def acrobot() -> Domain:
    env = gym.make("Acrobot-v1", max_episode_steps=150)
    policies = (as_policy(pump, env.action_space, batched=True, epsilon=e) for e in (0.4, 0.0))
    heavier = gym.make("Acrobot-v1").unwrapped
    heavier.LINK_MASS_2 *= 1.25
    true, wrong = (partial(acrobot_step, own) for own in (env.unwrapped, heavier))
    return Domain(env, *policies, 1.0, true, 30, wrong, with_gap)


def pump(observations: np.ndarray) -> np.ndarray:
    return np.where(observations[:, 5] > 0, 2, 0)


def tip_height(observations: np.ndarray) -> np.ndarray:
    cos1, sin1, cos2, sin2 = observations.T[:4]
    return -cos1 - (cos1 * cos2 - sin1 * sin2)


def acrobot_step(env: Any, observations: np.ndarray, actions: np.ndarray) -> tuple:
    """The env's own Runge-Kutta step, on a batch."""
    cos1, sin1, cos2, sin2, *speeds = observations.astype(float).T
    state = np.array([np.arctan2(sin1, cos1), np.arctan2(sin2, cos2), *speeds])
    slopes = [np.zeros_like(state)]
    for share in (0, 0.5, 0.5, 1):
        slopes.append(
            np.array(env._dsdt([*(state + share * env.dt * slopes[-1]), actions - 1])[:4])
        )
    first, second, *speeds = state + env.dt * np.average(slopes, 0, [0, 1, 2, 2, 1])
    after = np.column_stack([np.cos(first), np.sin(first), np.cos(second), np.sin(second), *speeds])
    after = after.clip(env.observation_space.low, env.observation_space.high)
    ended = tip_height(after) > 1
    return after, ended - 1.0, ended


def with_gap(data: Dataset) -> Dataset:
    """Cut all but a few episodes off where the tip first rises above `GAP_HEIGHT`."""
    highs = np.cumsum(tip_height(data.observations) > GAP_HEIGHT)
    kept = (highs == highs[data.offsets[data.episodes]]) | (data.episodes < WHOLE_EPISODES)
    names = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
    return Dataset.from_arrays(
        **{name: getattr(data, name)[kept] for name in (*names, "log_propensities")},
        episode=data.episodes[kept],
        observation_space=data.observation_space,
        action_space=data.action_space,
        horizon=data.horizon,
    )


DOMAINS: dict[str, Callable[[], Domain]] = {
    "Cancer": partial(medical, "Cancer-v0", "first_10", 0.95),
    "VariedCancer": partial(medical, "Cancer-v0", "first_10", 0.95, start_variation=0.1),
    "HIV": partial(medical, "HIV-v0", "cycle", 0.98, start_variation=0.05),
    "Navigation": navigation,
    "Acrobot": acrobot,
    "NoisyCancer": partial(medical, "Cancer-v0", "first_10", 0.95, start_variation=0.1, noise=0.05),
    "Sepsis": lambda: medical("Sepsis-v0", "antibiotics", 1.0)._replace(n_episodes=500),
}


def talks_methods(domain: Domain) -> dict[str, Evaluator]:
    """One parametric model, and its mixtures with the nearest logged transition."""
    pair = domain.parametric, "nearest"
    return {
        "parametric": ModelRollout(model=domain.parametric),
        "greedy": GreedyMoE(experts=pair),
        "MCTS": MCTSMoE(switch_penalty=1, experts=pair),
        "MCTS, default penalty": MCTSMoE(experts=pair),
        "MCTS, three experts": MCTSMoE(experts=["neural", "nearest", domain.parametric]),
        "networks": ModelRollout(model="neural"),
        "MCTS, true errors": MCTSMoE(true_model=domain.true_model, experts=pair),
    }


def methods(domain: Domain) -> dict[str, Evaluator]:
    return {
        **(talks_methods(domain) if domain.true_model else {}),
        "nearest": ModelRollout(model="nearest"),
        "ModelRollout()": ModelRollout(),
        "GreedyMoE()": GreedyMoE(),
        "MCTSMoE()": MCTSMoE(),
        "IS": IS(),
        "WIS": IS(weighted=True),
        "PDIS": PDIS(),
        "WPDIS": PDIS(weighted=True),
    }


def replicate(domain: Domain, evaluators: dict[str, Evaluator], seed: int) -> list[tuple]:
    """Each method's own value, corrected value, interval and CPU seconds, from shared fits."""
    data = gym_ope.collect(domain.env, domain.behaviour, domain.n_episodes, seed=seed)
    problem, rows = Problem(FittedLog(domain.damage(data), domain.gamma, seed), domain.target), []
    for evaluator in evaluators.values():
        started = time.process_time()
        estimate = solve(evaluator, problem)
        own = estimate.diagnostics.get("model_value", estimate.value)
        rows.append((own, estimate.value, *estimate.interval, time.process_time() - started))
    return rows


def root_mean_square(errors: np.ndarray) -> str:
    squares = errors**2
    root = np.sqrt(squares.mean())
    return f"{root:.2%} ± {squares.std(ddof=1) / np.sqrt(len(errors)) / (2 * root):.2%}"


def mse_ratio(errors: np.ndarray, others: np.ndarray) -> str:
    """With the standard error of a ratio of paired means."""
    ratio = np.mean(errors**2) / np.mean(others**2)
    spread = np.std(errors**2 - ratio * others**2, ddof=1) / np.mean(others**2)
    return f"{ratio:.3g} ± {spread / np.sqrt(len(errors)):.2g}"


def study(name: str, domain: Domain, evaluators: dict[str, Evaluator], seeds: range) -> None:
    truth = gym_ope.true_value(
        domain.env, domain.target, gamma=domain.gamma, n_episodes=4000, seed=10**6
    )
    results = np.array([replicate(domain, evaluators, seed) for seed in seeds])
    print(f"\n{name}: {truth!r}, {len(seeds)} logs of {domain.n_episodes} episodes\n")
    print(
        "| Method | RMSE | Bias | Corrected | Covered | Median width | Seconds |\n"
        + "|---" * 7
        + "|"
    )
    errors, size = {}, abs(truth)
    for method, (values, corrected, lows, highs, seconds) in zip(
        evaluators, results.transpose(1, 2, 0), strict=True
    ):
        errors[method] = own = (values - truth) / size
        print(
            f"| {method} | {root_mean_square(own)} | {own.mean():.2%} "
            f"| {root_mean_square((corrected - truth) / size)} "
            f"| {np.count_nonzero((lows <= truth) & (truth <= highs))}/{len(seeds)} "
            f"| {np.median(highs - lows) / size:.1%} | {seconds.mean():.2f} |"
        )
    print()
    for method, *rivals in [
        ("MCTS", "parametric", "nearest"),
        ("MCTS", "greedy"),
        ("MCTS, default penalty", "parametric", "nearest"),
        ("MCTS, three experts", "networks", "parametric", "nearest"),
        ("MCTS, true errors", "MCTS"),
        ("MCTSMoE()", "ModelRollout()", "nearest"),
        ("MCTSMoE()", "MCTS"),
    ]:
        if {method, *rivals} <= set(errors):
            best = min(rivals, key=lambda rival: np.mean(errors[rival] ** 2))
            print(f"MSE of {method} over {best}: {mse_ratio(errors[method], errors[best])}")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replications", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--domains", nargs="+", choices=DOMAINS, default=list(DOMAINS))
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.replications)
    for name in arguments.domains:
        domain = DOMAINS[name]()
        study(name, domain, methods(domain), seeds)


if __name__ == "__main__":
    main()
