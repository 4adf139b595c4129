"""Simulate the target in a model of the dynamics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from gym_ope.data import Dataset
from gym_ope.dynamics.fitting import check_model, models_of
from gym_ope.dynamics.simulation import Rollouts, roll_out
from gym_ope.dynamics.transitions import Transitions
from gym_ope.dynamics.validation import multi_step_error
from gym_ope.evaluators.allowances import concluded
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.checker import checker_of
from gym_ope.evaluators.valuations.base import NO_EPISODES, Ready, usual_rollouts
from gym_ope.evaluators.valuations.simulation import Simulation
from gym_ope.evaluators.valuations.table import is_exact
from gym_ope.inference import Concern, Estimate, Evidence
from gym_ope.inference.conclusion import interval_of
from gym_ope.inference.constants import NOTICEABLE_MASS
from gym_ope.inference.evidence import OUTSIDE
from gym_ope.nuisance.problem import Problem

_MOST_ROLLOUTS = 1_000_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RolloutEstimate(Estimate):
    """An `Estimate` with the simulated episodes behind it, as a `Dataset`."""

    simulate: Callable[[], Dataset | None] = NO_EPISODES

    @cached_property
    def trajectories(self) -> Dataset:
        if (episodes := self.simulate()) is None:
            raise AttributeError("No model could simulate this policy, so it has no trajectories.")
        return episodes

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the episodes, and not the log that they would be simulated from."""
        return {**super().__getstate__(), "simulate": Ready(getattr(self, "trajectories", None))}


@dataclass(frozen=True, kw_only=True)
class ModelRollout(Evaluator[RolloutEstimate]):
    """The mean of `sum_t gamma^t r_t` over episodes simulated from the logged starts.

    `model` is "auto", which chooses by held-out multi-step error; "linear", "local_linear",
    "neural", "nearest" or "tabular"; a scikit-learn regressor; a `gym_ope.Model`; or a
    function `(observations, actions) -> (next_observations, rewards, terminated)`. It needs no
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
        checker, logged = checker_of(problem), models_of(problem.log).fit(self.model)
        is_default = isinstance(self.model, str) and self.model == "auto"
        if is_default and (self.n_rollouts is None or is_exact(problem)):
            valuation, count = checker.valuation.in_model(), self.n_rollouts
            evidence = checker.against_weights(valuation.evidence)
            errors = multi_step_error(logged).error, evidence.mass(OUTSIDE)
            notes = dict(zip(("held_out_error", "rollout_distance"), errors, strict=True))
            evidence = evidence.noting(**notes | {**evidence.diagnostics})
            rollouts = (
                roll_out(problem, logged, count) if count else valuation.simulate(usual_rollouts)
            )
        else:
            rollouts = roll_out(problem, logged, self.n_rollouts)
            evidence = chosen_model_evidence(problem, logged, rollouts, [logged])
        return concluded(problem, evidence, RolloutEstimate, simulate=Ready(rollouts.trajectories))


def chosen_model_evidence(
    problem: Problem, logged: Transitions, rollouts: Rollouts, experts: Sequence[Transitions]
) -> Evidence:
    """The evidence of `experts` that the user chose, which made `rollouts` alone or in turns.

    The correction rests on the model's own values and states. So the interval also spans the
    default's, unless the models that were used replay the log as well.
    """
    checker = checker_of(problem)
    chosen = rollouts.trajectories.infos.get("expert", [0])
    used = [expert for place, expert in enumerate(experts) if place in chosen]
    own = Simulation(problem, logged, rollouts, experts).evidence.noting(
        method=f"dynamics: {' and '.join(expert.model.name for expert in used)}",
        held_out_error=min(multi_step_error(expert).error for expert in used),
    )
    share = _shortfall(problem, used)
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


def _shortfall(problem: Problem, experts: Sequence[Transitions]) -> float:
    """How much worse than the default the worst of `experts` replays the log, from 0 to 1.

    Nothing that is fitted to a table's log does better than the table.
    """
    if is_exact(problem) and any(expert.model.is_fitted for expert in experts):
        return 1.0
    default = multi_step_error(models_of(problem.log).default)
    excess = np.max(np.subtract(list(map(multi_step_error, experts)), default))
    return float(np.clip(excess / NOTICEABLE_MASS - 1, 0, 1))
