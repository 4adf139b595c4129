import pickle

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_ope import PolicyError, as_policy, reference_policy, true_value
from gym_ope.envs.grid import GridEnv
from tests.recording.support import SLANTED, UNIFORM, limited


def by_plain_loop(env, tables, gamma):
    """Backward induction on a toy-text env's `P`, with one policy table a step."""
    values = np.zeros(env.observation_space.n)
    for table in tables[::-1]:
        values = [
            sum(
                table[state, action] * chance * (reward + gamma * values[following] * (not ended))
                for action, outcomes in choices.items()
                for chance, following, reward, ended in outcomes
            )
            for state, choices in env.unwrapped.P.items()
        ]
    return env.unwrapped.initial_state_distrib @ values


@given(st.integers(0, 1000), st.floats(0, 1), st.integers(1, 15), st.booleans())
def test_exact_values_match_a_plain_loop(seed, gamma, horizon, uses_step):
    env = gym.make("FrozenLake-v1", max_episode_steps=horizon, reward_schedule=(5, -1, 0.1))
    tables = np.random.default_rng(seed).dirichlet(np.ones(4), (horizon, 16))
    tables = tables if uses_step else np.repeat(tables[:1], horizon, axis=0)
    value = true_value(env, tables if uses_step else tables[0], gamma=gamma)
    assert value == pytest.approx(by_plain_loop(env, tables, gamma))
    assert (value.exact, value.standard_error) == (True, 0)


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_without_a_time_limit_the_value_is_the_limit_of_long_horizons(gamma):
    env = gym.make("FrozenLake-v1", max_episode_steps=-1)
    long_run = true_value(env, SLANTED, gamma=gamma, horizon=500)
    assert true_value(env, SLANTED, gamma=gamma) == pytest.approx(long_run)


def test_endless_episodes_have_a_value_only_if_it_is_finite():
    upwards = np.eye(4)[np.zeros(48, int)]
    assert true_value("CliffWalking-v1", upwards, gamma=0.9) == pytest.approx(-10)
    assert true_value(gym.make("FrozenLake-v1", max_episode_steps=-1), lambda _: 3) == 0
    with pytest.raises(ValueError, match="Pass horizon"):
        true_value("CliffWalking-v1", upwards)


def test_a_function_is_asked_only_about_the_states_it_reaches():
    route = {36: 0, 35: 2} | dict.fromkeys(range(24, 35), 1)
    value = true_value("CliffWalking-v1", lambda state: route[state])
    assert (value, value.exact) == (-13, True)


@pytest.mark.parametrize("obstacle", ["history", "sampling", "wrapper"])
def test_monte_carlo_takes_over_and_agrees(obstacle):
    env, rng = gym.make("FrozenLake-v1", reward_schedule=(5, -1, 0.1)), np.random.default_rng(0)
    exact = true_value(env, UNIFORM, gamma=0.9)
    policy = {
        "history": lambda state, history: [0.25] * 4,
        "sampling": lambda state: rng.integers(4),
        "wrapper": UNIFORM,
    }[obstacle]
    shifted = gym.wrappers.TransformObservation(env, lambda state: 15 - state, None)
    value = true_value(shifted if obstacle == "wrapper" else env, policy, gamma=0.9, n_episodes=500)
    assert not value.exact
    assert 0 < value.standard_error < 0.05
    assert value == pytest.approx(exact, abs=4 * value.standard_error)


def test_the_standard_error_is_that_of_the_mean_return():
    value = true_value(limited(lengths=[1, 5]), lambda _: [1, 0, 0], n_episodes=400)
    assert value.standard_error == pytest.approx(
        1 / 20, rel=0.02
    )  # returns are 1.5 plus or minus 1
    assert value == pytest.approx(1.5, abs=0.2)


def test_hidden_states_share_the_policy_of_their_observation():
    env = gym.make("Sepsis-v0", hide_diabetes=True)
    table = np.random.default_rng(0).dirichlet(np.full(8, 0.2), env.observation_space.n)
    exact = true_value(env, table)
    sampled = true_value(gym.Wrapper(env), table, n_episodes=1000)
    assert (exact.exact, sampled.exact) == (True, False)
    assert sampled == pytest.approx(exact, abs=4 * sampled.standard_error)


def test_the_result_is_a_float_that_keeps_its_details():
    value = true_value(limited(), lambda _: 0, n_episodes=20)
    copy = pickle.loads(pickle.dumps(value))
    assert (copy, copy.standard_error, copy.exact) == (value.value, value.standard_error, False)
    assert f"{value}" == str(float(value))
    assert "standard error" in repr(value)


@pytest.mark.parametrize("gamma", [-0.1, 1.1, np.nan])
def test_gamma_is_checked(gamma):
    with pytest.raises(ValueError, match="gamma"):
        true_value("FrozenLake-v1", UNIFORM, gamma=gamma)


def test_reference_policies_take_the_options_of_as_policy():
    env = gym.make("SparseGrid-v0", slip=0.0)
    table = env.unwrapped.reference_policies()["safe"]
    assert true_value(env, reference_policy(env, "safe"), gamma=0.9) == pytest.approx(50 * 0.9**4)
    explored = reference_policy("SparseGrid-v0", "safe", epsilon=0.3)
    expected = true_value(env, as_policy(0.7 * table + 0.3 / 4), gamma=0.9)
    assert true_value(env, explored, gamma=0.9) == pytest.approx(expected)


def test_a_batched_reference_policy_predicts_single_observations():
    observation, _ = gym.make("Cancer-v0").reset(seed=0)
    assert reference_policy("Cancer-v0", "always").predict(observation)[0] == 1


def test_an_unknown_reference_policy_lists_the_choices():
    with pytest.raises(PolicyError, match="safe, uniform"):
        reference_policy("SparseGrid-v0", "best")
    with pytest.raises(PolicyError, match="as_policy"):
        reference_policy("CartPole-v1", "best")


class Paid(gym.Env):
    """Has tables in the toy-text format, which do not show that it stops after three steps."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self):
        self.P, self.initial_state_distrib = {0: {0: [(1.0, 0, 1.0, False)]}}, np.ones(1)

    def reset(self, **_):
        self.count = 0
        return 0, {}

    def step(self, action):
        self.count += 1
        return 0, 1.0, False, self.count == 3, {}


def test_tables_are_not_believed_of_an_env_that_may_depart_from_them():
    value = true_value(Paid(), [[1.0]], gamma=0.5, n_episodes=5)
    assert (value, value.exact) == (1.75, False)

    class Generous(GridEnv):
        def advance(self, states, actions, rng):
            return states, 7.0, True

    patched = gym.make("SparseGrid-v0")
    patched.step = lambda action: (0, 7.0, True, False, {})
    for env in (Generous(), patched):
        assert true_value(env, UNIFORM[:12], n_episodes=5, horizon=9) == 7
