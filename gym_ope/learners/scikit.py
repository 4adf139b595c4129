"""Models from scikit-learn, each fitted for a member when that member is first asked."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gym_ope.batches import Array, by_value
from gym_ope.learners.cross_fitting import Examples, Inputs, Predictor
from gym_ope.parallel import Cache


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

    @Cache
    def fitted(member: int, action: int) -> Any:
        rows = examples.rows_of(member)
        own = rows[examples.inputs.action_index[rows] == action]
        rows = own if len(own) >= max(3 * joined.shape[1], 30) else rows
        return clone(model).fit(joined[rows], targets[rows])

    def predict(inputs: Inputs, members: Array) -> Array:
        queries, results = inputs.joined(), np.empty((len(members), examples.targets.shape[1]))
        for key, rows in by_value(members * examples.n_listed + inputs.action_index):
            own = fitted(*divmod(key, examples.n_listed))
            results[rows] = own.predict(queries[rows]).reshape(len(rows), -1)
        return results

    return predict


def constant(examples: Examples) -> Predictor:
    members = map(examples.rows_of, range(len(examples.training)))
    weights = np.ones(len(examples.groups)) if examples.weights is None else examples.weights
    means = np.array([np.average(examples.targets[rows], 0, weights[rows]) for rows in members])
    return lambda inputs, members: np.asarray(means[members])


def logistic(examples: Examples, features: Callable[[Inputs], Array], penalty: float) -> Predictor:
    """The chance of a flag, by logistic regression on these features."""
    from scipy.special import expit
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    design, flags = features(examples.inputs), examples.targets[:, 0]
    weights = np.ones(len(flags)) if examples.weights is None else examples.weights

    @Cache
    def coefficients(member: int) -> Array:
        rows = examples.rows_of(member)
        if np.ptp(flags[rows]) == 0:
            return np.pad(60 * (flags[rows[:1]] - 0.5), (0, design.shape[1] - 1))
        model = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-6, max_iter=200)
        # Held-out error judges the fit, however far the solver got.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(design[rows, 1:], flags[rows], sample_weight=weights[rows])
        return np.concatenate([model.intercept_, model.coef_[0]])

    def predict(inputs: Inputs, members: Array) -> Array:
        queries, logits = features(inputs), np.empty((len(members), 1))
        for member, rows in by_value(members):
            logits[rows, 0] = queries[rows] @ coefficients(member)
        return np.asarray(expit(logits))

    return predict
