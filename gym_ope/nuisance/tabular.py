"""Exact values of the empirical MDP, by backward induction over the distinct transitions."""

from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from gym_ope.batches import Array, Batch, by_value, concatenate, count_rows, distinct_rows, take
from gym_ope.learners.cross_fitting import Split
from gym_ope.learners.ridge import Gram
from gym_ope.nuisance.states import count_actions, listed_probabilities, number_actions, number_rows
from gym_ope.nuisance.values import Occupancy, Values, empty_control
from gym_ope.policies import decide

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog
    from gym_ope.nuisance.problem import Problem

_MOST_CELLS = 50_000_000  # states times steps, and states times actions
_POLICY_DRAWS = 200_000
_MOST_ACTION_EFFECTS = 32
_SHRINKAGE = 2.0  # in pairs
_ROUNDING = 2e-15


class Tabulation(NamedTuple):
    """The distinct transitions. The state numbered S, one past the last, is the ending."""

    examples: Array  # a point in each state
    states: Array  # of each point
    row_pairs: Array
    row_codes: Array
    pairs: Array
    next_states: Array
    step_masks: tuple[Array, Array]
    n_actions: int

    @property
    def has_every_pair(self) -> bool:
        return len(np.unique(self.pairs)) == len(self.examples) * self.n_actions


def tabulate(log: FittedLog) -> Tabulation | None:
    """None where states do not recur, or actions cannot be listed."""
    data = log.data
    n_actions = count_actions(data.action_space)
    if n_actions is None or (numbered := log.states) is None:
        return None
    examples, states = numbered
    if len(examples) * max(data.horizon, n_actions) > _MOST_CELLS:
        return None
    pairs = states[: data.n_steps] * n_actions + number_actions(data.actions, data.action_space)
    next_states = np.r_[states, len(examples)][log.successors]
    rows, codes = distinct_rows(2 * (pairs * (len(examples) + 1) + next_states) + log.step_masks[0])
    step_masks = (log.step_masks[0][rows], log.step_masks[1][rows])
    return Tabulation(
        examples, states, pairs, codes, pairs[rows], next_states[rows], step_masks, n_actions
    )


def is_tabular(problem: Problem) -> bool:
    """Whether both the log and the target fit in tables."""
    table, masks = problem.log.table, problem.data.masks
    if table is None or problem.policy.uses_memory:
        return False
    if masks is None or not problem.policy.uses_mask:
        return True
    first_rows = table.examples[table.states[: len(masks)]]
    return bool(np.array_equal(masks, masks[first_rows]))


def policy_table(problem: Problem, step: int) -> Array:
    """(S, A) probabilities of the target; frequencies if it can only be sampled."""
    table, policy = problem.log.table, problem.policy
    assert table is not None
    context = problem.context.take(table.examples)
    context = replace(context, steps=np.full(len(context), step))
    distribution = decide(policy, context).distribution
    rng, space = problem.log.rng(f"table {step}"), problem.data.action_space
    return listed_probabilities(distribution, space, rng, policy_draws(problem))


