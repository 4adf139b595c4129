"""Fitted Q evaluation: one regression for each step, from the horizon backwards."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gym_ope.batches import Array, Batch, count_rows, leaves, some_rows, take
from gym_ope.errors import PolicyError
from gym_ope.learners.cross_fitting import Split
from gym_ope.nuisance.features import narrow_encoder
from gym_ope.nuisance.learners import Learner, RidgeLearner, Sample
from gym_ope.nuisance.values import Occupancy, Values, empty_control
from gym_ope.policies import Context, decide
from gym_ope.progress import track

if TYPE_CHECKING:
    from gym_ope.nuisance.log import Log
    from gym_ope.nuisance.problem import Problem

_ROW_STEPS = 2_000_000  # training rows times steps
_FEWEST_ROWS, _MOST_ROWS = 10_000, 40_000
_SETTLED = 3e-3  # a change, as a share of the values' size, below which refitting stops
_CHUNK = 1024  # rows whose features stay in the processor's cache
_NEGLIGIBLE_MASS = 1e-4
_MOST_MASS = 2.0  # A true flow has at most 1; a fitted one has more where its signs cancel.
_FLOW_PENALTIES = (0.0, 1e-1, 1e1, 1e3, np.inf)  # With the last, all rows weigh alike.


def state_inputs(problem: Problem) -> Callable[[Array], Array]:
    """Encodes points: the observation, and what a target with memory also acts on."""
    log = problem.log
    encode = log.encoder.encode
    if not problem.policy.uses_memory:
        return lambda points: encode(log.at_points(points))
    context = problem.context
    started = context.steps > 0
    extras = [context.steps, *leaves(context.memory), *leaves(context.previous_actions)]
    numeric = tuple(
        (leaf.T * started).T for leaf in extras if leaf.dtype.kind in "biuf" and leaf.size
    )
    encode_extras = narrow_encoder(numeric, None, log.rng("memory")).encode
    return lambda points: np.hstack(
        [encode(log.at_points(points)), encode_extras(take(numeric, points))]
    )


class _Changes:
    """How far each backup has moved the values: the largest move, and the root mean square."""

    def __init__(self) -> None:
        self._sizes: list[Array] = []
        self._least = np.full(2, np.inf)

    def add(self, moves: Array) -> None:
        self._sizes.append(np.array([np.abs(moves).max(), np.sqrt(np.mean(moves**2))]))
        self._least = np.minimum(self._least, self._sizes[-1])

    @property
    def are_growing(self) -> bool:
        """An exact backup never moves a value further than the one before it did."""
        return bool((self._sizes[-1] > np.maximum(2 * self._least, 0.1 * self._sizes[0])).all())

    def have_settled(self, remaining: float, scale: float) -> bool:
        """Whether the discounted steps still to fit, at this rate, would move nothing."""
        return len(self._sizes) > 1 and bool(self._sizes[-1][0] * remaining <= _SETTLED * scale)


class FittedQ(Values):
    """Q_t = regression of r + gamma V_{t+1}(s') on (s, a), held within the possible range."""

    def __init__(
        self,
        problem: Problem,
        split: Split,
        make_learner: Callable[[Log, Sample], Learner] = RidgeLearner,
    ) -> None:
        log, data = problem.log, problem.data
        self.problem, self.split, self._encode = problem, split, problem.state_inputs
        size = int(np.clip(_ROW_STEPS // data.horizon, _FEWEST_ROWS, _MOST_ROWS))
        self._rows = rows = some_rows(data.n_steps, size, log.rng("fitted q"))
        training = split.training[data.episodes[rows]]
        usual, closing = (
            np.asfortranarray(training * pool[rows, None], float) for pool in log.pools
        )
        sample = Sample(self._encode(rows), data.actions[rows], (usual, closing))
        self._learner = make_learner(log, sample)
        self.name = self._learner.name
        self._continues = (log.successors[rows] >= 0)[:, None]
        self._next = np.where(self._continues[:, 0], log.successors[rows], rows)
        self._kept: dict[int, Any] = {}
        self.control = empty_control(log)
        while not self._solve():
            self._kept.clear()

    def state_values(self, observations: Batch, step: int) -> Array:
        policy = self.problem.policy
        if policy.uses_memory:
            raise PolicyError(
                "The target has memory, so its values depend on more than the observation. "
                "Use SCOPE(baseline=False) for a potential over observations alone."
            )
        context = Context(observations, np.full(count_rows(observations), step))
        states = self.problem.log.encoder.encode(observations)
        inputs = self._learner.for_policy(states, decide(policy, context).distribution)
        return self._predict(self._kept[step], inputs, step)[:, 0]

    @cached_property
    def occupancy(self) -> Occupancy:
        """Zero outside the training sample; the rows inside it stand for the rest.

        Where the flow runs away, it is solved again with a hundred times the least penalty.
        """
        attempts = (self._occupancy(penalty) for penalty in _FLOW_PENALTIES)
        return next(found for found in attempts if found is not None)

    def _occupancy(self, least_penalty: float) -> Occupancy | None:
        log, data, learner = self.problem.log, self.problem.data, self._learner
        assert isinstance(learner, RidgeLearner)
        starts = some_rows(len(data), _MOST_ROWS, log.rng("starts"))
        inputs, training = self._logged_policy(data.offsets[starts]), self.split.training[starts]
        mass = training / np.maximum(training.sum(axis=0), 1)
        logged = learner.for_actions(learner.sample.states, learner.sample.actions)
        here = self._policy_inputs(self._rows)
        sums = np.zeros((4, mass.shape[1], len(self._rows))).transpose(0, 2, 1)
        for step, discount in enumerate(log.discounts):
            model, pool = self._kept[step], int(step == data.horizon - 1)
            stiffer = model._replace(penalties=np.maximum(model.penalties, least_penalty))
            ratio = (
                learner.pull_back(stiffer, pool, inputs, mass) * log.pools[pool][self._rows, None]
            )
            mass = ratio * learner.sample.weights[pool] * self._continues
            if np.abs(mass).sum(axis=0).max() > _MOST_MASS:
                return None
            ratio *= discount
            sums[0] += ratio
            sums[1] += ratio * self._predict(model, logged, step)
            sums[2] += ratio * self._predict(model, here(step), step)
            if pool or discount * np.abs(mass).sum() < _NEGLIGIBLE_MASS:
                break
            inputs = self._next_inputs(step + 1)
            following = self._predict(self._kept[step + 1], inputs, step + 1)
            sums[3] += ratio * log.gamma * self._continues * following
        sums *= self.split.training.sum(axis=0)
        columns = np.zeros((4, data.n_steps))
        models = self.split.scorer[data.episodes[self._rows]]
        columns[:, self._rows] = sums[:, np.arange(len(models)), models]
        return Occupancy(*columns)

    def _solve(self) -> bool:
        """False if the values ran away, and the learner was stiffened for another try."""
        log, data = self.problem.log, self.problem.data
        rewards = data.rewards[self._rows, None]
        following = np.zeros((len(rewards), self.split.training.shape[1]), order="F")
        model, settled, changes = None, False, _Changes()
        for step in track(range(data.horizon - 1, -1, -1), "Fitting Q"):
            if not settled:
                targets = rewards + log.gamma * self._continues * following
                model = self._learner.fit(targets, int(step == data.horizon - 1))
                previous, following = following, self._predict(model, self._next_inputs(step), step)
                if not self._by_step and step < data.horizon - 1:
                    changes.add(following - previous)
                    if changes.are_growing and self._learner.stiffen():
                        return False
                    remaining = log.discounts[:step].sum()
                    settled = changes.have_settled(remaining, np.abs(following).max())
            if isinstance(self._learner, RidgeLearner):
                self._kept[step] = model
            self._score(model, step)
        return True

    def _score(self, model: Any, step: int) -> None:
        log, data, (q, v, cut) = self.problem.log, self.problem.data, self.control

        def own(inputs: Any, episodes: Array) -> Array:
            values = self._predict(model, inputs, step)
            return np.asarray(values[np.arange(len(episodes)), self.split.scorer[episodes]])

        every = log.rows_at(step)
        for rows in (every[first : first + _CHUNK] for first in range(0, len(every), _CHUNK)):
            target = self.problem.target_at_points.take(rows)
            inputs = self._learner.for_both(self._encode(rows), data.actions[rows], target)
            q[rows], v[rows] = (own(each, data.episodes[rows]) for each in inputs)
        if (now := data.lengths[log.unfinished] == step).any():
            episodes = log.unfinished[now]
            cut[episodes] = own(self._logged_policy(log.cut_points[now]), episodes)

    def _predict(self, model: Any, inputs: Any, step: int) -> Array:
        returns = self.problem.log.returns
        return np.clip(self._learner.predict(model, inputs), returns.low[step], returns.high[step])

    @property
    def _by_step(self) -> bool:
        return self.problem.policy.uses_step and not self.problem.policy.uses_memory

    @cached_property
    def _next_inputs(self) -> Callable[[int], Any]:
        return self._policy_inputs(self._next)

    def _policy_inputs(self, points: Array) -> Callable[[int], Any]:
        """The learner's inputs for the target acting at these points, were it any given step."""
        if not self._by_step:
            inputs = self._logged_policy(points)
            return lambda _: inputs
        states, context = self._encode(points), self.problem.context.take(points)

        def at(step: int) -> Any:
            moved = replace(context, steps=np.full(len(points), step))
            return self._learner.for_policy(states, decide(self.problem.policy, moved).distribution)

        return at

    def _logged_policy(self, points: Array) -> Any:
        distribution = self.problem.target_at_points.take(points)
        return self._learner.for_policy(self._encode(points), distribution)
