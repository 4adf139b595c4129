"""Plain ways to get a policy's value, for the env tests."""

import inspect

import gymnasium as gym
import numpy as np

import gym_ope  # noqa: F401


def exact_value(tables, policy, horizon, gamma=1.0):
    values = np.zeros(len(tables.start))
    for step in reversed(range(horizon)):
        table = policy[step] if policy.ndim == 3 else policy
        values = (table[tables.observations] * tables.action_values(gamma * values)).sum(axis=1)
    return tables.start @ values


def probabilities(policy, observations, step):
    if not callable(policy):
        return (policy[step] if policy.ndim == 3 else policy)[observations]
    if "step" in inspect.signature(policy).parameters:
        return policy(observations, step=np.full(len(observations), step))
    return policy(observations)


def first_returns(env_id, name, n_episodes=1, **options):
    """The return of the first episode of each sub-env, under a reference policy."""
    envs, rng = gym.make_vec(env_id, n_episodes, **options), np.random.default_rng(1)
    policy = envs.reference_policies()[name]
    observations, _ = envs.reset(seed=0)
    returns, running = np.zeros(n_episodes), np.ones(n_episodes, bool)
    for step in range(envs.max_episode_steps):
        edges = probabilities(policy, observations, step).cumsum(axis=1)[:, :-1]
        actions = (rng.random((n_episodes, 1)) >= edges).sum(axis=1)
        observations, rewards, terminated, _, _ = envs.step(actions)
        returns += rewards * running
        running &= ~terminated
    return returns
