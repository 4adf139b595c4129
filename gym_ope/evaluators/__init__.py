"""The evaluators. Each works with no arguments and has `evaluate(data, policy, gamma=, seed=)`."""

from gym_ope.evaluators.auto import Auto, evaluate, fit
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.comparison import compare
from gym_ope.evaluators.confounding import sensitivity
from gym_ope.evaluators.distribution import return_distribution
from gym_ope.evaluators.doubly_robust import DR, MRDR
from gym_ope.evaluators.fqe import FQE
from gym_ope.evaluators.given import dr_value
from gym_ope.evaluators.importance import IS, PDIS
from gym_ope.evaluators.magic import MAGIC
from gym_ope.evaluators.marginal import DoubleRL, DualDICE
from gym_ope.evaluators.mixture import GreedyMoE, MCTSMoE
from gym_ope.evaluators.planning import plan_logging
from gym_ope.evaluators.rollout import ModelRollout
from gym_ope.evaluators.scope import SCOPE

__all__ = [
    "DR",
    "FQE",
    "IS",
    "MAGIC",
    "MRDR",
    "PDIS",
    "SCOPE",
    "Auto",
    "DoubleRL",
    "DualDICE",
    "Evaluator",
    "GreedyMoE",
    "MCTSMoE",
    "ModelRollout",
    "compare",
    "dr_value",
    "evaluate",
    "fit",
    "plan_logging",
    "return_distribution",
    "sensitivity",
]
