"""Regressions of a target on states and actions, refitted at each step of fitted Q."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gym_ope.batches import Array, chunks
from gym_ope.learners.encoder import WIDEST
from gym_ope.learners.scikit import seeded_clone
from gym_ope.nuisance.features import RadialBasis
from gym_ope.policies import Distribution

if TYPE_CHECKING:
    from gym_ope.nuisance.log import Log

_PENALTIES = np.geomspace(1e-4, 1e3, 15)[:, None, None]
_MOST_COEFFICIENTS = 480
_DRAWS = 4


class Sample(NamedTuple):
    """Encoded states, logged actions, and (R, F) weights for each kind of step."""

    states: Array
    actions: Array
    weights: tuple[Array, Array]


class Learner(ABC):
    """Fits F models at a time, which differ in their targets and their row weights."""

    name: str

    def __init__(self, log: Log, sample: Sample) -> None:
        self.log, self.sample = log, sample
        self.action_basis = log.action_basis
        self.rng = log.rng("learner")

    @abstractmethod
    def fit(self, targets: Array, pool: int) -> Any:
        """A model of the (R, F) targets."""

    @abstractmethod
    def predict(self, model: Any, inputs: Any) -> Array:
        """(rows, F) values for what `for_actions` or `for_policy` made."""

    def stiffen(self) -> bool:
        """Fit less closely from now on, if that is possible."""
        return False

    def for_actions(self, states: Array, actions: Array) -> Any:
        return [
            (np.column_stack([states, self.action_basis(actions)[:, 1:]]), np.ones(len(states)))
        ]

    def for_policy(self, states: Array, distribution: Distribution) -> Any:
        actions, weights = distribution.support(self.rng, _DRAWS)
        return [
            (self.for_actions(states, actions[:, k])[0][0], weights[:, k])
            for k in range(weights.shape[1])
        ]

    def for_both(self, states: Array, actions: Array, policy: Distribution) -> tuple[Any, Any]:
        return self.for_actions(states, actions), self.for_policy(states, policy)


class RegressorLearner(Learner):
    """Any scikit-learn regressor, on the encoded state and action."""

    def __init__(self, log: Log, sample: Sample, regressor: Any) -> None:
        super().__init__(log, sample)
        self.regressor, self.name = regressor, type(regressor).__name__
        self._inputs = self.for_actions(sample.states, sample.actions)[0][0]

    def fit(self, targets: Array, pool: int) -> list[Any]:
        models = []
        for column, weights in zip(targets.T, self.sample.weights[pool].T, strict=True):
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


def suits_ridge(log: Log) -> bool:
    """Whether there are few enough columns and actions to give each pair a coefficient."""
    n_pairs = log.encoder.width * log.action_basis.width
    return n_pairs <= _MOST_COEFFICIENTS and log.encoder.size <= WIDEST


class RidgeModel(NamedTuple):
    coefficients: Array  # (state features, action features * F)
    means: Array  # (F,)
    penalties: Array  # (F,)


class RidgeLearner(Learner):
    """Ridge on radial state features crossed with action features.

    Generalised cross-validation picks the penalty at each step. The fit is linear in its targets,
    so it has an adjoint, which carries the target policy's occupancy forwards.
    """

    name = "ridge on radial features"

    def __init__(self, log: Log, sample: Sample) -> None:
        super().__init__(log, sample)
        self._inputs = self.for_actions(sample.states, sample.actions)
        self._penalties = _PENALTIES

    def stiffen(self) -> bool:
        """Raise the least penalty a hundredfold."""
        if not len(stiffer := self._penalties[4:]):
            return False
        self._penalties = stiffer
        return True

    @cached_property
    def state_basis(self) -> RadialBasis:
        states = self.sample.states
        room = min(_MOST_COEFFICIENTS, len(states) // 5) // self.action_basis.width
        return RadialBasis(states[:: len(states) // 3000 + 1], room, self.rng)

    def for_actions(self, states: Array, actions: Array) -> tuple[Array, Array]:
        return _single(self.state_basis(states), self.action_basis(actions))

    def for_policy(self, states: Array, distribution: Distribution) -> tuple[Array, Array]:
        return _single(self.state_basis(states), self.action_basis.mean(distribution, self.rng))

    def for_both(self, states: Array, actions: Array, policy: Distribution) -> tuple[Any, Any]:
        logged = self.for_actions(states, actions)
        return logged, _single(logged[0].T, self.action_basis.mean(policy, self.rng))

    def fit(self, targets: Array, pool: int) -> RidgeModel:
        weights, (sizes, axes) = self.sample.weights[pool], self._spectra[pool]
        total = np.maximum(weights.sum(axis=0), 1e-300)
        means = np.einsum("rf,rf->f", weights, targets) / total
        centred = targets - means
        weighted = weights * centred
        rotated = (self._moments(self._inputs, weighted)[:, None] @ axes)[:, 0]
        inverse = 1 / (sizes + self._penalties)
        explained = (rotated**2 * inverse * (2 - sizes * inverse)).sum(axis=2)
        errors = np.maximum(np.einsum("rf,rf->f", weighted, centred) - explained, 0)
        freedom = np.maximum(1 - 1.5 * (sizes * inverse).sum(axis=2) / total, 1e-3)
        penalties = self._penalties.ravel()[np.argmin(errors / freedom**2, axis=0)]
        return RidgeModel(self._solve(rotated, pool, penalties), means, penalties)

    def predict(self, model: RidgeModel, inputs: tuple[Array, Array]) -> Array:
        states, actions = inputs
        by_action = (model.coefficients.T @ states).reshape(len(actions), len(model.means), -1)
        return np.asarray(((actions[:, None] * by_action).sum(axis=0) + model.means[:, None]).T)

    def pull_back(self, model: RidgeModel, pool: int, inputs: Any, mass: Array) -> Array:
        """(R, F) ratios w with `sum(row weight * w * target) = sum(mass * prediction(inputs))`."""
        weights, (_, axes) = self.sample.weights[pool], self._spectra[pool]
        rotated = (self._moments(inputs, mass)[:, None] @ axes)[:, 0]
        penalties = model.penalties
        coefficients = self._solve(rotated, pool, penalties)
        ratios = self.predict(RidgeModel(coefficients, 0 * model.means, penalties), self._inputs)
        trained = ratios * weights
        shortfall = (mass.sum(axis=0) - trained.sum(axis=0)) / np.maximum(weights.sum(axis=0), 1)
        return np.asarray(ratios + shortfall)

    def _moments(self, inputs: tuple[Array, Array], values: Array) -> Array:
        """(F, K): each feature summed over rows, weighted by each column of `values`."""
        states, actions = inputs
        columns = np.ascontiguousarray(values.T, np.float32)
        spread = (actions[:, None] * columns).reshape(-1, len(values))
        return np.asarray((states @ spread.T).reshape(-1, values.shape[1]).T, float)

    def _solve(self, rotated: Array, pool: int, penalties: Array) -> Array:
        sizes, axes = self._spectra[pool]
        coefficients = (axes @ (rotated / (sizes + penalties[:, None]))[:, :, None])[:, :, 0]
        return np.asarray(coefficients.T.reshape(len(self._inputs[0]), -1), np.float32)

    @cached_property
    def _spectra(self) -> list[tuple[Array, Array]]:
        """The eigenvalues (F, K) and eigenvectors of each model's Gram matrix, for each pool."""
        width = len(self._inputs[0]) * len(self._inputs[1])

        def spectrum(weights: Array) -> tuple[Array, Array]:
            grams = np.zeros((weights.shape[1], width, width))
            for rows in chunks(len(weights), width):
                states, actions = (part[:, rows].T.astype(float) for part in self._inputs)
                features = (states[:, :, None] * actions[:, None]).reshape(-1, width)
                for gram, column in zip(grams, weights[rows].T, strict=True):
                    used = features[column > 0]
                    gram += used.T @ used
            sizes, axes = np.linalg.eigh(grams)
            return np.maximum(sizes, 0), axes

        usual, closing = self.sample.weights
        first = spectrum(usual)
        return [first, first if np.array_equal(usual, closing) else spectrum(closing)]


def _single(states: Array, actions: Array) -> tuple[Array, Array]:
    """Features by row, in single precision: each step of fitted Q reads all of them twice."""
    return np.ascontiguousarray(states.T, np.float32), np.ascontiguousarray(actions.T, np.float32)
