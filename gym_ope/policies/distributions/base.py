"""The protocol of action distributions, and how batches of them are indexed and joined."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from gym_ope.batches import Array, map_leaves
from gym_ope.errors import UnknownProbabilitiesError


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
    def take(self, rows: Any) -> Distribution:
        """The distributions of the rows picked by an index array, a mask or a slice."""

    @property
    def has_density(self) -> bool:
        """False for a point mass on a Box, and for a policy that can only be sampled."""
        return True

    def smoothed(self, bandwidth: Array) -> Distribution:
        """This distribution with each point mass on a Box spread into a clipped Gaussian."""
        return self

    def support(self, rng: np.random.Generator, draws: int) -> tuple[Array, Array]:
        """Actions (N, K, ...) and weights (N, K) whose weighted mean is unbiased for E[f(a)].

        Exact where the actions can be listed, and `draws` samples otherwise.
        """
        actions = np.stack([self.sample(rng) for _ in range(draws)], axis=1)
        return actions, np.full(actions.shape[:2], 1 / draws)


class Rowwise(Distribution):
    """A dataclass whose `row_fields` hold arrays or distributions with one entry a row."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    row_fields: ClassVar[tuple[str, ...]]

    @abstractmethod
    def __len__(self) -> int: ...

    def take(self, rows: Any) -> Self:
        def pick(leaf: Any) -> Any:
            return leaf.take(rows) if isinstance(leaf, Distribution) else leaf[rows]

        return replace(self, **{n: map_leaves(pick, getattr(self, n)) for n in self.row_fields})

    def concatenate(self, others: Sequence[Self]) -> Self:
        """These rows, then those of `others`."""
        parts = [self, *others]
        lengths = [len(part) for part in parts]

        def glue(*leaves: Any) -> Any:
            nested = isinstance(leaves[0], Distribution)
            return join(leaves, lengths) if nested else np.concatenate(leaves)

        joined = {n: map_leaves(glue, *(getattr(p, n) for p in parts)) for n in self.row_fields}
        return replace(self, **joined)


def join(parts: Sequence[Distribution], lengths: Sequence[int]) -> Distribution:
    """One distribution with the rows of all `parts`, which have these `lengths`."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Rowwise):
        alike = [part for part in parts[1:] if isinstance(part, type(first))]
        if len(alike) == len(parts) - 1:
            return first.concatenate(alike)
    positions = np.concatenate([np.arange(length) for length in lengths])
    return Concatenated(tuple(parts), np.repeat(np.arange(len(parts)), lengths), positions)


@dataclass(frozen=True, eq=False)
class Concatenated(Distribution):
    """Row i is row `positions[i]` of `parts[owners[i]]`. It joins a user's own distributions."""

    parts: tuple[Distribution, ...]
    owners: Array
    positions: Array

    def sample(self, rng: np.random.Generator) -> Array:
        return self._in_order([part.sample(rng) for part, _ in self._groups()])

    def log_prob(self, actions: Array) -> Array:
        return self._in_order([part.log_prob(actions[rows]) for part, rows in self._groups()])

    def mode(self) -> Array:
        return self._in_order([part.mode() for part, _ in self._groups()])

    def take(self, rows: Any) -> Concatenated:
        return Concatenated(self.parts, self.owners[rows], self.positions[rows])

    @property
    def has_density(self) -> bool:
        return all(part.has_density for part in self.parts)

    def smoothed(self, bandwidth: Array) -> Concatenated:
        return replace(self, parts=tuple(part.smoothed(bandwidth) for part in self.parts))

    def _groups(self) -> Iterator[tuple[Distribution, Array]]:
        order = np.argsort(self.owners, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(self.owners[order])) + 1):
            yield self.parts[self.owners[rows].max(initial=0)].take(self.positions[rows]), rows

    def _in_order(self, results: list[Array]) -> Array:
        grouped = np.concatenate(results)
        ordered = np.empty_like(grouped)
        ordered[np.argsort(self.owners, kind="stable")] = grouped
        return ordered


def unknown_probabilities(reason: str, remedy: str) -> UnknownProbabilitiesError:
    return UnknownProbabilitiesError(
        f"{reason}, so the probability of a given action is not known. {remedy}, or use an "
        "evaluator that only samples the policy, such as FQE or ModelRollout."
    )
