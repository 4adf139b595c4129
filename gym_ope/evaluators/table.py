"""The value of a table of logged transitions, with an interval that counts what it lacks."""

from math import hypot, inf, sqrt
from typing import NamedTuple

import numpy as np
from scipy.special import digamma

from gym_ope.batches import Array
from gym_ope.data import Dataset
from gym_ope.inference import Estimate, Uncertainty
from gym_ope.inference.diagnostics import outside_concerns, size_concerns
from gym_ope.inference.uncertainty import error_of_mean, shift_towards
from gym_ope.models.fitting import table_values
from gym_ope.models.problem import Problem
from gym_ope.models.support import untried_mass
from gym_ope.models.tabular import TabularValues
from gym_ope.models.tabulation import policy_table
from gym_ope.models.values import Occupancy

_SHARED_ERROR = 0.3  # how far towards an extreme the guesses for many unseen pairs may all err


class _Pairs(NamedTuple):
    """The seen pairs, and the means of `Occupancy.ratio` and `.q` over their visits."""

    numbers: Array
    visits: Array
    ratio: Array
    worth: Array

    @classmethod
    def of(cls, values: TabularValues) -> "_Pairs":
        rows, occupancy = values.repeats.rows, values.occupancy
        visits, ratio, worth = (
            np.bincount(values.table.row_pairs, part)
            for part in (rows, rows * occupancy.ratio, rows * occupancy.q)
        )
        seen = np.flatnonzero(visits)
        return cls(seen, visits[seen], ratio[seen] / visits[seen], worth[seen] / visits[seen])


def tabular_estimate(problem: Problem) -> Estimate:
    """The empirical MDP's value. Its error is, to first order, the weighted Bellman residuals."""
    values, data = table_values(problem), problem.data
    scores = table_scores(data, values.control.v[data.offsets[:-1]], values.occupancy)
    return summarise_table(values, scores, problem)


def table_scores(data: Dataset, start_values: Array, occupancy: Occupancy) -> Array:
    """Each episode's start value, plus the residuals of its rows."""
    residuals = occupancy.residuals(data.rewards)
    return np.asarray(start_values + np.add.reduceat(residuals, data.offsets[:-1]))


def summarise_table(values: TabularValues, scores: Array, sample: Problem) -> Estimate:
    """`values` may be a digest's, which lacks single rows. `sample` then shows their spread."""
    flow, repeats, count = values.flow, values.repeats, len(scores)
    starts = values.control.v[values.problem.data.offsets[:-1]]
    value, lost = float(np.average(starts, weights=repeats.starts)), min(float(flow.lost[0]), 1.0)
    pairs, influence = _Pairs.of(values), scores - value
    # A pair seen k times shows only (k - 1) / k of its variance. Add a typical visit's worth.
    extra = _visit_variance(sample) * float(pairs.ratio @ pairs.ratio) / count**2
    error = hypot(error_of_mean(influence), sqrt(extra + flow.policy_variance[0]), 1e-10 * value)
    relied = pairs.visits * pairs.ratio
    size = count * min(float(relied.sum() / max(relied @ pairs.ratio, 1e-300)), 1.0)
    fitted = np.array([(q := table_values(sample).control.q).min(), q.max()])
    outcomes = _unseen_outcomes(values, pairs, fitted, value, size)
    below, above = np.hypot(outcomes, _unseen_pairs(values, pairs, fitted, value))
    return Estimate(
        value=value,
        uncertainties=(Uncertainty(value, error, max(size - 1, 4), unseen=(below, above)),),
        influence=influence,
        concerns=(*outside_concerns(lost), *size_concerns(size, count)),
        diagnostics={
            "method": values.name,
            "effective_sample_size": size,
            "mass_outside_data": lost,
            "untried_action_mass": min(lost, sample.shared(untried_mass)) if lost else 0.0,
        },
    )


def _visit_variance(problem: Problem) -> float:
    """The variance of one visit's residual, pooled over the pairs that the target relies on."""
    values = table_values(problem)
    pairs, residuals = _Pairs.of(values), values.occupancy.residuals(problem.data.rewards)
    squares, relied = np.bincount(values.table.row_pairs, residuals**2), pairs.ratio > 0
    if (freedom := float(pairs.ratio @ (pairs.visits - 1))) <= 0:
        return inf if relied.any() else 0.0
    return float((squares[pairs.numbers][relied] / pairs.ratio[relied]).sum()) / freedom


def _unseen_outcomes(
    values: TabularValues, pairs: _Pairs, fitted: Array, value: float, size: float
) -> Array:
    """How far down and up outcomes that the seen pairs have not yet shown could move the value.

    Each pair gets alpha imagined visits that end at the extremes of the log. As in a Dirichlet
    process, alpha is the rate at which repeat visits have shown new next states.
    """
    returns, count = values.problem.log.returns, values.repeats.starts.sum()
    ratio, worth = pairs.ratio / count, pairs.worth / count
    chances = (digamma(pairs.visits) + np.euler_gamma).sum()
    alpha = min((len(values.table.pairs) - len(ratio) + 0.5) / (chances + 0.5), 1.0)
    reach = np.clip(returns.seen, returns.low[0], returns.high[0])
    ends = min(reach[0], fitted[0]), max(reach[1], fitted[1])
    by_pair = [sqrt(0.5 * alpha * np.sum((end * ratio - worth) ** 2)) for end in ends]
    tails = (returns.seen[0] + 2 * returns.deviation, returns.seen[1] - 2 * returns.deviation)
    return np.maximum(by_pair, shift_towards(tails, value, 1 / max(size, 1)))


def _unseen_pairs(values: TabularValues, pairs: _Pairs, fitted: Array, value: float) -> Array:
    """Unseen pairs are like seen ones while they are few. Once they are most, they may be any."""
    flow, returns = values.flow, values.problem.log.returns
    like_seen, any_possible = flow.shifts[:, :, 0]
    lost = min(float(flow.lost[0]), 1.0)
    like_seen = like_seen * min(hypot(_SHARED_ERROR, _concentration(values, pairs)), 1.0)
    if np.ptp(fitted) == 0:
        like_seen = np.array(shift_towards(returns.seen, value, lost))
    doubt = np.clip((lost - 0.3) / 0.6, 0, 1) ** 2
    return np.asarray(np.maximum(like_seen, doubt * any_possible))


def _concentration(values: TabularValues, pairs: _Pairs) -> float:
    """1 where one unseen pair takes all of the lost mass, and 1 / sqrt(k) where k share it."""
    table, policy = values.table, values.problem.shared(policy_table, 0)
    reach = np.bincount(pairs.numbers // table.n_actions, pairs.visits * pairs.ratio, len(policy))
    masses = (reach[:, None] * policy).ravel()
    masses[table.pairs] = 0
    return float(np.sqrt(masses @ masses) / masses.sum()) if masses.sum() > 1e-9 else 1.0
