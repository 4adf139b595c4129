"""Models propose, the log checks: each model's way up the ladder of weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import hypot, inf, sqrt
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array, is_finite_space
from gym_ope.dynamics import Dynamics, fit_dynamics
from gym_ope.dynamics.fitting import is_finite, models_of
from gym_ope.dynamics.gaps import with_estimates
from gym_ope.dynamics.history import HistoryLog, history_model, with_history
from gym_ope.dynamics.simulation import roll_out
from gym_ope.dynamics.validation import multi_step_error
from gym_ope.evaluators.rollout_evidence import (
    SimulatedMetric,
    Simulation,
    outside_the_data,
    redrawn_actions,
    rollout_evidence,
)
from gym_ope.evaluators.table_evidence import (
    MOST_TESTED,
    clustered_surprises,
    table_evidence,
    table_residuals,
)
from gym_ope.evaluators.weighted import weighted_evidence
from gym_ope.inference import Bound, Concern, Evidence, ladder
from gym_ope.inference.conclusion import interval_of, width_of
from gym_ope.inference.constants import (
    ENOUGH_EPISODES,
    NOTICEABLE_MASS,
    SUSPICIOUS,
    TOO_FEW_EPISODES,
    TOO_MUCH_MASS,
    WEAK_CORRELATION,
)
from gym_ope.inference.evidence import OUTSIDE, SHORTFALL, UNTRIED, mixture
from gym_ope.inference.weights import capped_exp
from gym_ope.learners.encoder import MOST_LEVELS
from gym_ope.nuisance.fitted_q import suits_ridge
from gym_ope.nuisance.fitting import fit_chosen_values
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import lacking_mass
from gym_ope.nuisance.states import count_actions
from gym_ope.nuisance.tabular import is_tabular
from gym_ope.nuisance.values import Fitted, bellman_residuals

_MOST_REFITS = 3
_TRAIT = "a hidden trait"  # which no trace of the past gives a model
_NO_DYNAMICS = Concern(
    "caution",
    "No model can draw these observations as the target reads them, so the answer rests on a "
    "fitted Q-function. Log the few numbers behind the observations if you can.",
)


class Checked(NamedTuple):
    """A model's evidence below the top rung, and its `tests` against each trace of the past.

    `posed` is the problem as the model saw it, which may be with a history. A table has no
    `simulation`, and so no coefficients for its `values`.
    """

    evidence: Evidence
    tests: dict[tuple[str, int], float]
    posed: Problem
    residuals: ladder.Residuals
    simulation: Simulation | None = None
    values: Array | None = None

    @property
    def is_refuted(self) -> bool:
        return any(check.finding for check in self.evidence.checks)

    def strongest(self, kind: str) -> float:
        return max(found for (own, _), found in self.tests.items() if own == kind)


class Checker:
    """The default model of a problem and the top rung, which every other model is held against.

    Each field is fitted when it is first read. Assign one to use your own.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.metric: SimulatedMetric | None = None  # where the model is another reward's

    @cached_property
    def table(self) -> Evidence:
        return table_evidence(self.problem)

    @cached_property
    def weighted(self) -> Evidence | None:
        """Weighted DR, which holds whatever is wrong with a model. None where it has no power."""
        problem = self.problem
        if (ratios := problem.any_ratios) is None or ratios.invalid:
            return None
        bare = weighted_evidence(problem, None, normalised=True, ratios=ratios)
        if problem.log.is_one_step and not self._has_many_items:
            outcomes = problem.log.outcomes
            control, name = outcomes.control(problem), outcomes.name
        elif bare.size < TOO_FEW_EPISODES:
            return None
        elif is_tabular(problem) or (self.metric is None and suits_ridge(problem.log)):
            control, name = problem.held_out_values().control, problem.held_out_values().name
        else:
            return bare.noting(method="weighted PDIS")
        robust = weighted_evidence(problem, control, normalised=True, ratios=ratios)
        # A regression that has run away adds noise, where it should remove it.
        if bare.standard_error < robust.standard_error / 2:
            return bare.noting(method="weighted PDIS")
        return robust.noting(method=f"weighted DR, with Q from {name}")

    @cached_property
    def uses_table(self) -> bool:
        """Numbers that recur are a table, unless the target leaves it and a regression is exact."""
        problem, knowledge = self.problem, self.problem.log.knowledge
        if knowledge.needs_regression or knowledge.simulator is not None:
            return False
        if not is_tabular(problem) or is_finite_space(problem.data.observation_space):
            return is_tabular(problem)
        leaves = self.table.mass(OUTSIDE) > NOTICEABLE_MASS
        return not (leaves and models_of(problem.log).ranked[0].errors.is_exact)

    @cached_property
    def model(self) -> Checked:
        """The default model, given the traces of the past that the tests ask for, if they help."""
        problem, traces = with_estimates(self.problem), dict[str, int]()
        found = self._table() if self.uses_table else self._simulated(problem)
        if found.is_refuted and self.uses_table and problem.log.knowledge.exogenous is not None:
            found = self._simulated(problem)
        tried = {_TRAIT}
        while found.is_refuted and len(tried) <= _MOST_REFITS:
            untried = {trace: z for trace, z in found.tests.items() if trace[0] not in tried}
            kind, lag = max(untried, key=untried.__getitem__)
            if untried[kind, lag] < SUSPICIOUS:
                break
            tried.add(kind)
            wanted = {**traces, kind: _reach(found, kind, lag)}
            if (posed := with_history(problem, wanted)) is None:
                continue
            again = self._simulated(posed)
            is_explained = again.strongest(kind) < found.strongest(kind) / 2 or not again.is_refuted
            # It earns its place by explaining the trace, or by being far surer.
            if width_of(again.evidence) < (2 if is_explained else 1 / 2) * width_of(found.evidence):
                found, traces = again, wanted
        return found

    @property
    def has_simulated(self) -> bool:
        """Whether rollouts have been run, without running any."""
        return "model" in vars(self) and self.model.simulation is not None

    @property
    def dynamics(self) -> Dynamics:
        """What simulates `model.posed`."""
        simulation = self.model.simulation
        return fit_dynamics(self.problem.log) if simulation is None else simulation.model

    @property
    def _has_many_items(self) -> bool:
        return (count_actions(self.problem.data.action_space) or 0) > MOST_LEVELS

    @property
    def is_bandit(self) -> bool:
        """With one step and ratios there are no dynamics to fit, and every rung is DR.

        Among hundreds of items, few rows match the target, and a model must share strength.
        """
        is_weighable = self.problem.log.is_one_step and self.problem.target.has_density
        knowledge = self.problem.log.knowledge
        is_weighable &= knowledge.simulator is None and knowledge.action_features is None
        is_weighable &= not self._has_many_items
        return is_weighable and not self.uses_table and self.weighted is not None

    @cached_property
    def cannot_simulate(self) -> bool:
        """Whether the target would act differently on observations as a model draws them."""
        problem = self.problem
        if self.is_bandit or self.uses_table or len(problem.data) < ENOUGH_EPISODES:
            return False
        unchanged = float((1 - problem.shared(redrawn_actions)) ** problem.data.lengths.mean())
        return 1 - unchanged > TOO_MUCH_MASS

    @cached_property
    def fitted_q(self) -> Evidence:
        """A network's Q, which needs no model of the observations."""
        problem = self.problem
        values = fit_chosen_values(problem, problem.log.folds(2), "neural")
        evidence = replace(fitted_q_evidence(problem, values), limits=problem.log.returns.possible)
        untried = {UNTRIED: Bound(0, 0, lacking_mass(problem))}
        return evidence.adding(_NO_DYNAMICS, bounds=untried).noting(method=f"Q from {values.name}")

    @cached_property
    def evidence(self) -> Evidence:
        """The best that the log offers."""
        if self.is_bandit:
            assert self.weighted is not None
            return self.weighted
        return self.against_weights(self.fitted_q if self.cannot_simulate else self.model.evidence)

    def against_weights(self, evidence: Evidence) -> Evidence:
        """The top rung. No correction takes a value out of the possible range."""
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

    def _table(self) -> Checked:
        spread = _spread(self.problem, self.table.value, 0.0)
        evidence = self.table.noting(model_value=self.table.value)
        residuals = tested = table_residuals(self.problem)
        if self.problem.data.n_steps > MOST_TESTED:
            tested = table_residuals(self.problem, MOST_TESTED)
        return _against_past(self.problem, evidence, residuals, tested, spread)

    def _simulated(self, posed: Problem) -> Checked:
        log, data = posed.log, self.problem.data
        is_table = is_finite(self.problem.log) and log.knowledge.exogenous is None
        if isinstance(log, HistoryLog):
            model = log.shared(history_model)
        elif is_table := is_table and is_finite_space(data.observation_space):
            model = fit_dynamics(log)
        else:
            model = models_of(log).ranked[0].model
        simulation = Simulation(self.problem, posed, [model], roll_out(posed, model))
        found = checked_simulation(self.problem, simulation)
        notes: dict[str, Any] = {
            "method": f"dynamics: {model.name}",
            "held_out_error": multi_step_error(model).error,
        }
        notes |= {} if is_table else models_of(log).summary()
        if log.gaps:
            notes["method"] += "; gaps in the measurements are simulated"
        if isinstance(log, HistoryLog):
            notes["method"] += f"; the state includes {log.history.name}"
        return found._replace(evidence=found.evidence.noting(**notes))


