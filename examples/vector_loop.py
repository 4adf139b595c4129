"""An ordinary vector loop gains a log when the two marked lines change."""

import gymnasium as gym
import numpy as np

import gym_ope


def lean(observation):
    """The probabilities of pushing left and right: mostly the way that the pole is falling."""
    return [0.2, 0.8] if observation[2] + observation[3] > 0 else [0.8, 0.2]


rng = np.random.default_rng(0)

# Was: envs = gym.make_vec("CartPole-v1", num_envs=8)
envs = gym_ope.RecordTrajectories(gym.make_vec("CartPole-v1", num_envs=8), lean)
observations, _ = envs.reset(seed=0)
for _ in range(1000):
    actions = np.array([rng.choice(2, p=lean(observation)) for observation in observations])
    observations, rewards, terminated, truncated, infos = envs.step(actions)
envs.close()

# Was: print("Done")
print(envs.dataset)
