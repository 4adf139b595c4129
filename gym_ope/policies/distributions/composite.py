"""Distributions built from others or from a sampler: certain, uniform, exploring and noisy."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box, Discrete
from scipy.special import logsumexp

from gym_ope.batches import Array, Batch, Space, count_rows
from gym_ope.errors import UnknownProbabilitiesError
from gym_ope.policies.distributions.base import Distribution, Rowwise, unknown_probabilities
from gym_ope.policies.distributions.continuous import (
    ClippedGaussian,
    Gaussian,
    UniformBox,
    bounds,
    log_normal,
)
from gym_ope.policies.distributions.discrete import (
    MANY_ACTIONS,
    Categorical,
    DiscretePointMass,
    choices,
    from_parts,
    split_components,
)

_SCORES = np.arange(-9.0, 10.0)
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(6)
_VALUES_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class EpsilonMixture(Rowwise):
    """p(a) = (1 - epsilon) base(a) + epsilon other(a), with one coin a row."""

    base: Distribution
    other: Rowwise
    epsilon: float
    row_fields = ("base", "other")

    def __len__(self) -> int:
        return len(self.other)

    def sample(self, rng: np.random.Generator) -> Array:
        actions = np.array(self.base.sample(rng))
        explores = rng.random(len(self)) < self.epsilon
        actions[explores] = self.other.take(explores).sample(rng)
        return actions

    def log_prob(self, actions: Array) -> Array:
        explored = np.log(self.epsilon) + self.other.log_prob(actions)
        if self.epsilon == 1:
            return np.asarray(explored)
        followed = np.log1p(-self.epsilon) + self.base.log_prob(actions)
        return np.asarray(np.logaddexp(followed, explored))

    def mode(self) -> Array:
        return self.base.mode()

    @property
    def has_density(self) -> bool:
        return self.epsilon == 1 or self.base.has_density

    def smoothed(self, bandwidth: Array) -> EpsilonMixture:
        return replace(self, base=self.base.smoothed(bandwidth))

    def support(self, rng: np.random.Generator, draws: int) -> tuple[Array, Array]:
        actions, weights = self.base.support(rng, draws)
        more, more_weights = self.other.support(rng, draws)
        shares = [(1 - self.epsilon) * weights, self.epsilon * more_weights]
        return np.concatenate([actions, more], axis=1), np.concatenate(shares, axis=1)


@dataclass(frozen=True, eq=False)
class Noisy(Rowwise):
    """a = clip(b + e), with b drawn from `base` and e ~ Normal(shift, std).

    Over a `Gaussian` base the density is the convolution, by Gauss-Legendre quadrature on
    panels that follow both the base's width and the noise's.
    """

    base: Distribution
    shift: Array
    std: Array
    space: Box
    row_fields = ("base", "shift", "std")

    def __len__(self) -> int:
        return len(self.std)

    def sample(self, rng: np.random.Generator) -> Array:
        return self._around(self.base.sample(rng)).sample(rng)

    def mode(self) -> Array:
        return self._around(self.base.mode()).mode()

    @property
    def has_density(self) -> bool:
        return isinstance(self.base, Gaussian) and self.base.has_density and bool(self.std.all())

    def log_prob(self, actions: Array) -> Array:
        if not self.has_density:
            raise unknown_probabilities(
                "The noise is added to actions that have no Gaussian density, or is 0 in a "
                "dimension",
                "Give positive noise and epsilon in one as_policy call on a network or a "
                "deterministic function",
            )
        actions = np.asarray(actions, np.float64).reshape(self.std.shape)
        size = max(1, _VALUES_AT_ONCE // self.space.low.size)
        blocks = [slice(first, first + size) for first in range(0, max(len(self), 1), size)]
        return np.concatenate([self.take(rows)._convolve(actions[rows]) for rows in blocks])

    def _around(self, actions: Array) -> ClippedGaussian:
        return ClippedGaussian(actions + self.shift, self.std, self.space)

    def _convolve(self, actions: Array) -> Array:
        base = self.base
        assert isinstance(base, Gaussian)
        spare = (1,) * actions.ndim
        cuts = self._panel_ends(base, actions)
        half = np.diff(cuts, axis=0) / 2
        scores = cuts[:-1] + half * (1 + _NODES.reshape(-1, 1, *spare))
        kernel = self._around(base.to_action(base.mean + base.std * scores))
        terms = log_normal(scores) + kernel.log_terms(np.broadcast_to(actions, scores.shape))
        with np.errstate(divide="ignore"):
            totals = logsumexp(terms + np.log(half * _WEIGHTS.reshape(-1, 1, *spare)), axis=(0, 1))
        return np.asarray(totals.sum(axis=tuple(range(1, actions.ndim))))

    def _panel_ends(self, base: Gaussian, actions: Array) -> Array:
        """Sorted standard scores of the base's latent, along a new first axis."""
        scores = _SCORES.reshape(-1, *(1,) * actions.ndim)
        sources = np.clip(actions - self.shift + self.std * scores, *bounds(self.space))
        with np.errstate(divide="ignore", invalid="ignore"):
            latents = [base.to_latent(sources), base.bends()[:, None]]
        cuts = [(latent - base.mean) / base.std for latent in latents]
        cuts.append(np.broadcast_to(scores, sources.shape))
        inside: Array = np.nan_to_num(np.concatenate(cuts)).clip(_SCORES[0], _SCORES[-1])
        return np.sort(inside, axis=0)


@dataclass(frozen=True, eq=False)
class Sampled(Rowwise):
    """The actions that `draw(inputs)` returns, which it samples with a generator of its own."""

    draw: Callable[[Batch], Array]
    inputs: Batch
    row_fields = ("inputs",)

    def __len__(self) -> int:
        return count_rows(self.inputs)

    def sample(self, rng: np.random.Generator) -> Array:
        return self.draw(self.inputs)

    def log_prob(self, actions: Array) -> Array:
        raise unknown_probabilities(
            "The policy is a function that returns randomly sampled actions",
            "Return a probability vector, or return the greedy action and explore with "
            "as_policy(function, action_space, epsilon=... or noise=...)",
        )

    def mode(self) -> Array:
        raise UnknownProbabilitiesError(
            "The policy is a function that returns randomly sampled actions, so it cannot be "
            "made deterministic. Drop deterministic=True, or return the greedy action."
        )

    @property
    def has_density(self) -> bool:
        return False


def point_mass(actions: Array, space: Space) -> Rowwise:
    """Row i always takes `actions[i]`, clipped to the bounds of a Box."""
    if isinstance(space, Box):
        inside = np.minimum(np.maximum(actions, space.low), space.high)
        return ClippedGaussian(inside, np.zeros(()), space)
    if isinstance(space, Discrete) and space.n > MANY_ACTIONS:
        return DiscretePointMass(actions, space)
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
    return EpsilonMixture(base, uniform(n_rows, space, masks), epsilon)


def with_noise(
    base: Distribution, n_rows: int, space: Box, std: Array, shift: Array | float = 0.0
) -> Distribution:
    """Add Normal(shift, std) to the base's action, and clip the sum to the bounds."""
    if isinstance(base, ClippedGaussian) and not base.std.any():
        return ClippedGaussian(base.to_action(base.mean) + shift, std, space)
    shape = (n_rows, *space.shape)
    return Noisy(base, np.broadcast_to(shift, shape), np.broadcast_to(std, shape), space)
