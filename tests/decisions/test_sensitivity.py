from dataclasses import replace
from functools import cache
from itertools import pairwise, product
from math import inf

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

import gym_ope
from gym_ope import sensitivity
from gym_ope.evaluators import IS
from gym_ope.inference.confounding import favouring
from tests.decisions.support import COIN, GAMMA, bandit_log, grid_log, picking_one, safe

STRENGTH, LAPSE = 2.0, 0.05


@cache
def protocol():
    """One action for each state, chosen with no knowledge of diabetes."""
    hidden = gym.make("Sepsis-v0", hide_diabetes=True).unwrapped
    return hidden.reference_policies()["clinician"] > 0.5


def lapsing(odds):
    chance = odds / (1 + odds)
    return np.where(protocol(), 1 - chance, chance / 7)


@cache
def confounded_log():
    """Clinicians leave the protocol more often for diabetics, and the log omits diabetes."""
    odds = LAPSE / (1 - LAPSE)
    behaviour = np.r_[lapsing(odds / STRENGTH), lapsing(odds * STRENGTH)]
    data = gym_ope.collect("Sepsis-v0", behaviour, 10_000, seed=0)
    return replace(
        data,
        observations=data.observations % 720,
        next_observations=data.next_observations % 720,
        observation_space=Discrete(720),
        log_propensities=np.log(lapsing(odds)[data.observations % 720, data.actions]),
        behaviour_probabilities=None,
    )


@cache
def protocol_value():
    return gym_ope.true_value(gym.make("Sepsis-v0", hide_diabetes=True), protocol())


def test_the_bounds_hold_the_value_that_hidden_diabetes_conceals():
    result = sensitivity(confounded_log(), protocol(), STRENGTH)
    assert result.estimate.confidence_interval(0.999)[1] < protocol_value()
    assert result.interval[0] < result.bounds[0] < protocol_value() < result.bounds[1]
    assert result.interval[1] - result.interval[0] < 0.6
    assert result.verdict != "unsupported"
    assert "at most 2 times" in str(result)


def test_the_bounds_hold_around_estimated_propensities():
    data = replace(confounded_log(), log_propensities=None)
    result = sensitivity(data, protocol(), STRENGTH)
    assert 0.1 < result.bounds[0] < protocol_value() < result.bounds[1] < 0.8
    assert "lacks propensities" in result.reason


def test_a_strength_that_the_log_refutes_is_unsupported():
    result = sensitivity(confounded_log(), protocol(), 1.0)
    assert 1 < result.least_odds_ratio < STRENGTH
    assert (result.verdict, result.interval) == ("unsupported", (-1, 1))
    assert "greater odds_ratio" in result.reason


def test_the_bounds_start_at_the_estimate_and_widen():
    result = sensitivity(grid_log(), safe(0.3), 1, gamma=GAMMA)
    plain = IS(weighted=True).evaluate(grid_log(), safe(0.3), gamma=GAMMA)
    assert result.bounds == pytest.approx((plain.value, plain.value))
    assert result.interval == pytest.approx(plain.interval, abs=0.3)
    for inner, outer in pairwise(result.at(strength).bounds for strength in (1, 1.1, 1.5, 3)):
        assert outer[0] < inner[0] <= inner[1] < outer[1]


def test_the_tipping_point_is_where_the_interval_arrives():
    result = sensitivity(grid_log(), safe(0.3), gamma=GAMMA)
    logged = grid_log().returns(GAMMA).mean()
    strength = result.tipping_point(logged)
    assert result.at(strength).interval[0] <= logged < result.at(strength / 1.002).interval[0]
    assert result.tipping_point(result.estimate.value) == 1
    assert result.tipping_point(1000) == inf


def test_one_step_has_a_closed_form():
    # With p = 1/2 and odds off by 3, a weight is multiplied by 2/3 to 2.
    data = bandit_log([0, 0, 1, 1] * 50, [0, 0, 0, 1] * 50)
    assert sensitivity(data, picking_one(1), 3).bounds == pytest.approx((1 / 4, 3 / 4))


def test_a_density_may_be_off_by_the_whole_factor():
    space = Box(0, 1, (1,))
    data = bandit_log(np.linspace(0.1, 0.9, 100)[:, None], [0, 1] * 50, 1.0, action_space=space)
    uniform = gym_ope.as_policy(lambda state: [0.5], space, epsilon=1.0)
    assert sensitivity(data, uniform, 3).bounds == pytest.approx((1 / 10, 9 / 10))


def test_a_policy_that_the_log_never_follows_gets_the_whole_range():
    data = bandit_log(np.zeros(50, int), np.ones(50), reward_range=(0, 2))
    result = sensitivity(data, picking_one(1))
    assert result.bounds == result.interval == (0, 2)


@given(st.integers(0, 10_000), st.integers(1, 6), st.sampled_from([1, 500]))
def test_the_extreme_weights_beat_every_corner(seed, size, spread):
    rng = np.random.default_rng(seed)
    values, least = rng.integers(-3, 3, size) * 1.0, spread * rng.standard_normal(size)
    least[1:][rng.random(size - 1) < 0.2] = -inf
    most = least + spread * rng.random(size)
    corners = np.array(list(product(*zip(least, most, strict=True))))
    weights = np.exp(corners - corners.max(axis=1, keepdims=True))
    best = (weights @ values / weights.sum(axis=1)).max()
    assert favouring(values, least, most) @ values == pytest.approx(best, abs=1e-9)


@pytest.mark.parametrize("strength", [0.5, inf, np.nan, "2"])
def test_the_strength_is_at_least_1(strength):
    with pytest.raises(ValueError, match="Give 1 for no confounding"):
        sensitivity(bandit_log([0, 1], [0, 1]), COIN, strength)
