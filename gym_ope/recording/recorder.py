"""What all recorders offer, whatever they wrap."""

from collections.abc import Sequence
from typing import Any

from gym_ope.data import Dataset
from gym_ope.recording.behaviour import Behaviour
from gym_ope.recording.facts import Facts
from gym_ope.recording.lanes import Lanes
from gym_ope.recording.steps import chosen_keys
from gym_ope.recording.tape import Tape


class Recorder:
    _tape: Tape

    @property
    def dataset(self) -> Dataset:
        """Every step recorded so far. Episodes that are running or were cut off are unfinished."""
        return self._tape.dataset()

    def flush(self) -> None:
        """Put every episode that has ended on disk. Without a `path` there is nothing to do."""
        self._tape.flush()


class LaneRecorder(Recorder):
    """A recorder of several envs at once."""

    def set_propensity(self, propensity: Any) -> None:
        """State the probability (density for a Box) of each env's next action."""
        self._lanes.set_propensity(propensity)

    def _open(
        self, tape: Tape, n_lanes: int, behaviour: Behaviour | None, info_keys: Sequence[str]
    ) -> None:
        self._tape = tape
        tape.close_with(self)
        self._lanes = Lanes(tape, n_lanes, behaviour, chosen_keys(info_keys))


def follow(obj: Any, facts: Facts) -> Behaviour | None:
    return None if obj is None else Behaviour(obj, facts.observation_space, facts.action_space)
