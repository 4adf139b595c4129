"""The plainest standard model of a system with memory: a ridge on lags and moving averages."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gym_ope
from gym_ope.policies import Context, decide

LAGS, SPANS, ROLLOUTS = 6, (3, 8, 24), 400


class Narx:
    """It also has products of the observation with itself, the action and the action's averages.

    Whole residual vectors are resampled. Boosted trees give the reward and the chance of ending.
    """

    def __init__(self, data: gym_ope.Dataset):
        self.data, inputs = data, None
        now, later = (
            x.reshape(data.n_steps, -1) for x in (data.observations, data.next_observations)
        )
        actions = data.actions.reshape(data.n_steps, -1)
        running = np.argsort(-data.lengths, kind="stable")
        rows, memory = data.offsets[running], None
        for count in np.bincount(data.steps):
            rows = rows[:count]
            memory = self._remember(memory, now[rows], actions[rows])
            own = self._inputs(memory, now.shape[1])
            inputs = np.empty((data.n_steps, own.shape[1])) if inputs is None else inputs
            inputs[rows], rows = own, rows + 1
        self.ridge = make_pipeline(
            StandardScaler(), RidgeCV(np.geomspace(1e-2, 1e4, 7), alpha_per_target=True)
        ).fit(inputs, later - now)
        self.residuals = later - now - self.ridge.predict(inputs).reshape(now.shape)
        self.limits, self.n_read = (later.min(axis=0), later.max(axis=0)), min(inputs.shape[1], 80)
        read = np.hstack([later, later - now, inputs[:, : self.n_read]])
        ended = data.terminated & (data.steps < data.horizon - 1)
        self.ending = HistGradientBoostingClassifier(l2_regularization=1, random_state=0)
        self.ending = self.ending.fit(read, ended) if ended.sum() > 1 else None
        self.reward = HistGradientBoostingRegressor(max_iter=200, random_state=0)
        self.reward.fit(np.c_[read, ended], data.rewards)

    def value(self, policy: gym_ope.Policy) -> float:
        data, rng, memory = self.data, np.random.default_rng(0), None
        seen = data.observations[np.resize(data.offsets[:-1], max(ROLLOUTS, len(data)))]
        context, alive, total = Context(seen, np.zeros(len(seen), int)), np.ones(len(seen)), 0.0
        for _ in range(data.horizon):
            distribution, remembered = decide(policy, context)
            actions, now = distribution.sample(rng), context.observations.reshape(len(seen), -1)
            memory = self._remember(memory, now, actions.reshape(len(seen), -1))
            inputs = self._inputs(memory, now.shape[1])
            noise = self.residuals[rng.integers(data.n_steps, size=len(seen))]
            later = (now + self.ridge.predict(inputs).reshape(now.shape) + noise).clip(*self.limits)
            read, ended = np.hstack([later, later - now, inputs[:, : self.n_read]]), 0 * alive
            if self.ending is not None:
                ended = rng.random(len(seen)) < self.ending.predict_proba(read)[:, 1]
            total += np.mean(alive * self.reward.predict(np.c_[read, ended]))
            alive, shown = alive * (1 - ended), later.reshape(seen.shape).astype(seen.dtype)
            previous = actions if policy.uses_memory else None
            context = Context(shown, context.steps + 1, None, remembered, previous)
        return total

    @staticmethod
    def _remember(memory, observations, actions):
        """(rows, the present and its averages and lags, observation and action)."""
        latest = np.hstack([observations, actions])[:, None].astype(float)
        if memory is None:
            before = np.hstack([observations, 0 * actions])[:, None]
            memory = before.repeat(1 + len(SPANS) + LAGS, axis=1)
        memory, shares = memory[: len(latest)], 1 / np.array(SPANS)[:, None]
        averages = memory[:, 1 : 1 + len(SPANS)] * (1 - shares) + latest * shares
        return np.hstack([latest, averages, memory[:, :1], memory[:, 1 + len(SPANS) : -1]])

    @staticmethod
    def _inputs(memory, width):
        factors = np.hstack([memory[:, 0], *memory[:, 1 : 1 + len(SPANS), width:].swapaxes(0, 1)])
        products = memory[:, 0, :width, None] * factors[:, None]
        return np.hstack([x.reshape(len(memory), -1) for x in (memory, products[:, :16, :32])])
