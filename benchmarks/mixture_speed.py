"""`MCTSMoE` on 50 HIV episodes of 200 steps, beside the plain planner of the tests.

Run `python -m benchmarks.mixture_speed` from the repository's root. Times are CPU seconds.
Both planners need the same fitted models and the same interval, so those are timed apart.
"""

import time

import gymnasium as gym
import numpy as np

import gym_ope
from gym_ope.dynamics.mixture.experts import fit_experts
from gym_ope.dynamics.simulation import simulate
from gym_ope.evaluators import MCTSMoE
from gym_ope.evaluators.base import solve
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from tests.evaluators.plain_mixture import plan_episodes


def timed(function, *arguments):
    started = time.process_time()
    return function(*arguments), time.process_time() - started


def measure(evaluator: MCTSMoE, problem: Problem) -> str:
    _, whole = timed(solve, evaluator, problem)
    experts, starts = fit_experts(problem.log, evaluator.experts), np.arange(len(problem.data))
    step = evaluator.chooser(problem, experts)
    rollouts, fast = timed(simulate, problem, experts.states, step, starts, step.rng)
    settings = evaluator.penalties(experts), evaluator.budget, evaluator.depth
    (choices, _), slow = timed(plan_episodes, problem, experts, starts, *settings)
    same = np.mean(rollouts.trajectories.infos["expert"] == choices)
    return (
        f"| {experts.models[0].name} | {fast:.2f} | {slow:.1f} | {slow / fast:.0f}x | {same:.1%} "
        f"| {whole:.1f} | {(whole - fast + slow) / whole:.0f}x |"
    )


def main() -> None:
    env = gym.make("HIV-v0", start_variation=0.05)
    target, behaviour = (gym_ope.reference_policy(env, "cycle", epsilon=e) for e in (0.0, 0.4))
    data = gym_ope.collect(env, behaviour, 50, seed=0)
    MCTSMoE().evaluate(data[:5], target)  # loads the compiled code
    print("| First expert | Planning | Plain | Ratio | Same choices | Whole call | Ratio |")
    print("|---" * 7 + "|")
    for evaluator in (MCTSMoE(), MCTSMoE(experts=["linear", "nearest"], switch_penalty=1)):
        print(measure(evaluator, Problem(FittedLog(data, 0.98), target)))


if __name__ == "__main__":
    main()
