"""The exact value of a table of logged transitions, with an interval that counts what it lacks."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from math import hypot, inf, sqrt
from typing import NamedTuple

import numpy as np
from scipy.special import digamma

from gym_ope.batches import Array, by_value, take
from gym_ope.data import Dataset
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.neighbours import KnownStates
from gym_ope.dynamics.simulation import roll_out
from gym_ope.evaluators.valuations.base import (
    MOST_TESTED,
    Advantages,
    Bias,
    Valuation,
    count_shown,
    unseen_starts,
    unseen_steps,
)
from gym_ope.inference import Bound, Evidence
from gym_ope.inference.constants import SHARED_ERROR
from gym_ope.inference.evidence import OUTSIDE, UNTRIED, Tail
from gym_ope.inference.ladder import Residuals
from gym_ope.inference.uncertainty import shift_towards
from gym_ope.nuisance.behaviour_policy import over_actions
from gym_ope.nuisance.fitting import table_values
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.tabular import Resampling, TabularValues, is_tabular
from gym_ope.nuisance.values import Occupancy, bellman_residuals
from gym_ope.policies import Context, Decision, Policy


def is_exact(problem: Problem) -> bool:
    """Whether the log's next states are a table's, and the target fits in it."""
    return is_tabular(problem) and models_of(problem.log).is_table


class Solved(NamedTuple):
    """A table's `values`, and (2, episodes) `scores`: see `episode_scores`."""

    values: TabularValues
    scores: Array


def episode_scores(data: Dataset, start_values: Array, occupancy: Occupancy) -> Array:
    """Each episode's start value, and the sum of its rows' weighted residuals."""
    residuals = np.add.reduceat(occupancy.residuals(data.rewards), data.offsets[:-1])
    return np.array([start_values, residuals])


