"""Ways to get a log: wrap an env, let `collect` run a policy, or watch an SB3 model train."""

from gym_ope.recording.collection import collect
from gym_ope.recording.single import RecordTrajectories

__all__ = ["RecordTrajectories", "collect"]
