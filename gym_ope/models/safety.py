"""The samples behind the finite-sample lower bound."""

import numpy as np

from gym_ope.batches import Array
from gym_ope.models.problem import Problem
from gym_ope.models.ratios import step_ratios


def pessimistic_scores(problem: Problem) -> Array | None:
    """`floor + w * (return - floor)` for each episode; None without exact weights.

    Whatever the log cannot show, an untried action or an unfinished episode, counts as the floor.
    """
    data, floor = problem.data, problem.log.returns.possible[0]
    logged = data.log_propensities
    if logged is None or np.isnan(logged.sum()) or not problem.target.has_density:
        return None
    ratios = problem.shared(step_ratios)
    if not ratios.exact or floor == -np.inf:
        return None
    totals = np.add.reduceat(ratios.logs, data.offsets[:-1])[data.finished]
    scores = np.full(len(data), floor)
    gains = np.maximum(problem.log.episode_returns - floor, 0)
    scores[data.finished] += np.exp(np.minimum(totals, 300)) * gains
    return scores
