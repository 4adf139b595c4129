"""`RecordTraining`: log what an SB3 model does while it learns."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from gym_ope.batches import Array, Batch, Space
from gym_ope.data.dataset import PathName
from gym_ope.errors import LogError, UnknownProbabilitiesError
from gym_ope.extras import private
from gym_ope.policies import training_distribution
from gym_ope.policies.sb3.inputs import UNDERSTOOD
from gym_ope.recording.behaviour import UNKNOWN, Propensities, propensities
from gym_ope.recording.buffers import EpisodeBuffer, Recorder, VectorEpisodeBuffer
from gym_ope.recording.metadata import caller, layers, raw_layer
from gym_ope.recording.vec_env import RecordVecEnv, VecEnvDriver, intercepting


class RecordTraining(Recorder, BaseCallback):
    """A callback for `model.learn` that logs each step with the propensity then in force.

    That covers the warm-up, the epsilon schedule and Gaussian action noise. Observations and
    rewards are the raw ones, from beneath `VecNormalize` and `VecFrameStack`. The arguments are
    those of `RecordTrajectories`.

    >>> from stable_baselines3 import DQN
    >>> recorder = RecordTraining()
    >>> _ = DQN("MlpPolicy", "CartPole-v1", learning_starts=100).learn(8, callback=recorder)
    >>> np.exp(recorder.dataset.log_propensities[:3])
    array([0.5, 0.5, 0.5])
    """

    def __init__(
        self,
        path: PathName | None = None,
        *,
        info_keys: Sequence[str] = (),
        horizon: int | None = None,
    ) -> None:
        super().__init__()
        self._path, self._info_keys, self._horizon = path, info_keys, horizon
        self._buffer: VectorEpisodeBuffer | None = None
        self._listening = ExitStack()
        self._left_at: Batch = None
        self._borrowed_at = -1
        self._has_warned = False

    @property
    def _episodes(self) -> EpisodeBuffer:  # type: ignore[override]
        if self._buffer is None:
            raise LogError("The log is empty. Pass this callback to model.learn first.")
        return self._buffer.episodes

    @property
    def _shown(self) -> Batch:
        """What the model last saw. No callback is told before the first step."""
        return private(self.model, "_last_obs")

    def close(self) -> None:
        """Write the episodes that were running when `learn` returned, as unfinished ones."""
        self._listening.close()
        self._left_at = None
        if self._buffer is not None:
            self._buffer.close()

    def _on_training_start(self) -> None:
        if self.locals.get("async_eval") is not None:
            raise LogError("async_eval steps its envs where no callback sees them. Leave it out.")
        self._listening.close()
        self._borrowed_at = -1
        env, raw = self.training_env, raw_layer(self.training_env)
        if self._buffer is None or self._shown is not self._left_at:
            self._buffer = self._new_buffer(env)
            self._driver = VecEnvDriver(env, self._buffer)
            if (first := _unprepared(self._shown, env)) is not None:
                self._driver.after_reset(first, self._envs_at_start(env))
        listen = self._listening.enter_context
        # A VecNormalize passes actions on unchanged, and must stay picklable for checkpoints.
        acting = env.venv if isinstance(env, VecNormalize) else env
        listen(intercepting(acting, "step_async", self._after_actions))
        listen(intercepting(raw, "step_wait", self._driver.after_step))
        listen(intercepting(raw, "reset", self._after_reset))

    def _on_step(self) -> bool:
        self._episodes.write_if_due()
        return True

    def _on_training_end(self) -> None:
        """Running episodes stay open, since `learn(reset_num_timesteps=False)` carries them on."""
        self._listening.close()
        self._left_at = self._shown
        self.flush()

    def _new_buffer(self, env: VecEnv) -> VectorEpisodeBuffer:
        if self._buffer is None:
            episodes = EpisodeBuffer.of(raw_layer(env), self._horizon, self._path)
            episodes.close_with(self)
            self._metadata = episodes.metadata
        elif EpisodeBuffer.of(raw_layer(env), self._horizon, None).metadata == self._metadata:
            episodes = self._episodes
            self._buffer.close()
        else:
            raise LogError("This callback has logged another env. Make a new one for this env.")
        return VectorEpisodeBuffer(episodes, env.num_envs, info_keys=self._info_keys)

    def _envs_at_start(self, env: VecEnv) -> Array:
        """The envs at the start of an episode. Others are logged from their next one."""
        call = caller(env)
        if self.model.num_timesteps and call and all(call("has_wrapper_attr", "_elapsed_steps")):
            return np.flatnonzero(np.equal(env.get_attr("_elapsed_steps"), 0))
        return np.arange(0 if self.model.num_timesteps else env.num_envs)

    def _after_reset(self, observations: Batch) -> None:
        # Someone else, such as an EvalCallback, acts in the env until the model steps again.
        self._borrowed_at = self.model.num_timesteps
        self._driver.after_reset(observations)

    def _after_actions(self, _: None, actions: Array) -> None:
        assert self._buffer is not None
        actions = _on_bounds(actions, self._episodes.metadata.action_space)
        is_borrowed = self.model.num_timesteps == self._borrowed_at
        known = UNKNOWN if is_borrowed else self._propensities(actions, self._buffer.masks)
        self._buffer.note_actions(actions, known)

    def _propensities(self, actions: Array, masks: Array | None) -> Propensities:
        masks = masks if self.locals.get("use_masking") else None
        try:
            drawn = training_distribution(self.model, self._shown, masks, stepped=False)
        except UnknownProbabilitiesError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"Logging without propensities. {error}", stacklevel=2)
            return UNKNOWN
        return propensities(drawn, actions)


def _on_bounds(actions: Array, space: Space) -> Array:
    """SB3 rescales clipped actions, and rounding moves them off the bound that holds their mass."""
    if not (isinstance(space, spaces.Box) and space.is_bounded()):
        return actions
    actions = np.asarray(actions, space.dtype).reshape(-1, *space.shape)
    slack = 2 * np.spacing(np.maximum(np.abs(space.low), np.abs(space.high)))
    actions = np.where(actions >= space.high - slack, space.high, actions)
    return np.where(actions <= space.low + slack, space.low, actions)


def _unprepared(observations: Batch, env: VecEnv) -> Batch:
    """The raw observations behind those of a reset that came before any callback could listen.

    None if a custom wrapper may have changed them. Each env is then logged from its next episode.
    """
    raw = raw_layer(env)
    for layer in takewhile(lambda layer: layer is not raw, layers(env)):
        space = layer.venv.observation_space
        if isinstance(layer, VecNormalize):
            observations = layer.get_original_obs()
        elif observations is None or type(layer) not in UNDERSTOOD | {RecordVecEnv}:
            observations = None
        elif isinstance(layer, VecFrameStack):
            observations = _newest_frame(observations, layer.stacked_obs, space)
        elif isinstance(layer, VecTransposeImage) and not layer.skip:
            observations = _channels_last(observations, getattr(layer, "image_space_keys", []))
    return observations


def _newest_frame(stacked: Batch, stacker: Any, space: Any) -> Batch:
    if isinstance(stacked, dict):
        parts = stacker.sub_stacked_observations
        return {key: _newest_frame(stacked[key], parts[key], space[key]) for key in stacked}
    if stacker.channels_first:
        return stacked[:, -space.shape[0] :]
    return stacked[..., -space.shape[-1] :]


def _channels_last(images: Batch, keys: list[str]) -> Batch:
    if isinstance(images, dict):
        return images | {key: _channels_last(images[key], []) for key in keys}
    return np.moveaxis(images, 1, -1)
