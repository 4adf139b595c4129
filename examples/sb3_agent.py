"""Score a new SB3 agent from the log of the deployed one, without running the new one."""

from stable_baselines3 import PPO

import gym_ope

agent = PPO("MlpPolicy", "CartPole-v1", n_steps=512, n_epochs=5, seed=0)
agent.learn(2048).save("deployed.zip")
agent.learn(1024).save("candidate.zip")

# The deployed agent explores a little, and its episodes are logged.
behaviour = gym_ope.as_policy("deployed.zip", epsilon=0.3)
data = gym_ope.collect("CartPole-v1", behaviour, n_episodes=200, seed=0)

estimate = gym_ope.evaluate(data, "candidate.zip", gamma=0.98)
print(estimate)
print(gym_ope.compare(data, ["deployed.zip", "candidate.zip"], gamma=0.98))

# Only a simulator allows this check.
truth = gym_ope.true_value("CartPole-v1", "candidate.zip", gamma=0.98)
print(f"Running the candidate gives {truth:.2f}")
