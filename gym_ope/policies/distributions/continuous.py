"""Gaussians carried into a Box by clipping or squashing, dimension by dimension."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gymnasium.spaces import Box
from scipy.special import log_ndtr, ndtr, ndtri

from gym_ope.batches import Array
from gym_ope.policies.distributions.base import Rowwise, unknown_probabilities

# float32 arithmetic misses a bound by a few units in the last place, and its tanh saturates.
# An action this close to a bound, relative to the bounds' size, counts as on it.
_EDGE = 1e-6


@dataclass(frozen=True, eq=False)
class Gaussian(Rowwise):
    """a = g(u) with u ~ Normal(mean, std), for a rising g that maps the line into `space`.

    `mean` has the shape (N, *space.shape), and `std` broadcasts to it.
    """

    mean: Array
    std: Array
    space: Box
    row_fields = ("mean", "std")

    def __post_init__(self) -> None:
        mean = np.asarray(self.mean, np.float64)
        object.__setattr__(self, "std", np.full(mean.shape, self.std, np.float64))
        object.__setattr__(self, "mean", mean)

    def __len__(self) -> int:
        return len(self.mean)

    @abstractmethod
    def to_action(self, latent: Array) -> Array:
        """g(u)."""

    @abstractmethod
    def to_latent(self, actions: Array) -> Array:
        """The inverse of g, for actions within the bounds."""

    @abstractmethod
    def log_slope(self, latent: Array) -> Array | float:
        """log g'(u)."""

    def bends(self) -> Array:
        """Latent values, along the first axis, between which g is nearly a polynomial."""
        return np.arange(-8.0, 9.0).reshape(-1, *(1,) * len(self.space.shape))

    def sample(self, rng: np.random.Generator) -> Array:
        return self._in_space(self.mean + self.std * rng.standard_normal(self.mean.shape))

    def mode(self) -> Array:
        return self._in_space(self.mean)

    @cached_property
    def has_density(self) -> bool:
        return bool(self.std.all())

    def log_prob(self, actions: Array) -> Array:
        terms = self.log_terms(np.asarray(actions, np.float64).reshape(self.mean.shape))
        return np.asarray(terms.sum(axis=tuple(range(1, terms.ndim))))

    def log_terms(self, actions: Array) -> Array:
        """Each dimension's log-density inside the bounds, or its log-mass on a bound."""
        if not self.has_density:
            raise unknown_probabilities(
                "The policy is deterministic on a Box and has no density",
                "Add noise with as_policy(policy, noise=...), smooth it with a kernel",
            )
        low, high, edge = edges(self.space)
        # A dimension whose bounds are equal divides by zero here, and is set right below.
        with np.errstate(divide="ignore", invalid="ignore"):
            latent = self.to_latent(np.clip(actions, *self._atom_limits()))
            z = (latent - self.mean) / self.std
            terms = log_normal(z) - np.log(self.std) - self.log_slope(latent)
        at_low, at_high = actions <= low + edge, actions >= high - edge
        terms[at_low] = log_ndtr(z[at_low])
        terms[at_high] = log_ndtr(-z[at_high])
        terms[at_low & at_high] = 0.0
        terms[(actions < low - edge) | (actions > high + edge)] = -np.inf
        return np.asarray(terms)

    def _atom_limits(self) -> tuple[Array, Array]:
        """The actions beyond which all mass belongs to a bound."""
        low, high, edge = edges(self.space)
        return low + edge, high - edge

    def _in_space(self, latent: Array) -> Array:
        return self.to_action(latent).astype(self.space.dtype)


class ClippedGaussian(Gaussian):
    """a = clip(u, low, high): a normal density inside, and each tail's mass on its bound.

    Where `std` is 0 it is a point mass.

    >>> clipped = ClippedGaussian(np.zeros((2, 1)), np.ones(1), Box(-1, 1, (1,)))
    >>> np.exp(clipped.log_prob(np.array([[0.0], [1.0]]))).round(4)
    array([0.3989, 0.1587])
    """

    def to_action(self, latent: Array) -> Array:
        return np.asarray(np.minimum(np.maximum(latent, self.space.low), self.space.high))

    def to_latent(self, actions: Array) -> Array:
        return actions

    def log_slope(self, latent: Array) -> float:
        return 0.0

    def bends(self) -> Array:
        return np.stack(bounds(self.space))

    def smoothed(self, bandwidth: Array) -> ClippedGaussian:
        if self.has_density:
            return self
        width = np.asarray(bandwidth, np.float64)
        width = width.reshape(self.space.shape) if width.size == self.space.low.size else width
        return ClippedGaussian(self.mean, np.where(self.std > 0, self.std, width), self.space)

    def support(self, rng: np.random.Generator, draws: int) -> tuple[Array, Array]:
        if self.std.any():
            return super().support(rng, draws)
        return self.mode()[:, None], np.ones((len(self), 1))

    def _atom_limits(self) -> tuple[Array, Array]:
        return bounds(self.space)


class SquashedGaussian(Gaussian):
    """a = low + (high - low) (tanh(u) + 1) / 2, with the Jacobian of both steps.

    What float32 cannot tell from a bound is a mass on that bound, so saturation is finite.

    >>> squashed = SquashedGaussian(np.zeros((1, 1)), np.ones(1), Box(-2, 2, (1,)))
    >>> np.exp(squashed.log_prob(np.zeros((1, 1)))).round(4)
    array([0.1995])
    """

    def to_action(self, latent: Array) -> Array:
        low, high = bounds(self.space)
        return np.asarray(low + (high - low) * (np.tanh(latent) + 1) / 2)

    def to_latent(self, actions: Array) -> Array:
        low, high = bounds(self.space)
        return np.asarray(np.log((actions - low) / (high - actions)) / 2)

    def log_slope(self, latent: Array) -> Array:
        low, high = bounds(self.space)
        return np.asarray(np.log(2 * (high - low)) - 2 * np.logaddexp(latent, -latent))


class UniformBox(Gaussian):
    """a = low + (high - low) Phi(u), which is uniform for a standard normal u."""

    def to_action(self, latent: Array) -> Array:
        low, high = bounds(self.space)
        return np.asarray(low + (high - low) * ndtr(latent))

    def to_latent(self, actions: Array) -> Array:
        low, high = bounds(self.space)
        return np.asarray(ndtri((actions - low) / (high - low)))

    def log_slope(self, latent: Array) -> Array:
        low, high = bounds(self.space)
        return np.asarray(np.log(high - low) + log_normal(latent))


def bounds(space: Box) -> tuple[Array, Array]:
    return space.low.astype(np.float64), space.high.astype(np.float64)


def edges(space: Box) -> tuple[Array, Array, Array]:
    """The bounds, and how close to one an action counts as on it."""
    low, high = bounds(space)
    size = np.maximum(*(np.where(np.isfinite(b), np.abs(b), 0.0) for b in (low, high)))
    return low, high, _EDGE * np.minimum(size, 1000 * (high - low))


def log_normal(z: Array) -> Array:
    return np.asarray(-0.5 * (z * z + np.log(2 * np.pi)))
