"""Small envs whose every step can be predicted, and plain loops to compare recorders with."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from gym_ope.batches import leaves

UNIFORM = np.full((16, 4), 0.25)
SLANTED = np.random.default_rng(0).dirichlet(np.full(4, 4.0), 16)


class Counter(gym.Env):
    """Observes [step, length] and terminates after `length` steps. Pays the action plus a half."""

    observation_space = spaces.Box(0, 100, (2,))
    action_space = spaces.Discrete(3)
    reward_range = (0.5, 2.5)

    def __init__(self, lengths=(2, 3, 9), reuses_buffer=False):
        self.lengths, self.reuses_buffer = lengths, reuses_buffer
        self.buffer = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[:] = 0, self.np_random.choice(self.lengths)
        return self.observe(), {"phase": "reset", "count": -1.0}

    def step(self, action):
        self.buffer[0] += 1
        count, length = self.buffer.tolist()
        info = {"count": count} | ({"phase": "even"} if count % 2 == 0 else {})
        return self.observe(), float(action) + 0.5, count == length, False, info

    def observe(self):
        return self.buffer if self.reuses_buffer else self.buffer.copy()


class MaskedCounter(Counter):
    """Forbids action `step % 3`."""

    def action_masks(self):
        return np.arange(3) != self.buffer[0] % 3

    def step(self, action):
        assert self.action_masks()[action], "a forbidden action was taken"
        return super().step(action)


class Keyed(gym.ObservationWrapper):
    """A Dict observation whose keys are not in sorted order."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Dict(
            step=spaces.Box(0, 100, (1,)), length=spaces.Box(0, 100, (1,))
        )

    def observation(self, observation):
        return {"length": observation[1:].copy(), "step": observation[:1].copy()}


class Pictured(gym.ObservationWrapper):
    """A channel-last image whose channels hold the step, the length and 7."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Box(0, 255, (8, 7, 3), np.uint8)

    def observation(self, observation):
        return np.tile(np.array([*observation, 7], np.uint8), (8, 7, 1))


class Repeat(gym.Wrapper):
    """A frame skip that no library knows. An episode's steps go through `counts` in turn."""

    def __init__(self, env, counts=(2,)):
        super().__init__(env)
        self.counts = counts

    def reset(self, **options):
        self.n_steps = 0
        return self.env.reset(**options)

    def step(self, action):
        total, self.n_steps = 0.0, self.n_steps + 1
        for _ in range(self.counts[(self.n_steps - 1) % len(self.counts)]):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


def limited(kind=Counter, limit=5, **options):
    return gym.wrappers.TimeLimit(kind(**options), limit)


def by_step(observation):
    """Probabilities that differ between consecutive steps, so that a shifted row shows."""
    return np.roll([0.5, 0.3, 0.2], int(observation[0]))


def allowed(observation, mask):
    return mask / mask.sum()


def assert_counts(data, limit=5):
    """Every row is a true transition of `Counter`."""
    step, length = data.observations.T
    np.testing.assert_array_equal(step, data.steps)
    np.testing.assert_array_equal(data.next_observations, np.c_[step + 1, length])
    np.testing.assert_array_equal(data.rewards, data.actions + 0.5)
    np.testing.assert_array_equal(data.terminated, step + 1 == length)
    np.testing.assert_array_equal(data.truncated, (step + 1 == limit) & (length != limit))
    assert data.horizon == limit


def assert_by_step(data):
    expected = np.array([by_step(observation) for observation in data.observations])
    np.testing.assert_allclose(data.behaviour_probabilities, expected)
    chosen = expected[np.arange(data.n_steps), data.actions]
    np.testing.assert_allclose(np.exp(data.log_propensities), chosen)


def assert_same(first, second):
    for name in ("offsets", "observations", "actions", "rewards", "log_propensities"):
        np.testing.assert_equal(leaves(getattr(first, name)), leaves(getattr(second, name)))


def run(env, act, n_episodes, seed=0):
    """The usual loop. Returns each step as (observation, action, reward, next, ended, cut)."""
    steps = []
    for episode in range(n_episodes):
        (observation, _), done = env.reset(seed=seed if episode == 0 else None), False
        while not done:
            action = act(observation)
            following, reward, terminated, truncated, _ = env.step(action)
            steps.append((observation, action, reward, following, terminated, truncated))
            observation, done = following, terminated or truncated
    return steps
