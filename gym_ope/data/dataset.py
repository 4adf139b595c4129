"""The log: immutable flat columns with episode offsets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gym_ope.batches import Array, Batch, Space


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    """Episodes stored one row a step; episode i is rows `offsets[i]:offsets[i + 1]`."""

    offsets: Array
    observations: Batch
    actions: Array
    rewards: Array
    next_observations: Batch
    terminated: Array
    truncated: Array
    observation_space: Space
    action_space: Space
    horizon: int
    # None where no step has one; NaN marks a single step whose propensity is unknown.
    log_propensities: Array | None = None
    # (N, A) for Discrete actions: the behaviour policy's whole distribution, where recorded.
    behaviour_probabilities: Array | None = None
    # The log-propensity of a fresh draw from the declared behaviour policy; NaN where the
    # logged action is known to be that policy's own draw.
    reference_log_propensities: Array | None = None
    masks: Array | None = None
    infos: Mapping[str, Array] = field(default_factory=dict)
    env_id: str | None = None
    # The least and greatest reward that one step can pay, where the env or the user says.
    reward_range: tuple[float, float] | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def n_steps(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    @cached_property
    def episodes(self) -> Array:
        """Each row's episode number."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def steps(self) -> Array:
        """Each row's step within its episode."""
        return np.arange(self.n_steps) - np.repeat(self.offsets[:-1], self.lengths)

    @cached_property
    def finished(self) -> Array:
        """For each episode, whether it terminated or reached the horizon."""
        return np.asarray(self.terminated[self.offsets[1:] - 1] | (self.lengths >= self.horizon))
