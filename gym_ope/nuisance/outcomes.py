"""The reward of a one-step episode, as a stack of cross-fitted regressions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import compress
from math import comb
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

from gym_ope.batches import Array, Batch, by_value, chunks, some_rows, take
from gym_ope.inference.kernel import Control
from gym_ope.learners.cross_fitting import FOLDS, count_folds
from gym_ope.learners.ridge import GCVRidge
from gym_ope.learners.scikit import seeded_clone
from gym_ope.nuisance.features import DRAWS, RadialBasis
from gym_ope.nuisance.values import Fitted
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


class OutcomeModel:
    """Non-negative least squares on held-out rewards weighs ridges and boosted trees.

    A small log is split several times. `held_out` (N,) is each row's reward as the fits that have
    not seen it predict, averaged over the splits.
    """

    def __init__(self, log: FittedLog) -> None:
        data, self._mean = log.data, float(log.data.rewards.mean())
        self._encoder, self._action_basis = log.encoder, log.action_basis
        # For each split: every row's fold, and each fold's fit of each family.
        self._splits: list[tuple[Array, list[dict[str, Any]]]] = []
        self.name, self.held_out = "a constant", np.full(len(data), self._mean)
        if len(data) < 2 * FOLDS:
            return
        self._families = families = _families(log)
        folds, fits = first = self._cross_fit(log, 0)
        guesses = np.zeros((len(data), len(families)))
        for fold, rows in by_value(folds):
            guesses[rows] = self._parts(fits[fold], *take((data.observations, data.actions), rows))
        # A family's prediction is its own part plus its base's.
        sums = np.array([[k in (name, x.base) for name, x in families.items()] for k in families])
        shares = nnls(guesses @ sums, data.rewards - self._mean)[0]
        shares *= (shares > _LEAST_SHARE) / max(shares.sum(), 1.0)
        if not (is_used := sums @ shares > 0).any():
            return
        self._shares = (sums @ shares)[is_used]
        self._families = dict(compress(families.items(), is_used))
        self.name = " and ".join(self._families)
        repeats = int(np.clip(_REPEATED_ROWS // len(data), 1, _MOST_REPEATS))
        self._splits = [first, *(self._cross_fit(log, k) for k in range(1, repeats))]
        others = (self._predict(x, data.observations, data.actions, x[0]) for x in self._splits[1:])
        self.held_out += (guesses[:, is_used] @ self._shares + sum(others)) / repeats

    def __call__(self, observations: Batch, actions: Array, rows: Array) -> Array:
        """(N,) mean rewards, by fits that have not seen these `rows` of its log; -1 is none."""
        parts = [
            self._predict(split, observations, actions, np.where(rows < 0, -1, split[0][rows]))
            for split in self._splits
        ]
        return np.asarray(self._mean + np.mean(parts or [np.zeros(len(rows))], axis=0))

    def by_member(self, observations: Batch, actions: Array, members: Array) -> Array:
        """The same by the first split alone. Member 0 is the mean of its folds."""
        if not self._splits:
            return np.full(len(actions), self._mean)
        folds = members - 1 if len(self._splits[0][1]) == FOLDS else 0 * members - 1
        return self._mean + self._predict(self._splits[0], observations, actions, folds)

    def encoded(self, observations: Batch, actions: Array) -> tuple[Array, Array]:
        return self._encoder.encode(observations).astype(np.float32), self._action_basis(actions)

    def _cross_fit(self, log: FittedLog, repeat: int) -> tuple[Array, list[dict[str, Any]]]:
        data, known = log.data, log.given.rewards_known
        split = log.folds(count_folds(len(data)), repeat)

        def examples(training: Array) -> tuple[Array, Array, Array]:
            rows = np.flatnonzero(training if known is None else training & known)
            rows = rows if len(rows) > 1 else np.flatnonzero(training)
            rows = rows[some_rows(len(rows), _MOST_ROWS, log.rng("outcomes"))]
            inputs = self.encoded(*take((data.observations, data.actions), rows))
            return *inputs, data.rewards[rows] - self._mean

        fits = spread(partial(_fit, self._families), map(examples, split.training.T))
        return split.scorer, list(fits)

    def _predict(self, split: Any, observations: Batch, actions: Array, folds: Array) -> Array:
        """Rewards less their mean, each by its fold's fit. The fold -1 takes the mean of all."""
        values, shares = np.zeros(len(folds)), np.where(folds < 0, 1 / len(split[1]), 1.0)
        for fold, fits in enumerate(split[1]):
            own = np.flatnonzero((folds == fold) | (folds < 0))
            values[own] += self._parts(fits, *take((observations, actions), own)) @ self._shares
        return values * shares

    def _parts(self, fits: dict[str, Any], observations: Batch, actions: Array) -> Array:
        parts = np.empty((len(actions), len(self._families)))
        for part in chunks(len(actions), _MOST_FEATURES):
            inputs = self.encoded(take(observations, part), actions[part])
            for place, (name, family) in enumerate(self._families.items()):
                parts[part, place] = fits[name].predict(family.design(*inputs))
        return parts


class OutcomeValues(Fitted):
    """The `model`'s rewards as a target's Q. `origins` gives each row's place in its own log."""

    def __init__(self, problem: Problem, model: OutcomeModel, origins: Array | None = None) -> None:
        data, rng = problem.data, problem.log.rng("outcomes")
        origins = np.arange(len(data)) if origins is None else origins
        self._data, self._model, self._origins, self.name = data, model, origins, model.name
        self._logged = model.held_out[origins]
        if len(new := np.flatnonzero(origins < 0)):
            self._logged[new] = model(*take((data.observations, data.actions, origins), new))
        actions, chances = problem.target.support(rng, DRAWS)
        if chances.shape[1] > DRAWS:  # Systematic sampling: unbiased, and exact for a sure action.
            marks = np.floor(DRAWS * chances.cumsum(axis=1) + rng.random((len(data), 1)))
            chances = np.diff(marks, axis=1, prepend=0) / DRAWS
        rows, columns = np.nonzero(chances)
        values = chances[rows, columns] * self.action_values(rows, actions[rows, columns])
        v = np.bincount(rows, values, len(data))
        self.control = Control(self._logged, v, np.zeros(len(data)))

    def action_values(self, rows: Array, actions: Array) -> Array:
        values = self._logged[rows]
        differs = (actions != self._data.actions[rows]).reshape(len(rows), -1).any(axis=1)
        observations, origins = take((self._data.observations, self._origins), rows[differs])
        values[differs] = self._model(observations, actions[differs], origins)
        return np.asarray(values)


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
