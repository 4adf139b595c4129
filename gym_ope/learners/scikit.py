"""Scikit-learn's models, fitted once for each member."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from gym_ope.batches import Array, by_value
from gym_ope.learners.bases import Basis
from gym_ope.learners.cross_fitting import Examples, Inputs, Predictor


def is_regressor(model: Any) -> bool:
    return all(hasattr(model, method) for method in ("fit", "predict", "get_params"))


def seeded_clone(regressor: Any, seed: int) -> Any:
    """An unfitted copy, with every `random_state` that the user left unset given `seed`."""
    from sklearn.base import clone

    settings = regressor.get_params()
    unseeded = [key for key in settings if key.endswith("random_state") and settings[key] is None]
    return clone(regressor).set_params(**dict.fromkeys(unseeded, seed))


def scikit(examples: Examples, regressor: Any, seed: int) -> Predictor:
    """Clones of a scikit-learn regressor: one for each listed action and, if need be, target."""
    from sklearn.base import clone
    from sklearn.multioutput import MultiOutputRegressor
    from sklearn.utils import get_tags

    model = seeded_clone(regressor, seed)
    targets = examples.targets
    if targets.shape[1] == 1:
        targets = targets[:, 0]
    elif not get_tags(model).target_tags.multi_output:
        model = MultiOutputRegressor(model)
    joined = examples.inputs.joined()

    def fit(rows: Array) -> Any:
        return clone(model).fit(joined[rows], targets[rows])

    def by_action(rows: Array) -> list[Any]:
        """Actions with few rows share a fit to all the rows."""
        parts = [rows[examples.inputs.action_index[rows] == a] for a in range(examples.n_listed)]
        fewest = max(3 * joined.shape[1], 30)
        shared = fit(rows) if min(map(len, parts)) < fewest else None
        return [fit(own) if len(own) >= fewest else shared for own in parts]

    models = list(map(by_action, examples.split.training_rows()))
    return _Regressors(models, examples.targets.shape[1])


@dataclass(eq=False)
class _Regressors:
    """`models[member][listed action]`"""

    models: list[list[Any]]
    n_targets: int

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        queries, results = inputs.joined(), np.empty((len(members), self.n_targets))
        n_listed = len(self.models[0])
        for key, rows in by_value(members * n_listed + inputs.action_index):
            model = self.models[key // n_listed][key % n_listed]
            results[rows] = model.predict(queries[rows]).reshape(len(rows), -1)
        return results


def constant(examples: Examples) -> Predictor:
    weights = np.ones(len(examples.groups)) if examples.weights is None else examples.weights
    members = examples.split.training_rows()
    return _Constant(np.array([np.average(examples.targets[x], 0, weights[x]) for x in members]))


@dataclass(eq=False)
class _Constant:
    """`means` is (members, targets)."""

    means: Array

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        return np.asarray(self.means[members])


def logistic(examples: Examples, features: Basis, penalty: float) -> Predictor:
    """The chance of a flag, by logistic regression on these features."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    design, flags = features.features(examples.inputs), examples.targets[:, 0]
    weights = np.ones(len(flags)) if examples.weights is None else examples.weights

    def fit(rows: Array) -> Array:
        if np.ptp(flags[rows]) == 0:
            return np.pad(60 * (flags[rows[:1]] - 0.5), (0, design.shape[1] - 1))
        model = LogisticRegression(solver="newton-cholesky", tol=1e-6, max_iter=200)
        # Held-out error judges the fit, however far the solver got.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(design[rows, 1:], flags[rows], sample_weight=weights[rows] / penalty)
        return np.concatenate([model.intercept_, model.coef_[0]])

    return _Logistic(features, list(map(fit, examples.split.training_rows())))


@dataclass(eq=False)
class _Logistic:
    """Each member has (P,) `coefficients`."""

    basis: Basis
    coefficients: list[Array]

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        features, logits = self.basis.features(inputs), np.empty((len(members), 1))
        for member, rows in by_value(members):
            logits[rows, 0] = features[rows] @ self.coefficients[member]
        return np.asarray(expit(logits))
