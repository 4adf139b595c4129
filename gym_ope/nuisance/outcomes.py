"""The reward of a one-step episode, as a stack of cross-fitted regressions."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from math import comb
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

from gym_ope.batches import Array, Batch, some_rows, take
from gym_ope.inference.kernel import Control
from gym_ope.learners.cross_fitting import FOLDS, Split, count_folds
from gym_ope.learners.ridge import GCVRidge
from gym_ope.learners.scikit import seeded_clone
from gym_ope.nuisance.features import DRAWS, RadialBasis
from gym_ope.nuisance.values import Fitted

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
        self._splits: list[tuple[Split, list[dict[str, Any]]]] = []  # with each fold's fits
        self.name, self.held_out = "a constant", np.full(len(data), self._mean)
        if len(data) < 2 * FOLDS:
            return
        self._families = families = _families(log)
        logged = data.observations, data.actions, np.arange(len(data))
        guesses = self._parts(first := self._cross_fit(log, 0), *logged)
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
        others = sum(self._parts(split, *logged) for split in self._splits[1:])
        self.held_out += (guesses[:, is_used] + others) @ self._shares / repeats

    def __call__(self, observations: Batch, actions: Array, rows: Array) -> Array:
        """(N,) mean rewards, by fits that have not seen these `rows` of its log; -1 is none."""
        if not self._splits or not len(rows):
            return np.full(len(rows), self._mean)
        parts = [self._parts(split, observations, actions, rows) for split in self._splits]
        return np.asarray(self._mean + np.mean(parts, axis=0) @ self._shares)

    def encoded(self, observations: Batch, actions: Array) -> tuple[Array, Array]:
        return self._encoder.encode(observations).astype(np.float32), self._action_basis(actions)

    def _cross_fit(self, log: FittedLog, repeat: int) -> tuple[Split, list[dict[str, Any]]]:
        data, known = log.data, log.given.rewards_known

        def sample(rows: Array) -> tuple[Array, Array, Array]:
            rows = rows[known[rows]] if known is not None and known[rows].sum() > 1 else rows
            rows = rows[some_rows(len(rows), _MOST_ROWS, log.rng("outcomes"))]
            inputs = self.encoded(*take((data.observations, data.actions), rows))
            return *inputs, data.rewards[rows] - self._mean

        split = log.folds(count_folds(len(data)), repeat)
        return split, split.fit(partial(_fit, self._families), sample)

    def _parts(self, fitted: Any, observations: Batch, actions: Array, rows: Array) -> Array:
        """(N, families). A row that no fold has seen takes the mean of them all."""
        split, fits = fitted

        def predict(fold: int, own: Array) -> Array:
            inputs = self.encoded(take(observations, own), actions[own])
            designs = {name: family.design(*inputs) for name, family in self._families.items()}
            used = fits[fold : fold + 1] or fits
            return np.transpose(
                [np.mean([x[k].predict(designs[k]) for x in used], 0) for k in designs]
            )

        scorers = np.where(rows < 0, len(fits), split.scorer[rows])
        return np.asarray(split._replace(scorer=scorers).held_out(predict, _MOST_FEATURES), float)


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
