"""Score a SAC agent on Pendulum from the log that another agent left while it trained."""

import numpy as np
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.noise import NormalActionNoise

import gym_ope

# Small networks and few updates keep the example quick.
quick = {"policy_kwargs": {"net_arch": [32, 32]}, "train_freq": 64, "batch_size": 64, "seed": 0}

recorder = gym_ope.RecordTraining("td3-log")
noise = NormalActionNoise(np.zeros(1), np.full(1, 0.5))
TD3("MlpPolicy", "Pendulum-v1", action_noise=noise, **quick).learn(10_000, callback=recorder)
recorder.close()

agent = SAC("MlpPolicy", "Pendulum-v1", **quick).learn(2000)

data = gym_ope.load("td3-log")
estimate = gym_ope.evaluate(data, agent, gamma=0.95)
print(data)
print(estimate)

# Only a simulator allows this check.
truth = gym_ope.true_value("Pendulum-v1", agent, gamma=0.95, n_episodes=256)
print(f"Running the agent gives {truth:.1f}, with standard error {truth.standard_error:.1f}")
