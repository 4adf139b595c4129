"""The value of a table of logged transitions, with an interval that counts what it lacks."""

from math import hypot, inf, sqrt

import numpy as np
from scipy.special import digamma

from gym_ope.batches import Array
from gym_ope.inference import Estimate, Uncertainty
from gym_ope.inference.diagnostics import outside_concerns, size_concerns
from gym_ope.inference.uncertainty import error_of_mean, shift_towards
from gym_ope.models.fitting import full_values
from gym_ope.models.problem import Problem
from gym_ope.models.support import untried_mass
from gym_ope.models.tabular import TabularValues, policy_table

_SHARED_ERROR = 0.3  # how far towards an extreme the guesses for many unseen pairs may all err


def tabular_estimate(problem: Problem) -> Estimate:
    """The empirical MDP's value. Its error is, to first order, the weighted Bellman residuals."""
    values, data = problem.shared(full_values), problem.data
    assert isinstance(values, TabularValues)
    flow, starts = values.flow, values.control.v[data.offsets[:-1]]
    ratio, residuals = flow.occupancy.ratio, flow.occupancy.residuals(data.rewards)
    value, lost = float(starts.mean()), min(float(flow.lost[0]), 1.0)
    influence = starts - value + np.add.reduceat(residuals, data.offsets[:-1])
    extra = _scarce_variance(values.table.row_pairs, ratio, residuals) / len(data) ** 2
    error = hypot(error_of_mean(influence), sqrt(extra + flow.policy_variance[0]), 1e-10 * value)
    size = len(data) * min(float(ratio.sum() / max(ratio @ ratio, 1e-300)), 1.0)
    below, above = np.hypot(_unseen_outcomes(values, value, size), _unseen_pairs(values, value))
    return Estimate(
        value=value,
        uncertainties=(Uncertainty(value, error, max(size - 1, 4), unseen=(below, above)),),
        influence=influence,
        concerns=(*outside_concerns(lost), *size_concerns(size, len(data))),
        diagnostics={
            "method": values.name,
            "effective_sample_size": size,
            "mass_outside_data": lost,
            "untried_action_mass": min(lost, problem.shared(untried_mass)) if lost else 0.0,
        },
    )


def _scarce_variance(pairs: Array, ratio: Array, residuals: Array) -> float:
    """A pair seen k times shows only (k - 1) / k of its variance. Add a typical visit's worth."""
    visits, relied = np.bincount(pairs), np.bincount(pairs, ratio)
    seen = relied > 0
    squares = np.bincount(pairs, residuals**2)[seen]
    visits, each = visits[seen], relied[seen] / visits[seen]
    freedom = float(each @ (visits - 1))
    typical = float((squares / each).sum()) / freedom if freedom > 0 else inf
    return typical * float(each @ each) if seen.any() else 0.0


def _unseen_outcomes(values: TabularValues, value: float, size: float) -> Array:
    """How far down and up outcomes that the seen pairs have not yet shown could move the value.

    Each pair gets alpha imagined visits that end at the extremes of the log. As in a Dirichlet
    process, alpha is the rate at which repeat visits have shown new next states.
    """
    table, occupancy, log = values.table, values.occupancy, values.problem.log
    returns, visits = log.returns, np.bincount(table.row_pairs)
    ratio, worth = (
        np.bincount(table.row_pairs, part)[visits > 0] / (visits[visits > 0] * len(log.data))
        for part in (occupancy.ratio, occupancy.q)
    )
    chances = (digamma(visits[visits > 0]) + np.euler_gamma).sum()
    alpha = min((len(table.pairs) - len(ratio) + 0.5) / (chances + 0.5), 1.0)
    q, reach = values.control.q, np.clip(returns.seen, returns.low[0], returns.high[0])
    ends = min(reach[0], q.min()), max(reach[1], q.max())
    by_pair = [sqrt(0.5 * alpha * np.sum((end * ratio - worth) ** 2)) for end in ends]
    tails = (returns.seen[0] + 2 * returns.deviation, returns.seen[1] - 2 * returns.deviation)
    return np.maximum(by_pair, shift_towards(tails, value, 1 / max(size, 1)))


def _unseen_pairs(values: TabularValues, value: float) -> Array:
    """Unseen pairs are like seen ones while they are few. Once they are most, they may be any."""
    flow, returns = values.flow, values.problem.log.returns
    like_seen, any_possible = flow.shifts[:, :, 0]
    lost = min(float(flow.lost[0]), 1.0)
    like_seen = like_seen * min(hypot(_SHARED_ERROR, _concentration(values)), 1.0)
    if np.ptp(values.control.q) == 0:
        like_seen = np.array(shift_towards(returns.seen, value, lost))
    doubt = np.clip((lost - 0.3) / 0.6, 0, 1) ** 2
    return np.asarray(np.maximum(like_seen, doubt * any_possible))


def _concentration(values: TabularValues) -> float:
    """1 where one unseen pair takes all of the lost mass, and 1 / sqrt(k) where k share it."""
    table, policy = values.table, values.problem.shared(policy_table, 0)
    reach = np.bincount(table.row_pairs // table.n_actions, values.occupancy.ratio, len(policy))
    masses = (reach[:, None] * policy).ravel()
    masses[table.pairs] = 0
    return float(np.sqrt(masses @ masses) / masses.sum()) if masses.sum() > 1e-9 else 1.0
