import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.envs.rollouts import exact_value, first_returns

UP, RIGHT, DOWN, LEFT = range(4)


def walk(env, actions):
    env.reset(seed=0)
    return [env.step(action)[:3] for action in actions]


def test_sparse_pays_only_at_the_goal():
    steps = walk(gym.make("SparseGrid-v0", slip=0), [LEFT, RIGHT, UP, RIGHT, DOWN, RIGHT])
    assert steps == [(cell, 0, False) for cell in (8, 9, 5, 6, 10)] + [(11, 50, True)]


def test_dense_pits_cost_and_do_not_terminate():
    steps = walk(gym.make("DenseGrid-v0", slip=0, reward_density=1), [LEFT, RIGHT, RIGHT, RIGHT])
    assert steps == [(8, 1, False), (9, -5, False), (10, -5, False), (11, 50, True)]


def test_a_slip_is_a_uniform_action_and_nine_other_steps_in_ten_pay():
    tables = gym.make("DenseGrid-v0").unwrapped.tables
    arrivals = np.bincount(tables.next_states[5, RIGHT], tables.probabilities[5, RIGHT])
    np.testing.assert_allclose(arrivals[[6, 1, 4, 9]], [0.925, 0.025, 0.025, 0.025])
    assert tables.action_values(np.zeros(12))[5, RIGHT] == pytest.approx(0.975 * 0.9 - 0.025 * 5)


@given(rows=st.integers(2, 8), columns=st.integers(3, 8))
def test_the_safe_policy_skirts_the_pits_by_the_shortest_path(rows, columns):
    env = gym.make("DenseGrid-v0", size=(rows, columns), slip=0, reward_density=0).unwrapped
    value = exact_value(env.tables, env.reference_policies()["safe"], 100, gamma=0.9)
    assert value == pytest.approx(50 * 0.9**columns)


def test_the_safe_policy_crosses_a_wall_of_pits_where_it_is_thinnest():
    pits = [(0, 1), (1, 1), (1, 2), (2, 1), (2, 2)]
    assert first_returns("DenseGrid-v0", "safe", pits=pits, slip=0, reward_density=0) == 45


def test_without_pits_the_safe_policy_goes_straight():
    assert first_returns("DenseGrid-v0", "safe", pits=[], slip=0, reward_density=1) == 52


@pytest.mark.parametrize("name", ["safe", "uniform"])
def test_simulated_returns_match_the_tables(name):
    env, returns = gym.make("DenseGrid-v0").unwrapped, first_returns("DenseGrid-v0", name, 10_000)
    exact = exact_value(env.tables, env.reference_policies()[name], 100)
    assert returns.mean() == pytest.approx(exact, abs=4 * returns.std() / 100)