class TableValuation(Valuation):
    """The empirical MDP, solved backwards. Its error is, to first order, the weighted residuals.

    Where the target meets a pair that was never logged, the MDP resamples its state. The value
    corrects that by `Pooling`, and `model_value` does not.
    """

    @cached_property
    def solved(self) -> Solved:
        """A stream assigns the whole log's. The problem, a sample of it, then shows the spread."""
        values, log = table_values(self.problem), self.log
        # The rows whose outcome was drawn give way to those that have one.
        occupancy = values.occupancy
        if log.given.rewards_known is not None:
            occupancy = Occupancy(*(part * log.presence[1] for part in occupancy))
        starts = values.control.v[log.data.offsets[:-1]]
        return Solved(values, episode_scores(log.data, starts, occupancy))

    @property
    def start_values(self) -> Array:
        return np.asarray(self.solved.scores[0])

    def q(self, rows: Array, actions: Array) -> Array:
        return table_values(self.problem).action_values(rows, actions)

    def advantages(self) -> Advantages:
        return Advantages.of(self.log, table_values(self.problem))

    def bias(self) -> Bias:
        """A table's residuals add up to 0 on the rows that made it."""
        return Bias(0.0, self.solved.scores[1])

    def residuals(self) -> Residuals:
        return self.problem.shared(_residuals, None)

    @cached_property
    def bounds(self) -> dict[str, Bound]:
        """Unseen pairs are like seen ones while they are few, which a tail allows for. As they
        become the rule they may be anything: the shift to the extremes counts `lost**2`."""
        flow = self.solved.values.flow
        lost = min(float(flow.lost[0]), 1.0)
        below, above = lost**2 * flow.shifts[1, :, 0] if lost else (0.0, 0.0)
        untried = min(lost, self.problem.untried_mass) if lost else 0.0
        return {OUTSIDE: Bound(below, above, lost), UNTRIED: Bound(0, 0, untried)}

    def allowing(self, evidence: Evidence, modelled: Array) -> Evidence:
        values, own, log = self.solved.values, table_values(self.problem), self.log
        value, influence, count = evidence.value, evidence.influence, len(modelled)
        flow, pairs = values.flow, _Pairs.of(values)
        relied, fitted = (
            pairs.visits * pairs.ratio,
            np.array([own.control.q.min(), own.control.q.max()]),
        )
        # A pair seen k times shows only (k - 1) / k of its variance. Add a typical visit's worth.
        visit = np.where(pairs.ratio > 0, sqrt(_visit_variance(self.problem)), 0)
        replicates = {
            "visits": visit * pairs.ratio / count,
            "policy draws": np.sqrt(flow.policy_variance[:1]),
            "rounding": np.array([1e-10 * value]),
        }
        residuals = bellman_residuals(log, own.control)
        tails = {
            "starts": unseen_starts(log, value, influence, count, np.array([value])),
            "steps": unseen_steps(log, own.occupancy.ratio / count, residuals),
            "next states": Tail(*_unseen_outcomes(values, pairs, fitted), pairs.ratio),
            OUTSIDE: Tail(*_unseen_pairs(values, pairs, fitted, value), np.zeros(0)),
        }
        evidence = replace(
            evidence,
            size=count * min(float(relied.sum() / max(relied @ pairs.ratio, 1e-300)), 1.0),
            replicates=replicates,
            tails=tails,
            bounds=self.bounds,
            guess=float(flow.guessed[0] / flow.lost[0]) if flow.lost[0] else None,
        ).noting(method=values.name)
        if flow.lost[0] or flow.guessed[0]:
            plain = TabularValues(values.problem, values.split, values.repeats, Resampling)
            starts = plain.control.v[values.problem.data.offsets[:-1]]
            evidence = evidence.noting(
                model_value=float(np.average(starts, 0, values.repeats.starts))
            )
        is_whole = log.given.rewards_known is None
        return evidence if is_whole else evidence.plus(float(influence.mean()))

    def trajectories(self) -> Callable[[], Dataset]:
        """Nothing is simulated until they are asked for, so the target's tables are kept."""
        steps = range(self.log.data.horizon if self.problem.policy.uses_step else 1)
        return partial(_played, self.log, list(map(self.problem.policy_table, steps)))

    def _tests(self, residuals: Residuals) -> tuple[list[float], int]:
        if len(residuals.steps) > MOST_TESTED:
            residuals = _residuals(self.problem, MOST_TESTED)
        return super()._tests(residuals)


def _played(log: FittedLog, tables: list[Array]) -> Dataset:
    problem, count = Problem(log, _Tabulated(log, tables)), count_shown(log.data, log)
    return roll_out(problem, models_of(log).default, count).trajectories


class _Tabulated(Policy):
    """With an (S, A) table of probabilities for each step, or one for all."""

    uses_step = is_lookup = True

    def __init__(self, log: FittedLog, tables: list[Array]) -> None:
        assert log.states is not None
        self._states = KnownStates(
            take(log.points, log.states.examples), log.data.observation_space
        )
        self._tables, self.action_space = tables, log.data.action_space

    def decide(self, context: Context) -> Decision:
        states = self._states(context.observations)[0]
        chances = np.empty((len(states), self._tables[0].shape[1]))
        for step, rows in by_value(context.steps % len(self._tables)):
            chances[rows] = self._tables[step][states[rows]]
        return Decision(over_actions(chances, self.action_space))


class _Pairs(NamedTuple):
    """The seen pairs, and the means of `Occupancy.ratio` and `.q` over their visits."""

    numbers: Array
    visits: Array
    ratio: Array
    worth: Array

    @classmethod
    def of(cls, values: TabularValues) -> _Pairs:
        rows, occupancy = values.repeats.rows, values.occupancy
        visits, ratio, worth = (
            np.bincount(values.table.row_pairs, part)
            for part in (rows, rows * occupancy.ratio, rows * occupancy.q)
        )
        seen = np.flatnonzero(visits)
        return cls(seen, visits[seen], ratio[seen] / visits[seen], worth[seen] / visits[seen])


def _residuals(problem: Problem, most: int | None) -> Residuals:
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
