"""A policy made deterministic, then given Gaussian noise, then mixed with uniform actions."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box

from gym_ope.batches import Array, Batch, Space
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.base import Context, Decision, Policy
from gym_ope.policies.distributions import Distribution, point_mass, with_epsilon, with_noise

if TYPE_CHECKING:
    from gym_ope.data import Dataset


class ModifiedPolicy(Policy):
    """pi'(a) = (1 - epsilon) P(clip(b + noise) = a) + epsilon uniform(a), b the base's action.

    Uniform actions respect the mask if the base policy does.
    """

    def __init__(self, base: Policy, deterministic: bool, epsilon: float, noise: Any) -> None:
        self.base, self.deterministic = base, deterministic
        self.action_space = base.action_space
        self.epsilon = _checked_epsilon(epsilon, base.action_space)
        self.noise = _checked_noise(noise, base.action_space)
        self.uses_step, self.uses_mask = base.uses_step, base.uses_mask
        self.uses_memory, self.is_lookup = base.uses_memory, base.is_lookup
        self._suffix = f", noise {_brief(noise)}" * (self.noise is not None)
        self._suffix += f", epsilon {epsilon:g}" * (self.epsilon > 0)
        self._follow_base()

    def check_observation_space(self, space: Space) -> None:
        self.base.check_observation_space(space)
        self._checked_space = space
        self._follow_base()

    def check_masks(self, masks: Array | None) -> None:
        self.base.check_masks(masks)

    def for_log(self, data: Dataset) -> Policy:
        super().for_log(data)
        if (base := self.base.for_log(data)) is self.base:
            return self
        clone = copy.copy(self)
        clone.base = base
        return clone

    def decide(self, context: Context) -> Decision:
        distribution, memory = self.base.decide(context)
        self._follow_base()
        if self.deterministic:
            distribution = point_mass(distribution.mode(), self.action_space)
        return Decision(self._explore(distribution, context), memory)

    def agent_actions(
        self, context: Context, draws: int, rng: np.random.Generator, deterministic: bool = False
    ) -> Array:
        actions = self.base.agent_actions(context, draws, rng, deterministic or self.deterministic)
        if deterministic:
            return actions
        certain = (point_mass(drawn, self.action_space) for drawn in actions)
        return np.stack([self._explore(each, context).sample(rng) for each in certain])

    def _explore(self, distribution: Distribution, context: Context) -> Distribution:
        space, n_rows = self.action_space, len(context)
        if self.noise is not None and isinstance(space, Box):
            distribution = with_noise(distribution, n_rows, space, self.noise)
        if self.epsilon:
            masks = validation.masks(context.masks, n_rows, space) if self.uses_mask else None
            distribution = with_epsilon(distribution, n_rows, space, self.epsilon, masks)
        return distribution

    def _is_batch(self, observation: Batch, episode_start: Any) -> bool:
        return self.base._is_batch(observation, episode_start)

    def _follow_base(self) -> None:
        """Take over what the base learns as it runs, such as that it samples its actions."""
        self.observation_space = self.base.observation_space
        self.samples_only = self.base.samples_only and not self.deterministic
        name = self.base.description
        if self.deterministic:
            name = name.removesuffix(", sampling").removesuffix(", deterministic")
            name += ", deterministic"
        self.description = name + self._suffix


def _checked_epsilon(epsilon: float, space: Space) -> float:
    if not 0 <= epsilon <= 1:
        raise PolicyError(f"epsilon={epsilon} is outside [0, 1]. Give the share of random actions.")
    if epsilon and isinstance(space, Box) and not (space.is_bounded() and _is_real(space)):
        raise PolicyError(
            f"epsilon needs a uniform density, which {space} lacks. Give a Box of floats with "
            "finite bounds, or explore with noise."
        )
    return float(epsilon)


def _checked_noise(noise: Any, space: Space) -> Array | None:
    std = np.array(noise, np.float64)
    if not std.any():
        return None
    if not _is_real(space):
        raise PolicyError(f"noise needs a Box of floats, not {space}. Explore with epsilon.")
    if std.shape not in ((), space.shape) or not (np.isfinite(std) & (std >= 0)).all():
        raise PolicyError(
            f"noise={noise} is not a standard deviation. Give a positive number in the action's "
            f"units, or an array of them with the shape {space.shape}."
        )
    return std


def _is_real(space: Space) -> bool:
    return isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)


def _brief(noise: Any) -> str:
    return " ".join(f"{value:g}" for value in np.ravel(noise))
