"""The episodes that run side by side in a batch of envs, one in each lane."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch
from gym_ope.recording.behaviour import UNKNOWN, Behaviour, Propensities, View, stated_logarithm
from gym_ope.recording.steps import IDLE, Steps
from gym_ope.recording.tape import Tape


class Outcome(NamedTuple):
    """What one step gave in each lane, as arrays that nobody else holds."""

    rewards: Array
    next_observations: Batch
    terminated: Array
    truncated: Array
    infos: dict[str, Array] | None = None


class Lanes:
    """Numbers the episodes and puts their steps on a tape.

    For each step: `show` the observations, `choose` or `witness` the actions, `record` the
    outcome, and `begin` the next episodes. With `quotas`, lane i logs its first `quotas[i]`.
    """

    def __init__(
        self,
        tape: Tape,
        n_lanes: int,
        behaviour: Behaviour | None = None,
        info_keys: Sequence[str] = (),
        quotas: Array | None = None,
    ) -> None:
        self.tape, self.behaviour, self.info_keys = tape, behaviour, info_keys
        self.quotas = np.full(n_lanes, 2**62) if quotas is None else quotas.copy()
        self._strides = np.zeros(n_lanes, np.int64)  # 1 where an episode is running
        self.steps = np.zeros(n_lanes, np.int64)
        self.episodes = np.full(n_lanes, IDLE)
        self.n_logging = 0
        self.observations: Batch = None
        self.masks: Array | None = None
        # What the loop sees, where wrappers above the log change the observations.
        self.shown: Batch = None
        self._reads_shown = behaviour is not None and behaviour.reads_shown
        # A user's loop calls the policy's `predict`, which must hear of each new episode.
        self._predictor = behaviour if quotas is None else None
        space = tape.facts.action_space
        self._action_type, self._action_shape = space.dtype, (n_lanes, *(space.shape or ()))
        self._stated: Propensities | None = None
        self._pending: tuple[Array, Propensities] | None = None

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def live(self) -> Array:
        return self._strides.astype(bool)

    def begin(self, rows: Array | None = None) -> None:
        """Start episodes in the lanes with these indices, or in all; running ones are cut off."""
        if self._predictor:
            self._predictor.restart(rows)
        rows = np.arange(len(self)) if rows is None else rows
        if np.count_nonzero(self._strides[rows]):
            self._stop(rows)
        self._strides[rows] = 1
        logged = rows[self.quotas[rows] > 0]
        if not len(logged):
            return
        self.quotas[logged] -= 1
        self.episodes = self.episodes.copy()  # the tape's records hold the old one
        ids = self.tape.start(len(logged))
        self.episodes[logged] = np.arange(ids.start, ids.stop)
        self.n_logging += len(logged)

    def show(self, observations: Batch, masks: Array | None) -> None:
        self.observations, self.masks = observations, masks

    def set_propensity(self, propensities: Any) -> None:
        values = np.asarray(propensities, np.float64).ravel()
        if len(values) not in (1, len(self)):
            raise ValueError(
                f"Got {len(values)} propensities. Give one for each of {len(self)} envs."
            )
        values, logarithms = np.resize(values, len(self)), np.full(len(self), np.nan)
        space = self.tape.facts.action_space
        for lane in np.flatnonzero(self.live):
            where = self.episodes[lane], self.steps[lane]
            logarithms[lane] = stated_logarithm(values[lane], space, *where)
        self._stated = Propensities(logarithms)

    def choose(self, rng: np.random.Generator) -> Array:
        """Draw the next actions from the behaviour policy. At least one lane must be logging."""
        assert self.behaviour is not None
        # A lane past its quota may take any action, unless there is a mask to obey.
        asked = self.episodes != IDLE if self.masks is None else self.live
        self._pending = self.behaviour.choose(self._view(), _some(asked), rng)
        return self._pending[0].copy()

    def witness(self, actions: Array, known: Propensities | None = None) -> None:
        """Note the actions that the user's loop is about to take."""
        stated, self._stated = self._stated, None
        if not self.n_logging:
            return
        actions = np.array(actions, self._action_type).reshape(self._action_shape)
        if self.behaviour:
            known = self.behaviour.recall(actions, self.observations, self.shown)
            known = known or self.behaviour.ask(self._view(), _some(self.live), actions)
            if self.behaviour.policy.samples_only:
                self.tape.forget_guesses()
        self._pending = actions, stated or known or UNKNOWN

    def record(self, outcome: Outcome) -> Array:
        """Log the step, and return the lanes whose episode it ended."""
        rewards, next_observations, terminated, truncated, infos = outcome
        pending, self._pending = self._pending, None
        if pending:
            actions, known = pending
            transition = self.observations, actions, rewards, next_observations
            steps = Steps._make(
                (self.episodes, *transition, terminated, truncated, *known, self.masks, infos)
            )
            is_sparse = len(rewards) > max(2 * self.n_logging, 16)
            self.tape.records.append(steps.without_idle() if is_sparse else steps)
        self.steps = self.steps + self._strides
        (ended,) = (terminated | truncated).nonzero()
        if self.tape.clock and self._strides[0] and 0 not in ended:
            self.tape.tick(int(self.steps[0]))
        if len(ended):
            if self._predictor:
                self._predictor.restart(ended)
            self._stop(ended)
        return ended

    def close(self) -> None:
        self._stop(np.arange(len(self)))
        self.tape.close()

    @property
    def wants_more(self) -> bool:
        return bool(self.n_logging or self.quotas.any())

    def _view(self) -> View:
        observations = self.shown if self._reads_shown else self.observations
        return observations, self.steps, self.masks

    def _stop(self, rows: Array) -> None:
        logged = rows[self.episodes[rows] != IDLE]
        if len(logged):
            self.tape.end(self.episodes[logged].tolist(), sum(self.steps[logged].tolist()))
            self.episodes = self.episodes.copy()
            self.episodes[logged] = IDLE
            self.n_logging -= len(logged)
        self.steps = self.steps.copy()
        self.steps[rows] = self._strides[rows] = 0


def _some(flags: Array) -> Array | None:
    return None if np.count_nonzero(flags) == len(flags) else flags
