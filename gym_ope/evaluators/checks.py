"""The checks that hold for any method's estimate."""

from dataclasses import replace
from math import inf
from typing import TypeVar

from gym_ope.inference import Concern, Estimate, Uncertainty
from gym_ope.inference.diagnostics import TOO_MUCH_OUTSIDE
from gym_ope.inference.uncertainty import Pair, shift_across
from gym_ope.models import support
from gym_ope.models.problem import Problem
from gym_ope.models.safety import pessimistic_scores
from gym_ope.models.states import number_states

Result = TypeVar("Result", bound=Estimate)


def checked(problem: Problem, estimate: Result, name: str, limits: Pair) -> Result:
    """The estimate of the evaluator `name`, within the `limits` of possible returns."""
    estimate = replace(
        estimate,
        evaluator=name,
        policy=problem.policy.description,
        limits=limits,
        pessimistic_scores=problem.shared(pessimistic_scores),
    )
    estimate = _allow_for_untried_actions(problem, estimate)
    outside = estimate.diagnostics.get("mass_outside_data", 0.0)
    # Where states recur, it is paths that the log lacks, and their rewards are known.
    if support.may_hide_a_goal(problem.log, outside) and not problem.log.shared(number_states):
        estimate = replace(estimate, limits=(-inf, inf)).spanning(Uncertainty(estimate.value, inf))
    if (doubt := problem.log.shared(support.disagreement)) is not None:
        estimate = estimate.noting(doubt)
    low, high = estimate.limits
    if max(low - estimate.value, estimate.value - high) > 1e-6 * (high - low + abs(high)):
        text = (
            "The value is not a possible return: the weights' noise is too large for an "
            "unbiased mean. Pass weighted=True, or use `gym_ope.evaluate`."
        )
        estimate = estimate.noting(Concern("caution", text))
    if inf in map(abs, estimate.interval):
        text = (
            "Nothing in the log bounds the rewards that the target may meet. "
            "Declare the log's `reward_range` to get a finite interval."
        )
        estimate = estimate.noting(Concern("unsupported", text))
    elif problem.data.reward_range is None and outside > TOO_MUCH_OUTSIDE:
        text = (
            "The interval assumes that rewards outside the data lie within the logged ones. "
            "Declare the log's `reward_range` if they may not."
        )
        estimate = estimate.noting(Concern("caution", text))
    return estimate


def _allow_for_untried_actions(problem: Problem, estimate: Result) -> Result:
    data, log = problem.data, problem.log
    mass = estimate.diagnostics.get("untried_action_mass")
    mass = problem.shared(support.untried_mass) if mass is None else mass
    if mass <= 1e-9:
        return estimate
    n_episodes = estimate.diagnostics.get("episodes_used", len(data))
    limits, matters = estimate.limits, mass * n_episodes > 1 or mass > 0.02
    # An action's rewards in nearby states say what it can pay, but only if states have neighbours.
    unexplored = log.shared(support.never_logged) is not None or log.shared(number_states)
    if matters and unexplored and data.reward_range is None:
        limits = (-inf, inf)
    shift = shift_across(limits, mass)
    widened = tuple(
        replace(
            part, ignorance=(max(part.ignorance[0], shift[0]), max(part.ignorance[1], shift[1]))
        )
        for part in estimate.uncertainties
    )
    text = (
        f"In about {min(mass, 1):.0%} of episodes the target takes an action that the behaviour "
        "policy does not. Log with a policy that explores, such as `as_policy(p, epsilon=0.1)`."
    )
    concerns = [Concern("unsupported" if mass > 0.02 else "caution", text)] if matters else []
    estimate = replace(
        estimate, limits=limits, uncertainties=widened, concerns=(*concerns, *estimate.concerns)
    )
    return estimate.noting(untried_action_mass=mass)
