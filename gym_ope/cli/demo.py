"""`demo`: every evaluator on a task whose answer is known."""

from typing import Annotated

import typer

import gym_ope
from gym_ope.cli.plumbing import Result
from gym_ope.cli.scoring import Seed, evaluator_classes, facts_of

_ENV, _GAMMA = "SparseGrid-v0", 0.98


def demo(
    episodes: Annotated[int, typer.Option("--episodes", "-n", min=1, help="To log.")] = 1000,
    seed: Seed = 0,
) -> Result:
    """Print each evaluator beside the exact value, on a grid."""
    from gym_ope.evaluators.base import solve
    from gym_ope.inference.comparison import aligned
    from gym_ope.nuisance.log import Log
    from gym_ope.nuisance.problem import Problem
    from gym_ope.progress import track

    behaviour, target = (gym_ope.reference_policy(_ENV, "safe", epsilon=e) for e in (0.3, 0.1))
    data = gym_ope.collect(_ENV, behaviour, episodes, seed=seed)
    exact = gym_ope.true_value(_ENV, target, gamma=_GAMMA).value
    problem = Problem(Log(data, _GAMMA, seed), target)
    estimates = [solve(kind(), problem) for kind in track(evaluator_classes(), "Evaluators")]
    estimates.sort(key=lambda estimate: estimate.interval[0] - estimate.interval[1])  # widest first
    rows = [("evaluator", "estimate", "exact", "error", "95% interval", "verdict")]
    for estimate in estimates:
        numbers = f"{estimate.value:.3f}", f"{exact:.3f}", f"{estimate.value - exact:+.3f}"
        interval = "[{:.3f}, {:.3f}]".format(*estimate.interval)
        rows.append((estimate.evaluator, *numbers, interval, estimate.verdict))
    story = (
        f"Logged {episodes:,} episodes of {_ENV} with 30% random moves: mean return "
        f"{data.returns(_GAMMA).mean():.3f}.\n"
        f"From that log alone, what is the policy with 10% random moves worth at gamma {_GAMMA}?"
    )
    facts = {"exact": exact, "gamma": _GAMMA, "estimates": list(map(facts_of, estimates))}
    return Result(f"{story}\n\n{aligned(rows)}", facts)
