"""Evidence that an observation is not all that the future depends on."""

import numpy as np
from scipy.special import chdtrc, ndtri

from gym_ope.batches import Array, distinct_rows
from gym_ope.models.fitting import table_values
from gym_ope.models.problem import Problem

_MOST_ROWS = 200_000
_FEWEST_VISITS = 10


def history_evidence(problem: Problem) -> float:
    """How well the past predicts a table's Bellman residuals, as a normal deviate.

    In a Markov log, a transition's residual has mean 0 whatever came before it. This tests the
    residuals against the earlier ones of their episode, the previous state and action, and the
    step, each within the visits to one state and action. It also tests whether unusual outcomes
    cluster in episodes, as they do under a hidden trait.
    """
    values, data = table_values(problem), problem.data
    occupancy = values.occupancy
    rows = np.flatnonzero((occupancy.ratio[:_MOST_ROWS] > 0) & problem.log.pools[0][:_MOST_ROWS])
    if len(rows) < 2 * _FEWEST_VISITS:
        return 0.0
    pairs, steps = values.table.row_pairs[rows], data.steps[rows]
    residuals = _centred(occupancy.residuals(data.rewards)[rows] / occupancy.ratio[rows], pairs)
    if np.abs(residuals).max() <= 1e-9 * np.abs(values.control.q).max():
        return 0.0
    previous = np.where(steps > 0, values.table.row_pairs[rows - 1], -1)
    weighted = residuals * np.sqrt(occupancy.ratio[rows])
    outcomes = values.table.row_codes[rows]
    surprise = _centred(np.sqrt(np.bincount(outcomes)[outcomes] / np.bincount(pairs)[pairs]), pairs)
    firsts = np.searchsorted(rows, rows - steps)

    def so_far(series: Array) -> Array:
        earlier = np.cumsum(series) - series
        return _centred((earlier - earlier[firsts]) / np.sqrt(np.maximum(steps, 1)), pairs)

    return max(
        abs(_trend(weighted * so_far(residuals))),
        abs(_trend(weighted * _centred(np.log1p(steps), pairs))),
        _trend(surprise * so_far(surprise)),
        _group_differences(residuals, pairs, previous),
    )


def _centred(values: Array, groups: Array) -> Array:
    counts = np.maximum(np.bincount(groups), 1)
    return np.asarray(values - (np.bincount(groups, values) / counts)[groups])


def _trend(products: Array) -> float:
    return float(products.sum()) / max(float(np.sqrt(products @ products)), 1e-300)


def _group_differences(residuals: Array, pairs: Array, previous: Array) -> float:
    """A chi-squared test that the residuals' signs do not depend on the previous pair."""
    signs = _centred(np.sign(residuals), pairs)
    variances = np.bincount(pairs, signs**2) / np.maximum(np.bincount(pairs) - 1, 1)
    examples, cells = distinct_rows((pairs, previous))
    counts, own = np.bincount(cells), pairs[examples]
    # A cell counts only if it expects several of the rarer sign.
    usable = counts * variances[own] >= _FEWEST_VISITS
    others = 1 - counts[usable] / np.bincount(pairs)[own[usable]]
    if others.sum() < 0.1:
        return 0.0
    statistic = (np.bincount(cells, signs)[usable] ** 2 / (counts * variances[own])[usable]).sum()
    return float(-ndtri(max(chdtrc(max(others.sum(), 1), statistic), 1e-300)))
