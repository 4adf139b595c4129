"""The value of a table of logged transitions, with an interval that counts what it lacks."""

from math import hypot, inf, sqrt
from typing import NamedTuple

import numpy as np
from scipy.special import digamma

from gym_ope.batches import Array
from gym_ope.data import Dataset
from gym_ope.evaluators.rollout_evidence import unseen_starts, unseen_steps
from gym_ope.inference import Bound, Evidence
from gym_ope.inference.constants import SHARED_ERROR
from gym_ope.inference.evidence import OUTSIDE, UNTRIED, Tail
from gym_ope.inference.ladder import Residuals, so_far
from gym_ope.inference.uncertainty import shift_towards
from gym_ope.nuisance.fitting import table_values
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.tabular import TabularValues
from gym_ope.nuisance.values import Occupancy, bellman_residuals

MOST_TESTED = 200_000  # rows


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


def table_evidence(problem: Problem) -> Evidence:
    """The empirical MDP's value. Its error is, to first order, the weighted Bellman residuals."""
    values, data = table_values(problem), problem.data
    occupancy, is_whole = values.occupancy, problem.log.given.rewards_known is None
    if not is_whole:  # The rows whose outcome was drawn give way to those that have one.
        occupancy = Occupancy(*(part * problem.log.presence[1] for part in occupancy))
    scores = table_scores(data, values.control.v[data.offsets[:-1]], occupancy)
    evidence = summarise_table(values, scores, problem).in_clusters(problem.log.clusters)
    return evidence if is_whole else evidence.plus(float(evidence.influence.mean()))


def table_scores(data: Dataset, start_values: Array, occupancy: Occupancy) -> Array:
    """Each episode's start value, plus the residuals of its rows."""
    residuals = occupancy.residuals(data.rewards)
    return np.asarray(start_values + np.add.reduceat(residuals, data.offsets[:-1]))


def summarise_table(values: TabularValues, scores: Array, sample: Problem) -> Evidence:
    """`values` may come from counts, without single rows. `sample` then shows their spread."""
    flow, repeats, count, log = values.flow, values.repeats, len(scores), sample.log
    starts = values.control.v[values.problem.data.offsets[:-1]]
    value, lost = float(np.average(starts, weights=repeats.starts)), min(float(flow.lost[0]), 1.0)
    pairs, influence, own = _Pairs.of(values), scores - value, table_values(sample)
    relied, ratios = pairs.visits * pairs.ratio, own.occupancy.ratio
    size = count * min(float(relied.sum() / max(relied @ pairs.ratio, 1e-300)), 1.0)
    fitted = np.array([own.control.q.min(), own.control.q.max()])
    replicates = {
        # A pair seen k times shows only (k - 1) / k of its variance. Add a typical visit's worth.
        "visits": np.where(pairs.ratio > 0, sqrt(_visit_variance(sample)), 0) * pairs.ratio / count,
        "policy draws": np.sqrt(flow.policy_variance[:1]),
        "rounding": np.array([1e-10 * value]),
    }
    tails = {
        "starts": unseen_starts(log, value, influence, count, np.array([value])),
        "steps": unseen_steps(log, ratios / count, bellman_residuals(log, own.control)),
        "next states": Tail(*_unseen_outcomes(values, pairs, fitted), pairs.ratio),
        OUTSIDE: Tail(*_unseen_pairs(values, pairs, fitted, value), np.zeros(0)),
    }
    # Unseen pairs are like seen ones while they are few. Once they are most, they may be any.
    below, above = lost**2 * flow.shifts[1, :, 0] if lost else (0.0, 0.0)
    bounds = {
        OUTSIDE: Bound(below, above, lost),
        UNTRIED: Bound(0, 0, min(lost, sample.untried_mass) if lost else 0.0),
    }
    return Evidence(
        value=value,
        influence=influence,
        size=size,
        replicates=replicates,
        tails=tails,
        bounds=bounds,
        guess=float(flow.guessed[0] / flow.lost[0]) if lost else None,
        limits=log.returns.possible,
        diagnostics={"method": values.name},
    )


