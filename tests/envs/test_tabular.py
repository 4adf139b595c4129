import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv, TaxiEnv
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.monitor import Monitor

from gym_ope.envs.tabular import FiniteSimulator, Tables, tables_of


@pytest.mark.parametrize(
    "env", [FrozenLakeEnv(), TaxiEnv(is_rainy=True), gym.make("CliffWalking-v1").unwrapped]
)
def test_toy_text_tables_back_up_values_as_a_loop_over_p_does(env):
    tables = tables_of(env)
    values = np.random.default_rng(0).random(env.observation_space.n)
    expected = [
        [sum(p * (r + values[s] * (not end)) for p, s, r, end in row[a]) for a in sorted(row)]
        for _, row in sorted(env.P.items())
    ]
    np.testing.assert_allclose(tables.action_values(values), expected)
    np.testing.assert_array_equal(tables.start, env.initial_state_distrib)
    assert env.initial_state_distrib.flags.writeable


def test_tables_are_found_under_transparent_wrappers_and_cannot_be_edited():
    env = gym.make("SparseGrid-v0", render_mode="rgb_array_list")
    tables = tables_of(Monitor(wrappers.RecordEpisodeStatistics(env)))
    assert tables is env.unwrapped.tables
    np.testing.assert_array_equal(tables_of(gym.make_vec("SparseGrid-v0")).rewards, tables.rewards)
    with pytest.raises(ValueError, match="read-only"):
        tables.rewards[0] = 1


class TimeLimit(gym.Wrapper):
    """Someone else's wrapper with a familiar name."""


@pytest.mark.parametrize("env_id", ["SparseGrid-v0", "FrozenLake-v1"])
@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.FlattenObservation,
        lambda env: wrappers.TransformReward(env, lambda reward: 2 * reward),
        lambda env: wrappers.TransformAction(env, lambda action: 3 - action, None),
        lambda env: Monitor(wrappers.StickyAction(env, 0.5)),
        TimeLimit,
    ],
)
def test_no_tables_under_a_wrapper_that_may_change_the_dynamics(env_id, wrap):
    assert tables_of(wrap(gym.make(env_id))) is None


class StartsElsewhere(FrozenLakeEnv):
    def reset(self, **arguments):
        super().reset(**arguments)
        self.s = 14
        return self.s, {}


def test_no_tables_where_the_env_has_none_or_departs_from_them():
    assert tables_of(gym.make("Blackjack-v1")) is None
    assert tables_of(gym.make("Cancer-v0")) is None
    assert tables_of(TaxiEnv(fickle_passenger=True)) is None
    assert tables_of(StartsElsewhere()) is None


class EvenDraws:
    def random(self, shape):
        return np.arange(shape[0]) / shape[0]


class OneDraw(FiniteSimulator):
    describe = draw = reference_policies = None


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12).filter(any))
def test_evenly_spaced_draws_give_each_outcome_its_probability(weights):
    chances, n_draws = np.divide(weights, sum(weights)), 100_000
    outcomes, zero = np.arange(len(weights)).reshape(1, 1, -1), np.zeros(n_draws, int)
    tables = Tables(chances[None, None], 0 * outcomes, outcomes, outcomes < 0, np.ones(1), zero[:1])
    drawn = OneDraw(tables).advance(zero, zero, EvenDraws())[1]
    shares = np.bincount(drawn, minlength=len(weights)) / n_draws
    np.testing.assert_allclose(shares, chances, atol=2 * len(weights) / n_draws)
    assert not shares[chances == 0].any()
