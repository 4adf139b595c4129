"""Simulate the target in a model of the dynamics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gym_ope.data import Dataset
from gym_ope.evaluators.base import Evaluator
from gym_ope.inference import Estimate, Uncertainty
from gym_ope.inference.uncertainty import error_of_mean
from gym_ope.models.dynamics import Dynamics, Rollouts, fit_dynamics, simulate
from gym_ope.models.problem import Problem


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RolloutEstimate(Estimate):
    """An `Estimate` with the simulated episodes behind it."""

    trajectories: Dataset


@dataclass(frozen=True, kw_only=True)
class ModelRollout(Evaluator[RolloutEstimate]):
    model: Any = "auto"

    def estimate(self, problem: Problem) -> RolloutEstimate:
        dynamics, rng = fit_dynamics(problem.log, self.model), problem.log.rng("rollouts")
        starts = np.arange(len(problem.data))
        rollouts = simulate(problem, lambda move: dynamics.sample(move.query, rng), starts, rng)
        return rollout_estimate(problem, rollouts, [dynamics])


def rollout_estimate(
    problem: Problem, rollouts: Rollouts, models: Sequence[Dynamics]
) -> RolloutEstimate:
    """The mean return of `rollouts`, which `models` produced, alone or in turns."""
    value = float(np.mean(rollouts.returns))
    return RolloutEstimate(
        value=value,
        uncertainties=(Uncertainty(value, error_of_mean(rollouts.returns)),),
        diagnostics={"effective_sample_size": len(problem.data)},
        trajectories=rollouts.trajectories,
    )
