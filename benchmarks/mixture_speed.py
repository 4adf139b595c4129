"""`MCTSMoE` on 50 HIV episodes of 200 steps, beside the plain planner of the tests.

Run `python -m benchmarks.mixture_speed` from the repository's root. Times are CPU seconds, and
both include fitting the experts and their errors.
"""

import time

import gymnasium as gym
import numpy as np

import gym_ope
from gym_ope.evaluators import MCTSMoE
from gym_ope.models.log import Log
from gym_ope.models.mixture.panel import convene
from gym_ope.models.problem import Problem
from tests.evaluators.plain_mixture import plan_episodes

GAMMA = 0.98


def plainly(evaluator: MCTSMoE, data: gym_ope.Dataset, policy: gym_ope.Policy) -> list[int]:
    problem = Problem(Log(data, GAMMA), policy)
    panel = convene(problem.log, evaluator.experts)
    settings = evaluator.handicaps(panel), evaluator.budget, evaluator.depth
    return plan_episodes(problem, panel, range(len(data)), *settings)[0]


def main() -> None:
    env = gym.make("HIV-v0", start_variation=0.05)
    target, behaviour = (gym_ope.reference_policy(env, "cycle", epsilon=e) for e in (0.0, 0.4))
    data = gym_ope.collect(env, behaviour, 50, seed=0)
    MCTSMoE().evaluate(data[:5], target)  # loads the compiled code
    print("| Experts | `MCTSMoE` | Plain | Ratio | Same choices |\n|---|---|---|---|---|")
    for experts in [("auto", "nearest"), ("linear", "nearest")]:
        evaluator, started = MCTSMoE(experts=experts, n_rollouts=len(data)), time.process_time()
        estimate = evaluator.evaluate(data, target, gamma=GAMMA)
        fast = time.process_time() - started
        choices = plainly(evaluator, data, target)
        slow = time.process_time() - started - fast
        print(
            f"| {', '.join(experts)} | {fast:.2f} | {slow:.1f} | {slow / fast:.0f}x "
            f"| {np.mean(estimate.experts == choices):.2%} |"
        )


if __name__ == "__main__":
    main()
