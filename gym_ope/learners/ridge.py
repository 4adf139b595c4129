"""Ridge regression, solved from sums over the rows.

Minimising `sum_i w_i (y_i - x_i . b)^2 + b' diag(penalties) b` gives

    b = (G + diag(penalties))^-1 m,    with G = X'WX and m = X'Wy.

The fit is linear in y and G is symmetric, so the same solve is its adjoint: for any totals t,
`t . b = sum_i r_i y_i`, where `r = WX (G + diag(penalties))^-1 t`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy.linalg.lapack import dposv

from gym_ope.batches import Array, by_value, chunks
from gym_ope.compiled import compiled
from gym_ope.learners.bases import Basis, linear
from gym_ope.learners.cross_fitting import FOLDS, Examples, Inputs, Predictor

_STRENGTHS = np.array([1e3, 1e0, 1e-2, 1e-4, 1e-6, 1e-9, 1e-12])  # times the number of rows
_BLOCK = 4096


class Gram:
    """G (..., P, P), for any number of regressions. Moments m and slopes b are (..., P, targets).

    Cholesky's method solves for one set of penalties. Where one penalty p serves all features and
    many are tried, `G = V diag(s) V'` gives each `b = V diag(1 / (s + p)) V'm` cheaply. Directions
    whose s is below a `tolerance` of the largest are then dropped.
    """

    def __init__(self, matrix: Array, tolerance: float = 0.0) -> None:
        self._matrix, self._tolerance = matrix, tolerance

    def solve(self, moments: Array, penalties: Array | float) -> Array:
        """The slopes for (P,) penalties."""
        slopes = np.empty(moments.shape)
        for place in np.ndindex(self._matrix.shape[:-2]):
            matrix = self._matrix[place].astype(float, order="C")
            diagonal = matrix.reshape(-1)[:: len(matrix) + 1]
            diagonal += penalties + 1e-12 * diagonal  # so that rounding cannot make it indefinite
            slopes[place] = dposv(matrix.T, moments[place], overwrite_a=True)[1]
        return slopes

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        """The ascending eigenvalues s (..., P, 1), and the eigenvectors V (..., P, P)."""
        sizes, axes = np.linalg.eigh(self._matrix.astype(float, copy=False))
        sizes = np.maximum(sizes, 0)
        is_kept = sizes >= self._tolerance * sizes[..., -1:]
        return (sizes * is_kept)[..., None], axes * is_kept[..., None, :]

    def solve_evenly(self, moments: Array, penalty: Array | float) -> Array:
        """The slopes for a (..., 1, targets) penalty on all features alike."""
        sizes, axes = self.spectrum
        return np.asarray(axes @ (axes.swapaxes(-1, -2) @ moments / (sizes + penalty)))

    def solve_by_gcv(
        self, moments: Array, squares: Array, count: Array | int, penalties: Array, caution: float
    ) -> tuple[Array, Array]:
        """The slopes, and the (..., 1, 1) penalty that generalised cross-validation picks.

        It minimises `RSS / (count - caution * df)^2`, where `df = sum s / (s + p)` and, with
        z = V'm, `RSS = y'Wy - 2 b'm + b'Gb = squares - sum z^2 (s + 2p) / (s + p)^2`. A `caution`
        above 1 keeps it from overfitting few rows. `squares` and `count` are (..., 1).
        """
        sizes, axes = self.spectrum
        rotated, inverses = axes.swapaxes(-1, -2) @ moments, 1 / (sizes + penalties)
        strengths = (rotated**2).sum(axis=-1, keepdims=True)
        explained = (strengths * inverses * (2 - sizes * inverses)).sum(axis=-2)
        freedom = np.maximum(count - caution * (sizes * inverses).sum(axis=-2), 1e-9)
        scores = np.maximum(squares - explained, 1e-9 * squares) / freedom**2
        penalty = penalties[scores.argmin(axis=-1)][..., None, None]
        return axes @ (rotated / (sizes + penalty)), penalty

    def leave_one_out(self, inputs: Array, targets: Array, penalties: Array) -> Iterator[Array]:
        """(rows, penalties, targets) squared errors, a few rows at a time, for centred data.

        Leaving a row out divides its residual by 1 - h, where its leverage h is
        `sum (x V)^2 / (s + p)`, plus 1 / N for the intercept.
        """
        sizes, axes = self.spectrum
        inverses = 1 / (sizes + penalties)
        slopes = inverses[:, :, None] * (axes.T @ (inputs.T @ targets))[:, None]
        for rows in chunks(len(inputs), max(slopes[0].size, 512)):
            rotated = inputs[rows] @ axes
            residuals = targets[rows, None] - np.tensordot(rotated, slopes, 1)
            leverage = rotated**2 @ inverses + 1 / len(inputs)
            yield (residuals / np.maximum(1 - leverage, 1e-9)[:, :, None]) ** 2


def cross_validated(
    grams: Array, moments: Array, penalties: Array, prior: Array | None = None, patience: int = 2
) -> Array:
    """Slopes shrunk towards `prior`, by the row of `penalties` (K, P) that suits each target.

    Grams are (members, ..., P, P), and the rest (members, ..., P, targets). Member 0 has all rows
    and each next one lacks a fold, whose sums are therefore the difference. On that fold, the
    squared error is `b'Gb - 2 b'm` plus a constant. Rows are tried in order, at least four, until
    `patience` of them bring no gain.
    """
    folds, prior = slice(1, 1 + FOLDS), np.zeros_like(moments) if prior is None else prior
    held_grams, held_moments = grams[0] - grams[folds], moments[0] - moments[folds]
    moments, losses = moments - grams @ prior, []
    for own in penalties:
        slopes = prior[folds] + Gram(grams[folds]).solve(moments[folds], own)
        errors = slopes * (held_grams @ slopes - 2 * held_moments)
        losses.append(errors.sum(axis=tuple(range(errors.ndim - 1))))
        if len(losses) > 3 and (np.argmin(losses, axis=0) < len(losses) - patience).all():
            break
    slopes = np.empty_like(moments)
    for best, targets in by_value(np.argmin(losses, axis=0)):
        slopes[..., targets] = Gram(grams).solve(moments[..., targets], penalties[best])
    return np.asarray(prior + slopes)


def ridge(examples: Examples, make_basis: Callable[[Examples], Basis]) -> Predictor:
    """One fit for all actions, and one for each action that is shrunk towards it.

    Each target takes the two penalties that do best on held-out folds.
    """
    basis, count = make_basis(examples), len(examples.groups)
    grams, moments = _sums(examples, basis)
    pooled = grams.sum(axis=1, keepdims=True), moments.sum(axis=1, keepdims=True)
    slopes = cross_validated(*pooled, np.outer(_STRENGTHS, basis.penalties * count))
    if examples.n_listed > 1:
        penalties = np.outer(_STRENGTHS, np.maximum(basis.penalties, 1e-3) * count)
        slopes = cross_validated(grams, moments, penalties, prior=slopes)
    return _Linear(basis, slopes.swapaxes(2, 3).copy())


@dataclass(eq=False)
class _Linear:
    """`weights` is (members, listed actions, targets, P)."""

    basis: Basis
    weights: Array

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        return _apply(self.basis.features(inputs), self.weights, members, inputs.action_index)


class Tethered:
    """A ridge on curved features, which never strays further from a plain linear one than it does
    on the examples. Large weights that cancel among those would not cancel beyond them."""

    def __init__(self, examples: Examples, make_basis: Callable[[Examples], Basis]) -> None:
        self._curved, self._plain = ridge(examples, make_basis), ridge(examples, linear)
        query = examples.inputs, np.zeros(len(examples.groups), np.int64)
        bends = self._curved(*query) - self._plain(*query)
        self._low, self._high = bends.min(axis=0), bends.max(axis=0)

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        plain, curved = self._plain(inputs, members), self._curved(inputs, members)
        return np.asarray(np.minimum(np.maximum(curved, plain + self._low), plain + self._high))


def _sums(examples: Examples, basis: Basis) -> tuple[Array, Array]:
    """G and m for each member and listed action, from one pass over the rows."""
    shape = (examples.training.shape[1], examples.n_listed, len(basis.penalties))
    grams, moments = np.zeros((*shape, shape[2])), np.zeros((*shape, examples.targets.shape[1]))
    for key, rows in by_value(examples.groups * examples.n_listed + examples.inputs.action_index):
        features, targets = basis.features(examples.inputs.take(rows)), examples.targets[rows]
        if examples.weights is not None:
            roots = np.sqrt(examples.weights[rows, None])
            features, targets = features * roots, targets * roots
        place = divmod(key, examples.n_listed)
        grams[place], moments[place] = features.T @ features, features.T @ targets
    training = examples.training.astype(float)
    training[training @ grams[:, :, 0, 0].sum(axis=1) == 0] = 1  # A member with no rows takes all.
    return np.tensordot(training, grams, 1), np.tensordot(training, moments, 1)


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
        self._penalties = penalties

    def fit(self, inputs: Array, targets: Array) -> Self:
        count, centre, mean = len(inputs), inputs.mean(axis=0), targets.mean(axis=0)
        centred, errors = inputs - centre, (targets - mean).reshape(count, -1)
        gram = Gram(centred.T @ centred, tolerance=10 * float(np.finfo(inputs.dtype).eps))
        moments, squares = centred.T @ errors.astype(inputs.dtype), np.asarray(np.sum(errors**2))
        slopes, _ = gram.solve_by_gcv(moments, squares, count - 1, self._penalties, caution=1.4)
        self._slopes = slopes.reshape(-1, *targets.shape[1:])
        self._intercept = mean - centre @ self._slopes
        return self

    def predict(self, inputs: Array) -> Array:
        return np.asarray(inputs @ self._slopes.astype(inputs.dtype) + self._intercept)


class Balance:
    """Ridge at the rows of (N, P) `features`, the first a constant, with (N,) row `weights`.

    The features may be in single precision, so they are widened a block at a time.
    """

    def __init__(self, features: Array, weights: Array) -> None:
        self._features, self._weights = features, weights[:, None]
        self._blocks = [slice(first, first + _BLOCK) for first in range(0, len(weights), _BLOCK)]
        self._penalties = np.r_[1e-9, np.ones(features.shape[1] - 1)]
        rooted = (features[rows] * np.sqrt(self._weights[rows]) for rows in self._blocks)
        self._gram = Gram(np.asarray(sum(block.T @ block for block in rooted)))

    def fitted(self, targets: Array) -> Array:
        """The part of (N, K) targets that the features predict."""
        weighted = self._weights * targets
        return self._solved(np.sum([self._features[x].T @ weighted[x] for x in self._blocks], 0))

    def ratios(self, totals: Array) -> Array:
        """The adjoint: (N, K) weights r, for which `features.T @ r` is nearly `totals` (P, K)."""
        return np.asarray(self._weights * self._solved(totals))

    def leverage(self) -> Array:
        """(N,): how much of each row's fitted value is its own target."""
        inverse = self._gram.solve(np.eye(len(self._penalties)), self._penalties)
        blocks = (self._features[rows] for rows in self._blocks)
        squares = [np.einsum("np,np->n", block @ inverse, block) for block in blocks]
        return np.asarray(self._weights[:, 0] * np.concatenate(squares))

    def _solved(self, moments: Array) -> Array:
        slopes = self._gram.solve(moments, self._penalties)
        return np.concatenate([self._features[rows] @ slopes for rows in self._blocks])
