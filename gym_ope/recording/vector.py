"""Recording from several envs at once, and from a Gymnasium vector env in any autoreset mode."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from gym_ope.batches import Array, Batch, Space, leaves, map_leaves, stack, take
from gym_ope.data.dataset import PathName
from gym_ope.errors import LogError
from gym_ope.recording.behaviour import tracker_for
from gym_ope.recording.buffers import EpisodeBuffer, Recorder, VectorEpisodeBuffer
from gym_ope.recording.metadata import caller, local_envs, raw_layer, vector_mask_reader
from gym_ope.recording.steps import pick_infos


class FinalObservations:
    """Puts final observations back in the place of the first ones that a vector env returns."""

    def __init__(self, env: Any, space: Space) -> None:
        self._space = space
        for part in local_envs(env):
            if not isinstance(vars(part).get("step"), _CopyingStep):
                vars(part)["step"] = _CopyingStep(part)
        # Another process cannot be made to copy, so it is watched until it is seen to.
        self._suspects: set[bytes] | None = set() if caller(env) and not local_envs(env) else None

    def restore(self, observations: Batch, rows: Array, finals: list[Any]) -> Batch:
        ends = stack(finals, self._space)
        if self._suspects is not None:
            self._watch(self._suspects, ends, take(observations, rows))

        def with_ends(column: Array, values: Array) -> Array:
            column = column.copy()
            column[rows] = values
            return column

        return map_leaves(with_ends, observations, ends)

    def _watch(self, suspects: set[bytes], ends: Batch, starts: Batch) -> None:
        if not all(map(np.array_equal, leaves(ends), leaves(starts), strict=True)):
            self._suspects = None
            return
        reals = [leaf.reshape(len(leaf), -1) for leaf in leaves(ends) if leaf.dtype.kind == "f"]
        suspects.update(b"".join(map(np.ndarray.tobytes, row)) for row in zip(*reals, strict=True))
        if len(suspects) > 2:
            raise LogError(
                "Each episode's last observation equals the next one's first, as when an env "
                "reuses its observation array and reset overwrites it. Make the env return a "
                "copy, or wrap each sub-env in RecordTrajectories(env, path=...)."
            )


class _CopyingStep:
    """An env's `step` that hands out a copy of whatever an episode ends with."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._step = env.step

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        if result[2] or result[3]:
            return deepcopy(result[0]), *result[1:4], dict(result[4])
        return result


class Driver(ABC):
    """Steps several envs, and tells a `VectorEpisodeBuffer` what happens in them."""

    env: Any  # the vector env, or the first of the single ones

    @abstractmethod
    def start(self, seed: int) -> None:
        """Reset every env."""

    @abstractmethod
    def advance(self, actions: Array) -> None:
        """Step, and reset where the envs would not."""


