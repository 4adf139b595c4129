"""Fitted Q evaluation: one regression for each step, from the horizon backwards."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from gym_ope.batches import (
    Array,
    Batch,
    by_value,
    chunks,
    count_rows,
    distinct_rows,
    leaves,
    some_rows,
    take,
)
from gym_ope.errors import PolicyError
from gym_ope.learners.cross_fitting import Split
from gym_ope.learners.encoder import WIDEST
from gym_ope.learners.ridge import Gram
from gym_ope.learners.scikit import seeded_clone
from gym_ope.nuisance.features import RadialBasis, narrow_encoder
from gym_ope.nuisance.values import Occupancy, Values, empty_control
from gym_ope.policies import Context, Distribution, decide
from gym_ope.progress import track

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog
    from gym_ope.nuisance.problem import Problem

_PENALTIES = np.geomspace(1e-4, 1e3, 15)
_MOST_COEFFICIENTS = 480
_POLICY_DRAWS = 4
_ROW_STEPS = 2_000_000  # training rows times steps
_FEWEST_ROWS, _MOST_ROWS = 10_000, 40_000
_SETTLED = 3e-3  # a change, as a share of the values' size, below which refitting stops
_CHUNK = 1024  # rows whose features stay in the processor's cache
_NEGLIGIBLE_MASS = 1e-4
_MOST_MASS = 2.0  # A true flow has at most 1; a fitted one has more where its signs cancel.
_FLOW_PENALTIES = (0.0, 1e-1, 1e1, 1e3, np.inf)  # With the last, all rows weigh alike.


class TrainingRows(NamedTuple):
    """R encoded states and logged actions, with 0/1 (R, F) `weights` for the F folds' models.

    The first weights serve the usual steps, and the second the horizon's last step.
    """

    states: Array
    actions: Array
    weights: tuple[Array, Array]


class QRegression(ABC):
    """Fits F models at a time, which differ in their targets and their row weights."""

    name: str

    def __init__(self, log: FittedLog, sample: TrainingRows) -> None:
        self.log, self.sample = log, sample
        self.action_basis = log.action_basis
        self.rng = log.rng("learner")

    @abstractmethod
    def fit(self, targets: Array, step_kind: int) -> Any:
        """A model of the (R, F) targets."""

    @abstractmethod
    def predict(self, model: Any, inputs: Any) -> Array:
        """(rows, F) values for what `for_actions` or `for_policy` made."""

    def increase_penalty(self) -> bool:
        """Fit less closely from now on, if that is possible."""
        return False

    def for_actions(self, states: Array, actions: Array) -> Any:
        """Inputs for Q(s, a): here, (features, weights) whose predictions are summed."""
        return [
            (np.column_stack([states, self.action_basis(actions)[:, 1:]]), np.ones(len(states)))
        ]

    def for_policy(self, states: Array, distribution: Distribution) -> Any:
        """Inputs for V(s), the mean of Q over the policy's actions."""
        actions, weights = distribution.support(self.rng, _POLICY_DRAWS)
        return [
            (self.for_actions(states, actions[:, k])[0][0], weights[:, k])
            for k in range(weights.shape[1])
        ]

    def for_both(self, states: Array, actions: Array, policy: Distribution) -> tuple[Any, Any]:
        return self.for_actions(states, actions), self.for_policy(states, policy)


class ScikitQ(QRegression):
    """Any scikit-learn regressor, on the encoded state and action."""

    def __init__(self, log: FittedLog, sample: TrainingRows, regressor: Any) -> None:
        super().__init__(log, sample)
        self.regressor, self.name = regressor, type(regressor).__name__
        self._inputs = self.for_actions(sample.states, sample.actions)[0][0]

    def fit(self, targets: Array, step_kind: int) -> list[Any]:
        models = []
        for column, weights in zip(targets.T, self.sample.weights[step_kind].T, strict=True):
            model, used = seeded_clone(self.regressor, self.log.seed), weights > 0
            models.append(model.fit(self._inputs[used], column[used]) if used.any() else None)
        return models

    def predict(self, model: list[Any], inputs: Any) -> Array:
        values = np.zeros((len(inputs[0][1]), len(model)))
        for features, weights in inputs:
            if (used := weights > 0).any():
                for column, regressor in enumerate(model):
                    if regressor is not None:
                        values[used, column] += weights[used] * regressor.predict(features[used])
        return values


def suits_ridge(log: FittedLog) -> bool:
    """Whether there are few enough columns and actions to give each pair a coefficient."""
    n_pairs = log.encoder.width * log.action_basis.width
    return n_pairs <= _MOST_COEFFICIENTS and log.encoder.size <= WIDEST


class RidgeModel(NamedTuple):
    coefficients: Array  # (state features, action features * F)
    means: Array  # (F,)
    penalties: Array  # (F, 1, 1)


