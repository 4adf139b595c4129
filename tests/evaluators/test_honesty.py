"""Where a log cannot answer, the result says so and the interval still covers."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

import gym_ope
from gym_ope.errors import UnknownProbabilitiesError
from gym_ope.evaluators import DR, FQE, IS, PDIS, SCOPE, Auto, GreedyMoE, MCTSMoE, ModelRollout
from gym_ope.evaluators.checker import checker_of
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from tests.coverage import admits, covers
from tests.evaluators.logs import log_of, one_step
from tests.evaluators.test_known_faults import DIRECT, WEIGHTED, each

GRID = "SparseGrid-v0"
SIMULATING = [ModelRollout(), GreedyMoE(), MCTSMoE()]


def safe(epsilon):
    return gym_ope.reference_policy(GRID, "safe", epsilon=epsilon)


@each(WEIGHTED + DIRECT + SIMULATING)
def test_an_action_never_logged_may_pay_anything(evaluator):
    rng = np.random.default_rng(0)
    episodes = [[(0, a, rng.random(), 0.5)] for a in rng.integers(2, size=500)]
    target = [[0.45, 0.45, 0.1]]
    unbounded = evaluator.evaluate(log_of(episodes, 1, 3), target)
    assert unbounded.verdict == "unsupported"
    assert unbounded.interval == (-np.inf, np.inf)
    bounded = evaluator.evaluate(log_of(episodes, 1, 3, reward_range=(0, 10)), target)
    assert covers(bounded, 0.45 + 0.1 * 10)
    assert covers(bounded, 0.45)
    assert bounded.interval[1] < 3


@each(WEIGHTED + DIRECT + SIMULATING)
def test_a_deterministic_behaviour_supports_no_other_policy(evaluator):
    data, target = gym_ope.collect(GRID, safe(0), 300, seed=0), safe(0.6)
    estimate = evaluator.evaluate(data, target, gamma=0.98)
    assert admits(estimate, gym_ope.true_value(GRID, target, gamma=0.98))
    assert estimate.verdict == "unsupported"


@each(WEIGHTED + DIRECT + SIMULATING)
@pytest.mark.parametrize("logged", [True, False], ids=["propensities", "none"])
def test_an_action_withheld_in_some_contexts(evaluator, logged):
    rng = np.random.default_rng(0)
    contexts = rng.normal(size=(1500, 1))
    allowed = contexts[:, 0] < 0
    actions = rng.integers(2, size=1500) * allowed
    chances = np.where(allowed, 0.5, 1.0) if logged else None
    data = one_step(contexts, actions, 1.0 * actions, gym.spaces.Discrete(2), propensities=chances)
    estimate = evaluator.evaluate(data, lambda _: 1)
    assert admits(estimate, 0.6)  # Where it was withheld, it might pay anything from 0 to 1.
    assert admits(estimate, 1.0)


@each(WEIGHTED + DIRECT + SIMULATING)
def test_one_episode_and_no_reward_are_not_confident(evaluator):
    single = log_of([[(0, 0, 1, 0.5), (1, 1, 2, 0.5)]])
    barren = log_of([[(0, i % 2, 0, 0.5)] for i in range(100)], 2)
    for data in (single, barren):
        estimate = evaluator.evaluate(data, np.full((2, 2), 0.5))
        assert np.isfinite(estimate.value)
        assert estimate.interval[1] - estimate.interval[0] > 1
        assert estimate.verdict == "unsupported"


@each(WEIGHTED + DIRECT + SIMULATING)
def test_a_partial_return_does_not_count_as_a_whole_one(evaluator):
    whole = [[(t, i >> t & 1, 1.0, 0.5) for t in range(4)] for i in range(320)]
    episodes = whole + [episode[:2] for episode in whole]
    data = log_of(episodes, horizon=4, cut=range(320, 640))
    data = replace(data, next_observations=np.minimum(data.observations + 1, 3))
    assert evaluator.evaluate(data, np.full((4, 2), 0.5)).value == pytest.approx(4, abs=0.05)


@each([IS(), PDIS(weighted=True), DR(), SCOPE()])
def test_a_log_of_only_unfinished_episodes_cannot_tell(evaluator):
    episodes = [[(0, i % 2, 1.0, 0.5), (0, i // 2 % 2, 1.0, 0.5)] for i in range(100)]
    estimate = evaluator.evaluate(log_of(episodes, horizon=10, cut=range(100)), [[0.5, 0.5]])
    assert admits(estimate, 9.99)
    assert estimate.verdict == "unsupported"


@each(WEIGHTED + DIRECT + SIMULATING)
def test_actions_that_disagree_with_the_declared_policy(evaluator):
    env, greedy = gym_ope.RecordTrajectories(gym.make(GRID), safe(0.4)), safe(0)
    for episode in range(150):
        (state, _), done = env.reset(seed=episode), False
        while not done:
            state, _, terminated, truncated, _ = env.step(greedy.predict(state)[0])
            done = terminated or truncated
    estimate = evaluator.evaluate(env.dataset, safe(0.4), gamma=0.98)
    assert estimate.verdict == "unsupported"
    assert any("disagree" in warning for warning in estimate.warnings)
    assert admits(estimate, gym_ope.true_value(GRID, safe(0.4), gamma=0.98))


def test_a_target_that_only_samples():
    rng, table = np.random.default_rng(0), gym.make(GRID).unwrapped.reference_policies()["safe"]

    def sampler(state):
        return int(rng.integers(4) if rng.random() < 0.2 else table[state].argmax())

    data = gym_ope.collect(GRID, safe(0.5), 300, seed=0)
    for evaluator in WEIGHTED:
        with pytest.raises(UnknownProbabilitiesError, match="sample"):
            evaluator.evaluate(data, sampler)
    truth = gym_ope.true_value(GRID, safe(0.2), gamma=0.98)
    for evaluator in (FQE(), Auto()):
        assert evaluator.evaluate(data, sampler, gamma=0.98).value == pytest.approx(truth, abs=0.4)


def hidden_coin(size, rng):
    """The first action decides the reward, two steps later, but no observation shows it."""
    actions = rng.integers(2, size=(size, 2))
    return log_of([[(0, a, 0, 0.5), (1, b, a + rng.random(), 0.5)] for a, b in actions], horizon=3)


@each([FQE(), Auto()])
def test_a_table_is_not_trusted_when_the_past_matters(evaluator):
    estimate = evaluator.evaluate(hidden_coin(2000, np.random.default_rng(0)), [[0.1, 0.9]] * 2)
    assert covers(estimate, 1.4)
    assert np.ptp(estimate.interval) < 0.15


def test_auto_turns_to_weights_when_the_past_matters():
    estimate = gym_ope.evaluate(hidden_coin(2000, np.random.default_rng(0)), [[0.1, 0.9]] * 2)
    assert estimate.value == pytest.approx(1.4, abs=0.04)


@each([FQE(), Auto()])
def test_a_reward_paid_by_the_clock(evaluator):
    rng = np.random.default_rng(0)
    episodes = [
        [(0, a, (t == 4) * (1.0 + a), 0.5) for t, a in enumerate(rng.integers(2, size=5))]
        for _ in range(200)
    ]
    assert evaluator.evaluate(log_of(episodes), [[0.2, 0.8]]).value == pytest.approx(1.8)


@pytest.mark.parametrize("gamma", [-0.1, 1.5, float("nan"), "0.9"])
def test_gamma_is_checked(gamma):
    with pytest.raises(ValueError, match="outside"):
        PDIS().evaluate(log_of([[(0, 0, 1, 0.5)]]), [[0.5, 0.5]], gamma=gamma)


def test_only_a_dataset_is_a_log():
    with pytest.raises(gym_ope.LogError, match="Expected a Dataset"):
        PDIS().evaluate("logs", [[0.5, 0.5]])


@each([Auto(), PDIS(), FQE()])
def test_a_goal_that_the_log_never_reaches_is_allowed_for(evaluator):
    env = gym.make("MountainCarContinuous-v0", max_episode_steps=150)
    idle = gym_ope.as_policy(lambda _: [0.0], env.action_space, noise=0.3)
    data = gym_ope.collect(env, idle, 15, seed=0)

    def pump(state):
        return [1.0 if state[1] >= 0 else -1.0]

    truth = gym_ope.true_value(env, pump, n_episodes=5)
    assert data.rewards.max() <= 0 < truth
    assert admits(evaluator.evaluate(data, pump), truth)


def test_noise_does_not_move_the_mean_of_a_bounded_reward():
    rng = np.random.default_rng(0)
    contexts, actions = rng.normal(size=(4000, 1)), rng.integers(2, size=4000)
    rewards = 1.0 * (rng.random(4000) < np.where(actions, 0.95, 0.5))
    data = one_step(contexts, actions, rewards, gym.spaces.Discrete(2))
    assert ModelRollout().evaluate(data, lambda _: 1).value == pytest.approx(0.95, abs=0.02)


def test_a_declared_bound_that_only_endings_approach_counts_once():
    rng = np.random.default_rng(0)
    episodes = [[(0, 0, 0, 0.5)] * 20 + [(1, 1, rng.uniform(0.3, 0.9), 0.5)] for _ in range(50)]
    estimate = PDIS().evaluate(log_of(episodes, reward_range=(0, 1)), [[0.5, 0.5]] * 2)
    assert estimate.limits == (0, 1)
    estimate = PDIS().evaluate(log_of(episodes, reward_range=(0, 5)), [[0.5, 0.5]] * 2)
    assert estimate.limits == (0, 105)


def test_a_control_variate_that_only_adds_noise_is_left_out_of_the_check():
    data = gym_ope.collect(GRID, safe(0.5), 300, seed=0)
    problem = Problem(FittedLog(data, 0.98), safe(0.4))
    problem.held_out_values().control.q[:] = np.random.default_rng(0).normal(0, 1e3, data.n_steps)
    plain = PDIS(weighted=True).evaluate(data, safe(0.4), gamma=0.98)
    assert checker_of(problem).weighted.value == pytest.approx(plain.value)


def test_numpy_numbers_serve_as_settings():
    assert safe(np.float64(0.25)).description == safe(0.25).description
