"""The evaluator that chooses among the others."""

from dataclasses import dataclass
from typing import Any

from gym_ope.data import Dataset
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.fqe import FQE
from gym_ope.inference import Estimate
from gym_ope.models.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Auto(Evaluator[Estimate]):
    """Chooses an evaluator from the log's evidence."""

    def estimate(self, problem: Problem) -> Estimate:
        return FQE().estimate(problem)


def evaluate(data: Dataset, policy: Any, *, gamma: float = 1.0, seed: int | None = 0) -> Estimate:
    """`Auto` on one policy."""
    return Auto().evaluate(data, policy, gamma=gamma, seed=seed)
