"""The model of a log whose episodes have one step: a reward, and no dynamics."""

import numpy as np

from gym_ope.batches import Array, some_rows, take
from gym_ope.dynamics.inputs import MOST_ROWS
from gym_ope.dynamics.model import Generator, Member, Model, Outcome, State, advanced, each_member
from gym_ope.dynamics.noise import RewardNoise, reward_limits
from gym_ope.learners.cross_fitting import Inputs
from gym_ope.nuisance.log import FittedLog


class OneStep(Model):
    """Draws rewards around those of the log's `outcomes`, and leaves the observation as it is.

    Member m is the mean of the fits that have not seen row m - 1.
    """

    def __init__(self, log: FittedLog) -> None:
        data, self.outcomes = log.data, log.outcomes
        self.name, self._terminates = self.outcomes.name, float(data.terminated.mean())
        self._limits = reward_limits(data.rewards[:, None], data.reward_range)
        rows = some_rows(data.n_steps, MOST_ROWS, log.rng("reward noise"))
        inputs = self._inputs(take(data.observations, rows), data.actions[rows])
        residuals = (data.rewards - self.outcomes.held_out)[rows, None]
        self._noise = RewardNoise(data.rewards, self._limits, inputs, residuals)

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        rewards = self.outcomes(state.observations, actions, each_member(state, member) - 1)[
            :, None
        ]
        rewards, ended = rewards.clip(*self._limits), np.full(len(actions), self._terminates)
        if rng is not None:
            rewards = self._noise(rewards, self._inputs(state.observations, actions), rng)
            ended = rng.random(len(ended)) < ended
        return advanced(state, Outcome(state.observations, rewards[:, 0], ended))

    def _inputs(self, observations: Array, actions: Array) -> Inputs:
        return Inputs(
            *self.outcomes.encoded(observations, actions), np.zeros(len(actions), np.int64)
        )
