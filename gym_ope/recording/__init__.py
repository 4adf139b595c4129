"""Ways to get a log: wrap an env, let `collect` run a policy, or watch an SB3 model train."""

from typing import TYPE_CHECKING, Any

from gym_ope.recording.collection import collect
from gym_ope.recording.single import RecordTrajectories

if TYPE_CHECKING:
    from gym_ope.recording.training import RecordTraining

__all__ = ["RecordTraining", "RecordTrajectories", "collect"]


def __getattr__(name: str) -> Any:
    if name != "RecordTraining":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gym_ope.recording.training import RecordTraining  # loads torch

    return RecordTraining
