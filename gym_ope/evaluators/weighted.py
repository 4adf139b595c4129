"""The evidence in importance weights and a control variate."""

from functools import partial
from math import inf

import numpy as np

from gym_ope.batches import Array
from gym_ope.evaluators.allowances import concluded
from gym_ope.inference import Bound, Estimate, Evidence
from gym_ope.inference.evidence import UNTRIED
from gym_ope.inference.kernel import Control
from gym_ope.inference.weighted import Scorer
from gym_ope.inference.weights import Weights
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import Ratios, weights_from


def scorer(problem: Problem, weights: Weights | None = None) -> Scorer:
    weights = problem.weights if weights is None else weights
    return Scorer(weights, problem.data.rewards, problem.gamma, problem.log.returns)


def weighted_estimate(
    problem: Problem,
    control: Control | None,
    *,
    normalised: bool,
    whole_episode: bool = False,
    ratios: Ratios | None = None,
) -> Estimate:
    """Score the log, and widen the interval for each doubt about the ratios."""
    evidence = weighted_evidence(
        problem, control, normalised=normalised, whole_episode=whole_episode, ratios=ratios
    )
    return concluded(problem, evidence)


def weighted_evidence(
    problem: Problem,
    control: Control | None,
    *,
    normalised: bool,
    whole_episode: bool = False,
    ratios: Ratios | None = None,
) -> Evidence:
    """The evidence behind `weighted_estimate`. Other plausible ratios are its rivals."""
    ratios = problem.ratios if ratios is None else ratios
    weigh = partial(weights_from, problem.log, whole_episode=whole_episode)
    usual = not whole_episode and not problem.policy.samples_only
    weights = problem.weights if usual else weigh(ratios.logs)
    rivals = {
        ("ratios", place): scorer(problem, weigh(rival)).evidence(control, normalised=True)
        for place, rival in enumerate(ratios.alternatives(problem.log))
    }
    mass = max(chance_of_any(untried_by_step(problem, weights)), problem.untried_mass)
    bounds = {UNTRIED: Bound(0, 0, mass)}
    if ratios.invalid:
        bounds["false propensities"] = Bound(inf, inf)
    evidence = scorer(problem, weights).evidence(control, normalised=normalised)
    return evidence.adding(
        *ratios.concerns, rivals=rivals, bounds=bounds, diagnostics=ratios.diagnostics
    ).in_clusters(problem.log.clusters)


def untried_by_step(problem: Problem, weights: Weights) -> Array:
    """The chance of an untried action at each step, along the target's states."""
    if (chances := problem.untried_probability) is None:
        return np.zeros(len(weights.shift))
    steps = problem.data.steps
    arriving = np.where(steps > 0, np.roll(weights.scaled * weights.normaliser[steps], 1), 1.0)
    return np.bincount(steps, arriving * chances, len(weights.shift)) / len(weights)


def chance_of_any(chances: Array) -> float:
    return float(1 - np.prod(1 - np.minimum(chances, 1)))
