"""Evaluators that are a choice of importance weights and a control variate."""

from dataclasses import dataclass, replace
from math import inf
from typing import ClassVar

import numpy as np

from gym_ope.batches import Array
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.checks import Result
from gym_ope.inference import Estimate, Uncertainty
from gym_ope.inference.kernel import Control
from gym_ope.inference.weighted import Scorer
from gym_ope.inference.weights import Weights
from gym_ope.models.problem import Problem
from gym_ope.models.ratios import Ratios, step_ratios, step_weights, weights_from
from gym_ope.models.support import untried_mass, untried_probability


@dataclass(frozen=True, kw_only=True)
class WeightedEvaluator(Evaluator[Result]):
    """A stream repeats these choices on each piece, with the whole log's weights."""

    weighted: bool = False
    whole_episode: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return f"weighted {super().name}" if self.weighted else super().name

    def control(self, problem: Problem) -> Control | None:
        return None

    def _estimate_with(self, problem: Problem, control: Control | None) -> Estimate:
        return weighted_estimate(
            problem, control, normalised=self.weighted, whole_episode=self.whole_episode
        )


def scorer(problem: Problem, weights: Weights | None = None) -> Scorer:
    weights = problem.shared(step_weights) if weights is None else weights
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
    ratios = problem.shared(step_ratios) if ratios is None else ratios
    usual = not whole_episode and not problem.policy.samples_only
    weights = (
        problem.shared(step_weights)
        if usual
        else weights_from(problem.log, ratios.logs, whole_episode=whole_episode)
    )
    estimate = scorer(problem, weights).estimate(control, normalised=normalised)
    for rival in ratios.rivals:
        other = scorer(problem, weights_from(problem.log, rival, whole_episode=whole_episode))
        estimate = estimate.spanning(*other.estimate(control, normalised=True).uncertainties)
    if ratios.false:
        estimate = estimate.spanning(Uncertainty(estimate.value, inf))
    estimate = replace(estimate, concerns=(*ratios.concerns, *estimate.concerns))
    mass = max(chance_of_any(untried_by_step(problem, weights)), problem.shared(untried_mass))
    return estimate.noting(**ratios.diagnostics, untried_action_mass=mass)


def untried_by_step(problem: Problem, weights: Weights) -> Array:
    """The chance of an untried action at each step, along the target's states."""
    if (chances := problem.shared(untried_probability)) is None:
        return np.zeros(len(weights.shift))
    steps = problem.data.steps
    arriving = np.where(steps > 0, np.roll(weights.scaled * weights.normaliser[steps], 1), 1.0)
    return np.bincount(steps, arriving * chances, len(weights.shift)) / len(weights)


def chance_of_any(chances: Array) -> float:
    return float(1 - np.prod(1 - np.minimum(chances, 1)))
