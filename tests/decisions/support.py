"""Logs and policies with known answers."""

from functools import cache

import numpy as np
from gymnasium.spaces import Discrete

import gym_ope

GRID, GAMMA = "SparseGrid-v0", 0.98
COIN = np.array([[0.5, 0.5]])


def safe(epsilon):
    return gym_ope.reference_policy(GRID, "safe", epsilon=epsilon)


@cache
def grid_log(epsilon=0.4, n_episodes=500, seed=0):
    return gym_ope.collect(GRID, safe(epsilon), n_episodes, seed=seed)


def bandit_log(actions, rewards, propensities=0.5, **options):
    """Episodes of one step, in one state, with two actions."""
    zeros = np.zeros(len(actions), int)
    return gym_ope.Dataset.from_arrays(
        episode=np.arange(len(actions)),
        observations=zeros,
        actions=actions,
        rewards=rewards,
        next_observations=zeros,
        terminated=zeros + 1,
        truncated=zeros,
        propensities=None if propensities is None else zeros + propensities,
        observation_space=Discrete(1),
        **{"action_space": Discrete(2), **options},
    )


def noisy_bandit(seed, n_episodes=300, gap=1.0):
    """A coin picks the action. Action 1 pays `gap` more than action 0, in standard normal noise."""
    rng = np.random.default_rng(seed)
    actions = rng.integers(2, size=n_episodes)
    return bandit_log(actions, gap * actions + rng.standard_normal(n_episodes))


def picking_one(chance):
    return np.array([[1 - chance, chance]])