def checker_of(problem: Problem) -> Checker:
    return problem.shared(Checker)


def checked_simulation(
    problem: Problem, simulation: Simulation, metric: SimulatedMetric | None = None
) -> Checked:
    """The mean simulated return, corrected. With a `metric`, that is the problem's reward."""
    posed, models = simulation.posed, simulation.models
    rollouts, found, gaps = simulation.scored(metric)
    spread = _spread(problem, float(rollouts.returns.mean()), float(rollouts.returns.std()))
    error = max(
        *(max(multi_step_error(model)) for model in models), metric.error if metric else 0.0
    )
    is_fitted = any(model.is_fitted for model in models)
    evidence = rollout_evidence(problem, rollouts, found, gaps, spread, error, is_fitted)
    if not is_fitted:
        evidence = replace(evidence, limits=(-inf, inf)).adding(bounds={UNTRIED: Bound(0, 0)})
    elif is_tabular(problem) and (checker := checker_of(problem)).uses_table:
        evidence = evidence.adding(bounds=checker.table.bounds).noting(
            rollout_distance=checker.table.mass(OUTSIDE)
        )
    else:
        evidence = outside_the_data(problem, evidence, simulation, rollouts.trajectories)
    if isinstance(posed.log, HistoryLog):
        text = (
            "Observations hide something that matters, so the model was also given "
            f"{posed.log.history.name}. The answer assumes that this is all that they hide; "
            "log the hidden variables if you can."
        )
        evidence = evidence.adding(Concern("caution", text))
    own_error = max(model.own_error for model in models)
    checked = _against_past(problem, evidence, found.residuals, found.residuals, spread, own_error)
    return checked._replace(posed=posed, simulation=simulation, values=found.values)


