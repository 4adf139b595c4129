"""The evaluators. Each works with no arguments and has `evaluate(data, policy, gamma=, seed=)`."""

from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.importance import IS, PDIS

__all__ = ["IS", "PDIS", "Evaluator"]
