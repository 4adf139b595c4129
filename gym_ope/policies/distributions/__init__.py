"""Batched action distributions, in NumPy and in the env's own units."""

from gym_ope.policies.distributions.base import Distribution, join
from gym_ope.policies.distributions.composite import (
    Sampled,
    point_mass,
    uniform,
    with_epsilon,
    with_noise,
)
from gym_ope.policies.distributions.continuous import ClippedGaussian, SquashedGaussian
from gym_ope.policies.distributions.discrete import Categorical, Factored, from_logits

__all__ = [
    "Categorical",
    "ClippedGaussian",
    "Distribution",
    "Factored",
    "Sampled",
    "SquashedGaussian",
    "from_logits",
    "join",
    "point_mass",
    "uniform",
    "with_epsilon",
    "with_noise",
]
