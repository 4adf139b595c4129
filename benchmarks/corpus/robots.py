"""Trained agents from a clone of DLR-RM/rl-trained-agents, by Antonin Raffin and contributors."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.corpus.system import System
from benchmarks.zoo_agents import AGENTS, Actor, cast

HORIZON = 1000
ROBOTS = {
    f"{env_id.split('-')[0]}-{kind}": (env_id, kind)
    for env_id in AGENTS
    for kind in ("pooled", "deployed")
}


def act(actor: Actor, env_id: str, observations: np.ndarray) -> np.ndarray:
    """Some agents also read a time feature, which is 1 when they are tested."""
    if env_id == "Ant-v5":  # Its agents were trained where the 84 contact forces read 0.
        observations = np.pad(observations[:, :27], [(0, 0), (0, 84)])
    lacking = len(actor.layers[0][0]) - observations.shape[1]
    return actor(np.hstack([observations, np.ones((len(observations), lacking))]))


def robot(checkout: Path, name: str) -> System:
    """Pooled: all agents log, and are scored with perturbed copies. Deployed: one logs, and has
    ten successors."""
    env_id, kind = ROBOTS[name]
    policies = ([partial(act, x, env_id) for x in own] for own in cast(checkout, env_id, kind))
    make = partial(gym.make, env_id, max_episode_steps=HORIZON)
    return System(name, make, HORIZON, *policies, 0.2, 100_000, 100 if "Lunar" in env_id else 16)