class VectorEnvDriver(Driver):
    """Drives a Gymnasium vector env."""

    def __init__(self, env: VectorEnv[Any, Any, Any], buffer: VectorEpisodeBuffer) -> None:
        self.env, self._buffer = env, buffer
        # In older Gymnasiums, and in ALE, vector envs of one class share their metadata.
        stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))
        self._read_masks = vector_mask_reader(env, env.single_action_space)
        is_array = env.single_observation_space.shape is not None
        self._copy: Any = np.array if is_array else partial(map_leaves, np.array)
        self._ended: Array = np.zeros(0, np.int64)
        if self._mode is AutoresetMode.SAME_STEP:
            self._finals = FinalObservations(env, env.single_observation_space)

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = (options or {}).get("reset_mask")  # the env removes it from the options
        observations, infos = result = self.env.reset(seed=seed, options=options)
        masks, rows = self._read_masks(infos), None
        if mask is not None:
            rows = np.flatnonzero(mask)
            if masks is not None and self._buffer.masks is not None:
                masks = np.where(np.reshape(mask, (-1, 1)), masks, self._buffer.masks)
        self._ended = self._ended[:0] if rows is None else np.setdiff1d(self._ended, rows)
        self._buffer.observe(self._copy(observations), masks)
        self._buffer.begin(rows)
        return result

    def step(self, actions: Any) -> Any:
        buffer = self._buffer
        observations, rewards, terminated, truncated, infos = result = self.env.step(actions)
        observations = finals = self._copy(observations)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        own_infos = _by_env(infos, buffer.info_keys, len(buffer)) if buffer.info_keys else []
        restarting = self._ended
        if self._mode is AutoresetMode.SAME_STEP:
            (restarting,) = (terminated | truncated).nonzero()
            if len(restarting):
                finals = self._restore(observations, restarting, infos, own_infos)
        picked = pick_infos(own_infos, buffer.info_keys) if own_infos else None
        ended = buffer.record(np.array(rewards), finals, terminated, truncated, picked)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._ended = ended
        buffer.observe(observations, self._read_masks(infos))
        if len(restarting):
            buffer.begin(restarting)
        buffer.episodes.write_if_due()
        return result

    def start(self, seed: int) -> None:
        self.reset(seed)

    def advance(self, actions: Array) -> None:
        self.step(actions)
        if self._mode is AutoresetMode.DISABLED and not self._buffer.live.all():
            self.reset(options={"reset_mask": ~self._buffer.live})

    def _restore(self, observations: Any, rows: Array, infos: Any, own_infos: list[Any]) -> Any:
        """The ended episodes' last observations and infos, which a same-step reset sets aside."""
        aside = _by_env(infos, ("final_obs", "final_info"), len(self._buffer))
        for row in rows if own_infos else ():
            own_infos[row] = aside[row].get("final_info", {})
        return self._finals.restore(observations, rows, [aside[row]["final_obs"] for row in rows])


def _by_env(infos: Any, keys: Sequence[str], n_envs: int) -> list[dict[str, Any]]:
    """One info dict an env, holding those of `keys` that the env really set."""
    if not isinstance(infos, Mapping):
        return list(infos)
    split: list[dict[str, Any]] = [{} for _ in range(n_envs)]
    for key in set(keys).intersection(infos):
        values = infos[key]
        if isinstance(values, Mapping):
            values = _by_env(values, [name for name in values if name[:1] != "_"], n_envs)
        for row in np.flatnonzero(infos.get(f"_{key}", np.ones(n_envs))):
            split[row][key] = values[row]
    return split


class VectorRecorder(Recorder):
    """What the wrappers of a vector env and of a `VecEnv` share."""

    _driver_class: Any

    def __init__(
        self,
        env: Any,
        behaviour: Any = None,
        *,
        path: PathName | None = None,
        info_keys: Sequence[str] = (),
        horizon: int | None = None,
    ) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._episodes = EpisodeBuffer.of(raw_layer(env), horizon, path)
        tracker = None if behaviour is None else tracker_for(behaviour, env)
        self._episodes.close_with(self)
        self._buffer = VectorEpisodeBuffer(self._episodes, env.num_envs, tracker, info_keys)
        self._driver = self._driver_class(env, self._buffer)

    def set_propensity(self, propensity: Any) -> None:
        """State the probability (density for a Box) of each env's next action."""
        self._buffer.set_propensity(propensity)

    def close(self, **options: Any) -> None:
        """Write everything, with running episodes as unfinished ones, and close the env."""
        try:
            self._buffer.close()
        finally:
            super().close(**options)  # type: ignore[misc]


class RecordVectorEnv(VectorRecorder, VectorWrapper):
    """What `RecordTrajectories` returns for a Gymnasium vector env."""

    _driver_class = VectorEnvDriver

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self._driver.reset(seed, options)

    def step(self, actions: Any) -> Any:
        self._buffer.note_actions(actions)
        return self._driver.step(actions)

    def __getattr__(self, name: str) -> Any:
        """Methods such as `call` and `get_attr` keep working on the wrapped env."""
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        if name.startswith(("step_", "reset_")):
            raise AttributeError(f"{name} would bypass the recorder. Call step or reset.")
        return getattr(self.env, name)
