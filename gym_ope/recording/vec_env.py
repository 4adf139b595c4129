"""Recording from an SB3 `VecEnv`, beneath the wrappers that prepare observations for a network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    is_vecenv_wrapped,
)

from gym_ope.batches import Array, Batch, map_leaves
from gym_ope.data.dataset import PathName
from gym_ope.policies import Policy
from gym_ope.policies.sb3.inputs import custom_wrappers
from gym_ope.recording.behaviour import Behaviour
from gym_ope.recording.endings import Endings
from gym_ope.recording.facts import layers
from gym_ope.recording.lanes import Lanes, Outcome
from gym_ope.recording.masks import lane_mask_reader
from gym_ope.recording.recorder import LaneRecorder
from gym_ope.recording.steps import pick_infos
from gym_ope.recording.tape import Tape

# Each target policy applies its own form of these, so the log holds what lies beneath them.
_PREPARING = (VecNormalize, VecFrameStack, VecTransposeImage)


def raw_layer(venv: VecEnv) -> VecEnv:
    preparing = [layer for layer in layers(venv) if isinstance(layer, _PREPARING)]
    return preparing[-1].venv if preparing else venv


def follow_through(obj: Any, venv: VecEnv) -> Behaviour:
    """A behaviour reads what `venv` returns, unless it is a `Policy` that prepares its own."""
    reads_shown = raw_layer(venv) is not venv and not _prepares_its_input(obj)
    options: dict[str, Any] = {}
    if isinstance(obj, BaseAlgorithm):
        options = {
            "vec_normalize": False if is_vecenv_wrapped(venv, VecNormalize) else None,
            "frame_stack": 1 if is_vecenv_wrapped(venv, VecFrameStack) else None,
            "wrapped": set(map(type, custom_wrappers(obj))) <= set(map(type, layers(venv))),
        }
    space = (venv if reads_shown else raw_layer(venv)).observation_space
    return Behaviour(obj, space, venv.action_space, reads_shown, **options)


def _prepares_its_input(obj: Any) -> bool:
    while isinstance(obj, Policy) and hasattr(obj, "base"):
        obj = obj.base
    inputs = getattr(obj, "inputs", None) if isinstance(obj, Policy) else None
    return inputs is not None and bool(inputs.normalised or inputs.n_frames > 1)


class VecFeed:
    """Runs a `VecEnv`, and tells `lanes` what its raw layer does.

    That layer is overheard through its own methods: one more wrapper in the chain would break
    SB3's `sync_envs_normalization`, which walks a training and an evaluation env in step.
    """

    def __init__(self, venv: VecEnv, lanes: Lanes) -> None:
        self.env, self._lanes, self._raw = venv, lanes, raw_layer(venv)
        self._endings = Endings(venv, self._raw.observation_space)
        self._read_masks = lane_mask_reader(venv, venv.action_space)

    def reset(self) -> Any:
        with overhearing(self._raw, "reset", self.hear_reset):
            observations = self.env.reset()
        self._note_shown(observations)
        return observations

    def step_wait(self) -> Any:
        with overhearing(self._raw, "step_wait", self.hear_step):
            result = self.env.step_wait()
        self._note_shown(result[0])
        self._lanes.tape.write_if_due()
        return result

    def hear_reset(self, observations: Batch, rows: Array | None = None) -> None:
        self._show(map_leaves(np.array, observations), self.env.unwrapped.reset_infos)
        self._lanes.begin(rows)

    def hear_step(self, result: Any) -> None:
        observations, rewards, dones, infos = result
        observations = finals = map_leaves(np.array, observations)
        (ended,) = np.nonzero(dones)
        truncated, latest = np.zeros(len(dones), bool), list(infos)
        if len(ended):
            ends = [infos[row]["terminal_observation"] for row in ended]
            finals = self._endings.restore(observations, ended, ends)
            for row in ended:
                truncated[row] = infos[row].get("TimeLimit.truncated", False)
                latest[row] = self.env.unwrapped.reset_infos[row]
        picked = pick_infos(infos, self._lanes.info_keys)
        terminated = np.logical_and(dones, ~truncated)
        self._lanes.record(Outcome(np.array(rewards), finals, terminated, truncated, picked))
        self._show(observations, latest)
        if len(ended):
            self._lanes.begin(ended)

    def start(self, seed: int) -> None:
        self.env.seed(seed)
        self.reset()

    def advance(self, actions: Array) -> None:
        self.env.step_async(actions)
        self.step_wait()

    def _show(self, observations: Batch, infos: Sequence[Any]) -> None:
        self._lanes.show(observations, self._read_masks(infos))

    def _note_shown(self, observations: Batch) -> None:
        if self._raw is not self.env and self._lanes.behaviour:
            self._lanes.shown = map_leaves(np.array, observations)


@contextmanager
def overhearing(owner: object, name: str, listener: Callable[..., None]) -> Iterator[None]:
    """Pass the result and the arguments of each call of one object's method to `listener`."""
    attributes, method = vars(owner), getattr(owner, name)
    earlier = attributes.get(name)

    def overheard(*arguments: Any) -> Any:
        result = method(*arguments)
        listener(result, *arguments)
        return result

    attributes[name] = overheard
    try:
        yield
    finally:
        if earlier is None:
            attributes.pop(name, None)
        else:
            attributes[name] = earlier


class RecordVecEnv(LaneRecorder, VecEnvWrapper):
    """What `RecordTrajectories` returns for an SB3 `VecEnv`."""

    def __init__(
        self,
        env: VecEnv,
        behaviour: Any = None,
        *,
        path: PathName | None = None,
        info_keys: Sequence[str] = (),
        horizon: int | None = None,
    ) -> None:
        VecEnvWrapper.__init__(self, env)
        tape = Tape.of(raw_layer(env), horizon, path)
        followed = None if behaviour is None else follow_through(behaviour, env)
        self._open(tape, env.num_envs, followed, info_keys)
        self._feed = VecFeed(env, self._lanes)

    def reset(self) -> Any:
        return self._feed.reset()

    def step_async(self, actions: Array) -> None:
        self._lanes.witness(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        return self._feed.step_wait()

    def close(self) -> None:
        try:
            self._lanes.close()
        finally:
            self.venv.close()
