"""The reward of a one-step episode, as a stack of cross-fitted regressions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

from gym_ope.batches import Array, chunks, some_rows, take
from gym_ope.inference.kernel import Control
from gym_ope.learners.cross_fitting import FOLDS
from gym_ope.learners.scikit import seeded_clone
from gym_ope.nuisance.features import DRAWS, RadialBasis

if TYPE_CHECKING:
    from gym_ope.nuisance.log import Log
    from gym_ope.nuisance.problem import Problem

_MOST_ROWS = 100_000
_MOST_FEATURES = 300
_REPEATED_ROWS, _MOST_REPEATS = 20_000, 4  # Small logs are split again, so that no seed matters.
_LEAST_SHARE = 0.02

Design = Callable[[Array, Array], Array]


class _Fit(NamedTuple):
    """A regression on `design(states, actions)`, and the episodes that it has not seen."""

    design: Design
    regressor: Any
    held_out: Array


class OutcomeModel:
    """Non-negative least squares on held-out rewards weighs ridges and boosted trees."""

    def __init__(self, log: Log) -> None:
        self._log, self._mean = log, float(log.data.rewards.mean())
        self._fits: list[tuple[float, _Fit]] = []
        self.name, data = "a constant", log.data
        if len(data) < 2 * FOLDS:
            return
        families = self._families()
        first = {name: self._cross_fit(*family, 0) for name, family in families.items()}
        guesses = [
            self._predict([(1.0, fit) for fit in fits], data.actions[:, None])
            for fits in first.values()
        ]
        shares = nnls(np.hstack(guesses), data.rewards - self._mean)[0]
        shares *= (shares > _LEAST_SHARE) / max(shares.sum(), 1.0)
        repeats = int(np.clip(_REPEATED_ROWS // len(data), 1, _MOST_REPEATS))
        used = {name: share for name, share in zip(families, shares, strict=True) if share}
        for name, share in used.items():
            more = (fit for k in range(1, repeats) for fit in self._cross_fit(*families[name], k))
            self._fits += [(share / repeats, fit) for fit in (*first[name], *more)]
        self.name = " and ".join(used) or self.name

    def control(self, problem: Problem) -> Control:
        data = problem.data
        rng = problem.log.rng("outcomes")
        actions, chances = problem.target.support(rng, DRAWS)
        if chances.shape[1] > DRAWS:  # Systematic sampling: unbiased, and exact for a sure action.
            marks = np.floor(DRAWS * chances.cumsum(axis=1) + rng.random((len(data), 1)))
            chances = np.diff(marks, axis=1, prepend=0) / DRAWS
        q = self._predict(self._fits, data.actions[:, None])[:, 0]
        v = (chances * self._predict(self._fits, actions, chances > 0)).sum(axis=1)
        return Control(self._mean + q, self._mean + v, np.zeros(len(data)))

    def action_values(self, rows: Array, actions: Array) -> Array:
        everyone, wanted = self._log.data.actions.copy(), np.zeros((len(self._log.data), 1), bool)
        everyone[rows], wanted[rows] = actions, True
        return np.asarray(
            self._mean + self._predict(self._fits, everyone[:, None], wanted)[rows, 0]
        )

    def _families(self) -> dict[str, tuple[Design, Any]]:
        from sklearn.ensemble import HistGradientBoostingRegressor
        from sklearn.linear_model import RidgeCV

        log, count = self._log, len(self._log.data)
        basis = RadialBasis(log.encoder.sample, min(count // 20, 64), log.rng("outcomes"))
        ridge = RidgeCV(np.geomspace(1e-2, 1e5, 15))
        trees = HistGradientBoostingRegressor(
            max_iter=int(np.clip(count // 100, 40, 300)),
            max_leaf_nodes=int(np.clip(count // 200, 6, 31)),
            random_state=0,
        )

        def joined(states: Array, actions: Array) -> Array:
            return np.hstack([states, actions[:, 1:]])

        def crossed(states: Array, actions: Array) -> Array:
            products = (states[:, :, None] * actions[:, None]).reshape(len(states), -1)
            return np.hstack([products, actions[:, 1:]])

        if (own := log.knowledge.regressor) is not None:
            return {type(own).__name__: (joined, seeded_clone(own, log.seed))}
        families: dict[str, tuple[Design, Any]] = {
            "ridge": (joined, ridge),
            "ridge for each action": (crossed, ridge),
            "radial ridge": (lambda states, actions: joined(basis(states), actions), ridge),
            "boosted trees": (joined, trees),
        }
        if log.encoder.sample.shape[1] * log.action_basis.width > _MOST_FEATURES:
            del families["ridge for each action"]
        return families

    def _cross_fit(self, design: Design, regressor: Any, repeat: int) -> list[_Fit]:
        from sklearn.base import clone

        log, data, fits = self._log, self._log.data, []
        for training in log.folds(FOLDS, repeat).training.T:
            known = log.given.rewards_known
            rows = np.flatnonzero(training if known is None else training & known)
            rows = rows if len(rows) > 1 else np.flatnonzero(training)
            rows = rows[some_rows(len(rows), _MOST_ROWS, log.rng("outcomes"))]
            inputs = design(
                log.encoder.encode(take(data.observations, rows)),
                log.action_basis(data.actions[rows]),
            )
            fitted = clone(regressor).fit(inputs, data.rewards[rows] - self._mean)
            fits.append(_Fit(design, fitted, np.flatnonzero(~training)))
        return fits

    def _predict(
        self, fits: list[tuple[float, _Fit]], actions: Array, wanted: Array | None = None
    ) -> Array:
        """(N, K) rewards less their mean, for K actions a row."""
        log, values = self._log, np.zeros(actions.shape[:2])
        wanted = np.ones(values.shape, bool) if wanted is None else wanted
        for share, (design, regressor, held_out) in fits:
            for part in chunks(len(held_out), actions.shape[1] * regressor.n_features_in_):
                rows = held_out[part]
                places, columns = np.nonzero(wanted[rows])
                if not len(places):
                    continue
                states = log.encoder.encode(take(log.data.observations, rows))[places]
                inputs = design(states, log.action_basis(actions[rows[places], columns]))
                values[rows[places], columns] += share * regressor.predict(inputs)
        return values
