"""The reward of a one-step episode, as a stack of cross-fitted regressions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import compress
from math import comb
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

from gym_ope.batches import Array, chunks, some_rows, take
from gym_ope.inference.kernel import Control
from gym_ope.learners.cross_fitting import FOLDS, count_folds
from gym_ope.learners.ridge import GCVRidge
from gym_ope.learners.scikit import seeded_clone
from gym_ope.nuisance.features import DRAWS, RadialBasis
from gym_ope.parallel import spread

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog
    from gym_ope.nuisance.problem import Problem

_MOST_ROWS = 100_000
_MOST_FEATURES, _MOST_PRODUCTS, _ROWS_A_PRODUCT = 300, 600, 20
_REPEATED_ROWS, _MOST_REPEATS = 20_000, 4  # Small logs are split again, so that no seed matters.
_LEAST_SHARE = 0.02


class _Family(NamedTuple):
    """`regressor()` is fitted on `design(states, actions)`, to what the family `base` leaves."""

    design: Callable[[Array, Array], Array]
    regressor: Callable[[], Any]
    base: str | None = None


class _Fold(NamedTuple):
    """Each family's fit, and the episodes that they have not seen."""

    fits: dict[str, Any]
    held_out: Array


class OutcomeModel:
    """Non-negative least squares on held-out rewards weighs ridges and boosted trees."""

    def __init__(self, log: FittedLog) -> None:
        self._log, self._mean, data = log, float(log.data.rewards.mean()), log.data
        self.name, self._folds, self._logged = "a constant", list[_Fold](), np.zeros(len(data))
        if len(data) < 2 * FOLDS:
            return
        self._states = log.encoder.encode(data.observations).astype(np.float32)
        self._families = families = _families(log)
        folds, guesses = self._cross_fit(0), np.zeros((len(data), len(families)))
        for fold in folds:
            guesses[fold.held_out] = self._parts(fold, fold.held_out, data.actions[fold.held_out])
        # A family's prediction is its own part plus its base's.
        sums = np.array([[k in (name, x.base) for name, x in families.items()] for k in families])
        shares = nnls(guesses @ sums, data.rewards - self._mean)[0]
        shares *= (shares > _LEAST_SHARE) / max(shares.sum(), 1.0)
        if not (is_used := sums @ shares > 0).any():
            return
        repeats = int(np.clip(_REPEATED_ROWS // len(data), 1, _MOST_REPEATS))
        self._shares = (sums @ shares)[is_used] / repeats
        self._families = dict(compress(families.items(), is_used))
        self.name = " and ".join(self._families)
        self._folds = [fold for k in range(1, repeats) for fold in self._cross_fit(k)]
        self._logged = guesses[:, is_used] @ self._shares
        self._logged += self._predict(np.arange(len(data)), data.actions)
        self._folds += folds

    def control(self, problem: Problem) -> Control:
        data, rng = problem.data, problem.log.rng("outcomes")
        actions, chances = problem.target.support(rng, DRAWS)
        if chances.shape[1] > DRAWS:  # Systematic sampling: unbiased, and exact for a sure action.
            marks = np.floor(DRAWS * chances.cumsum(axis=1) + rng.random((len(data), 1)))
            chances = np.diff(marks, axis=1, prepend=0) / DRAWS
        rows, columns = np.nonzero(chances)
        values = chances[rows, columns] * self.action_values(rows, actions[rows, columns])
        v = np.bincount(rows, values, len(data))
        return Control(self._mean + self._logged, v, np.zeros(len(data)))

    def action_values(self, rows: Array, actions: Array) -> Array:
        values = self._logged[rows]
        differs = (actions != self._log.data.actions[rows]).reshape(len(rows), -1).any(axis=1)
        values[differs] = self._predict(rows[differs], actions[differs])
        return np.asarray(self._mean + values)

    def _cross_fit(self, repeat: int) -> list[_Fold]:
        log, data, known = self._log, self._log.data, self._log.given.rewards_known
        split = log.folds(count_folds(len(data)), repeat)

        def examples(training: Array) -> tuple[Array, Array, Array]:
            rows = np.flatnonzero(training if known is None else training & known)
            rows = rows if len(rows) > 1 else np.flatnonzero(training)
            rows = rows[some_rows(len(rows), _MOST_ROWS, log.rng("outcomes"))]
            actions = log.action_basis(data.actions[rows])
            return take(self._states, rows), actions, data.rewards[rows] - self._mean

        fits = spread(partial(_fit, self._families), map(examples, split.training.T))
        return list(map(_Fold, fits, map(np.flatnonzero, ~split.training.T)))

    def _predict(self, rows: Array, actions: Array) -> Array:
        """Held-out rewards less their mean."""
        values = np.zeros(len(rows))
        for fold in self._folds:
            own = np.isin(rows, fold.held_out)
            values[own] += self._parts(fold, rows[own], actions[own]) @ self._shares
        return values

    def _parts(self, fold: _Fold, rows: Array, actions: Array) -> Array:
        parts = np.empty((len(rows), len(self._families)))
        for part in chunks(len(rows), _MOST_FEATURES):
            inputs = take(self._states, rows[part]), self._log.action_basis(actions[part])
            for place, (name, family) in enumerate(self._families.items()):
                parts[part, place] = fold.fits[name].predict(family.design(*inputs))
        return parts


def _fit(families: dict[str, _Family], examples: tuple[Array, Array, Array]) -> dict[str, Any]:
    states, actions, rewards = examples
    fits, left = {}, dict[str | None, Array]({None: rewards})
    for name, (design, regressor, base) in families.items():
        fits[name] = regressor().fit(inputs := design(states, actions), left[base])
        if any(name == other.base for other in families.values()):
            left[name] = rewards - fits[name].predict(inputs)
    return fits


def _families(log: FittedLog) -> dict[str, _Family]:
    from sklearn.ensemble import HistGradientBoostingRegressor

    if (own := log.knowledge.regressor) is not None:
        return {type(own).__name__: _Family(_joined, partial(seeded_clone, own, log.seed))}
    count, n_states, n_actions = len(log.data), log.encoder.sample.shape[1], log.action_basis.width
    basis = RadialBasis(log.encoder.sample, min(count // 20, 64), log.rng("outcomes"))
    ridge = partial(GCVRidge, np.geomspace(1e-2, 1e5, 15))
    families = {
        "ridge": _Family(_joined, ridge),
        "radial ridge": _Family(lambda states, actions: _joined(basis(states), actions), ridge),
    }
    if n_states * n_actions <= _MOST_FEATURES:
        families["ridge for each action"] = _Family(_crossed, ridge)
    base = None
    if comb(n_states + n_actions, 2) <= min(_MOST_PRODUCTS, count / _ROWS_A_PRODUCT):
        families[base := "quadratic ridge"] = _Family(_quadratic, ridge)
    trees = partial(
        HistGradientBoostingRegressor,
        learning_rate=float(np.clip(count / 300_000, 0.1, 0.3)),
        max_iter=int(np.clip(count // 100, 40, 300)),
        max_leaf_nodes=int(np.clip(count // 200, 6, 16)),
        n_iter_no_change=4,
        tol=1e-4 * log.data.rewards.var(),
        random_state=0,
    )
    return families | {"boosted trees": _Family(_joined, trees, base)}


def _joined(states: Array, actions: Array) -> Array:
    return np.hstack([states, actions[:, 1:]], dtype=np.float32)


def _crossed(states: Array, actions: Array) -> Array:
    return _joined((states[:, :, None] * actions[:, None]).reshape(len(states), -1), actions)


def _quadratic(states: Array, actions: Array) -> Array:
    from sklearn.preprocessing import PolynomialFeatures

    # Clipped, so that the square of an outlier cannot outweigh the rest.
    columns = np.asfortranarray(_joined(states.clip(-5, 5), actions))
    return np.asarray(PolynomialFeatures(include_bias=False, order="F").fit_transform(columns))
