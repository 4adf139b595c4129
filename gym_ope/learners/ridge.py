"""Ridge regression on fixed features, with every refit solved from one pass over the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy.linalg.lapack import dposv

from gym_ope.batches import Array, by_value
from gym_ope.compiled import compiled
from gym_ope.learners.bases import Basis
from gym_ope.learners.cross_fitting import FOLDS, Examples, Inputs, Predictor

_STRENGTHS = (1e3, 1e0, 1e-2, 1e-4, 1e-6, 1e-9, 1e-12)  # times the number of rows
_CAUTION = 1.4  # a factor on the degrees of freedom, without which GCV overfits few rows


def ridge(examples: Examples, make_basis: Callable[[Examples], Basis]) -> Predictor:
    """One fit for all actions, and one for each action that is shrunk towards it.

    Each target takes the two penalties that do best on held-out folds.
    """
    basis = make_basis(examples)
    return _Linear(basis, _fit(examples, basis).swapaxes(2, 3).copy())


@dataclass(eq=False)
class _Linear:
    """`weights` is (members, listed actions, targets, P)."""

    basis: Basis
    weights: Array

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        return _apply(self.basis.features(inputs), self.weights, members, inputs.action_index)


def _fit(examples: Examples, basis: Basis) -> Array:
    grams, moments = _sums(examples, basis)
    training = examples.training.astype(float)
    training[training @ grams[:, :, 0, 0].sum(axis=1) == 0] = 1
    grams, moments = np.tensordot(training, grams, 1), np.tensordot(training, moments, 1)
    penalties = basis.penalties * len(examples.groups)
    pooled = grams.sum(axis=1, keepdims=True), moments.sum(axis=1, keepdims=True)
    weights = _tuned(*pooled, penalties, np.zeros_like(pooled[1]))
    if examples.n_listed > 1:
        towards = np.maximum(penalties, 1e-3 * len(examples.groups))
        weights = _tuned(grams, moments, towards, weights)
    return weights


def _sums(examples: Examples, basis: Basis) -> tuple[Array, Array]:
    """X'X and X'y for each group and listed action."""
    shape = (examples.training.shape[1], examples.n_listed, len(basis.penalties))
    grams, moments = np.zeros((*shape, shape[2])), np.zeros((*shape, examples.targets.shape[1]))
    for key, rows in by_value(examples.groups * examples.n_listed + examples.inputs.action_index):
        features, targets = basis.features(examples.inputs.take(rows)), examples.targets[rows]
        if examples.weights is not None:
            roots = np.sqrt(examples.weights[rows, None])
            features, targets = features * roots, targets * roots
        place = divmod(key, examples.n_listed)
        grams[place], moments[place] = features.T @ features, features.T @ targets
    return grams, moments


def _tuned(grams: Array, moments: Array, penalties: Array, prior: Array) -> Array:
    """(members, actions, P, targets) weights, shrunk towards `prior`.

    The sums of member 0, less those of a fold's member, are the sums of that fold.
    """
    folds = slice(1, 1 + FOLDS)
    held_grams, held_moments = grams[0] - grams[folds], moments[0] - moments[folds]
    moments, losses = moments - grams @ prior, []
    for strength in _STRENGTHS:
        weights = prior[folds] + _solve(grams[folds], moments[folds], strength * penalties)
        losses.append((weights * (held_grams @ weights - 2 * held_moments)).sum(axis=(0, 1, 2)))
        if len(losses) > 3 and (np.argmin(losses, axis=0) < len(losses) - 2).all():
            break
    weights = np.empty_like(moments)
    for best, targets in by_value(np.argmin(losses, axis=0)):
        weights[..., targets] = _solve(grams, moments[..., targets], _STRENGTHS[best] * penalties)
    return np.asarray(prior + weights)


def _solve(grams: Array, moments: Array, penalties: Array) -> Array:
    weights = np.empty_like(moments)
    for place in np.ndindex(grams.shape[:2]):
        matrix = grams[place].copy()
        diagonal = matrix.reshape(-1)[:: len(matrix) + 1]
        diagonal += penalties + 1e-12 * diagonal  # so that rounding cannot make it indefinite
        weights[place] = dposv(matrix.T, moments[place], overwrite_a=True)[1]
    return weights


@partial(compiled, fastmath=True)
def _apply(features: Array, weights: Array, members: Array, action_index: Array) -> Array:
    results = np.empty((len(features), weights.shape[2]))
    for row in range(len(features)):
        own = weights[members[row], action_index[row]]
        for target in range(len(own)):
            total = 0.0
            for column in range(features.shape[1]):
                total += features[row, column] * own[target, column]
            results[row, target] = total
    return results


class GCVRidge:
    """Ridge with an intercept, and the one of `penalties` that generalised cross-validation picks.

    It needs only X'X and X'y, in the inputs' precision, so it is far quicker than `RidgeCV`.
    """

    def __init__(self, penalties: Array) -> None:
        self._penalties = penalties[:, None]

    def fit(self, inputs: Array, targets: Array) -> Self:
        count, centre, mean = len(inputs), inputs.mean(axis=0), targets.mean(axis=0)
        centred, errors = inputs - centre, (targets - mean).reshape(count, -1)
        sizes, axes = np.linalg.eigh((centred.T @ centred).astype(float))
        rotated = axes.T @ (centred.T @ errors.astype(inputs.dtype))
        is_real = sizes > 10 * np.finfo(inputs.dtype).eps * sizes.max()
        inverse = is_real / (np.abs(sizes) + self._penalties)
        left = np.sum(errors**2) - (inverse * (2 - sizes * inverse)) @ (rotated**2).sum(axis=1)
        freedom = np.maximum(count - 1 - _CAUTION * inverse @ sizes, 1e-9)
        best = inverse[np.argmin(np.maximum(left, 1e-9 * np.sum(errors**2)) / freedom**2)]
        self._slopes = (axes @ (best[:, None] * rotated)).reshape(-1, *targets.shape[1:])
        self._intercept = mean - centre @ self._slopes
        return self

    def predict(self, inputs: Array) -> Array:
        return np.asarray(inputs @ self._slopes.astype(inputs.dtype) + self._intercept)
