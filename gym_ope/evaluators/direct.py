"""Intervals for values that come from a model rather than from weights."""

from dataclasses import replace
from math import hypot, inf, sqrt

import numpy as np

from gym_ope.batches import Array
from gym_ope.evaluators.weighted import weighted_estimate
from gym_ope.inference import Concern, Estimate, Uncertainty
from gym_ope.inference.diagnostics import outside_concerns, size_concerns
from gym_ope.inference.uncertainty import error_of_mean, shift_towards
from gym_ope.models.fitting import full_values, held_out_values
from gym_ope.models.markov import history_evidence
from gym_ope.models.problem import Problem
from gym_ope.models.ratios import any_ratios
from gym_ope.models.support import untried_mass
from gym_ope.models.tabular import TabularValues

_UNSEEN_VISITS = 1.0
_HISTORY_MATTERS = 3.5  # in standard errors


def tabular_estimate(problem: Problem) -> Estimate:
    """The empirical MDP's value. Its error is, to first order, the weighted Bellman residuals."""
    values, data, returns = problem.shared(full_values), problem.data, problem.log.returns
    assert isinstance(values, TabularValues)
    flow, starts = values.flow, values.control.v[data.offsets[:-1]]
    ratio, residuals = flow.occupancy.ratio, flow.occupancy.residuals(data.rewards)
    value, lost = float(starts.mean()), float(flow.lost[0])
    influence = starts - value + np.add.reduceat(residuals, data.offsets[:-1])
    extra = _scarce_variance(values.table.row_pairs, ratio, residuals) / len(data) ** 2
    size = len(data) * min(ratio.sum() / max(ratio @ ratio, 1e-300), 1.0)
    usual = 2 * returns.deviation
    tails = (returns.seen[0] + usual, returns.seen[1] - usual)
    rare = shift_towards(tails, value, min(_UNSEEN_VISITS / max(size, 1e-300), 1))
    unseen = (hypot(rare[0], flow.below[0]), hypot(rare[1], flow.above[0]))
    error = hypot(error_of_mean(influence), sqrt(extra + flow.policy_variance[0]), 1e-10 * value)
    return Estimate(
        value=value,
        uncertainties=(Uncertainty(value, error, max(size - 1, 4), unseen=unseen),),
        influence=influence,
        concerns=(*outside_concerns(lost), *size_concerns(size, len(data))),
        diagnostics={
            "method": values.name,
            "effective_sample_size": float(size),
            "mass_outside_data": lost,
            "untried_action_mass": min(lost, problem.shared(untried_mass)) if lost else 0.0,
        },
    )


def _scarce_variance(pairs: Array, ratio: Array, residuals: Array) -> float:
    """A pair seen k times shows only (k - 1) / k of its variance. Add a typical visit's worth."""
    visits, relied = np.bincount(pairs), np.bincount(pairs, ratio)
    seen = relied > 0
    squares = np.bincount(pairs, residuals**2)[seen]
    visits, each = visits[seen], relied[seen] / visits[seen]
    freedom = float(each @ (visits - 1))
    typical = float((squares / each).sum()) / freedom if freedom > 0 else inf
    return typical * float(each @ each) if seen.any() else 0.0


def weighted_check(problem: Problem) -> Estimate | None:
    """Weighted DR, which holds whatever is wrong with a model. None where there are no ratios."""
    if (ratios := problem.shared(any_ratios)) is None:
        return None
    control = held_out_values(problem).control
    return weighted_estimate(problem, control, normalised=True, ratios=ratios)


def checked(problem: Problem, estimate: Estimate) -> Estimate:
    """Where the past predicts a model's residuals, its own interval cannot be trusted."""
    evidence = problem.shared(history_evidence)
    estimate = estimate.noting(history_evidence=evidence)
    if evidence < _HISTORY_MATTERS:
        return estimate
    text = (
        "Outcomes depend on the episode's past or its clock, and not only on the observation, so "
        "the interval also spans weighted DR's. Log the hidden variables if you can."
    )
    backing = vouched_for(problem, estimate.value)
    return estimate.spanning(*backing.uncertainties).noting(
        Concern("caution", text), *backing.concerns
    )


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
