import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge, RidgeCV

from gym_ope.learners.ridge import Balance, GCVRidge, Gram, cross_validated

PENALTIES = np.geomspace(1e-2, 1e4, 7)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(20, 80), st.integers(1, 8), st.integers(0, 99))
def test_it_is_the_ridge_whose_hat_matrix_scores_best(count, width, seed):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(3, 1, (count, width))
    inputs = np.column_stack([inputs, inputs[:, 0], np.ones(count)])
    targets = inputs[:, 0] * rng.normal() + rng.normal(size=count)
    centred, errors, fits = inputs - inputs.mean(axis=0), targets - targets.mean(), []
    for penalty in PENALTIES:
        hat = centred @ np.linalg.solve(
            centred.T @ centred + penalty * np.eye(width + 2), centred.T
        )
        score = np.sum((errors - hat @ errors) ** 2) / (count - 1 - 1.4 * np.trace(hat)) ** 2
        fits.append((score, targets.mean() + hat @ errors))
    best = min(fits, key=lambda fit: fit[0])[1]
    assert GCVRidge(PENALTIES).fit(inputs, targets).predict(inputs) == pytest.approx(best)


@pytest.fixture
def regression():
    """Centred inputs, and two targets of which the second is mostly noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 9))
    y = x @ rng.normal(size=(9, 2)) * [1, 0.1] + rng.normal(size=(60, 2))
    return x - x.mean(axis=0), y - y.mean(axis=0)


def test_both_factorisations_give_the_ridge_of_scikit_learn(regression):
    x, y = regression
    grams, moments = np.array([x.T @ x, 2 * x.T @ x]), np.array([x.T @ y, 2 * x.T @ y])
    expected = [Ridge(penalty).fit(x, y).coef_.T for penalty in (3.0, 1.5)]
    np.testing.assert_allclose(Gram(grams).solve(moments, 3.0), expected)
    np.testing.assert_allclose(Gram(grams).solve_evenly(moments, 3.0), expected)


def test_leave_one_out_errors_are_those_of_scikit_learn(regression):
    x, y = regression
    found = np.concatenate(list(Gram(x.T @ x).leave_one_out(x, y, PENALTIES)))
    for place, target in enumerate(y.T):
        expected = RidgeCV(PENALTIES, store_cv_results=True).fit(x, target).cv_results_
        np.testing.assert_allclose(found[:, :, place], expected)


def test_each_target_takes_the_penalty_that_is_best_on_held_out_rows(regression):
    x, y = regression
    grams, moments = (np.array([x.T @ z, x[:30].T @ z[:30]]) for z in (x, y))
    found = cross_validated(grams, moments, np.outer(PENALTIES, np.ones(9)), patience=7)[0]
    for slopes, target in zip(found.T, y.T, strict=True):
        models = [Ridge(penalty, fit_intercept=False) for penalty in PENALTIES]
        best = max(models, key=lambda m: m.fit(x[:30], target[:30]).score(x[30:], target[30:]))
        np.testing.assert_allclose(slopes, best.fit(x, target).coef_)


def test_ratios_are_the_adjoint_of_the_fit_and_leverage_is_its_diagonal(regression):
    x, y = regression
    features, weights = np.column_stack([np.ones(60), x]), np.linspace(0.5, 2, 60)
    balance = Balance(features, weights)
    hat = balance.fitted(np.eye(60))
    np.testing.assert_allclose(hat @ y, Ridge(1.0).fit(x, y, weights).predict(x), atol=1e-9)
    np.testing.assert_allclose(balance.ratios(features.T), hat.T, atol=1e-12)
    np.testing.assert_allclose(balance.leverage(), hat.diagonal())
