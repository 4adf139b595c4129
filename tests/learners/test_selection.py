"""The cross-fitter and the selector."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from gym_ope.learners.cross_fitting import random_folds
from gym_ope.learners.selection import rank


@pytest.mark.parametrize("width", [1, 10**9])
def test_held_out_predictions_are_those_of_scikit_learn(width):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 60, 2))
    split = random_folds(np.arange(20), 3, rng).take(rng.integers(20, size=60))
    models = split.fit(lambda pair: LinearRegression().fit(*pair), lambda rows: (x[rows], y[rows]))
    expected = cross_val_predict(LinearRegression(), x, y, cv=PredefinedSplit(split.scorer))
    found = split.held_out(lambda fold, rows: models[fold].predict(x[rows]), width)
    np.testing.assert_allclose(found, expected)
    by_model = np.column_stack([model.predict(x)[:, 0] for model in models])
    np.testing.assert_allclose(split.own(by_model, np.arange(60)), expected[:, 0])


def test_a_model_with_no_rows_of_its_own_learns_from_all():
    split = random_folds(np.zeros(4, int), 3, np.random.default_rng(0))
    assert split.fit(len, lambda rows: rows) == [4]


def test_a_later_candidate_must_win_by_the_margin():
    losses = [1.0, 0.95, np.inf, 0.5, 0.5]
    assert rank(losses) == [3, 4, 1, 0, 2]
    assert rank(losses, margin=0.1) == rank(losses, tolerance=0.1) == [3, 4, 0, 1, 2]


def test_a_gain_counts_only_beyond_the_noise_of_the_paired_difference():
    shared, noise = np.random.default_rng(0).normal(size=(2, 100))
    losses = np.array([shared, shared - 0.1 + noise - noise.mean(), shared - 0.01])
    assert rank(losses)[0] == 1
    assert rank(losses, standard_errors=2)[0] == 2
