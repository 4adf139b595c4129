"""The protocol that every policy follows, whatever it wraps."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, Space, take


@dataclass(frozen=True)
class Context:
    """What a policy may look at, for a batch of decisions. Rows are independent.

    `memory` is what the policy returned at each row's previous step. Rows with `steps == 0`
    start an episode: their `memory` and `previous_actions` mean nothing, and both may be None
    when every row starts one.
    """

    observations: Batch
    steps: Array
    masks: Array | None = None
    memory: Batch = None
    previous_actions: Array | None = None

    def __len__(self) -> int:
        return len(self.steps)

    def take(self, rows: Any) -> "Context":
        return Context(*(take(getattr(self, field.name), rows) for field in fields(self)))


class Distribution(ABC):
    """One action distribution for each row of a batch, in the env's own units.

    Box densities are taken against length inside the bounds plus a unit atom on each finite
    bound, dimension by dimension, so that clipped and unclipped policies can be compared.
    """

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> Array:
        """One independent action a row."""

    @abstractmethod
    def log_prob(self, actions: Array) -> Array:
        """Log-probability (log-density for Box) of one action a row, as float64.

        Raises `UnknownProbabilitiesError` where `has_density` is false.
        """

    @abstractmethod
    def mode(self) -> Array:
        """The action that the policy takes when it is made deterministic."""

    @abstractmethod
    def take(self, rows: Any) -> "Distribution":
        """The distributions of the rows picked by an index array, a mask or a slice."""

    @property
    def has_density(self) -> bool:
        """False for a point mass on a Box, and for a policy that can only be sampled."""
        return True

    def smoothed(self, bandwidth: Array) -> "Distribution":
        """This distribution with each point mass on a Box spread into a clipped Gaussian."""
        return self

    def support(self, rng: np.random.Generator, draws: int) -> tuple[Array, Array]:
        """Actions (N, K, ...) and weights (N, K) whose weighted mean is unbiased for E[f(a)].

        Exact where the actions can be listed, and `draws` samples otherwise.
        """
        actions = np.stack([self.sample(rng) for _ in range(draws)], axis=1)
        return actions, np.full(actions.shape[:2], 1 / draws)


class Decision(NamedTuple):
    distribution: Distribution
    memory: Batch = None


class Policy(ABC):
    """Batched action distributions. Subclass it and write `decide`, or use `as_policy`."""

    action_space: Space
    observation_space: Space | None = None
    description: str = "policy"
    uses_step: bool = False
    uses_memory: bool = False
    samples_only: bool = False

    @abstractmethod
    def decide(self, context: Context) -> Decision:
        """Each row's action distribution, and the memory to hand back at its next step."""
