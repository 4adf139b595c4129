"""The evidence in a fitted Q-function."""

from dataclasses import replace

import numpy as np

from gym_ope.inference import Evidence, ladder
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.values import Fitted, bellman_residuals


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
