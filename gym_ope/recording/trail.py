"""The steps of a single env, noted at the least cost and turned into columns later."""

from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.recording.facts import Facts
from gym_ope.recording.frozen import thaw, thaw_optional
from gym_ope.recording.steps import Steps, filled

_WIDTH = 4


class _Extras(NamedTuple):
    """The columns that most logs lack, frozen."""

    log_propensity: Any = None
    reference_log_propensity: Any = None
    mask: Any = None
    infos: Any = None


class Trail:
    """Each step adds its action, probabilities, reward and next observation to `records`.

    That list is flat, so it gives the garbage collector no work. What only some steps have is
    noted apart, by row.
    """

    def __init__(self, facts: Facts) -> None:
        self.records: list[Any] = []
        self._facts = facts
        self._starts: dict[int, tuple[int, Any]] = {}
        self._endings: list[tuple[int, Any, Any]] = []
        self._extras: dict[int, tuple[Any, ...]] = {}

    def begin(self, episode: int, observation: Any) -> None:
        """The coming step is the first of `episode`."""
        self._starts[len(self.records) // _WIDTH] = episode, observation

    def end(self, terminated: Any, truncated: Any) -> None:
        """The latest step ended its episode."""
        self._endings.append((len(self.records) // _WIDTH - 1, bool(terminated), bool(truncated)))

    def add_extras(self, *extras: Any) -> None:
        """The latest step has these fields of `_Extras`."""
        self._extras[len(self.records) // _WIDTH - 1] = extras

    def pack(self) -> Steps:
        """The columns of the steps so far, which the caller then clears from `records`."""
        records = self.records
        actions, probabilities, rewards, following = (records[i::_WIDTH] for i in range(_WIDTH))
        n_rows, space = len(actions), self._facts.observation_space
        # One row more than there are steps: where the next records will take up.
        observations = [None, *following]
        for row, (_, observation) in self._starts.items():
            observations[row] = observation
        ids = [episode for episode, _ in self._starts.values()]
        flags = np.zeros((2, n_rows), bool)
        for row, *ending in self._endings:
            flags[:, row] = ending
        extras = self._extra_columns(n_rows)
        steps = Steps(
            np.repeat(ids, np.diff([*self._starts, n_rows])),
            thaw(observations[:-1], space),
            thaw(actions, self._facts.action_space),
            np.fromiter(rewards, float, n_rows),
            thaw(following, space),
            flags[0],
            flags[1],
            _numbers(extras.log_propensity),
            thaw_optional(probabilities, np.nan),
            _numbers(extras.reference_log_propensity),
            thaw_optional(extras.mask, True),
            filled(extras.infos, [1] * n_rows) if any(extras.infos) else None,
        )
        self._starts, self._endings, self._extras = {0: (ids[-1], observations[-1])}, [], {}
        return steps

    def _extra_columns(self, n_rows: int) -> _Extras:
        if not self._extras:
            return _Extras([], [], [], [])
        blank = _Extras()
        return _Extras(*zip(*[self._extras.get(row, blank) for row in range(n_rows)], strict=True))


def _numbers(frozen: list[bytes | None]) -> Array | None:
    column = thaw_optional(frozen, np.nan)
    return None if column is None else column[:, 0]
