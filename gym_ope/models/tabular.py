"""Exact values of the empirical MDP, by backward induction over the distinct transitions."""

from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gym_ope.batches import Array, Batch, concatenate, count_rows, distinct_rows, take
from gym_ope.models.log import Log, Split
from gym_ope.models.pooling import Pooling
from gym_ope.models.problem import Problem
from gym_ope.models.states import count_actions, number_actions, number_rows, number_states
from gym_ope.models.values import Occupancy, Values, empty_control
from gym_ope.policies import decide

_MOST_CELLS = 50_000_000  # states times steps, and states times actions
_POLICY_DRAWS = 200_000


class Transitions(NamedTuple):
    """The distinct transitions. The state numbered S, one past the last, is the ending."""

    examples: Array  # a point in each state
    states: Array  # of each point
    row_pairs: Array
    row_codes: Array
    pairs: Array
    next_states: Array
    pools: tuple[Array, Array]
    n_actions: int


def tabulate(log: Log) -> Transitions | None:
    """None where states do not recur, or actions cannot be listed."""
    data = log.data
    n_actions = count_actions(data.action_space)
    if n_actions is None or (numbered := log.shared(number_states)) is None:
        return None
    examples, states = numbered
    if len(examples) * max(data.horizon, n_actions) > _MOST_CELLS:
        return None
    pairs = states[: data.n_steps] * n_actions + number_actions(data.actions, data.action_space)
    next_states = np.r_[states, len(examples)][log.successors]
    rows, codes = distinct_rows(2 * (pairs * (len(examples) + 1) + next_states) + log.pools[0])
    pools = (log.pools[0][rows], log.pools[1][rows])
    return Transitions(
        examples, states, pairs, codes, pairs[rows], next_states[rows], pools, n_actions
    )


def is_tabular(problem: Problem) -> bool:
    """Whether both the log and the target fit in tables."""
    table, masks = problem.log.shared(tabulate), problem.data.masks
    if table is None or problem.policy.uses_memory:
        return False
    if masks is None or not problem.policy.uses_mask:
        return True
    first_rows = table.examples[table.states[: len(masks)]]
    return bool(np.array_equal(masks, masks[first_rows]))


def policy_table(problem: Problem, step: int) -> Array:
    """(S, A) probabilities of the target; frequencies if it can only be sampled."""
    table, policy = problem.log.shared(tabulate), problem.policy
    assert table is not None
    context = problem.context.take(table.examples)
    context = replace(context, steps=np.full(len(context), step))
    distribution = decide(policy, context).distribution
    actions, weights = distribution.support(problem.log.rng(f"table {step}"), policy_draws(problem))
    cells = number_actions(actions, problem.data.action_space)
    cells = cells + table.n_actions * np.arange(len(context))[:, None]
    totals = np.bincount(cells.ravel(), weights.ravel(), len(context) * table.n_actions)
    return totals.reshape(len(context), -1)


