"""Trained agents from a clone of DLR-RM/rl-trained-agents, by Antonin Raffin and contributors."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.corpus.system import System
from benchmarks.zoo_agents import Actor, read_actor

HORIZON = 1000
SUCCESSORS = (0, 0.05, 0.1, 0.1, 0.15, 0.2, 0.2, 0.3, 0.4, 0.5)
# The env that the agents were trained on, their algorithms, and the deployed one.
ENVS = {
    "Hopper-v5": ("Hopper-v3", "a2c ars ppo sac tqc trpo", "trpo"),
    "HalfCheetah-v5": ("HalfCheetah-v3", "a2c ars ppo sac tqc trpo", "ppo"),
    "Walker2d-v5": ("Walker2d-v3", "a2c ars ppo sac trpo", "trpo"),
    "LunarLander-v3": ("LunarLander-v2", "a2c dqn ppo trpo", "trpo"),
    "BipedalWalker-v3": ("BipedalWalker-v3", "a2c ppo trpo", "trpo"),
}
ROBOTS = {
    f"{env_id.split('-')[0]}-{kind}": (env_id, kind)
    for env_id in ENVS
    for kind in ("pooled", "deployed")
}


def act(actor: Actor, observations: np.ndarray) -> np.ndarray:
    """Some agents also read a time feature, which is 1 when they are tested."""
    lacking = len(actor.layers[0][0]) - observations.shape[1]
    return actor(np.hstack([observations, np.ones((len(observations), lacking))]))


def robot(checkout: Path, name: str) -> System:
    """Pooled: all agents log, and are scored with perturbed copies. Deployed: one logs, and has
    ten successors."""
    env_id, kind = ROBOTS[name]
    trained_on, algorithms, deployed = ENVS[env_id]
    is_discrete, names = "Lunar" in env_id, algorithms.split() if kind == "pooled" else [deployed]
    loggers = [read_actor(checkout, each, trained_on, is_discrete) for each in names]
    if kind == "pooled":
        targets = [each.perturbed(size, 1) for each in loggers for size in (0, 0.15)]
    else:
        targets = [loggers[0].perturbed(size, seed) for seed, size in enumerate(SUCCESSORS)]
    policies = ([partial(act, each) for each in actors] for actors in (loggers, targets))
    make = partial(gym.make, env_id, max_episode_steps=HORIZON)
    return System(name, make, HORIZON, *policies, 0.2, 100_000, 100 if is_discrete else 16)
