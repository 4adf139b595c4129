import copy

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnvWrapper

from gym_ope.batches import count_rows
from gym_ope.policies import Context, decide

VECTOR = spaces.Box(-5, 5, (3,), np.float32)
TORQUE = spaces.Box(np.float32([-2, 0]), np.float32([2, 0.5]))
THREE = spaces.Discrete(3)

SMALL = {"policy_kwargs": {"net_arch": [8]}}
ON_POLICY = {"n_steps": 8, "batch_size": 8, **SMALL}
OFF_POLICY = {"buffer_size": 64, "batch_size": 4, "learning_starts": 8, **SMALL}
ALGORITHMS = {
    "PPO": (sb3.PPO, {**ON_POLICY, "n_epochs": 1}),
    "A2C": (sb3.A2C, SMALL),
    "DQN": (sb3.DQN, OFF_POLICY),
    "SAC": (sb3.SAC, OFF_POLICY),
    "TD3": (sb3.TD3, OFF_POLICY),
    "DDPG": (sb3.DDPG, OFF_POLICY),
    "TRPO": (sb3_contrib.TRPO, ON_POLICY),
    "QRDQN": (sb3_contrib.QRDQN, OFF_POLICY),
    "TQC": (sb3_contrib.TQC, OFF_POLICY),
    "CrossQ": (sb3_contrib.CrossQ, OFF_POLICY),
    "ARS": (sb3_contrib.ARS, {"zero_policy": False, **SMALL}),
    "MaskablePPO": (sb3_contrib.MaskablePPO, {**ON_POLICY, "n_epochs": 1}),
    "RecurrentPPO": (
        sb3_contrib.RecurrentPPO,
        {
            **ON_POLICY,
            "policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 5, "n_lstm_layers": 2},
        },
    ),
}
CONTINUOUS_ONLY = {"SAC", "TD3", "DDPG", "TQC", "CrossQ"}


class Noise(gym.Env):
    """Random observations, in episodes of five steps, for any pair of spaces."""

    def __init__(self, action_space=THREE, observation_space=VECTOR):
        self.action_space = copy.deepcopy(action_space)
        self.observation_space = copy.deepcopy(observation_space)
        self.seen = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        done = self.steps == 5
        observation = self.observation_space.sample() if done else self._observe()
        return observation, float(np.sum(action)), done, False, {}

    def action_masks(self):
        return np.arange(3) != self.steps % 3

    def _observe(self):
        self.seen.append(self.observation_space.sample())
        return copy.deepcopy(self.seen[-1])


class Mirror(VecEnvWrapper):
    """Changes the observations' values, and not their space."""

    def reset(self):
        return -self.venv.reset()

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return -observations, *rest


def make_model(name, env=None, network="MlpPolicy", **settings):
    """A tiny model whose weights are shaken, so that its actions depend on its input."""
    algorithm, defaults = ALGORITHMS[name]
    if env is None:
        env = Noise(TORQUE if name in CONTINUOUS_ONLY else THREE)
    if name == "RecurrentPPO":
        network = network.replace("Policy", "LstmPolicy")
    model = algorithm(network, env, seed=0, **copy.deepcopy({**defaults, **settings}))
    with torch.no_grad():
        for weights in model.policy.parameters():
            weights += torch.randn_like(weights) * min(0.4, 1 / weights.shape[-1] ** 0.5)
    return model


def vectors(count, seed=0):
    return np.random.default_rng(seed).uniform(-2, 2, (count, 3)).astype(np.float32)


def at_start(policy, observations, masks=None):
    steps = np.zeros(count_rows(observations), np.int64)
    return decide(policy, Context(observations, steps, masks)).distribution
