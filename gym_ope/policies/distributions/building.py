"""Certain, uniform and exploring distributions over any supported action space."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from gym_ope.batches import Array, Space
from gym_ope.policies.distributions.base import Distribution, Rowwise
from gym_ope.policies.distributions.composite import Mixture, Noisy
from gym_ope.policies.distributions.continuous import ClippedGaussian, UniformBox
from gym_ope.policies.distributions.discrete import (
    MANY_ACTIONS,
    Categorical,
    Certain,
    choices,
    from_parts,
    split_components,
)


def point_mass(actions: Array, space: Space) -> Rowwise:
    """Row i always takes `actions[i]`, clipped to the bounds of a Box."""
    if isinstance(space, Box):
        inside = np.minimum(np.maximum(actions, space.low), space.high)
        return ClippedGaussian(inside, np.zeros(()), space)
    if isinstance(space, Discrete) and space.n > MANY_ACTIONS:
        return Certain(actions, space)
    if isinstance(space, Discrete):
        return Categorical.greedy(actions - space.start, int(space.n), int(space.start))
    sizes, starts = choices(space)
    columns = actions.reshape(len(actions), len(sizes)).T
    parts = zip(columns, sizes, starts, strict=True)
    return from_parts([Categorical.greedy(a - start, size) for a, size, start in parts], space)


def uniform(n_rows: int, space: Space, masks: Array | None = None) -> Rowwise:
    """Every action of `space` that the masks allow is equally likely."""
    if isinstance(space, Box):
        return UniformBox(np.zeros((n_rows, *space.shape)), np.ones(()), space)
    if masks is None:
        rows = np.zeros(n_rows, np.int64)
        parts = [Categorical(np.full((1, size), 1 / size), rows) for size in choices(space)[0]]
    else:
        blocks = split_components(masks, space)
        parts = [Categorical(block / block.sum(axis=1, keepdims=True)) for block in blocks]
    return from_parts(parts, space)


def with_epsilon(
    base: Distribution, n_rows: int, space: Space, epsilon: float, masks: Array | None = None
) -> Distribution:
    """With probability `epsilon` a uniform action replaces the whole of the base's."""
    if isinstance(base, Categorical):
        return base.mixed(epsilon, masks)
    return Mixture(base, uniform(n_rows, space, masks), epsilon)


def with_noise(
    base: Distribution, n_rows: int, space: Box, std: Array, shift: Array | float = 0.0
) -> Distribution:
    """Add Normal(shift, std) to the base's action, and clip the sum to the bounds."""
    if isinstance(base, ClippedGaussian) and not base.std.any():
        return ClippedGaussian(base.to_action(base.mean) + shift, std, space)
    shape = (n_rows, *space.shape)
    return Noisy(base, np.broadcast_to(shift, shape), np.broadcast_to(std, shape), space)
