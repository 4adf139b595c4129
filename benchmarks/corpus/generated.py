"""Seeded plants and dosing problems. A seed fixes the sizes, constants and policies."""

from collections import deque
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from benchmarks.corpus.system import System

TRAITS = "dead-time", "drift", "traits", "jumps", "seasons", "wear"


class Plant(gym.Env):
    """A chain of lags behind a saturating valve. The last level should follow a set point.

    Only some levels are measured, with noise. Each of `TRAITS` adds what its name says.
    """

    def __init__(self, seed: int, trait: str):
        rng = np.random.default_rng([seed, TRAITS.index(trait)])
        self.trait, count = trait, int(rng.integers(3, 6))
        self.rates, self.mixing = rng.uniform(0.15, 0.5, count), rng.normal(0, 0.04, (count, count))
        self.measured = np.unique(np.r_[count - 1, rng.choice(count, rng.integers(1, 3))])
        self.delay = int(rng.integers(3, 9) if trait == "dead-time" else rng.integers(2))
        self.shock, self.blur, self.fuel = rng.uniform([0.02, 0.01, 0.05], [0.06, 0.08, 0.3])
        self.period, self.goal = rng.uniform(15, 40), rng.uniform(0.2, 0.6)
        width = len(self.measured) + 2 * (trait == "seasons")
        self.observation_space = Box(-np.inf, np.inf, (width,), np.float64)
        self.action_space = Box(-1, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        self.levels, self.queue = rng.normal(0, 0.3, len(self.rates)), deque([0.0] * self.delay)
        self.gain, self.load, self.bias, self.wear = 1.0, 0.0, 0.0, 0.0
        if self.trait == "traits":
            self.gain, self.load = rng.lognormal(0, 0.4), rng.normal(0, 0.3)
        self.phase, self.front = rng.uniform(0, 2 * np.pi), rng.normal(0, 0.3)
        return self._sensed(), {}

    def step(self, action):
        rng, command, price = self.np_random, float(action[0]), 1.0
        self.queue.append(command)
        if self.trait == "drift":
            self.bias = 0.99 * self.bias + rng.normal(0, 0.04)
        elif self.trait == "jumps":
            jump, chance = 0.4 * rng.standard_t(4), rng.random()
            self.load = jump if chance < 0.04 else self.load
        elif self.trait == "seasons":
            self.load, price = self._weather()
            self.phase += 2 * np.pi / self.period
            self.front = 0.95 * self.front + rng.normal(0, 0.1)
        elif self.trait == "wear":
            self.wear += 0.02 * command**2
            self.gain = 1 / (1 + self.wear)
        inflow = 1.3 * self.gain * np.tanh(1.2 * self.queue.popleft()) + self.load
        change = self.rates * (np.r_[inflow, self.levels[:-1]] - self.levels)
        noise = rng.normal(0, self.shock, len(change))
        self.levels = self.levels + change + self.mixing @ np.tanh(2 * self.levels) + noise
        reward = -abs(self.levels[-1] - self.goal) - self.fuel * price * command**2
        tripped = self.trait == "jumps" and abs(self.levels[-1]) > 1.5
        return self._sensed(), reward + 1 - 20 * tripped, bool(tripped), False, {}

    def _weather(self):
        return 0.5 * np.sin(self.phase) + self.front, np.exp(np.cos(self.phase) + self.front)

    def _sensed(self):
        noise = self.np_random.normal(0, self.blur, len(self.measured))
        readings = (self.levels[self.measured] + self.bias + noise)[::-1]
        return np.r_[readings, self._weather()] if self.trait == "seasons" else readings


def proportional(offset, gain, goal, observations):
    return (offset + gain * (goal - observations[:, :1])).clip(-1, 1)


def plant(trait: str, seed: int) -> System:
    rng, make = np.random.default_rng([seed, 99]), partial(Plant, seed, trait)
    settings = rng.uniform([-0.1, 0, -0.3], [0.5, 2.5, 0.3], (8, 3))
    settings[:, 2] += make().goal
    targets = [partial(proportional, *each) for each in settings]
    horizon, n_loggers = int(rng.integers(60, 150)), int(rng.integers(1, 4))
    return System(f"{trait}-{seed}", make, horizon, targets[:n_loggers], targets, 0.35)


class Dosing(gym.Env):
    """A drug is absorbed, acts late and builds tolerance. A noisy marker and weight are seen."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Discrete(4)

    def __init__(self, seed: int):
        low, high = [0.2, 0.08, 0.1, 0.01, 0.03], [0.5, 0.25, 0.3, 0.04, 0.1]
        constants = np.random.default_rng(seed).uniform(low, high)
        self.absorption, self.clearance, self.onset, self.habit, self.blur = constants

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weight, self.sensitivity = self.np_random.lognormal(0, [0.15, 0.3])
        self.gut = self.blood = self.effect = self.tolerance = 0.0
        self.illness = self.np_random.normal(1, 0.15)
        return self._sensed(), {}

    def step(self, action):
        absorbed = self.absorption * (self.gut + action / self.weight)
        self.gut += action / self.weight - absorbed
        self.blood += self.clearance * (absorbed - self.blood)
        potency = self.sensitivity * self.blood / (1 + self.tolerance)
        self.effect += self.onset * (1.6 * potency / (1 + potency) - self.effect)
        self.tolerance += self.habit * (self.blood - self.tolerance)
        self.illness += self.np_random.normal(0, 0.02)
        poisoned = self.np_random.random() < 0.02 * max(self.blood - 1.8, 0)
        reward = np.exp(-12 * (self.illness - self.effect - 0.3) ** 2) - 0.05 * action
        return self._sensed(), reward - 10 * poisoned, bool(poisoned), False, {}

    def _sensed(self):
        return np.array([self.np_random.normal(self.illness - self.effect, self.blur), self.weight])


def titration(usual, slope, observations):
    return np.round(usual + slope * (observations[:, 0] - 0.3)).clip(0, 3).astype(int)


def dosing(seed: int) -> System:
    settings = np.random.default_rng([seed, 99]).uniform([0.2, 0], [2, 6], (8, 2))
    targets = [partial(titration, *each) for each in settings]
    return System(
        f"dosing-{seed}", partial(Dosing, seed), 60, targets[:2], targets, 0.3, 20_000, 400
    )
