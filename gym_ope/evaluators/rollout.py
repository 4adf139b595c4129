"""Simulate the target in a model of the dynamics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import hypot, inf, sqrt
from numbers import Integral
from typing import Any

import numpy as np

from gym_ope.batches import is_finite_space
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.direct import usable_check, vouched_for
from gym_ope.evaluators.fqe import FQE
from gym_ope.inference import Concern, Estimate, Uncertainty
from gym_ope.inference.uncertainty import Pair, shift_towards
from gym_ope.models.dynamics import Dynamics, Rollouts, check_model, fit_dynamics
from gym_ope.models.dynamics.assessment import HISTORY_MATTERS, best_estimate, sampled_estimate
from gym_ope.models.dynamics.assessment import RolloutEstimate as RolloutEstimate
from gym_ope.models.dynamics.coverage import coverage
from gym_ope.models.dynamics.fitting import is_finite, ranked_models
from gym_ope.models.dynamics.replay import replay
from gym_ope.models.dynamics.simulation import roll_out
from gym_ope.models.problem import Problem
from gym_ope.models.ratios import lacking_mass

_MOST_ROLLOUTS = 1_000_000
_OFF_THE_TABLE = 0.1
DISCREDITED = 0.25  # a history dependence at which a model says nothing


@dataclass(frozen=True, kw_only=True)
class ModelRollout(Evaluator[RolloutEstimate]):
    """The mean of `sum_t gamma^t r_t` over episodes simulated from the logged starts.

    `model` is "auto", which chooses by held-out multi-step error; "linear", "local_linear",
    "neural", "nearest" or "tabular"; a scikit-learn regressor; or a function
    `(observations, actions) -> (next_observations, rewards, terminated)`. It needs no
    propensities and takes any policy, but assumes that observations are Markov.

    >>> import gym_ope
    >>> behaviour = gym_ope.reference_policy("Cancer-v0", "first_10", epsilon=0.4)
    >>> data = gym_ope.collect("Cancer-v0", behaviour, 50, seed=0)
    >>> target = gym_ope.reference_policy("Cancer-v0", "first_10")
    >>> round(ModelRollout().evaluate(data, target).value, 1)
    24.6
    """

    model: Any = "auto"
    n_rollouts: int | None = None

    def __post_init__(self) -> None:
        check_model(self.model)
        count = self.n_rollouts
        if count is not None and not (isinstance(count, Integral) and 1 <= count <= _MOST_ROLLOUTS):
            raise ValueError(
                f"n_rollouts={count!r} is not a whole number from 1 to {_MOST_ROLLOUTS:,}. "
                "Leave it out to have it chosen."
            )

    def limits(self, problem: Problem) -> Pair:
        if not fit_dynamics(problem.log, self.model).is_fitted:
            return -inf, inf
        return rollout_limits(problem)

    def estimate(self, problem: Problem) -> RolloutEstimate:
        is_default = isinstance(self.model, str) and self.model == "auto"
        if is_default and not problem.shared(prefers_table):
            if self.n_rollouts is None and not is_finite(problem.log):
                return problem.shared(_validated)
            model = ranked_models(problem.log)[0].model
        else:
            model = fit_dynamics(problem.log, self.model)
        return rollout_estimate(problem, roll_out(problem, model, self.n_rollouts), [model])


def rollout_limits(problem: Problem) -> Pair:
    """The range of possible returns, left open where the default model outdoes the log's."""
    if is_finite(problem.log):
        return problem.log.returns.possible
    return problem.shared(_validated).limits