def policy_draws(problem: Problem) -> int:
    table = problem.log.shared(tabulate)
    assert table is not None
    cells = len(table.examples) * (problem.data.horizon if problem.policy.uses_step else 1)
    draws = int(np.clip(_POLICY_DRAWS // cells, 32, 10_000))
    return draws if problem.policy.samples_only else table.n_actions


class _Pool:
    """Counts (R, F) of the transitions that teach one kind of step, and what follows from them."""

    def __init__(
        self, table: Transitions, counts: Array, rewards: Array, member: Array, policy: Array
    ) -> None:
        self.by_pair = _summing(table.pairs, policy.size)
        self.counts, self.member = counts * member[:, None], member
        visits = self.by_pair @ self.counts
        self.inverse = np.divide(1, visits, np.zeros_like(visits), where=visits > 0)
        self.shares = self.counts * self.inverse[table.pairs]
        self.rewards = self.by_pair @ (rewards * member[:, None]) * self.inverse
        self.pooling = Pooling(visits.reshape(*policy.shape, -1), policy)

    def action_values(self, next_values: Array) -> Array:
        """(S, A, F)."""
        q = self.rewards + self.by_pair @ (self.shares * next_values)
        return self.pooling.fill(q.reshape(self.pooling.unseen.shape))


class Flow(NamedTuple):
    """Where the target goes in each model.

    `lost` (F,) is the chance of meeting an unseen pair. `shifts` (2, 2, F) is how far the value
    would move down and up if each such pair were worth the extremes of the fitted values, and if
    it were worth the extremes of the possible ones.
    """

    occupancy: Occupancy
    lost: Array
    shifts: Array
    policy_variance: Array


class TabularValues(Values):
    name = "a table of the logged transitions"

    def __init__(self, problem: Problem, split: Split) -> None:
        table, data = problem.log.shared(tabulate), problem.data
        assert table is not None
        self.problem, self.split, self.table = problem, split, table
        self._models = split.scorer[data.episodes]
        shape = (len(data), len(table.pairs))
        counts, rewards = (
            sparse.csr_array((values, table.row_codes, data.offsets), shape).T @ split.training
            for values in (np.ones(data.n_steps), data.rewards)
        )
        usual, closing = (
            partial(_Pool, table, counts, rewards, member, self._policy(0))
            for member in table.pools
        )
        self._pools = [usual()] * 2 if np.array_equal(*table.pools) else [usual(), closing()]
        self._values = np.zeros((data.horizon + 1, len(table.examples) + 1, counts.shape[1]))
        self.control = empty_control(problem.log)
        self._solve()

    def state_values(self, observations: Batch, step: int) -> Array:
        known = take(self.problem.log.points, self.table.examples)
        first, codes = number_rows(concatenate([known, observations]))
        n_states, values = count_rows(known), self._values[step, :-1, 0]
        values = np.r_[values, self._pool(step).pooling.rarity[0] @ values]
        return np.asarray(values[np.minimum(first[codes[n_states:]], n_states)])

    @property
    def occupancy(self) -> Occupancy:
        return self.flow.occupancy

    @cached_property
    def flow(self) -> Flow:
        table, problem, training = self.table, self.problem, self.split.training
        returns, n_states = problem.log.returns, len(table.examples)
        starts = _summing(table.states[problem.data.offsets[:-1]], n_states)
        mass = starts @ training.astype(float) / np.maximum(training.sum(axis=0), 1)
        arrivals = _summing(table.next_states, n_states + 1)
        sums = np.zeros((4, len(table.pairs), training.shape[1]))
        lost, shifts = np.zeros(training.shape[1]), np.zeros((2, 2, training.shape[1]))
        sensitivity = np.zeros((n_states, table.n_actions, training.shape[1]))
        for step, discount in enumerate(problem.log.discounts):
            pool, policy = self._pool(step), self._policy(step)[:, :, None]
            q, v = self._action_values(step), self._values[step, :-1]
            taken = mass[:, None] * policy
            astray = taken * pool.pooling.unseen
            share, worth = astray.sum(axis=(0, 1)), (astray * q).sum(axis=(0, 1))
            lost += share * (discount > 0.01)
            limits = np.array([[q.min(), q.max()], [returns.low[step], returns.high[step]]])
            shifts += discount * np.maximum([[-1], [1]] * (limits[:, :, None] * share - worth), 0)
            sensitivity += discount * mass[:, None] * np.sqrt(policy) * (q - v[:, None])
            ratio = (taken.reshape(pool.inverse.shape) * pool.inverse)[table.pairs]
            mass = (arrivals @ (ratio * pool.counts))[:-1]
            ratio *= discount * pool.member[:, None]
            sums[0] += ratio
            sums[1] += ratio * q.reshape(pool.inverse.shape)[table.pairs]
            sums[2] += ratio * v[table.pairs // table.n_actions]
            sums[3] += ratio * self._next_values(step)
            if discount * mass.sum() < 1e-12:
                break
        sums *= training.sum(axis=0)
        cells = table.row_codes * training.shape[1] + self._models
        occupancy = Occupancy(*(part.ravel()[cells] for part in sums))
        variance = (sensitivity**2).sum(axis=(0, 1)) / policy_draws(problem)
        return Flow(occupancy, lost, shifts, variance * problem.policy.samples_only)

    def _solve(self) -> None:
        log, table, (q, v, cut) = self.problem.log, self.table, self.control
        for step in reversed(range(log.data.horizon)):
            action_values = self._action_values(step)
            self._values[step, :-1] = np.einsum("sa,saf->sf", self._policy(step), action_values)
            rows = log.rows_at(step)
            models = self._models[rows]
            q[rows] = action_values.reshape(-1, action_values.shape[2])[
                table.row_pairs[rows], models
            ]
            v[rows] = self._values[step][table.states[rows], models]
        steps, models = log.data.lengths[log.unfinished], self.split.scorer[log.unfinished]
        cut[log.unfinished] = self._values[steps, table.states[log.cut_points], models]

    def _pool(self, step: int) -> _Pool:
        return self._pools[step == self.problem.data.horizon - 1]

    def _policy(self, step: int) -> Array:
        return self.problem.shared(policy_table, step if self.problem.policy.uses_step else 0)

    def _next_values(self, step: int) -> Array:
        return np.asarray(self.problem.gamma * self._values[step + 1][self.table.next_states])

    def _action_values(self, step: int) -> Array:
        return self._pool(step).action_values(self._next_values(step))


def _summing(groups: Array, n_groups: int) -> sparse.csr_array:
    """The matrix that adds up rows by group."""
    columns = np.arange(len(groups))
    return sparse.csr_array((np.ones(len(groups)), (groups, columns)), (n_groups, len(groups)))
