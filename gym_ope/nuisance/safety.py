"""The samples behind the finite-sample lower bound."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gym_ope.batches import Array

if TYPE_CHECKING:
    from gym_ope.nuisance.problem import Problem


def pessimistic_scores(problem: Problem) -> Array | None:
    """`floor + w * (return - floor)` for each episode; None without exact, independent weights.

    Whatever the log cannot show, an untried action or an unfinished episode, counts as the floor.
    """
    data, floor = problem.log.given, problem.log.returns.floor
    if not problem.log.has_propensities or data.clusters is not None:
        return None
    if not problem.target.has_density:
        return None
    ratios = problem.ratios
    if not ratios.exact or floor == -np.inf:
        return None
    totals = np.add.reduceat(ratios.logs, data.offsets[:-1])[data.finished]
    scores = np.full(len(data), floor)
    gains = np.maximum(data.returns(problem.gamma) - floor, 0)
    scores[data.finished] += np.exp(np.minimum(totals, 300)) * gains
    return scores
