from dataclasses import replace
from math import inf

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import gym_ope
from gym_ope import return_distribution
from gym_ope.evaluators import IS
from tests.decisions.support import (
    COIN,
    GAMMA,
    GRID,
    bandit_log,
    grid_log,
    noisy_bandit,
    picking_one,
    safe,
)


def exact_grid_returns(epsilon):
    """Each return and its chance, from the lowest up. Only reaching the goal pays."""
    env = gym.make(GRID).unwrapped
    tables, policy = env.tables, (1 - epsilon) * env.reference_policies()["safe"] + epsilon / 4
    occupancy, chances = tables.start, []
    for _ in range(100):
        flow = occupancy[:, None, None] * policy[..., None] * tables.probabilities
        chances.append(flow[tables.terminated].sum())
        going_on = ~tables.terminated
        occupancy = np.bincount(tables.next_states[going_on], flow[going_on], len(occupancy))
    return np.r_[0, 50 * GAMMA ** np.arange(100)[::-1]], np.r_[occupancy.sum(), chances[::-1]]


def test_the_grid_matches_its_exact_distribution():
    returns, chances = exact_grid_returns(0.2)
    cdf = chances.cumsum()
    cvar = returns @ np.diff(np.minimum(cdf, 0.25), prepend=0) / 0.25
    result = return_distribution(grid_log(0.4, 5000), safe(0.2), gamma=GAMMA)
    assert result.cdf(returns + 1e-9) == pytest.approx(cdf, abs=0.04)
    low, high = result.cdf_interval(returns + 1e-9, level=0.99)
    assert ((low <= cdf + 1e-9) & (cdf <= high + 1e-9)).all()
    assert (high - low).max() < 0.15
    assert result.cvar(0.25) == pytest.approx(cvar, abs=0.3)
    low, high = result.cvar_interval(0.25, level=0.99)
    assert cvar - 5 < low < cvar < high < cvar + 1
    low, high = result.quantile_interval(0.1, level=0.99)
    assert low - 1e-9 <= returns[np.searchsorted(cdf, 0.1)] <= high + 1e-9
    assert "mean of worst 10%" in str(result)


@pytest.mark.parametrize("chance", [0.5, 0.95])
def test_the_band_holds_the_whole_curve(chance):
    covered = []
    for seed in range(200):
        data = noisy_bandit(seed, gap=2.0)
        points = np.r_[data.rewards, data.rewards - 1e-9]
        truth = chance * stats.norm.cdf(points, 2) + (1 - chance) * stats.norm.cdf(points)
        low, high = return_distribution(data, picking_one(chance)).cdf_interval(points)
        covered.append(((low <= truth) & (truth <= high)).all())
    assert np.mean(covered) >= 0.92
    assert (high - low).max() < 0.3


@given(st.lists(st.integers(-5, 5), min_size=2, max_size=30), st.floats(0.01, 1))
def test_on_policy_results_are_the_samples_own(rewards, share):
    result = return_distribution(bandit_log(np.arange(len(rewards)) % 2, rewards), COIN)
    assert result.cdf(0) == pytest.approx(np.mean(np.array(rewards) <= 0))
    assert result.quantile(0.5) == np.quantile(rewards, 0.5, method="inverted_cdf")
    assert result.cvar(1) == pytest.approx(np.mean(rewards))
    assert result.cvar(1 / len(rewards)) == pytest.approx(min(rewards))
    low, high = result.cvar_interval(share)
    assert low - 1e-9 <= result.cvar(share) <= high + 1e-9
    low, high = result.quantile_interval(share)
    assert low <= result.quantile(share) <= high


def test_many_distinct_returns_keep_a_narrow_band():
    result = return_distribution(noisy_bandit(0, 50_000, gap=0.0), picking_one(0.7))
    points = np.linspace(-4, 4, 1001)
    low, high = result.cdf_interval(points, level=0.999)
    assert ((low <= stats.norm.cdf(points)) & (stats.norm.cdf(points) <= high)).all()
    assert (high - low).max() < 0.025


def test_equal_weights_give_clopper_and_pearsons_interval():
    data = bandit_log(np.arange(100) % 2, np.arange(100) >= 30)
    exact = stats.binomtest(30, 100).proportion_ci(0.95 ** (1 / 3))
    assert return_distribution(data, COIN).cdf_interval(0) == pytest.approx(exact)


@pytest.mark.parametrize(
    "changes", [{}, {"log_propensities": None, "behaviour_probabilities": None}]
)
def test_the_mean_is_weighted_importance_sampling(changes):
    data = replace(grid_log(), **changes)
    result = return_distribution(data, safe(0.3), gamma=GAMMA)
    mean = IS(weighted=True).evaluate(data, safe(0.3), gamma=GAMMA)
    assert result.cvar(1) == pytest.approx(mean.value)
    assert result.verdict == mean.verdict


def test_an_untried_action_may_have_any_return():
    data = bandit_log(np.arange(400) % 2, np.ones(400), action_space=Discrete(3))
    result = return_distribution(data, [[0.3, 0.3, 0.4]])
    assert result.verdict == "unsupported"
    assert result.cdf_interval(-100)[1] >= 0.4
    assert result.cvar_interval(0.7) == (-inf, inf)


def test_a_policy_that_the_log_never_follows_gets_the_whole_range():
    data = bandit_log(np.zeros(50, int), np.ones(50), reward_range=(0, 2))
    result = return_distribution(data, picking_one(1))
    assert result.verdict == "unsupported"
    assert result.quantile_interval(0.5) == result.cvar_interval(0.5) == (0, 2)


def test_a_log_of_unfinished_episodes_shows_no_return():
    data = gym_ope.collect("CartPole-v1", lambda state: COIN[0], 20, seed=0, horizon=3)
    result = return_distribution(replace(data, horizon=10), lambda state: COIN[0])
    assert result.verdict == "unsupported"
    assert result.cdf_interval(3.5) == (0, 1)


@pytest.mark.parametrize("share", [0, 10, -0.1, np.nan])
def test_a_share_lies_between_0_and_1(share):
    with pytest.raises(ValueError, match="worst tenth"):
        return_distribution(noisy_bandit(0), COIN).cvar(share)
