"""One question: what is this policy worth, on this log?"""

from functools import cached_property
from typing import Any

import numpy as np

from gym_ope.batches import Array, concatenate, take
from gym_ope.data import Dataset
from gym_ope.models.log import Cache, Log
from gym_ope.models.states import number_states
from gym_ope.policies import Context, Distribution, Policy, as_policy, decide, replay
from gym_ope.policies.batching import Replay
from gym_ope.policies.distributions import join


class Problem(Cache):
    """A log and a target policy, with what has been fitted for the pair."""

    def __init__(self, log: Log, policy: Any) -> None:
        super().__init__()
        self.log: Log = log
        self.data: Dataset = log.data
        self.gamma: float = log.gamma
        self.policy: Policy = as_policy(policy, log.data.action_space)
        self.policy.check_observation_space(log.data.observation_space)

    def restricted(self, episodes: Array) -> "Problem":
        """The same question, asked of some of the episodes."""
        return Problem(Log(self.data[episodes], self.gamma, self.log.seed), self.policy)

    @property
    def target(self) -> Distribution:
        """The target's action distribution at every logged row."""
        return self._replay.distribution

    @cached_property
    def context(self) -> Context:
        """What the target sees at every point of the log."""
        logged, final = self._replay.context, self._final_context
        return Context(
            self.log.points,
            np.r_[logged.steps, final.steps],
            concatenate([logged.masks, final.masks]),
            concatenate([logged.memory, final.memory]),
            concatenate([logged.previous_actions, final.previous_actions]),
        )

    @cached_property
    def target_at_points(self) -> Distribution:
        final = self._final_context
        if len(final) == 0:
            return self.target
        parts = [self.target, decide(self.policy, final).distribution]
        return join(parts, [self.data.n_steps, len(final)])

    @cached_property
    def _replay(self) -> Replay:
        data = self.data
        return replay(
            self.policy,
            data.observations,
            data.actions,
            data.offsets,
            data.masks,
            steps=data.steps,
            episode_ids=data.episode_ids,
        )

    @cached_property
    def _final_context(self) -> Context:
        data, rows = self.data, self.log.open_ends
        return Context(
            take(data.next_observations, rows),
            np.minimum(data.steps[rows] + 1, data.horizon - 1),
            self._final_masks(),
            take(self._replay.next_memory, rows),
            data.actions[rows] if self.policy.uses_memory else None,
        )

    def _final_masks(self) -> Array | None:
        """No mask is logged after a last step: take the state's own, or else the one before."""
        data, rows = self.data, self.log.open_ends
        if data.masks is None:
            return None
        if (states := self.log.shared(number_states)) is not None:
            first = states.examples[states.codes[data.n_steps :]]
            rows = np.where(first < data.n_steps, first, rows)
        return np.asarray(data.masks[rows])
