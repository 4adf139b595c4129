"""Evidence, and the intervals and verdicts that follow from it. This room sees only arrays."""

from gym_ope.inference.estimate import Estimate
from gym_ope.inference.evidence import Bound, Check, Concern, Evidence
from gym_ope.inference.uncertainty import Uncertainty

__all__ = ["Bound", "Check", "Concern", "Estimate", "Evidence", "Uncertainty"]
