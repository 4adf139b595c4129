"""Simulate the target in a model of the dynamics."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from gym_ope.data import Dataset
from gym_ope.dynamics import Dynamics, Rollouts, check_model, fit_dynamics
from gym_ope.dynamics.fitting import is_learned
from gym_ope.dynamics.history import HistoryLog, as_logged, history_model
from gym_ope.dynamics.simulation import roll_out
from gym_ope.dynamics.validation import multi_step_error
from gym_ope.evaluators.allowances import concluded
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.checker import checked_simulation, checker_of, shortfall
from gym_ope.evaluators.rollout_evidence import Simulation
from gym_ope.inference import Concern, Estimate, Evidence
from gym_ope.inference.conclusion import interval_of
from gym_ope.inference.evidence import OUTSIDE
from gym_ope.nuisance.problem import Problem

_MOST_ROLLOUTS = 1_000_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RolloutEstimate(Estimate):
    """An `Estimate` with the simulated episodes behind it, as a `Dataset`."""

    trajectories: Dataset


@dataclass(frozen=True, kw_only=True)
class ModelRollout(Evaluator[RolloutEstimate]):
    """The mean of `sum_t gamma^t r_t` over episodes simulated from the logged starts.

    `model` is "auto", which chooses by held-out multi-step error; "linear", "local_linear",
    "neural", "nearest" or "tabular"; a scikit-learn regressor; or a function
    `(observations, actions) -> (next_observations, rewards, terminated)`. It needs no
    propensities and takes any policy. The value adds the model's bias, as `Auto`'s does;
    `diagnostics["model_value"]` is the mean return alone.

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

    def estimate(self, problem: Problem) -> RolloutEstimate:
        checker, is_default = (
            checker_of(problem),
            isinstance(self.model, str) and self.model == "auto",
        )
        if is_default and (checker.uses_table or self.n_rollouts is None):
            evidence = checker.against_weights(checker.model.evidence)
            if (simulation := checker.model.simulation) is not None:
                return concluded(problem, evidence, RolloutEstimate, trajectories=simulation.shown)
            posed, model = problem, fit_dynamics(problem.log)
            rollouts = roll_out(problem, model, self.n_rollouts)
            evidence = evidence.noting(  # A table's mean return is known exactly.
                held_out_error=multi_step_error(model).error,
                rollout_distance=evidence.mass(OUTSIDE),
            )
        else:
            posed = with_needed_history(problem) if is_learned(self.model) else problem
            fit = history_model if isinstance(posed.log, HistoryLog) else fit_dynamics
            model = fit(posed.log, self.model)  # type: ignore[arg-type]
            rollouts = roll_out(posed, model, self.n_rollouts)
            evidence = chosen_model_evidence(problem, posed, [model], rollouts)
        trajectories = as_logged(rollouts.trajectories, posed.log, problem.data)
        return concluded(problem, evidence, RolloutEstimate, trajectories=trajectories)


def with_needed_history(problem: Problem) -> Problem:
    """The problem with the traces of the past that the default dynamics needed."""
    checker = checker_of(problem)
    return problem if checker.uses_table or checker.is_bandit else checker.model.posed


def chosen_model_evidence(
    problem: Problem, posed: Problem, models: Sequence[Dynamics], rollouts: Rollouts
) -> Evidence:
    """The evidence of models that the user chose, which made `rollouts` alone or in turns.

    The correction rests on the model's own values and states. So the interval also spans the
    default's, unless the models that were used replay the log as well.
    """
    checker = checker_of(problem)
    experts = rollouts.trajectories.infos.get("expert", [0])
    used = [model for place, model in enumerate(models) if place in experts]
    own = checked_simulation(problem, Simulation(problem, posed, models, rollouts)).evidence.noting(
        method=f"dynamics: {' and '.join(model.name for model in used)}",
        held_out_error=min(multi_step_error(model).error for model in used),
    )
    share = shortfall(problem, used)
    evidence = checker.spanned_by(checker.against_weights(own), share)
    if share > 0:
        low, high = interval_of(checker.evidence)
        if not low <= own.diagnostics["model_value"] <= high:
            text = (
                f"A model chosen by held-out error gives {checker.evidence.value:.4g}, so the "
                "interval also spans that one's. Leave the choice of model to the default, or "
                "check yours against the log."
            )
            evidence = evidence.adding(Concern("caution", text))
    return evidence