def shortfall(problem: Problem, models: Sequence[Dynamics]) -> float:
    """How much worse than the default the worst of `models` replays the log, from 0 to 1.

    Nothing that is fitted to a table's log does better than the table.
    """
    if checker_of(problem).uses_table and any(model.is_fitted for model in models):
        return 1.0
    default = multi_step_error(fit_dynamics(models[0].transitions.log))
    excess = np.max(np.subtract([multi_step_error(model) for model in models], default))
    return float(np.clip(excess / NOTICEABLE_MASS - 1, 0, 1))


def _against_past(
    problem: Problem,
    evidence: Evidence,
    residuals: ladder.Residuals,
    tested: ladder.Residuals,
    spread: float,
    own_error: float = 0.0,
) -> Checked:
    """A model's `own_error` lasts from step to step, so the past predicts a little of it."""
    if not residuals.steps.any():
        return Checked(evidence, {}, problem, residuals)
    margin = own_error * 2 * WEAK_CORRELATION * sqrt(len(tested.steps))
    tests = {trace: max(z - margin, 0.0) for trace, z in ladder.history_tests(tested).items()}
    if is_tabular(problem):
        tests[_TRAIT, 0] = clustered_surprises(problem)
    statistic = ladder.strongest(list(tests.values()))
    scores = ladder.past_bias(residuals, len(problem.data))
    found = ladder.PastTests(statistic, len(tested.steps), margin)
    checked = ladder.checked_against_past(evidence, scores, found, spread)
    share = min(statistic / sqrt(len(tested.steps)), 1.0)
    checked = checked.noting(history_evidence=statistic, history_dependence=share)
    return Checked(checked, tests, problem, residuals)


def _spread(problem: Problem, value: float, deviation: float) -> float:
    """The standard deviation of a return, with the target's and the behaviour's taken together."""
    logged = problem.log.episode_returns
    gap = (value - logged.mean()) / 2 if len(logged) else 0.0
    return hypot(max(deviation, problem.log.returns.deviation), gap)


def _reach(found: Checked, kind: str, lag: int) -> int:
    """Past actions are kept as far back as any of them plainly matters."""
    if kind != "actions":
        return 0
    plain = (k for (own, k), z in found.tests.items() if own == kind and ladder.doubt_of(z) > 0.5)
    return max([lag, *plain])


def fitted_q_evidence(problem: Problem, values: Fitted) -> Evidence:
    """`v_0`, plus the residuals under the action's ratio and the past ones' to first order."""
    log, data, shifts = problem.log, problem.data, problem.action_weights.shifts
    starts, count = values.control.v[data.offsets[:-1]], len(data)
    weights = log.discounts[data.steps] * (1 + shifts) * (1 + ladder.so_far(shifts, data.steps))
    weights *= np.prod(log.presence, axis=0)
    scores = ladder.by_episode(
        weights * bellman_residuals(log, values.control), data.episodes, count
    )
    value, bias = float(starts.mean()), float(scores.mean())
    model = Evidence(value=value, influence=starts - value, clusters=log.clusters, size=count)
    evidence = ladder.with_bias(model, bias, scores - bias, log.returns.deviation)
    possible = float(np.clip(evidence.value, *log.returns.possible))
    return replace(evidence, value=possible).noting(model_value=value)
