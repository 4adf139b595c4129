"""Models propose, the log checks: which valuation answers, and how importance weights test it."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from gym_ope.batches import is_finite_space
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.one_step import OneStep
from gym_ope.dynamics.stitching import Table
from gym_ope.evaluators.valuations.base import Valuation
from gym_ope.evaluators.valuations.fitted_q import FittedQValuation, OneStepValuation, with_memory
from gym_ope.evaluators.valuations.simulation import Simulation, redrawn_actions
from gym_ope.evaluators.valuations.table import TableValuation
from gym_ope.evaluators.weighted import weighted_evidence
from gym_ope.fits import Fits
from gym_ope.inference import Bound, Evidence, ladder
from gym_ope.inference.conclusion import interval_of
from gym_ope.inference.constants import ENOUGH_EPISODES, TOO_FEW_EPISODES, TOO_MUCH_MASS
from gym_ope.inference.evidence import OUTSIDE, SHORTFALL, UNTRIED, mixture
from gym_ope.inference.weights import capped_exp
from gym_ope.learners.encoder import MOST_LEVELS
from gym_ope.nuisance.fitted_q import suits_ridge
from gym_ope.nuisance.outcomes import OutcomeValues
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.states import count_actions
from gym_ope.nuisance.tabular import is_tabular
from gym_ope.nuisance.values import Fitted


def choose_valuation(problem: Problem) -> Valuation:
    """The log alone decides the model. The target decides only how it is valued there."""
    log, data, models = problem.log, problem.data, models_of(problem.log)
    if not log.is_one_step and len(data) >= ENOUGH_EPISODES and not models.is_table:
        unchanged = float((1 - problem.shared(redrawn_actions)) ** data.lengths.mean())
        if 1 - unchanged > TOO_MUCH_MASS:  # It would act differently on what a model draws.
            return FittedQValuation(problem)
    if isinstance(models.default.model, OneStep):
        return OneStepValuation(problem)
    if isinstance(models.default.model, Table) and is_tabular(problem):
        return problem.shared(TableValuation)
    return problem.shared(Simulation)


class Checker(Fits):
    """The default valuation and weighted `DR`, which every other model is held against."""

    def __init__(self, problem: Problem) -> None:
        # A further metric does without the Q-function, which would cost as much as the model.
        self.problem, self.fits_q = problem, True

    @cached_property
    def valuation(self) -> Valuation:
        return choose_valuation(self.problem)

    @cached_property
    def weighted(self) -> Evidence | None:
        """Weighted DR, which holds whatever is wrong with a model. None where it has no power."""
        problem = self.problem
        if (ratios := problem.any_ratios) is None or ratios.invalid:
            return None
        bare = weighted_evidence(problem, None, normalised=True, ratios=ratios)
        has_many_items = (count_actions(problem.data.action_space) or 0) > MOST_LEVELS
        values: Fitted
        if problem.log.is_one_step and not has_many_items:
            values = self.valuation.control or OutcomeValues(problem, problem.log.outcomes)
        elif bare.size < TOO_FEW_EPISODES:
            return None
        elif is_tabular(problem):
            values = problem.held_out_values()
        elif self.fits_q and suits_ridge(problem.log):
            remembering = problem.shared(with_memory) if self.valuation.has_dynamics else problem
            values = remembering.held_out_values()
        else:
            return bare.noting(method="weighted PDIS")
        robust = weighted_evidence(problem, values.control, normalised=True, ratios=ratios)
        # A regression that has run away adds noise, where it should remove it.
        if bare.standard_error < robust.standard_error / 2:
            return bare.noting(method="weighted PDIS")
        return robust.noting(method=f"weighted DR, with Q from {values.name}")

    @cached_property
    def evidence(self) -> Evidence:
        """The best that the log offers."""
        own = self.valuation.evidence
        if self.valuation.control is None or self.weighted is None:
            return self.against_weights(own)
        return self.weighted.noting(model_value=own.diagnostics["model_value"])

    def against_weights(self, evidence: Evidence) -> Evidence:
        """Moved towards weighted DR as far as that refutes it.

        No correction takes a value out of the possible range.
        """
        ends = (*evidence.limits, evidence.diagnostics["model_value"])
        evidence = replace(evidence, value=float(np.clip(evidence.value, min(ends), max(ends))))
        if (ratios := self.problem.any_ratios) is not None and ratios.invalid:
            return evidence.adding(*ratios.concerns)
        if ratios is not None and is_finite_space(self.problem.data.action_space):
            data, chances = self.problem.data, capped_exp(ratios.logs)
            means = np.add.reduceat(chances, data.offsets[:-1]) / data.lengths
            evidence = evidence.adding(by_episode={SHORTFALL: means.mean() - means})
        if self.weighted is None:
            return evidence
        climbed = ladder.checked_against_weights(evidence, self.weighted)
        share, method = climbed.diagnostics.get("weighted_share", 0), evidence.diagnostics["method"]
        if share > 0.005:
            weights = self.weighted.diagnostics["method"]
            method = (
                weights if share > 0.995 else f"{1 - share:.0%} {method}; {share:.0%} {weights}"
            )
        return climbed.noting(method=method)

    def spanned_by(
        self, evidence: Evidence, share: float = 1.0, *, is_corrected: bool = True
    ) -> Evidence:
        """Another model's evidence, whose interval also goes this `share` of the way to ours.

        A poor model's correction is rough, so it is not let past our value, or away from it, and
        goes at least as far as our interval.
        """
        if share <= 0:
            return evidence
        ours = self.evidence
        rival = replace(mixture(evidence, ours, share), limits=ours.limits)
        # Where the model's own rollouts go matters only as far as the model is relied on.
        bounds = {name: bound.times(1 - share) for name, bound in evidence.bounds.items()}
        for name in (OUTSIDE, UNTRIED):
            bounds[name] = bounds.get(name, Bound(0, 0))._replace(mass=rival.mass(name))
        concerns, checks = (ours.concerns, ours.checks) if share > 0.5 else ((), ())
        if is_corrected:
            low, high = sorted((evidence.value, evidence.diagnostics["model_value"]))
            nearest = float(np.clip(np.clip(ours.value, low, high), *interval_of(ours)))
            evidence = replace(evidence, value=(1 - share) * evidence.value + share * nearest)
        limits = min(ours.limits[0], evidence.value), max(ours.limits[1], evidence.value)
        evidence = replace(evidence, rivals={}) if share > 0.5 else evidence
        spanning = evidence.adding(*concerns, bounds=bounds, rivals={"default model": rival})
        return replace(
            spanning,
            checks=(*evidence.checks, *checks),
            limits=limits,
            size=rival.size,
            grows_until=rival.grows_until,
        )


def checker_of(problem: Problem) -> Checker:
    return problem.shared(Checker)
