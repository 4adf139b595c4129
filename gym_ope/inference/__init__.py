"""Estimates, intervals and diagnostics. This room sees only arrays."""

from gym_ope.inference.estimate import Concern, Estimate
from gym_ope.inference.uncertainty import Uncertainty

__all__ = ["Concern", "Estimate", "Uncertainty"]