def table_residuals(problem: Problem, most: int | None = None) -> Residuals:
    """Those of the first rows, where the target reaches them. The regression is a pair's mean."""
    values, log, data, rows = table_values(problem), problem.log, problem.data, slice(most)
    ratios, steps = values.occupancy.ratio[rows], data.steps[rows]
    cells = 2 * values.table.row_pairs[rows] + log.step_masks[0][rows]
    visits, discounts = np.maximum(np.bincount(cells), 1), log.discounts[steps]
    if log.is_censored:
        discounts = discounts * log.presence[0][rows]

    def fitted(columns: Array) -> Array:
        means = [np.bincount(cells, column) / visits for column in columns.T]
        return np.asarray(np.take(means, cells, axis=1).T)

    own = bellman_residuals(log, values.control)[rows]
    pooled = values.occupancy.residuals(data.rewards)[rows] / np.where(ratios > 0, ratios, inf)
    for residuals in (own, pooled):  # Rounding follows the clock too.
        residuals *= np.abs(residuals) > 1e-9 * np.abs(values.control.q).max()
    # The ratio of frequencies holds the pair's mean discount, and each row brings its own.
    weights = ratios / np.maximum(fitted(discounts[:, None])[:, 0], 1e-100)
    shifts = problem.action_weights.shifts[rows]
    return Residuals(data.episodes[rows], steps, discounts, own, pooled, weights, shifts, fitted)


def clustered_surprises(problem: Problem) -> float:
    """How plainly unusual next states cluster in episodes, as they do under a hidden trait."""
    values, rows = table_values(problem), slice(MOST_TESTED)
    pairs, outcomes = values.table.row_pairs[rows], values.table.row_codes[rows]
    steps, reached = problem.data.steps[rows], values.occupancy.ratio[rows] > 0
    visits = np.maximum(np.bincount(pairs), 1)

    def centred(series: Array) -> Array:
        return np.asarray(series - (np.bincount(pairs, series) / visits)[pairs])

    usualness = centred(np.sqrt(np.bincount(outcomes)[outcomes] / visits[pairs]))
    usualness *= reached & problem.log.step_masks[0][rows] & (np.abs(usualness) > 1e-9)
    products = usualness * centred(so_far(usualness, steps) / np.sqrt(np.maximum(steps, 1)))
    return max(float(products.sum()) / max(float(np.linalg.norm(products)), 1e-300), 0.0)


def _visit_variance(problem: Problem) -> float:
    """The variance of one visit's residual, pooled over the pairs that the target relies on."""
    values = table_values(problem)
    pairs, residuals = _Pairs.of(values), values.occupancy.residuals(problem.data.rewards)
    squares, relied = np.bincount(values.table.row_pairs, residuals**2), pairs.ratio > 0
    if (freedom := float(pairs.ratio @ (pairs.visits - 1))) <= 0:
        return inf if relied.any() else 0.0
    return float((squares[pairs.numbers][relied] / pairs.ratio[relied]).sum()) / freedom


def _unseen_outcomes(values: TabularValues, pairs: _Pairs, fitted: Array) -> tuple[float, float]:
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
    below, above = [sqrt(0.5 * alpha * np.sum((end * ratio - worth) ** 2)) for end in ends]
    return below, above


def _unseen_pairs(
    values: TabularValues, pairs: _Pairs, fitted: Array, value: float
) -> tuple[float, float]:
    """How far unseen pairs could move the value if they are like the seen ones."""
    flow, returns = values.flow, values.problem.log.returns
    like_seen = flow.shifts[0, :, 0]
    lost = min(float(flow.lost[0]), 1.0)
    like_seen = like_seen * min(hypot(SHARED_ERROR, _concentration(values, pairs)), 1.0)
    if np.ptp(fitted) == 0:
        like_seen = np.array(shift_towards(returns.seen, value, lost))
    below, above = like_seen
    return below, above


def _concentration(values: TabularValues, pairs: _Pairs) -> float:
    """1 where one unseen pair takes all of the lost mass, and 1 / sqrt(k) where k share it."""
    table, policy = values.table, values.problem.policy_table(0)
    reach = np.bincount(pairs.numbers // table.n_actions, pairs.visits * pairs.ratio, len(policy))
    masses = (reach[:, None] * policy).ravel()
    masses[table.pairs] = 0
    return float(np.sqrt(masses @ masses) / masses.sum()) if masses.sum() > 1e-9 else 1.0
