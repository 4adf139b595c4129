"""The episode so far, for functions that name a `history` parameter."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, map_leaves
from gym_ope.errors import PolicyError
from gym_ope.policies.base import Context


class Step(NamedTuple):
    observation: Any
    action: Any


class History(Sequence[Step]):
    """The earlier (observation, action) pairs of an episode, oldest first.

    The histories of one episode share a list, so each step adds constant time and memory.
    """

    def __init__(self, steps: list[Step]) -> None:
        self._steps, self._length = steps, len(steps)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        picked = range(self._length)[index]
        return [self._steps[i] for i in picked] if isinstance(index, slice) else self._steps[picked]

    def extended(self, step: Step) -> "History":
        branches = len(self._steps) > self._length
        steps = self._steps[: self._length] if branches else self._steps
        steps.append(step)
        return History(steps)


def advance(context: Context) -> tuple[Array, Batch]:
    """Each row's history, and the memory from which the next one is built."""
    histories = np.fromiter((History([]) for _ in range(len(context))), object)
    if (rows := np.flatnonzero(context.steps)).size:
        require_memory(context)
        past = context.take(rows)
        earlier, observations = past.memory
        steps = map(Step, elements(observations), elements(past.previous_actions))
        histories[rows] = np.fromiter(map(History.extended, earlier, steps), object)
    return histories, (histories, map_leaves(np.array, context.observations))


def require_memory(context: Context) -> None:
    if context.memory is None and context.steps.any():
        raise PolicyError(
            "The policy depends on the episode so far, but was asked about a later step without "
            "its memory. Use replay for a log, or hand back the memory of the previous decision."
        )


def elements(batch: Batch) -> list[Any]:
    """The rows of a batch, as an env would return them one by one."""
    if isinstance(batch, dict):
        columns = [elements(part) for part in batch.values()]
        return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(batch, tuple):
        return list(zip(*map(elements, batch), strict=True))
    return list(batch.tolist() if batch.ndim == 1 else batch)
