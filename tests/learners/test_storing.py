"""Fitted predictors are plain data, from which they can be rebuilt."""

from functools import partial

import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

from gym_ope.learners import bases
from gym_ope.learners.cross_fitting import FOLDS, Examples, Inputs, held_out
from gym_ope.learners.designs import Design
from gym_ope.learners.likelihood import Columns
from gym_ope.learners.ridge import GCVRidge, ridge
from gym_ope.learners.scikit import constant, logistic
from gym_ope.learners.selection import Candidate, best
from gym_ope.learners.trees import Tree, grow_tree

ROWS = 701
BASES = [
    bases.linear,
    bases.additive,
    partial(bases.polynomial, degree=3),
    partial(bases.radial, width=0.5),
    partial(bases.exponential, scales=np.ones(2)),
    partial(bases.potential_change, make_basis=bases.additive),
    partial(bases.with_moves, make_basis=bases.linear),
]
LEARNERS = [
    constant,
    partial(Tree, max_leaf_nodes=8),
    lambda examples: logistic(examples, bases.polynomial(examples, 2), 1.0),
    *(partial(ridge, make_basis=basis) for basis in BASES),
]


def rebuilt(value):
    """A copy made from plain data alone, none of which has a row for each example."""
    if isinstance(value, np.ndarray):
        assert value.dtype != object
        assert ROWS not in value.shape
        return value.copy()
    if value is None or isinstance(value, str | int | float | np.generic):
        return value
    kind = type(value)
    if kind is dict:
        return {key: rebuilt(part) for key, part in value.items()}
    if kind in (list, tuple):
        return kind(map(rebuilt, value))
    assert kind.__module__.startswith("gym_ope.learners"), kind
    if isinstance(value, tuple):
        return kind(*map(rebuilt, value))
    copy = kind.__new__(kind)
    getattr(copy, "__setstate__", vars(copy).update)(rebuilt(value.__getstate__()))
    return copy


@pytest.fixture
def examples():
    rng = np.random.default_rng(0)
    states, actions = rng.normal(size=(ROWS, 5)), rng.integers(2, size=ROWS)
    flags = 1.0 * (states[:, :1] + actions[:, None] > rng.normal(size=(ROWS, 1)))
    training = np.vstack([np.ones(FOLDS, bool), ~np.eye(FOLDS, dtype=bool)])
    inputs = Inputs(states, np.eye(2)[actions], actions)
    return Examples(inputs, flags, np.arange(ROWS) % FOLDS, training, 2, np.ones(ROWS))


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_rebuilt_regression_predicts_the_same(learner, examples):
    (fit,) = best(examples, [Candidate("only", np.arange(5), learner)], 0.0)
    query = examples.inputs, np.arange(ROWS) % (1 + FOLDS)
    np.testing.assert_array_equal(rebuilt(fit)(*query), fit(*query))
    residuals = examples.targets - held_out(learner(examples), examples)
    np.testing.assert_allclose(fit.residuals(examples), residuals, atol=1e-9)


def test_a_rebuilt_gcv_ridge_predicts_the_same(examples):
    x = examples.inputs.states
    fit = GCVRidge(np.ones(1)).fit(x, examples.targets)
    np.testing.assert_array_equal(rebuilt(fit).predict(x), fit.predict(x))


@pytest.mark.parametrize(("width", "lasso", "n_items"), [(16, 1e-3, 2), (80, 0.0, 0)])
def test_rebuilt_networks_predict_the_same(width, lasso, n_items, examples):
    x = np.column_stack([examples.inputs.states, examples.inputs.action_index])
    design, rows = (
        Design("few", width, 2, 32, 10, 1e-2, 0.1, lasso),
        examples.split.training_rows()[1:],
    )
    fit = Columns(x, x[:, :2], examples.targets, np.zeros(1), rows, design, "cpu", 0, n_items)
    query = x, np.arange(ROWS) % (1 + FOLDS)
    np.testing.assert_equal(rebuilt(fit)(*query), fit(*query))


def test_a_tree_finds_the_leaves_of_scikit_learn(examples):
    x, y = examples.inputs.states, examples.targets
    limits = {"min_samples_leaf": 5, "ccp_alpha": 1e-3}
    theirs = DecisionTreeRegressor(random_state=0, **limits).fit(x, y)
    queries = np.vstack([x, theirs.tree_.threshold[:, None].repeat(5, axis=1)])
    ours = rebuilt(grow_tree(x, y, None, **limits))
    np.testing.assert_array_equal(ours.apply(queries), theirs.apply(queries))
