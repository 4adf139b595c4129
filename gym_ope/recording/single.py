"""`RecordTrajectories`, and how it records a single env."""

import struct
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from numpy import ndarray  # a lookup in `np` at every step would show

from gym_ope.batches import Array
from gym_ope.data.dataset import PathName
from gym_ope.recording.behaviour import BehaviourTracker, stated_logarithm, tracker_for
from gym_ope.recording.buffers import EpisodeBuffer, Recorder
from gym_ope.recording.metadata import is_vec_env, layers, mask_reader
from gym_ope.recording.steps import chosen_keys, packer, pick_infos, unpack
from gym_ope.recording.vector import RecordVectorEnv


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
        self._episodes = EpisodeBuffer.of(env, horizon, path)
        metadata = self._episodes.metadata
        self._info_keys = chosen_keys(info_keys)
        self._behaviour = None if behaviour is None else tracker_for(behaviour, env)
        self._step_buffer = self._episodes.use_step_buffer()
        self._episodes.close_with(self)
        self._records = self._step_buffer.records
        self._pack_observation = packer(metadata.observation_space)
        self._pack_action = packer(metadata.action_space)
        self._read_mask = mask_reader(env)
        self._autoresets = any(isinstance(part, gym.wrappers.Autoreset) for part in layers(env))
        self._episode: int | None = None
        self._step = 0
        self._observation: Any = None
        self._mask: Array | None = None
        self._stated: bytes | None = None

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    def set_propensity(self, propensity: Any) -> None:
        """State the probability (density for a Box) with which the next action was chosen."""
        if self._episode is not None:
            value = propensity.item() if hasattr(propensity, "item") else propensity
            logarithm = stated_logarithm(
                value, self._episodes.metadata.action_space, self._episode, self._step
            )
            self._stated = struct.pack("d", logarithm)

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
        taken, behaviour = self._pack_action(action), self._behaviour
        probabilities = logarithm = reference = None
        if behaviour is not None:
            probabilities = behaviour.recall_probabilities(self._observation, taken)
            if probabilities is None:
                logarithm, probabilities, reference = self._propensities(behaviour, taken)
        if self._stated is not None:
            logarithm, probabilities, reference, self._stated = self._stated, None, None, None
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        observation = self._observation = self._pack_observation(observation)
        if type(reward) is ndarray:
            reward = reward.item()
        infos = pick_infos([info], self._info_keys) if self._info_keys else None
        self._records.extend((taken, probabilities, reward, observation))
        if logarithm or reference or infos or self._mask is not None:
            mask = None if self._mask is None else self._mask.tobytes()
            self._step_buffer.add_extras(logarithm, reference, mask, infos)
        self._step += 1
        if terminated or truncated:
            self._step_buffer.end(terminated, truncated)
            self._end()
            return result
        if self._episodes.skip_meter:
            self._episodes.tick(self._step)
        if info or self._mask is not None:  # a mask comes in the info, or at every step
            self._mask = self._read_mask(info)
        return result

    def close(self) -> None:
        """Write everything, with a running episode as an unfinished one, and close the env."""
        self._episode = None
        try:
            self._episodes.close()
        finally:
            self.env.close()

    def _begin(self, observation: Any, info: dict[str, Any]) -> None:
        self._observation, self._mask = self._pack_observation(observation), self._read_mask(info)
        self._episode, self._step, self._stated = self._episodes.start(1)[0], 0, None
        self._step_buffer.begin(self._episode, self._observation)
        if self._behaviour:
            self._behaviour.restart()

    def _end(self) -> None:
        episode, self._episode = self._episode, None
        if episode is not None:
            self._episodes.end((episode,), self._step)
            self._episodes.write_if_due()

    def _propensities(self, behaviour: BehaviourTracker, action: bytes) -> tuple[bytes | None, ...]:
        """One row of `Propensities`, packed."""
        metadata, masks = self._episodes.metadata, None if self._mask is None else self._mask[None]
        observations = unpack([self._observation], metadata.observation_space)
        actions = unpack([action], metadata.action_space)
        known = behaviour.recall(actions, observations) or behaviour.ask(
            (observations, np.array([self._step]), masks), None, actions
        )
        if behaviour.policy.samples_only:
            self._episodes.drop_propensities()
        return tuple(None if part is None else part.astype(float).tobytes() for part in known)
