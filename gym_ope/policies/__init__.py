"""Policies: one batched protocol, and adapters for whatever the user already has."""

from gym_ope.policies.base import Context, Decision, Policy
from gym_ope.policies.batching import decide, replay
from gym_ope.policies.checking import check_policy
from gym_ope.policies.convert import as_policy, training_distribution
from gym_ope.policies.distributions import (
    Categorical,
    ClippedGaussian,
    Distribution,
    SquashedGaussian,
)

__all__ = [
    "Categorical",
    "ClippedGaussian",
    "Context",
    "Decision",
    "Distribution",
    "Policy",
    "SquashedGaussian",
    "as_policy",
    "check_policy",
    "decide",
    "replay",
    "training_distribution",
]
