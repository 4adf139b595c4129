"""`RecordTrajectories`, and how it records a single env."""

import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from numpy import asarray, ndarray  # a lookup in `np` at every step would show

from gym_ope.batches import Array
from gym_ope.data.dataset import PathName
from gym_ope.policies import Categorical, Context
from gym_ope.recording.behaviour import Behaviour, stated_logarithm
from gym_ope.recording.facts import Facts, describe, is_vec_env, layers
from gym_ope.recording.frozen import freezer, thaw, thaw_optional
from gym_ope.recording.masks import mask_reader
from gym_ope.recording.recorder import Recorder, follow
from gym_ope.recording.steps import Steps, chosen_keys, filled, pick_infos
from gym_ope.recording.tape import Tape
from gym_ope.recording.vector import RecordVectorEnv

_Known: TypeAlias = tuple[bytes | None, ...]  # one row of `Propensities`, frozen
_UNKNOWN = None, None, None


class RecordTrajectories(Recorder, gym.Wrapper[Any, Any, Any, Any]):
    """Log a Gymnasium env, a Gymnasium vector env or an SB3 `VecEnv`, and change nothing in it.

    The result is an env of the same kind, with `dataset`, `set_propensity` and `flush`. Each
    propensity is the one that held when the action was taken.

    Args:
        behaviour: The policy that acts: anything that `as_policy` takes.
        path: A directory, to which episodes are appended as they end.
        info_keys: The entries of each step's `info` to keep.
        horizon: The time limit, where it cannot be read from the env.

    >>> env = RecordTrajectories(gym.make("FrozenLake-v1"), np.full((16, 4), 0.25))
    >>> _ = env.reset(seed=0)
    >>> _ = env.step(2)
    >>> np.exp(env.dataset.log_propensities)
    array([0.25])
    """

    def __new__(cls, env: Any = None, *arguments: Any, **options: Any) -> Any:
        if isinstance(env, VectorEnv):
            return RecordVectorEnv(env, *arguments, **options)
        if is_vec_env(env):
            from gym_ope.recording.vec_env import RecordVecEnv

            return RecordVecEnv(env, *arguments, **options)
        return super().__new__(cls)

    def __init__(
        self,
        env: Any,
        behaviour: Any = None,
        *,
        path: PathName | None = None,
        info_keys: Sequence[str] = (),
        horizon: int | None = None,
    ) -> None:
        gym.Wrapper.__init__(self, env)
        facts = describe(env).with_horizon(horizon)
        self._info_keys = chosen_keys(info_keys)
        self._behaviour = follow(behaviour, facts)
        self._tape = Tape(facts, path, partial(_pack, facts))
        self._tape.close_with(self)
        self._records = self._tape.records
        self._freeze_observation = freezer(facts.observation_space)
        self._freeze_action = freezer(facts.action_space)
        self._read_mask = mask_reader(env)
        self._autoresets = any(isinstance(part, gym.wrappers.Autoreset) for part in layers(env))
        self._episode: int | None = None
        self._step = 0
        self._observation: Any = None
        self._mask: Array | None = None
        self._stated: _Known | None = None

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    def set_propensity(self, propensity: Any) -> None:
        """State the probability (density for a Box) with which the next action was chosen."""
        if self._episode is not None:
            value = propensity.item() if hasattr(propensity, "item") else propensity
            logarithm = stated_logarithm(
                value, self._tape.facts.action_space, self._episode, self._step
            )
            self._stated = struct.pack("d", logarithm), None, None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._end()
        result = self.env.reset(seed=seed, options=options)
        self._begin(*result)
        return result

    def step(self, action: Any) -> Any:
        if self._episode is None:
            result = self.env.step(action)
            if self._autoresets:
                self._begin(result[0], result[4])
            return result
        taken = self._freeze_action(action)
        known = _UNKNOWN if self._behaviour is None else self._witness(self._behaviour, taken)
        if self._stated is not None:
            known, self._stated = self._stated, None
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        before, self._observation = self._observation, self._freeze_observation(observation)
        # The fields of `Steps` in one flat list, which gives the garbage collector no work.
        self._records += (
            self._episode,
            before,
            taken,
            reward.item() if type(reward) is ndarray else reward,
            self._observation,
            terminated,
            truncated,
            known[0],
            known[1],
            known[2],
            None if self._mask is None else self._mask.tobytes(),
            pick_infos([info], self._info_keys) if self._info_keys else None,
        )
        self._step += 1
        if terminated or truncated:
            self._end()
        else:
            self._mask = self._read_mask(info)
        return result

    def close(self) -> None:
        """Write everything, with a running episode as an unfinished one, and close the env."""
        self._episode = None
        try:
            self._tape.close()
        finally:
            self.env.close()

    def _begin(self, observation: Any, info: dict[str, Any]) -> None:
        self._observation, self._mask = self._freeze_observation(observation), self._read_mask(info)
        self._episode, self._step, self._stated = self._tape.start(1)[0], 0, None
        if self._behaviour:
            self._behaviour.restart()

    def _end(self) -> None:
        episode, self._episode = self._episode, None
        if episode is not None:
            self._tape.end((episode,), self._step)
            self._tape.write_if_due()

    def _witness(self, behaviour: Behaviour, action: bytes) -> _Known:
        prediction = behaviour.policy.last_prediction
        if prediction is not behaviour.latest and prediction and behaviour.acts_itself:
            seen, drawn, distribution, _ = prediction
            # The usual case, spared the cost of one-row batches.
            if (
                type(distribution) is Categorical
                and distribution.rows is None
                and type(seen) is ndarray
                and seen.tobytes() == self._observation
                and drawn.tobytes() == action
                and not behaviour.policy.uses_memory
            ):
                behaviour.latest = prediction
                return None, asarray(distribution.table, float).tobytes(), None
        facts, masks = self._tape.facts, None if self._mask is None else self._mask[None]
        observations = thaw([self._observation], facts.observation_space)
        actions = thaw([action], facts.action_space)
        known = behaviour.recall(actions, observations) or behaviour.ask(
            Context(observations, np.array([self._step]), masks), None, actions
        )
        if behaviour.policy.samples_only:
            self._tape.forget_guesses()
        return tuple(None if part is None else part.astype(float).tobytes() for part in known)


def _pack(facts: Facts, records: list[Any]) -> Steps:
    width = len(Steps._fields)
    flat: Any = Steps._make(records[first::width] for first in range(width))
    n_rows = len(flat.episode)
    return Steps(
        np.fromiter(flat.episode, np.int64, n_rows),
        thaw(flat.observations, facts.observation_space),
        thaw(flat.actions, facts.action_space),
        np.fromiter(flat.rewards, float, n_rows),
        thaw(flat.next_observations, facts.observation_space),
        np.fromiter(flat.terminated, bool, n_rows),
        np.fromiter(flat.truncated, bool, n_rows),
        _numbers(flat.log_propensities),
        thaw_optional(flat.behaviour_probabilities, np.nan),
        _numbers(flat.reference_log_propensities),
        thaw_optional(flat.masks, True),
        filled(flat.infos, [1] * n_rows) if flat.infos[0] else None,
    )


def _numbers(frozen: list[bytes | None]) -> Array | None:
    column = thaw_optional(frozen, np.nan)
    return None if column is None else column[:, 0]
