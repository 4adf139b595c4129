"""Faults of other tools, each tried on every evaluator that it could touch."""

import gymnasium as gym
import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor

import gym_ope
from gym_ope.evaluators import DR, FQE, IS, MAGIC, MRDR, PDIS, SCOPE, Auto, DoubleRL, DualDICE
from tests.coverage import admits, covers
from tests.evaluators.logs import log_of, one_step

NORMALISED = [kind(weighted=True) for kind in (IS, PDIS, DR, MRDR, SCOPE)]
WEIGHTED = [IS(), PDIS(), DR(), MRDR(), SCOPE(), *NORMALISED, MAGIC()]
DIRECT = [FQE(), DualDICE(), DualDICE(shaping=True), DoubleRL(), Auto()]
EVEN = np.full((3, 2), 0.5)


def each(evaluators):
    return pytest.mark.parametrize("evaluator", evaluators, ids=lambda evaluator: evaluator.name)


@each(WEIGHTED + DIRECT)
def test_the_terminating_reward_counts(evaluator):
    episodes = [[(0, i % 2, 0, 0.5), (1, i // 2 % 2, 1, 0.5)] for i in range(200)]
    estimate = evaluator.evaluate(log_of(episodes, 3), EVEN)
    assert estimate.value == pytest.approx(1, abs=0.02 if evaluator == DualDICE() else 1e-9)


@each([IS(), PDIS(), IS(weighted=True), PDIS(weighted=True), SCOPE(), SCOPE(weighted=True)])
def test_long_episodes_do_not_underflow(evaluator):
    rng = np.random.default_rng(0)
    episodes = [[(0, rng.integers(4), rng.random(), 0.25) for _ in range(600)] for _ in range(12)]
    data = log_of(episodes, 1, 4)
    estimate = evaluator.evaluate(data, np.full((1, 4), 0.25))
    assert estimate.value == pytest.approx(data.returns().mean())


@each(NORMALISED)
def test_tiny_weights_still_normalise(evaluator):
    episodes = [[(t, 0, 100.0 * (t == 399), 0.5 + 0.001 * i) for t in range(400)] for i in range(6)]
    target = np.tile([0.01, 0.99], (400, 1))
    assert evaluator.evaluate(log_of(episodes), target).value == pytest.approx(100)


@each(NORMALISED)
def test_equal_returns_have_no_spread_however_weights_vary(evaluator):
    actions = np.random.default_rng(0).integers(2, size=100)
    estimate = evaluator.evaluate(log_of([[(0, a, 10, 0.5)] for a in actions]), [[0.9, 0.1]])
    assert estimate.interval == pytest.approx((10, 10))


@each([*NORMALISED, SCOPE(weighted=True, potential=np.zeros(3))])
def test_finished_episodes_stay_in_the_normaliser(evaluator):
    episodes = [[(t, 0, 1, 1.0) for t in range(length)] for length in (1, 3) * 10]
    assert evaluator.evaluate(log_of(episodes, 3, 1), np.ones((3, 1))).value == pytest.approx(2)


@each([FQE(), FQE(regressor=ExtraTreesRegressor(5)), FQE(regressor="neural"), Auto()])
def test_fitted_values_are_means(evaluator):
    rng = np.random.default_rng(0)
    rewards = 100.0 * (np.arange(2000) % 10 == 0)
    actions, space = rng.integers(2, size=2000), gym.spaces.Discrete(2)
    data = one_step(rng.normal(size=(2000, 1)), actions, rewards, space, propensities=[0.5] * 2000)
    assert evaluator.evaluate(data, lambda _: [0.5, 0.5]).value == pytest.approx(10, abs=1.5)


@each(WEIGHTED + DIRECT)
def test_a_stochastic_target_is_not_made_greedy(evaluator):
    data = log_of([[(0, i % 2, 10 * (i % 2), 0.5)] for i in range(400)])
    assert evaluator.evaluate(data, [[0.3, 0.7]], gamma=0.9).value == pytest.approx(7, abs=0.1)


def test_a_t_interval_is_two_sided():
    rng = np.random.default_rng(0)
    data = log_of([[(0, 0, reward, 1.0)] for reward in rng.normal(size=30 * 1500)], 1, 1)
    logs = (data[first : first + 30] for first in range(0, len(data), 30))
    assert 0.935 < np.mean([covers(PDIS().evaluate(log, [[1.0]]), 0) for log in logs]) < 0.97


def test_the_finite_sample_bound_tightens_with_data_when_returns_are_negative():
    rng, gaps = np.random.default_rng(0), []
    for size in (100, 1600):
        steps = [[(0, a, -5.0 - a - rng.random(), 0.5)] for a in rng.integers(2, size=size)]
        estimate = PDIS().evaluate(log_of(steps, reward_range=(-7, -5)), [[0.8, 0.2]])
        gaps.append(-5.7 - estimate.lower_bound())
    assert 0 < gaps[1] < gaps[0] / 2


@pytest.fixture(scope="module")
def cartpole():
    def steady(states):
        return (states @ [0.1, 0.3, 3, 1] > 0).astype(int)

    def shaky(states):
        return (states[:, 2] > 0).astype(int)

    space = gym.spaces.Discrete(2)
    policies = [gym_ope.as_policy(rule, space, batched=True) for rule in (steady, shaky)]
    env = gym.make("CartPole-v1", max_episode_steps=100)
    data = gym_ope.collect(env, gym_ope.as_policy(policies[0], epsilon=0.6), 100, seed=0)
    return data, [(p, gym_ope.true_value(env, p, gamma=0.99, n_episodes=200)) for p in policies]


@each(WEIGHTED + DIRECT)
def test_cartpole_intervals_cover_greedy_targets(evaluator, cartpole):
    data, targets = cartpole
    for policy, truth in targets:
        assert admits(evaluator.evaluate(data, policy, gamma=0.99), truth)


@each([FQE(), FQE(regressor="neural"), Auto()])
def test_cartpole_values_are_possible_and_ranked(evaluator, cartpole):
    data, targets = cartpole
    better, worse = (evaluator.evaluate(data, policy, gamma=0.99).value for policy, _ in targets)
    assert 1 <= worse < better <= (0.99 ** np.arange(100)).sum() + 1e-9
