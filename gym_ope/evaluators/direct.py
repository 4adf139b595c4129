"""Intervals for values that come from a model rather than from weights."""

from dataclasses import replace
from math import inf

from gym_ope.evaluators.weighted import weighted_estimate
from gym_ope.inference import Concern, Estimate, Uncertainty
from gym_ope.inference.diagnostics import TOO_FEW_EPISODES
from gym_ope.models.fitting import held_out_values
from gym_ope.models.markov import history_evidence
from gym_ope.models.problem import Problem
from gym_ope.models.ratios import any_ratios

HISTORY_MATTERS = 4.0  # in standard errors
_RUNAWAY = 2.0  # times the standard error with no control variate
NOT_MARKOV = Concern(
    "caution",
    "Outcomes depend on the episode's past or its clock, and not only on the observation, so the "
    "interval rests on importance weights. Log the hidden variables if you can.",
)


def weighted_check(problem: Problem) -> Estimate | None:
    """Weighted DR, which holds whatever is wrong with a model. None where there are no ratios."""
    if (ratios := problem.shared(any_ratios)) is None:
        return None
    control, bare = held_out_values(problem).control, problem.shared(_bare)
    estimate = weighted_estimate(problem, control, normalised=True, ratios=ratios)
    # A regression that has run away adds noise, where it should remove it.
    return bare if estimate.standard_error > _RUNAWAY * bare.standard_error else estimate


def _bare(problem: Problem) -> Estimate:
    return weighted_estimate(problem, None, normalised=True, ratios=problem.shared(any_ratios))


def usable_check(problem: Problem) -> Estimate | None:
    """Weighted DR, unless the weights alone show that fitting it would be wasted."""
    if (ratios := problem.shared(any_ratios)) is None or ratios.false:
        return None
    enough = problem.shared(_bare).effective_sample_size >= TOO_FEW_EPISODES
    return problem.shared(weighted_check) if enough else None


def doubting_history(problem: Problem, estimate: Estimate) -> Estimate:
    """Where the past predicts a model's residuals, its own interval cannot be trusted."""
    evidence = problem.shared(history_evidence)
    estimate = estimate.noting(history_evidence=evidence)
    if evidence < HISTORY_MATTERS:
        return estimate
    backing = vouched_for(problem, estimate.value)
    return estimate.spanning(*backing.uncertainties).noting(NOT_MARKOV, *backing.concerns)


def vouched_for(problem: Problem, value: float) -> Estimate:
    """A model's value, inside the interval that importance weights can vouch for.

    No statistic of a regression's own fit bounds the error that builds up over its steps.
    """
    if (check := problem.shared(weighted_check)) is None:
        text = (
            "The target can only be sampled, so no weights can check this model. "
            "Give a policy with known probabilities, or use ModelRollout."
        )
        return Estimate(
            value=value,
            uncertainties=(Uncertainty(value, inf),),
            concerns=(Concern("unsupported", text),),
            diagnostics={"effective_sample_size": 0.0},
        )
    own = Uncertainty(value, check.standard_error)
    return replace(check, value=value, uncertainties=(own, *check.uncertainties))