class RidgeQ(QRegression):
    """Ridge on radial state features crossed with action features.

    Generalised cross-validation picks the penalty at each step. The fit is linear in its targets,
    so it has an adjoint, which carries the target policy's occupancy forwards.
    """

    name = "ridge on radial features"

    def __init__(self, log: FittedLog, sample: TrainingRows) -> None:
        super().__init__(log, sample)
        self._inputs = self.for_actions(sample.states, sample.actions)
        self._penalties, self._grams = _PENALTIES, self._decompose()

    def afresh(self) -> Self:
        """For another target, with the same features and Gram matrices."""
        other = copy(self)
        other.rng = deepcopy(self.rng)
        return other

    def increase_penalty(self) -> bool:
        """Raise the least penalty a hundredfold."""
        if not len(penalised := self._penalties[4:]):
            return False
        self._penalties = penalised
        return True

    @cached_property
    def state_basis(self) -> RadialBasis:
        states = self.sample.states
        count = min(_MOST_COEFFICIENTS, len(states) // 5) // self.action_basis.width
        return RadialBasis(states[:: len(states) // 3000 + 1], count, self.rng)

    def for_actions(self, states: Array, actions: Array) -> tuple[Array, Array]:
        return _single(self.state_basis(states), self.action_basis(actions))

    def for_policy(self, states: Array, distribution: Distribution) -> tuple[Array, Array]:
        return _single(self.state_basis(states), self.action_basis.mean(distribution, self.rng))

    def for_both(self, states: Array, actions: Array, policy: Distribution) -> tuple[Any, Any]:
        logged = self.for_actions(states, actions)
        return logged, _single(logged[0].T, self.action_basis.mean(policy, self.rng))

    def fit(self, targets: Array, step_kind: int) -> RidgeModel:
        weights = self.sample.weights[step_kind]
        counts = np.maximum(weights.sum(axis=0), 1e-300)
        means = np.einsum("rf,rf->f", weights, targets) / counts
        centred = targets - means
        weighted = weights * centred
        moments = _moments(self._inputs, weighted)
        squares = np.einsum("rf,rf->f", weighted, centred)
        slopes, penalties = self._grams[step_kind].solve_by_gcv(
            moments, squares[:, None], counts[:, None], self._penalties, caution=1.5
        )
        return self._model(slopes, means, penalties)

    def predict(self, model: RidgeModel, inputs: tuple[Array, Array]) -> Array:
        states, actions = inputs
        by_action = (model.coefficients.T @ states).reshape(len(actions), len(model.means), -1)
        return np.asarray(((actions[:, None] * by_action).sum(axis=0) + model.means[:, None]).T)

    def pull_back(self, model: RidgeModel, step_kind: int, inputs: Any, mass: Array) -> Array:
        """(R, F) ratios w with `sum(row weight * w * target) = sum(mass * prediction(inputs))`."""
        weights = self.sample.weights[step_kind]
        slopes = self._grams[step_kind].solve_evenly(_moments(inputs, mass), model.penalties)
        ratios = self.predict(self._model(slopes, 0 * model.means, model.penalties), self._inputs)
        # The fit's own mean passes on, evenly, whatever mass the slopes leave.
        shortfall = mass.sum(axis=0) - (ratios * weights).sum(axis=0)
        return np.asarray(ratios + shortfall / np.maximum(weights.sum(axis=0), 1))

    def _model(self, slopes: Array, means: Array, penalties: Array) -> RidgeModel:
        by_state = slopes[:, :, 0].T.reshape(len(self._inputs[0]), -1)
        return RidgeModel(by_state.astype(np.float32), means, penalties)

    def _decompose(self) -> list[Gram]:
        """The F models' Gram matrices, for each kind of step."""
        width = len(self._inputs[0]) * len(self._inputs[1])

        def gram(weights: Array) -> Gram:
            sums = np.zeros((weights.shape[1], width, width))
            for _, fold in by_value(distinct_rows(weights > 0)[1]):  # These train the same models.
                for rows in chunks(len(fold), width):
                    states, actions = (part[:, fold[rows]].T.astype(float) for part in self._inputs)
                    features = (states[:, :, None] * actions[:, None]).reshape(-1, width)
                    sums[weights[fold[0]] > 0] += features.T @ features
            return Gram(sums)

        usual, last = self.sample.weights
        first = gram(usual)
        return [first, first if np.array_equal(usual, last) else gram(last)]


def _moments(inputs: tuple[Array, Array], values: Array) -> Array:
    """(F, P, 1): each feature summed over rows, weighted by each column of (R, F) `values`."""
    states, actions = inputs
    columns = np.ascontiguousarray(values.T, np.float32)
    crossed = (actions[:, None] * columns).reshape(-1, len(values))
    return np.asarray((states @ crossed.T).reshape(-1, values.shape[1]).T[:, :, None], float)


def _single(states: Array, actions: Array) -> tuple[Array, Array]:
    """Features by row, in single precision: each step of fitted Q reads all of them twice."""
    return np.ascontiguousarray(states.T, np.float32), np.ascontiguousarray(actions.T, np.float32)


def state_inputs(problem: Problem) -> Callable[[Array], Array]:
    """Encodes points: the observation, and what a target with memory also acts on."""
    log = problem.log
    encode = log.encoder.encode
    if (remembered := problem.remembered) is not None:
        return lambda points: remembered[points]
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
        make_learner: Callable[[FittedLog, TrainingRows], QRegression] = RidgeQ,
    ) -> None:
        log, data = problem.log, problem.data
        self.problem, self.split, self._encode = problem, split, problem.state_inputs
        size = int(np.clip(_ROW_STEPS // data.horizon, _FEWEST_ROWS, _MOST_ROWS))
        self._rows = rows = some_rows(data.n_steps, size, log.rng("fitted q"))

        def learner() -> QRegression:
            training = split.training[data.episodes[rows]]
            usual, last = (
                np.asfortranarray(training * x[rows, None], float) for x in log.step_masks
            )
            sample = TrainingRows(self._encode(rows), data.actions[rows], (usual, last))
            return make_learner(log, sample)

        if make_learner is RidgeQ and not problem.policy.uses_memory and problem.remembered is None:
            if (key := split.training.tobytes()) not in log.ridges:
                log.ridges[key] = learner()
            self._learner: QRegression = log.ridges[key].afresh()
        else:
            self._learner = learner()
        self.name = self._learner.name
        self._continues = (log.successors[rows] >= 0)[:, None]
        self._next = np.where(self._continues[:, 0], log.successors[rows], rows)
        self._models: dict[int, Any] = {}
        self.control = empty_control(log)
        while not self._solve():
            self._models.clear()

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
        return self._predict(self._models[step], inputs, step)[:, 0]

    @cached_property
    def occupancy(self) -> Occupancy:
        """Zero outside the training sample; the rows inside it stand for the rest.

        The value is a mean of Q_0 over the starts, and each Q_t is linear in its targets
        `r + gamma V_{t+1}(s')`. So the adjoint turns a mass on the target's inputs at step t into
        weights on the training rows, whose next states carry that mass to step t + 1. Where the
        mass diverges, this is done again with a hundred times the least penalty.
        """
        attempts = (self._occupancy(penalty) for penalty in _FLOW_PENALTIES)
        return next(found for found in attempts if found is not None)

    def _occupancy(self, least_penalty: float) -> Occupancy | None:
        log, data, learner = self.problem.log, self.problem.data, self._learner
        assert isinstance(learner, RidgeQ)
        starts = some_rows(len(data), _MOST_ROWS, log.rng("starts"))
        inputs, training = self._logged_policy(data.offsets[starts]), self.split.training[starts]
        mass = training / np.maximum(training.sum(axis=0), 1)
        logged = learner.for_actions(learner.sample.states, learner.sample.actions)
        here = self._policy_inputs(self._rows)
        sums = np.zeros((4, mass.shape[1], len(self._rows))).transpose(0, 2, 1)
        for step, discount in enumerate(log.discounts):
            model, step_kind = self._models[step], int(step == data.horizon - 1)
            penalised = model._replace(penalties=np.maximum(model.penalties, least_penalty))
            ratio = (
                learner.pull_back(penalised, step_kind, inputs, mass)
                * log.step_masks[step_kind][self._rows, None]
            )
            mass = ratio * learner.sample.weights[step_kind] * self._continues
            if np.abs(mass).sum(axis=0).max() > _MOST_MASS:
                return None
            ratio *= discount
            sums[0] += ratio
            sums[1] += ratio * self._predict(model, logged, step)
            sums[2] += ratio * self._predict(model, here(step), step)
            if step_kind or discount * np.abs(mass).sum() < _NEGLIGIBLE_MASS:
                break
            inputs = self._next_inputs(step + 1)
            following = self._predict(self._models[step + 1], inputs, step + 1)
            sums[3] += ratio * log.gamma * self._continues * following
        sums *= self.split.training.sum(axis=0)
        columns = np.zeros((4, data.n_steps))
        columns[:, self._rows] = [self.split.own(each, data.episodes[self._rows]) for each in sums]
        return Occupancy(*columns)

    def _solve(self) -> bool:
        """False if the values diverged, and the penalty was raised for another try."""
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
                    if changes.are_growing and self._learner.increase_penalty():
                        return False
                    remaining = log.discounts[:step].sum()
                    settled = changes.have_settled(remaining, np.abs(following).max())
            if isinstance(self._learner, RidgeQ):
                self._models[step] = model
            self._score(model, step)
        return True

    def _score(self, model: Any, step: int) -> None:
        log, data, (q, v, cut) = self.problem.log, self.problem.data, self.control

        def own(inputs: Any, episodes: Array) -> Array:
            return self.split.own(self._predict(model, inputs, step), episodes)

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
