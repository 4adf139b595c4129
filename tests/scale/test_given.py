import itertools
from dataclasses import replace

import numpy as np
import pytest

import gym_ope
from gym_ope.evaluators import dr_value
from tests.evaluators.logs import log_of, plain_estimate, random_episodes


@pytest.mark.parametrize("n_actions", [2, 20])
def test_the_value_is_the_plain_recursion(n_actions, monkeypatch):
    monkeypatch.setattr("gym_ope.evaluators.given._BLOCK_ROWS", 4 * n_actions)
    rng = np.random.default_rng(0)
    behaviour, target = rng.dirichlet(np.full(n_actions, 5), (2, 3))
    q, episodes = rng.normal(size=target.shape), random_episodes(rng, behaviour, 30, 6)
    data, scores = log_of(episodes, 3, n_actions), []
    for episode in episodes:
        score = 0.0
        for s, a, reward, chance in reversed(episode):
            score = target[s] @ q[s] + target[s, a] / chance * (reward + 0.9 * score - q[s, a])
        scores.append(score)
    given = target[data.observations]
    assert dr_value(data, given, q[data.observations], gamma=0.9) == pytest.approx(np.mean(scores))
    level = np.repeat(q[data.observations, :1], n_actions, axis=1)
    expected = plain_estimate(episodes, target, 0.9, weighted=True, potential=q[:, 0])
    assert dr_value(data, given, level, gamma=0.9, weighted=True) == pytest.approx(expected)


def test_episodes_that_were_cut_off_bias_nothing():
    every = [[(0, a, a, 0.5), (1, b, 2 * b, 0.5)] for a, b in itertools.product([0, 1], repeat=2)]
    data = log_of([*every, *(episode[:1] for episode in every)], cut=[4, 5, 6, 7])
    target, q = np.array([[0.2, 0.8], [0.7, 0.3]]), np.array([[5.0, -1], [3, 9]])
    value = dr_value(data, target[data.observations], q[data.observations])
    assert value == pytest.approx(0.8 + 2 * 0.3)


@pytest.mark.parametrize(
    ("chances", "values"),
    [([0.5, 0.6], [0, 0]), ([1.5, -0.5], [0, 0]), ([np.nan, 1], [0, 0]), ([1, 0], [0, np.inf])],
)
def test_a_bad_row_is_named(chances, values):
    data = log_of([[(0, 0, 1.0, 0.5)], [(0, 1, 1.0, 0.5), (0, 0, 1.0, 0.5)]])
    with pytest.raises(gym_ope.PolicyError, match="Episode 1, step 1"):
        dr_value(data, [[1, 0], [1, 0], chances], [[0, 0], [0, 0], values])


def test_wrong_shapes_and_unknown_propensities_are_refused():
    data = log_of([[(0, 0, 1.0, 0.5)]])
    with pytest.raises(gym_ope.PolicyError, match=r"`q_values` has shape \(2,\)"):
        dr_value(data, [[1, 0]], [0, 0])
    with pytest.raises(gym_ope.LogError, match="propensity"):
        dr_value(replace(data, log_propensities=None), [[1, 0]], [[0, 0]])
    unknown = replace(data, log_propensities=np.array([np.nan]))
    for weighted in (False, True):
        with pytest.raises(gym_ope.LogError, match="propensity"):
            dr_value(unknown, [[1, 0]], [[0, 0]], weighted=weighted)


def test_weights_that_overflow_and_then_vanish_leave_a_finite_value():
    data = log_of([[(0, 0, 0, 1e-3)] * 200 + [(0, 1, 5, 0.5)]])
    assert dr_value(data, np.tile([1, 0], (201, 1)), np.zeros((201, 2))) == 0
