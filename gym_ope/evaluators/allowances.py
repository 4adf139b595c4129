"""What any method's evidence must allow for: untried actions, dropout, clusters and drift."""

from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from gym_ope.inference import Bound, Concern, Estimate, Evidence
from gym_ope.inference.conclusion import NO_CONFOUNDING, conclude, untried_actions_matter
from gym_ope.inference.constants import NOTICEABLE_MASS, TOO_MUCH_MASS
from gym_ope.inference.evidence import LOGGED, OUTSIDE, UNTRIED
from gym_ope.inference.segments import drift
from gym_ope.inference.uncertainty import Pair, shift_across
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.strays import stray_concern
from gym_ope.nuisance.support import may_hide_a_goal

_IMPOSSIBLE = Concern(
    "caution",
    "The value is not a possible return: the weights' noise is too large for an unbiased mean. "
    "Pass weighted=True, or use `gym_ope.evaluate`.",
)
_WITHIN_LOGGED = Concern(
    "caution",
    "The interval assumes that rewards outside the data lie within the logged ones. "
    "Declare the log's `reward_range` if they may not.",
)


def concluded[Result: Estimate](
    problem: Problem,
    evidence: Evidence,
    kind: type[Result] = Estimate,  # type: ignore[assignment]
    **fields: Any,
) -> Result:
    """The estimate, of this `kind` and with these further `fields`, that the evidence supports."""
    return kind.of(checked(problem, evidence), **fields)


def checked(problem: Problem, evidence: Evidence) -> Evidence:
    """With untried actions, unseen goals and the log's own flaws allowed for."""
    evidence = of_the_log(problem.log, evidence)
    if (chances := problem.untried_probability) is not None:
        places = 1 - np.multiply.reduceat(1 - chances, problem.data.offsets[:-1])
        evidence = evidence.adding(by_episode={UNTRIED: places})
    if UNTRIED not in evidence.bounds:
        evidence = evidence.adding(bounds={UNTRIED: Bound(0, 0, problem.untried_mass)})
    evidence = _bounded(problem, evidence)
    (low, high), value = evidence.limits, evidence.value
    concerns = [problem.log.disagreement, drift(evidence, problem.log.is_late)]
    concerns.append(stray_concern(problem.data, problem.log.strays))
    if not problem.log.has_propensities:
        concerns.append(NO_CONFOUNDING)
    if max(low - value, value - high) > 1e-6 * (high - low + abs(high)):
        concerns.append(_IMPOSSIBLE)
    is_assumed = problem.data.reward_range is None and high - low < inf
    if is_assumed and evidence.mass(OUTSIDE) > TOO_MUCH_MASS:
        concerns.append(_WITHIN_LOGGED)
    prints, meets_untried = problem.choices
    evidence = evidence.adding(*filter(None, concerns), choices={LOGGED: prints})
    return replace(evidence, meets_untried=meets_untried)


def of_the_log(log: FittedLog, evidence: Evidence) -> Evidence:
    """In the log's clusters, and with what it has lost."""
    evidence = evidence.in_clusters(log.clusters)
    if log.span is not None:
        return replace(evidence, unit="block")
    if not log.is_censored:
        return evidence
    share, name = float(1 - log.given.finished.mean()), log.censoring.name
    evidence = evidence.noting(share_lost=share, dropout_model=name or "by the step alone")
    if name is None or share < NOTICEABLE_MASS:
        return evidence
    text = (
        f"{share:.0%} of the episodes were lost, and not at random. The value is corrected for "
        "that as far as the logged rows explain it. `gym_ope.sensitivity` allows for the rest."
    )
    return evidence.adding(Concern("caution", text))


def checked_as_stated[Result: Estimate](problem: Problem, estimate: Result, limits: Pair) -> Result:
    """The same for an estimate that states its own uncertainties, which are kept."""
    found, evidence = estimate.diagnostics, replace(estimate.as_evidence(), limits=limits)
    masses = {OUTSIDE: "mass_outside_data", UNTRIED: "untried_action_mass"}
    bounds = {name: Bound(0, 0, found[key]) for name, key in masses.items() if key in found}
    evidence = checked(problem, evidence.adding(bounds=bounds))
    shift = max(evidence.bounds[name].below for name in masses if name in evidence.bounds)
    widened = tuple(
        replace(part, ignorance=(max(part.ignorance[0], shift), max(part.ignorance[1], shift)))
        for part in estimate.uncertainties
    )
    return replace(
        estimate,
        uncertainties=widened,
        concerns=conclude(evidence)[1],
        limits=evidence.limits,
        evidence=evidence,
        diagnostics={**found, "untried_action_mass": evidence.mass(UNTRIED)},
    )


def _bounded(problem: Problem, evidence: Evidence) -> Evidence:
    """Rewards that the log gives no scale for leave the limits open."""
    log, limits, bounds = problem.log, evidence.limits, dict(evidence.bounds)
    # An action's rewards in nearby states say what it can pay, but only if states have neighbours.
    is_open = untried_actions_matter(evidence) and log.data.reward_range is None
    if is_open and (log.never_logged is not None or log.states is not None):
        limits = (-inf, inf)
    # Where states recur, it is paths that the log lacks, and their rewards are known.
    if may_hide_a_goal(log, outside := evidence.mass(OUTSIDE)) and log.states is None:
        limits, bounds[OUTSIDE] = (-inf, inf), Bound(inf, inf, outside)
    if (untried := evidence.mass(UNTRIED)) > 1e-9:
        bounds[UNTRIED] = Bound(*shift_across(limits, untried), untried)
    rivals = {name: _bounded(problem, rival) for name, rival in evidence.rivals.items()}
    if any(rivals[name].limits != rival.limits for name, rival in evidence.rivals.items()):
        limits = (-inf, inf)
    return replace(evidence, limits=limits, bounds=bounds, rivals=rivals)
