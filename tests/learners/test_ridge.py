import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_ope.learners.ridge import GCVRidge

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
