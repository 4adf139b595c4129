"""The last observation of an episode, which a vector env's own reset may have overwritten."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from gym_ope.batches import Array, Batch, Space, leaves, map_leaves, stack, take
from gym_ope.errors import LogError
from gym_ope.recording.facts import caller, local_envs


class Endings:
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
        if not all(map(np.array_equal, leaves(ends), leaves(starts))):
            self._suspects = None
            return
        reals = [leaf for leaf in leaves(ends) if leaf.dtype.kind == "f"]
        suspects.update(b"".join(map(np.ndarray.tobytes, row)) for row in _rows(reals))
        if len(suspects) > 2:
            raise LogError(
                "Each episode's last observation equals the next one's first, as when an env "
                "reuses its observation array and reset overwrites it. Make the env return a "
                "copy, or wrap each sub-env in RecordTrajectories(env, path=...)."
            )


def _rows(columns: list[Array]) -> Any:
    return zip(*(column.reshape(len(column), -1) for column in columns), strict=True)


class _CopyingStep:
    """An env's `step` that hands out a copy of whatever an episode ends with."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._step = env.step

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        if result[2] or result[3]:
            return deepcopy(result[0]), *result[1:4], dict(result[4])
        return result
