"""Recording from a Gymnasium vector env, in any autoreset mode."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from gym_ope.batches import Array, map_leaves
from gym_ope.data.dataset import PathName
from gym_ope.recording.endings import Endings
from gym_ope.recording.lanes import Lanes, Outcome
from gym_ope.recording.masks import lane_mask_reader
from gym_ope.recording.recorder import LaneRecorder, follow
from gym_ope.recording.steps import pick_infos
from gym_ope.recording.tape import Tape


class VectorFeed:
    """Runs a vector env, and tells `lanes` what happens in it."""

    def __init__(self, env: VectorEnv[Any, Any, Any], lanes: Lanes) -> None:
        self.env, self._lanes = env, lanes
        # In older Gymnasiums, and in ALE, vector envs of one class share their metadata.
        stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))
        self._read_masks = lane_mask_reader(env, env.single_action_space)
        is_array = env.single_observation_space.shape is not None
        self._copy: Any = np.array if is_array else partial(map_leaves, np.array)
        self._ended: Array = np.zeros(0, np.int64)
        if self._mode is AutoresetMode.SAME_STEP:
            self._endings = Endings(env, env.single_observation_space)

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = (options or {}).get("reset_mask")  # the env removes it from the options
        observations, infos = result = self.env.reset(seed=seed, options=options)
        masks, rows = self._read_masks(infos), None
        if mask is not None:
            rows = np.flatnonzero(mask)
            if masks is not None and self._lanes.masks is not None:
                masks = np.where(np.reshape(mask, (-1, 1)), masks, self._lanes.masks)
        self._ended = self._ended[:0] if rows is None else np.setdiff1d(self._ended, rows)
        self._lanes.show(self._copy(observations), masks)
        self._lanes.begin(rows)
        return result

    def step(self, actions: Any) -> Any:
        lanes = self._lanes
        observations, rewards, terminated, truncated, infos = result = self.env.step(actions)
        observations = finals = self._copy(observations)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        own_infos = _by_lane(infos, lanes.info_keys, len(lanes)) if lanes.info_keys else []
        restarting = self._ended
        if self._mode is AutoresetMode.SAME_STEP:
            (restarting,) = (terminated | truncated).nonzero()
            if len(restarting):
                finals = self._restore(observations, restarting, infos, own_infos)
        picked = pick_infos(own_infos, lanes.info_keys) if own_infos else None
        ended = lanes.record(Outcome(np.array(rewards), finals, terminated, truncated, picked))
        if self._mode is AutoresetMode.NEXT_STEP:
            self._ended = ended
        lanes.show(observations, self._read_masks(infos))
        if len(restarting):
            lanes.begin(restarting)
        lanes.tape.write_if_due()
        return result

    def start(self, seed: int) -> None:
        self.reset(seed)

    def advance(self, actions: Array) -> None:
        """Step, and reset where the env would not."""
        self.step(actions)
        if self._mode is AutoresetMode.DISABLED and not self._lanes.live.all():
            self.reset(options={"reset_mask": ~self._lanes.live})

    def _restore(self, observations: Any, rows: Array, infos: Any, own_infos: list[Any]) -> Any:
        """The ended episodes' last observations and infos, which a same-step reset sets aside."""
        aside = _by_lane(infos, ("final_obs", "final_info"), len(self._lanes))
        for row in rows if own_infos else ():
            own_infos[row] = aside[row].get("final_info", {})
        return self._endings.restore(observations, rows, [aside[row]["final_obs"] for row in rows])


def _by_lane(infos: Any, keys: Sequence[str], n_lanes: int) -> list[dict[str, Any]]:
    """One info dict a lane, holding those of `keys` that the lane really set."""
    if not isinstance(infos, Mapping):
        return list(infos)
    lanes: list[dict[str, Any]] = [{} for _ in range(n_lanes)]
    for key in set(keys).intersection(infos):
        values = infos[key]
        if isinstance(values, Mapping):
            values = _by_lane(values, [name for name in values if name[:1] != "_"], n_lanes)
        for lane in np.flatnonzero(infos.get(f"_{key}", np.ones(n_lanes))):
            lanes[lane][key] = values[lane]
    return lanes


class RecordVectorEnv(LaneRecorder, VectorWrapper):
    """What `RecordTrajectories` returns for a Gymnasium vector env."""

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        behaviour: Any = None,
        *,
        path: PathName | None = None,
        info_keys: Sequence[str] = (),
        horizon: int | None = None,
    ) -> None:
        VectorWrapper.__init__(self, env)
        tape = Tape.of(env, horizon, path)
        self._open(tape, env.num_envs, follow(behaviour, tape.facts), info_keys)
        self._feed = VectorFeed(env, self._lanes)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self._feed.reset(seed, options)

    def step(self, actions: Any) -> Any:
        self._lanes.witness(actions)
        return self._feed.step(actions)

    def close(self, **options: Any) -> None:
        try:
            self._lanes.close()
        finally:
            self.env.close(**options)

    def __getattr__(self, name: str) -> Any:
        """Methods such as `call` and `get_attr` keep working on the wrapped env."""
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        if name.startswith(("step_", "reset_")):
            raise AttributeError(f"{name} would bypass the recorder. Call step or reset.")
        return getattr(self.env, name)
