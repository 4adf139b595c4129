"""Score evaluators on tasks whose answers are known. Run `python -m gym_ope.benchmark`."""

from gym_ope.benchmark.suite import run
from gym_ope.benchmark.tasks import Task, task_names

__all__ = ["Task", "run", "task_names"]