def policy_draws(problem: Problem) -> int:
    table = problem.log.table
    assert table is not None
    cells = len(table.examples) * (problem.data.horizon if problem.policy.uses_step else 1)
    draws = int(np.clip(_POLICY_DRAWS // cells, 32, 10_000))
    return draws if problem.policy.samples_only else table.n_actions


class Pooling:
    """Q(s, a) = the state's level + beta . x(s, a), fitted on the seen pairs of each model.

    x holds the action, the target's probability of it and its share of the state's visits, so an
    unseen action counts as no better than the like of it are elsewhere. An unseen state takes the
    level of the rarely seen ones.
    """

    def __init__(self, visits: Array, policy: Array) -> None:
        """`visits` is (S, A, F) and `policy` is (S, A)."""
        self.unseen = visits == 0
        self._sees_all = not self.unseen.any()
        visits = np.moveaxis(visits, 2, 0)
        totals = visits.sum(axis=2)
        self._known = totals > 0
        rarity = self._known / np.maximum(totals, 1)
        self.rarity = rarity / np.maximum(rarity.sum(axis=1, keepdims=True), 1e-300)
        # A pair's value has noise that visits average out, and a part that they do not.
        precision = visits / (visits + 1)
        self._shares = precision / np.maximum(precision.sum(axis=2, keepdims=True), 1e-300)
        self._traits = [policy[None], visits / np.maximum(totals, 1)[:, :, None]]
        if policy.shape[1] <= _MOST_ACTION_EFFECTS:
            self._traits += list(np.eye(policy.shape[1])[:, None, None])
        models, states, actions = self._seen = np.nonzero(visits)
        centred = np.column_stack(
            [
                np.broadcast_to(trait, visits.shape)[self._seen] - self._mean(trait)[models, states]
                for trait in self._traits
            ]
        )
        self._solvers = []
        for model in range(len(visits)):
            own = models == model
            weighted = centred[own].T * precision[self._seen][own]
            solver = Gram(weighted @ centred[own]).solve(weighted, _SHRINKAGE)
            self._solvers.append((states[own], actions[own], solver))

    def fill(self, q: Array) -> Array:
        """(S, A, F) values, with the unseen ones predicted."""
        if self._sees_all:
            return q
        by_model = q.transpose(2, 0, 1)
        betas = np.array(
            [
                solver @ values[states, actions]
                for values, (states, actions, solver) in zip(by_model, self._solvers, strict=True)
            ]
        )[:, :, None, None]
        effects = betas[:, 0] * self._traits[0] + betas[:, 1] * self._traits[1]
        if len(self._traits) > 2:
            effects += betas[:, None, 2:, 0, 0]
        levels = self._mean(by_model - effects)
        levels = np.where(self._known, levels, (self.rarity * levels).sum(axis=1, keepdims=True))
        guesses = (levels[:, :, None] + effects).transpose(1, 2, 0)
        low = q.min(axis=(0, 1), where=~self.unseen, initial=np.inf)
        high = q.max(axis=(0, 1), where=~self.unseen, initial=-np.inf)
        guesses = np.where(low <= high, np.minimum(np.maximum(guesses, low), high), 0.0)
        return np.where(self.unseen, guesses, q)

    def _mean(self, values: Array) -> Array:
        return np.asarray((self._shares * values).sum(axis=2))


class Resampling:
    """The empirical MDP's own rule: an unseen pair acts as any logged visit to its state does, and
    one in an unseen state as any visit at all."""

    def __init__(self, visits: Array, policy: Array) -> None:
        self.unseen, self._visits = visits == 0, visits

    def fill(self, q: Array) -> Array:
        sums, counts = (q * self._visits).sum(axis=1), self._visits.sum(axis=1)
        overall = sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
        means = np.where(counts > 0, sums / np.maximum(counts, 1), overall)
        return np.where(self.unseen, means[:, None], q)


class Repeats(NamedTuple):
    """How many logged rows each distinct transition stands for, and how many of them are starts."""

    rows: Array
    starts: Array


class _StepModel:
    """Counts (R, F) of the transitions that train one kind of step, and what follows from them."""

    def __init__(
        self,
        table: Tabulation,
        counts: Array,
        rewards: Array,
        mask: Array,
        policy: Array,
        rule: type[Pooling | Resampling],
    ) -> None:
        by_pair, n_models = _summing(table.pairs, policy.size), counts.shape[1]
        self.mask, counts = mask, counts * mask[:, None]
        visits = by_pair @ counts
        self.inverse = np.divide(1, visits, np.zeros_like(visits), where=visits > 0)
        self.rewards = by_pair @ (rewards * mask[:, None]) * self.inverse
        self.pooling = rule(visits.reshape(*policy.shape, -1), policy)
        # Every model's transition probabilities, from (pair, model) to (next state, model).
        seen, models = np.nonzero(counts)
        origins = table.pairs[seen] * n_models + models
        self.moves = sparse.csr_array(
            (
                counts[seen, models] * self.inverse.ravel()[origins],
                (origins, table.next_states[seen] * n_models + models),
            ),
            (visits.size, (len(policy) + 1) * n_models),
        )

    def action_values(self, next_values: Array) -> Array:
        """(S, A, F), from the discounted values (S + 1, F) of the next step."""
        q = self.rewards.ravel() + self.moves @ next_values.ravel()
        return self.pooling.fill(q.reshape(self.pooling.unseen.shape))

    def arrivals(self, taken: Array) -> Array:
        """The mass (S, F) in each state, a step after each pair was taken with this mass."""
        return np.asarray(self._reversed @ taken.ravel()).reshape(-1, taken.shape[2])[:-1]

    @cached_property
    def _reversed(self) -> sparse.csc_array:
        return self.moves.T


class Flow(NamedTuple):
    """Where the target goes in each model.

    `lost` (F,) is the chance of meeting an unseen pair, and `guessed` what those add to the value.
    `shifts` (2, 2, F) is how far the value
    would move down and up if each such pair were worth the extremes of the fitted values, and if
    it were worth the extremes of the possible ones.
    """

    occupancy: Occupancy
    lost: Array
    guessed: Array
    shifts: Array
    policy_variance: Array


class TabularValues(Values):
    """Unseen pairs are valued by a `rule`. `Pooling` is the more accurate, but fits each target."""

    name = "a table of the logged transitions"

    def __init__(
        self,
        problem: Problem,
        split: Split,
        repeats: Repeats | None = None,
        rule: type[Pooling | Resampling] = Pooling,
    ) -> None:
        table, data = problem.log.table, problem.data
        assert table is not None
        self.problem, self.split, self.table = problem, split, table
        self._models = split.scorer[data.episodes]
        repeats = repeats or Repeats(np.ones(data.n_steps), np.ones(len(data)))
        self.repeats, shape = repeats, (len(data), len(table.pairs))
        counts, rewards = (
            sparse.csr_array((values, table.row_codes, data.offsets), shape).T @ split.training
            for values in (repeats.rows, repeats.rows * data.rewards)
        )
        usual, last = (
            partial(_StepModel, table, counts, rewards, mask, problem.policy_table(0), rule)
            for mask in table.step_masks
        )
        self._step_models = (
            [usual()] * 2 if np.array_equal(*table.step_masks) else [usual(), last()]
        )
        # (S + 1, F) for each step from the horizon backwards. The last holds for all earlier steps.
        self._values = [np.zeros((len(table.examples) + 1, counts.shape[1]))]
        self.control = empty_control(problem.log)
        self._solve()

    def state_values(self, observations: Batch, step: int) -> Array:
        known = take(self.problem.log.points, self.table.examples)
        first, codes = number_rows(concatenate([known, observations]))
        n_states, values = count_rows(known), self._at(step)[:-1, 0]
        pooling = self._step_model(step).pooling
        assert isinstance(pooling, Pooling)
        values = np.r_[values, pooling.rarity[0] @ values]
        return np.asarray(values[np.minimum(first[codes[n_states:]], n_states)])

    def action_values(self, rows: Array, actions: Array) -> Array:
        """The first model's Q for these actions at logged rows."""
        data, values = self.problem.data, np.empty(len(rows))
        numbers = number_actions(actions, data.action_space)
        for step, own in by_value(data.steps[rows]):
            values[own] = self._action_values(step)[self.table.states[rows[own]], numbers[own], 0]
        return values

    @property
    def occupancy(self) -> Occupancy:
        return self.flow.occupancy

    @cached_property
    def flow(self) -> Flow:
        table, problem = self.table, self.problem
        training, returns = self.split.training * self.repeats.starts[:, None], problem.log.returns
        starts = _summing(table.states[problem.data.offsets[:-1]], len(table.examples))
        mass, n_models = starts @ training / np.maximum(training.sum(axis=0), 1), training.shape[1]
        (lost, guessed), shifts = np.zeros((2, n_models)), np.zeros((2, 2, n_models))
        shape = (len(table.examples), table.n_actions, n_models)
        sensitivity, by_pair = np.zeros(shape), np.zeros((2, 3, *shape))
        onward = np.zeros((len(table.pairs), n_models))
        for step, discount in enumerate(problem.log.discounts):
            model, policy = self._step_model(step), self.problem.policy_table(step)[:, :, None]
            if step == 0 or step > problem.data.horizon - len(self._values):
                q, v = self._action_values(step), self._at(step)[:-1, None]
                next_v = problem.gamma * self._at(step + 1)[table.next_states]
                next_v *= model.mask[:, None]
            taken = mass[:, None] * policy
            if (astray := taken * model.pooling.unseen).any():
                share, worth = astray.sum(axis=(0, 1)), (astray * q).sum(axis=(0, 1))
                lost += share * (discount > 0.01)
                guessed += discount * worth
                limits = np.array([[q.min(), q.max()], [returns.low[step], returns.high[step]]])
                gaps = [[-1], [1]] * (limits[:, :, None] * share - worth)
                shifts += discount * np.maximum(gaps, 0)
            if problem.policy.samples_only:
                sensitivity += discount * mass[:, None] * np.sqrt(policy) * (q - v)
            ratio = discount * taken * model.inverse.reshape(shape)
            by_pair[self._step_models.index(model)] += ratio, ratio * q, ratio * v
            onward += ratio.reshape(-1, n_models).take(table.pairs, axis=0) * next_v
            mass = model.arrivals(taken)
            if discount * mass.sum() < 1e-12:
                break
        variance = (sensitivity**2).sum(axis=(0, 1)) / policy_draws(problem)
        return Flow(
            self._by_row(by_pair, onward, training.sum(axis=0)), lost, guessed, shifts, variance
        )

    def _by_row(self, by_pair: Array, onward: Array, n_episodes: Array) -> Occupancy:
        """Each row takes the sums for its kinds of step, in the model that scores it."""
        table = self.table
        usual, last = (
            sums.reshape(3, -1, len(n_episodes))[:, table.pairs] * model.mask[:, None]
            for sums, model in zip(by_pair, self._step_models, strict=True)
        )
        cells = table.row_codes * len(n_episodes) + self._models
        return Occupancy(*((part * n_episodes).take(cells) for part in (*usual + last, onward)))

    def _solve(self) -> None:
        """Backwards from the horizon, until a step changes nothing and so no earlier one would."""
        log, horizon = self.problem.log, self.problem.data.horizon
        for step in reversed(range(horizon)):
            action_values, values = self._action_values(step), np.zeros_like(self._values[0])
            values[:-1] = np.einsum("sa,saf->sf", self.problem.policy_table(step), action_values)
            self._values.append(values)
            self._fill_control(log.rows_at(step), action_values, values)
            if step % 16 == 15 and self._is_fixed_point(step):
                self._fill_control(np.flatnonzero(log.data.steps < step), action_values, values)
                break
        if len(cut := log.unfinished):
            left = np.minimum(horizon - log.data.lengths[cut], len(self._values) - 1)
            states, models = self.table.states[log.cut_points], self.split.scorer[cut]
            self.control.cut[cut] = np.array(self._values)[left, states, models]

    def _is_fixed_point(self, step: int) -> bool:
        if self.problem.policy.uses_step or step == self.problem.data.horizon - 1:
            return False
        later, now = self._values[-2:]
        return bool(np.abs(now - later).max() <= _ROUNDING * np.abs(now).max())

    def _fill_control(self, rows: Array, action_values: Array, values: Array) -> None:
        pairs, models = self.table.row_pairs[rows], self._models[rows]
        self.control.q[rows] = action_values.reshape(-1, values.shape[1])[pairs, models]
        self.control.v[rows] = values[pairs // self.table.n_actions, models]

    def _at(self, step: int) -> Array:
        """(S + 1, F)."""
        return self._values[min(self.problem.data.horizon - step, len(self._values) - 1)]

    def _step_model(self, step: int) -> _StepModel:
        return self._step_models[step == self.problem.data.horizon - 1]

    def _action_values(self, step: int) -> Array:
        return self._step_model(step).action_values(self.problem.gamma * self._at(step + 1))


def _summing(groups: Array, n_groups: int) -> sparse.csr_array:
    """The matrix that adds up rows by group."""
    columns = np.arange(len(groups))
    return sparse.csr_array((np.ones(len(groups)), (groups, columns)), (n_groups, len(groups)))
