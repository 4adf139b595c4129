"""A system, its policies, and the logs and true returns that it gives."""

import inspect
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

import gym_ope

COLUMNS = "episode observations actions rewards next_observations terminated truncated"
FIRST_TRUE_SEED = 1000


@dataclass
class System:
    """A policy is a function of a batch of observations, or of one and its `history`.

    The `loggers` take turns. `noise` is the deviation that they add to real actions, or their
    chance of a random finite one. As in public data, a log has no propensities.
    """

    name: str
    make: Callable[[], gym.Env]
    horizon: int
    loggers: Sequence[Callable]
    targets: Sequence[Callable]
    noise: float
    steps: int = 20_000
    true_episodes: int = 100
    cache: Path | None = None

    def log(self, seed: int, steps: int | None = None) -> gym_ope.Dataset:
        steps = steps or self.steps

        def columns(env: gym.Env) -> dict:
            rng, rows, episode = np.random.default_rng(seed), [], 0
            while len(rows) < steps:
                logger = self.loggers[episode % len(self.loggers)]
                played = self._play(env, logger, int(rng.integers(2**31)), rng)
                rows += [(episode, *row) for row in played]
                episode += 1
            arrays = zip(COLUMNS.split(), map(np.array, zip(*rows, strict=True)), strict=True)
            spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
            return dict(arrays) | spaces

        found = self._cached(f"log-{seed}-{steps}", columns)
        return gym_ope.Dataset.from_arrays(**found, horizon=self.horizon)

    def returns(self) -> np.ndarray:
        """(targets, episodes), from the same seeds for every target."""

        def played(env: gym.Env) -> np.ndarray:
            seeds = range(FIRST_TRUE_SEED, FIRST_TRUE_SEED + self.true_episodes)
            return np.array(
                [
                    [sum(row[2] for row in self._play(env, target, seed)) for seed in seeds]
                    for target in self.targets
                ]
            )

        return self._cached("returns", played)

    def policies(self, space: gym.Space) -> dict[str, gym_ope.Policy]:
        return {
            str(place): gym_ope.as_policy(target, space, batched=not remembers(target))
            for place, target in enumerate(self.targets)
        }

    def _play(self, env: gym.Env, policy: Callable, seed: int, rng=None) -> Iterator[tuple]:
        seen, history, has_history = np.array(env.reset(seed=seed)[0]), [], remembers(policy)
        for step in range(self.horizon):
            action = policy(seen, history) if has_history else policy(seen[None])[0]
            action = action if rng is None else self._explored(action, env.action_space, rng)
            after, reward, terminated, truncated, _ = env.step(action)
            truncated = not terminated and (truncated or step == self.horizon - 1)
            yield seen, action, reward, np.array(after), terminated, truncated
            if terminated or truncated:
                return
            history.append(SimpleNamespace(observation=seen))
            seen = np.array(after)

    def _explored(self, action, space: gym.Space, rng: np.random.Generator):
        if isinstance(space, Box):
            noisy = action + self.noise * rng.standard_normal(action.shape)
            return noisy.clip(space.low, space.high).astype(space.dtype)
        if rng.random() < self.noise:
            return rng.integers(space.nvec if space.shape else space.n)
        return action

    def _cached(self, label: str, compute: Callable[[gym.Env], object]):
        if self.cache is None:
            return compute(self.make())
        if not (path := self.cache / f"{self.name}-{label}.pickle").exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(compute(self.make())))
        return pickle.loads(path.read_bytes())


def remembers(policy: Callable) -> bool:
    return "history" in inspect.signature(policy).parameters
