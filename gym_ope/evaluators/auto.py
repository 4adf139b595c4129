"""The evaluator that weighs a model against importance weights, on the log's own evidence."""

from dataclasses import dataclass, fields, replace
from math import inf
from typing import Any

import numpy as np

from gym_ope.batches import is_finite_space
from gym_ope.data import Dataset
from gym_ope.data.dataset import PathName
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.direct import HISTORY_MATTERS, NOT_MARKOV, usable_check, vouched_for
from gym_ope.evaluators.rollout import DISCREDITED, ModelRollout, prefers_table, rollout_limits
from gym_ope.evaluators.table import tabular_estimate
from gym_ope.inference import Concern, Estimate
from gym_ope.models.fitting import held_out_values, start_value
from gym_ope.models.markov import history_evidence
from gym_ope.models.problem import Problem
from gym_ope.models.tabulation import is_tabular

_POOR_REPLAY = 0.5  # a held-out error, where assuming no change has 1
_CONTRADICTION_LEVEL = 0.99
_CONTRADICTED = Concern(
    "caution",
    "Importance weights contradict the fitted model, so the interval rests on them. "
    "The observations may hide something that matters; log it if you can.",
)


@dataclass(frozen=True, kw_only=True)
class Auto(Evaluator[Estimate]):
    """A model's value, unless the log gives a reason to prefer importance weights.

    The model is a table where states recur, and otherwise the dynamics with the least held-out
    multi-step error, or fitted Q if even those are poor. Weighted `DR` takes over where it
    contradicts the model, where the past predicts the table's residuals, or where its interval is
    the narrower one. `diagnostics["method"]` says what was chosen and why.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> estimate = Auto().evaluate(data, target, gamma=0.98)
    >>> round(estimate.value), estimate.verdict
    (45, 'reliable')
    """

    def estimate(self, problem: Problem) -> Estimate:
        return _from_table(problem) if _suits_a_table(problem) else _from_dynamics(problem)

    def limits(self, problem: Problem) -> tuple[float, float]:
        return super().limits(problem) if _suits_a_table(problem) else rollout_limits(problem)


def evaluate(
    data: Dataset | PathName,
    policy: Any,
    *,
    gamma: float = 1.0,
    seed: int | None = 0,
    n_jobs: int | None = None,
) -> Estimate:
    """Estimate what `policy` is worth from a log, or its path, with the `Auto` evaluator."""
    return Auto().evaluate(data, policy, gamma=gamma, seed=seed, n_jobs=n_jobs)


def _suits_a_table(problem: Problem) -> bool:
    finite = is_finite_space(problem.data.observation_space)
    return is_tabular(problem) and (finite or problem.shared(prefers_table))


def _from_table(problem: Problem) -> Estimate:
    """A sound table is efficient, so weights can only add noise to it."""
    evidence = problem.shared(history_evidence)
    table = problem.shared(tabular_estimate).noting(history_evidence=evidence)
    if evidence >= HISTORY_MATTERS:
        return _overruled(problem, table, NOT_MARKOV).noting(history_evidence=evidence)
    known = problem.data.log_propensities is not None
    if known and _contradicts(problem, problem.shared(usable_check), table):
        return _overruled(problem, table, _CONTRADICTED)
    return table.noting(method=f"{table.diagnostics['method']}; states recur and look Markov")


def _from_dynamics(problem: Problem) -> Estimate:
    model, check = _model_estimate(problem), problem.shared(usable_check)
    method = model.diagnostics["method"]
    if check is None:
        return model.noting(method=f"{method}; importance weights would add only noise")
    if _contradicts(problem, check, model):
        return _overruled(problem, model, _CONTRADICTED)
    model_width, check_width = _width(model), _width(check)
    if check_width == inf or model_width == 0:
        return model
    # The two share their sampling noise, so the wider one earns less than its inverse variance.
    share = 1 / (1 + min(check_width / model_width, 1e9) ** 4)
    leader = check if share > 0.5 else model
    value = share * check.value + (1 - share) * model.value
    if share > 0.995:
        method = "weighted DR, whose interval is far narrower than a model's"
    elif share > 0.005:
        method = f"{1 - share:.0%} {method}; {share:.0%} weighted DR, by their intervals' widths"
    return _moved(leader, value).noting(method=method)


def _model_estimate(problem: Problem) -> Estimate:
    """Rollouts, unless their errors are large and persist. Fitted Q feeds no state back in."""
    rollouts = ModelRollout().estimate(problem)
    model = Estimate(**{field.name: getattr(rollouts, field.name) for field in fields(Estimate)})
    model, found = replace(model, limits=rollout_limits(problem)), model.diagnostics
    if found.get("history_dependence", 0.0) < DISCREDITED or found["held_out_error"] < _POOR_REPLAY:
        return model
    values = held_out_values(problem)
    method = f"Q from {values.name}, since no dynamics replay the log well"
    return replace(model, value=start_value(problem, values)).noting(method=method)


def _contradicts(problem: Problem, check: Estimate | None, model: Estimate) -> bool:
    if check is None or check.diagnostics["untried_action_mass"] * len(problem.data) > 1:
        return False
    low, high = check.confidence_interval(_CONTRADICTION_LEVEL)
    model_low, model_high = model.uncertainties[0].interval(0.8)
    return model_high < low or high < model_low


def _overruled(problem: Problem, model: Estimate, why: Concern) -> Estimate:
    """Weighted DR, drawn towards the model by as much of their gap as its own noise explains."""
    if (check := problem.shared(usable_check)) is None:
        method = f"{model.diagnostics['method']}, which weights are too uneven to correct"
        return vouched_for(problem, model.value).noting(why, method=method)
    gap, noise = model.value - check.value, max(check.standard_error, _width(check) / 5)
    trust = min(1.0, (noise / abs(gap)) ** 2) if abs(gap) > noise else 1.0
    method = f"{1 - trust:.0%} weighted DR and {trust:.0%} {model.diagnostics['method']}"
    estimate = replace(check, value=check.value + trust * gap, concerns=(why, *check.concerns))
    return estimate.noting(method=f"{method}, which the log casts doubt on")


def _moved(estimate: Estimate, value: float) -> Estimate:
    shift = value - estimate.value
    parts = tuple(replace(part, centre=part.centre + shift) for part in estimate.uncertainties)
    return replace(estimate, value=value, uncertainties=parts)


def _width(estimate: Estimate) -> float:
    return float(np.diff(estimate.interval)[0])