def rollout_estimate(
    problem: Problem, rollouts: Rollouts, models: Sequence[Dynamics]
) -> RolloutEstimate:
    """The mean return of `rollouts`, which `models` produced, alone or in turns.

    The interval also spans that of the best-validated model, unless all are functions that
    reproduce the log.
    """
    own, replays = sampled_estimate(problem, rollouts), [replay(model) for model in models]
    names = " and ".join(model.name for model in models)
    own = own.noting(method=f"dynamics: {names}", held_out_error=min(r.error for r in replays))
    if not is_finite(problem.log):
        own = own.noting(rollout_distance=coverage(problem.log, rollouts.trajectories).distance)
    if not any(model.is_fitted for model in models):
        own = own.noting(untried_action_mass=0.0, mass_outside_data=0.0)
        if all(r.is_exact for r in replays):
            return own
    best = problem.shared(_tabular if is_finite(problem.log) else _validated)
    noise = sqrt(rollouts.noise() / len(rollouts.returns))
    first, *others = best.uncertainties
    error = hypot(first.standard_error, noise)
    around = Uncertainty(own.value, error, first.degrees_of_freedom)
    concerns, (low, high) = best.concerns, best.interval
    if not low - 3 * noise <= own.value <= high + 3 * noise:
        text = (
            f"A model chosen by held-out error gives {best.value:.4g}, so the interval also spans "
            "that one's. Leave the choice of model to the default, or check yours against the log."
        )
        concerns = (Concern("caution", text), *concerns)
    diagnostics = {**best.diagnostics, **own.diagnostics}
    shared = ("effective_sample_size", "mass_outside_data")
    return replace(
        own,
        uncertainties=(around, first, *others),
        influence=best.influence,
        concerns=concerns,
        diagnostics=diagnostics | {name: best.diagnostics[name] for name in shared},
    )


def _tabular(problem: Problem) -> Estimate:
    """In a table, a step is either in the log or not."""
    estimate = FQE().estimate(problem)
    outside = estimate.diagnostics.get("mass_outside_data", 0.0)
    return estimate.noting(mass_outside_data=outside, rollout_distance=outside)


def prefers_table(problem: Problem) -> bool:
    """Numbers that recur are a table, unless the target leaves it and a regression is exact."""
    log = problem.log
    if not is_finite(log) or is_finite_space(problem.data.observation_space):
        return is_finite(log)
    leaves = problem.shared(_tabular).diagnostics["mass_outside_data"] > _OFF_THE_TABLE
    return not (leaves and ranked_models(log)[0].replay.is_exact)


def _validated(problem: Problem) -> RolloutEstimate:
    """The best model's estimate. If logged propensities rule its value out, it spans theirs."""
    estimate = _doubted(problem).noting(untried_action_mass=problem.shared(lacking_mass))
    check = None if problem.data.log_propensities is None else problem.shared(usable_check)
    if check is None:
        return estimate
    low, high = check.confidence_interval(0.98)
    if low <= estimate.value <= high:
        return estimate
    text = (
        f"Importance weights give {check.value:.4g}, so the interval also spans theirs. "
        "The model may be too coarse; more episodes would settle it."
    )
    return estimate.spanning(*check.uncertainties).noting(Concern("caution", text))


def _doubted(problem: Problem) -> RolloutEstimate:
    """As far as the model is shown to be wrong, the interval moves out to importance weights'."""
    estimate = best_estimate(problem)
    dependence = estimate.diagnostics["history_dependence"]
    doubts = {
        "The episode's past or clock predicts what the model gets wrong, so observations hide "
        "some state or the model is too coarse. Log the hidden variables, or more episodes.": (
            (dependence - HISTORY_MATTERS) / (DISCREDITED - HISTORY_MATTERS)
        ),
        "The target acts differently on the model's images than on logged ones. "
        "Log the state behind the images if you can.": (
            5 * estimate.diagnostics["reconstruction_error"]
        ),
    }
    doubt = min(max(doubts.values()), 1.0)
    if doubt <= 0:
        return estimate
    backing = replace(vouched_for(problem, estimate.value), limits=estimate.limits)
    shift, first = shift_towards(backing.interval, estimate.value, doubt), estimate.uncertainties[0]
    below, above = np.maximum(first.ignorance, shift)
    widened = replace(estimate, uncertainties=(replace(first, ignorance=(below, above)),))
    verdict = backing.verdict if doubt == 1 and backing.concerns else "caution"
    return widened.noting(*(Concern(verdict, text) for text, size in doubts.items() if size > 0.1))
