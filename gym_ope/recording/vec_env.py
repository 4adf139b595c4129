"""Recording from an SB3 `VecEnv`, beneath the wrappers that prepare observations for a network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
)

from gym_ope.batches import Array, Batch, map_leaves
from gym_ope.recording.buffers import VectorEpisodeBuffer
from gym_ope.recording.metadata import raw_layer, vector_mask_reader
from gym_ope.recording.steps import pick_infos
from gym_ope.recording.vector import Driver, FinalObservations, VectorRecorder


class VecEnvDriver(Driver):
    """Drives a `VecEnv`, and records its raw layer.

    That layer has its own methods intercepted: one more wrapper in the chain would break
    SB3's `sync_envs_normalization`, which walks a training and an evaluation env in step.
    """

    def __init__(self, venv: VecEnv, buffer: VectorEpisodeBuffer) -> None:
        self.env, self._buffer, self._raw = venv, buffer, raw_layer(venv)
        self._finals = FinalObservations(venv, self._raw.observation_space)
        self._read_masks = vector_mask_reader(venv, venv.action_space)

    def reset(self) -> Any:
        with intercepting(self._raw, "reset", self.after_reset):
            observations = self.env.reset()
        self._note_shown(observations)
        return observations

    def step_wait(self) -> Any:
        with intercepting(self._raw, "step_wait", self.after_step):
            result = self.env.step_wait()
        self._note_shown(result[0])
        self._buffer.episodes.write_if_due()
        return result

    def after_reset(self, observations: Batch, rows: Array | None = None) -> None:
        self._observe(map_leaves(np.array, observations), self.env.unwrapped.reset_infos)
        self._buffer.begin(rows)

    def after_step(self, result: Any) -> None:
        observations, rewards, dones, infos = result
        observations = finals = map_leaves(np.array, observations)
        (ended,) = np.nonzero(dones)
        truncated, latest = np.zeros(len(dones), bool), list(infos)
        if len(ended):
            ends = [infos[row]["terminal_observation"] for row in ended]
            finals = self._finals.restore(observations, ended, ends)
            for row in ended:
                truncated[row] = infos[row].get("TimeLimit.truncated", False)
                latest[row] = self.env.unwrapped.reset_infos[row]
        picked = pick_infos(infos, self._buffer.info_keys)
        terminated = np.logical_and(dones, ~truncated)
        self._buffer.record(np.array(rewards), finals, terminated, truncated, picked)
        self._observe(observations, latest)
        if len(ended):
            self._buffer.begin(ended)

    def start(self, seed: int) -> None:
        self.env.seed(seed)
        self.reset()

    def advance(self, actions: Array) -> None:
        self.env.step_async(actions)
        self.step_wait()

    def _observe(self, observations: Batch, infos: Sequence[Any]) -> None:
        self._buffer.observe(observations, self._read_masks(infos))

    def _note_shown(self, observations: Batch) -> None:
        if self._raw is not self.env and self._buffer.behaviour:
            self._buffer.shown = map_leaves(np.array, observations)


@contextmanager
def intercepting(owner: object, name: str, listener: Callable[..., None]) -> Iterator[None]:
    """Pass the result and the arguments of each call of one object's method to `listener`."""
    attributes, method = vars(owner), getattr(owner, name)
    earlier = attributes.get(name)

    def intercepted(*arguments: Any) -> Any:
        result = method(*arguments)
        listener(result, *arguments)
        return result

    attributes[name] = intercepted
    try:
        yield
    finally:
        if earlier is None:
            attributes.pop(name, None)
        else:
            attributes[name] = earlier


class RecordVecEnv(VectorRecorder, VecEnvWrapper):
    """What `RecordTrajectories` returns for an SB3 `VecEnv`."""

    _driver_class = VecEnvDriver

    def reset(self) -> Any:
        return self._driver.reset()

    def step_async(self, actions: Array) -> None:
        self._buffer.note_actions(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        return self._driver.step_wait()
