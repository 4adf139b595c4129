"""Train an agent, log another in a plain loop, and score the first from that log."""

import gymnasium as gym
import pytest
from stable_baselines3 import A2C, DQN, PPO

import gym_ope
from gym_ope.evaluators import DR, SCOPE, Auto


@pytest.mark.parametrize(
    ("env_id", "algorithm", "options"),
    [
        ("SparseGrid-v0", DQN, {"learning_starts": 50, "exploration_final_eps": 0.5}),
        ("FrozenLake-v1", A2C, {}),
        ("CartPole-v1", PPO, {"n_steps": 256}),
    ],
)
def test_the_interval_covers_a_trained_agents_value(env_id, algorithm, options):
    agent = algorithm("MlpPolicy", env_id, seed=0, **options).learn(512)
    behaviour = gym_ope.as_policy(agent, epsilon=0.3, seed=0)
    env = gym_ope.RecordTrajectories(gym.make(env_id), behaviour)
    for episode in range(200):
        (observation, _), done = env.reset(seed=episode), False
        while not done:
            observation, _, terminated, truncated, _ = env.step(behaviour.predict(observation)[0])
            done = terminated or truncated
    truth = gym_ope.true_value(env_id, agent, gamma=0.95, n_episodes=4000)
    for evaluator in (SCOPE(), DR(), Auto()):
        estimate = evaluator.evaluate(env.dataset, agent, gamma=0.95)
        low, high = estimate.confidence_interval(0.99)
        assert low - 3 * truth.standard_error <= truth <= high + 3 * truth.standard_error
    assert estimate.verdict != "unsupported"
    assert estimate.interval[1] - estimate.interval[0] < 0.25 * estimate.limits[1]
