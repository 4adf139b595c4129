"""Distributions over Discrete, MultiDiscrete and MultiBinary actions."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Space
from gym_ope.policies.distributions.base import Rowwise

# Up to this many actions, listing them all is cheaper than picking out the ones in use.
_MOST_LISTED = 64
MANY_ACTIONS, _MOST_CELLS = 1024, 2**24  # beyond which no row is written out for each action


@dataclass(frozen=True, eq=False)
class Categorical(Rowwise):
    """Row i takes action `start + a` with probability `table[rows[i], a]`.

    Without `rows`, row i is `table[i]`. `modes` gives each table row's greedy column where that
    is not simply the likeliest one.

    >>> coin = Categorical(np.array([[0.5, 0.5], [0.1, 0.9]]), rows=np.array([1, 1, 0]))
    >>> np.exp(coin.log_prob(np.array([0, 1, 1])))
    array([0.1, 0.9, 0.5])
    """

    table: Array
    rows: Array | None = None
    start: int = 0
    modes: Array | None = None

    @classmethod
    def from_logits(cls, logits: Array, start: int = 0) -> Categorical:
        # NumPy reduces a short last axis slowly, so few actions are held a column at a time.
        weights = np.array(logits, np.float64, order="F" if logits.shape[1] <= 8 else "C")
        np.exp(weights - weights.max(axis=1, keepdims=True), out=weights)
        return cls(np.divide(weights, weights.sum(axis=1, keepdims=True), order="C"), start=start)

    @classmethod
    def greedy(
        cls, columns: Array, n_actions: int, start: int = 0, epsilon: float = 0.0
    ) -> Categorical:
        """Row i takes action `start + columns[i]`, or with probability `epsilon` a uniform one."""
        columns = columns.astype(np.int64, copy=False)
        if n_actions <= _MOST_LISTED:
            table, modes = _all_greedy_rows(n_actions, epsilon)
            if len(columns) > n_actions:
                return cls(table, columns, start, modes)
            return cls(table.take(columns, axis=0), None, start, columns)
        modes, rows = np.unique(columns, return_inverse=True)
        return cls(_greedy_rows(modes, n_actions, epsilon), rows, start, modes)

    def __len__(self) -> int:
        return len(self.table if self.rows is None else self.rows)

    @cached_property
    def probabilities(self) -> Array:
        """(N, A) float64. On a large batch `table` and `rows` say the same without a copy."""
        return self._by_row(self.table).astype(np.float64, copy=False)

    def sample(self, rng: np.random.Generator) -> Array:
        if len(self) == 1:  # `predict` in a loop, where NumPy's overhead would dominate
            sums = list(accumulate(self.table[0 if self.rows is None else self.rows[0]].tolist()))
            return np.array([bisect(sums, rng.random() * sums[-1]) + self.start])
        if self.table.shape[1] > MANY_ACTIONS:
            ends = self.table.cumsum(dtype=np.float64)
            rows, width = self._index(), self.table.shape[1]
            low, high = np.r_[0, ends[width - 1 :: width]][np.array([rows, rows + 1])]
            cells = np.searchsorted(ends, low + rng.random(len(rows)) * (high - low), "right")
            return np.asarray(np.minimum(cells - rows * width, width - 1) + self.start)
        totals = self._by_row(self.table.cumsum(axis=1))
        levels = rng.random((len(totals), 1)) * totals[:, -1:]
        return np.asarray((totals <= levels).sum(axis=1) + self.start)

    def log_prob(self, actions: Array) -> Array:
        n_actions = self.table.shape[1]
        columns = np.asarray(actions).reshape(len(self)).astype(np.int64, copy=False)
        columns = columns - self.start if self.start else columns
        if columns.view(np.uint64).max(initial=0) >= n_actions:
            inside = columns.clip(0, n_actions - 1)
            return np.where(inside == columns, self.log_prob(inside + self.start), -np.inf)
        cells = self._index() * n_actions
        cells += columns
        with np.errstate(divide="ignore"):
            if self.table.size < len(cells):
                return np.asarray(np.log(self.table, dtype=np.float64).take(cells))
            return np.asarray(np.log(self.table.take(cells), dtype=np.float64))

    def mode(self) -> Array:
        return self._by_row(self._modes()) + self.start

    def take(self, rows: Any) -> Categorical:
        if self.rows is not None:
            index = self.rows[rows]
        elif isinstance(rows, np.ndarray) and rows.dtype == np.int64:
            index = rows
        else:
            index = self._index()[rows]
        if len(index) > len(self.table):
            return Categorical(self.table, index, self.start, self.modes)
        modes = None if self.modes is None else self.modes[index]
        return Categorical(self.table[index], None, self.start, modes)

    def concatenate(self, others: Sequence[Categorical]) -> Categorical:
        parts = [self, *others]
        if all(part.table is self.table and part.modes is self.modes for part in others):
            return replace(self, rows=np.concatenate([part._index() for part in parts]))
        firsts = np.cumsum([0] + [len(part.table) for part in parts[:-1]])
        rows = np.concatenate([p._index() + first for p, first in zip(parts, firsts, strict=True)])
        modes = np.concatenate([part._modes() for part in parts])
        table = np.concatenate([part.table for part in parts])
        return Categorical(table, None, self.start, modes).take(rows)

    def support(self, rng: np.random.Generator, draws: int) -> tuple[Array, Array]:
        if self.table.shape[1] > MANY_ACTIONS and len(self) * self.table.shape[1] > _MOST_CELLS:
            return super().support(rng, draws)
        actions = np.arange(self.table.shape[1]) + self.start
        return np.broadcast_to(actions, self.probabilities.shape), self.probabilities

    def mixed(self, epsilon: float, masks: Array | None = None) -> Categorical:
        """(1 - epsilon) of this, plus epsilon spread evenly over the allowed actions."""
        if masks is None:
            table = (1 - epsilon) * self.table + epsilon / self.table.shape[1]
            return Categorical(table, self.rows, self.start, self._modes())
        table = (1 - epsilon) * self.probabilities + epsilon * masks / masks.sum(1, keepdims=True)
        return Categorical(table, None, self.start, self._by_row(self._modes()))

    def _index(self) -> Array:
        return np.arange(len(self)) if self.rows is None else self.rows.astype(np.int64, copy=False)

    def _modes(self) -> Array:
        return self.table.argmax(axis=1) if self.modes is None else self.modes

    def _by_row(self, values: Array) -> Array:
        return values if self.rows is None else values.take(self.rows, axis=0)


@dataclass(frozen=True, eq=False)
class DiscretePointMass(Rowwise):
    """Row i takes `actions[i]`, out of too many Discrete ones for a table."""

    actions: Array
    space: spaces.Discrete
    row_fields = ("actions",)

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def probabilities(self) -> Array:
        return _greedy_rows(self.actions - self.space.start, int(self.space.n), 0.0)

    def sample(self, rng: np.random.Generator) -> Array:
        return self.mode()

    def log_prob(self, actions: Array) -> Array:
        return np.where(np.reshape(actions, len(self)) == self.actions, 0.0, -np.inf)

    def mode(self) -> Array:
        return self.actions.astype(np.int64)

    def support(self, rng: np.random.Generator, draws: int) -> tuple[Array, Array]:
        return self.mode()[:, None], np.ones((len(self), 1))


@dataclass(frozen=True, eq=False)
class Factored(Rowwise):
    """Independent choices, one for each component of a MultiDiscrete or MultiBinary action.

    p(a) = prod_k parts[k](a_k), with the components in flattened order.
    """

    parts: tuple[Categorical, ...]
    space: Space
    row_fields = ("parts",)

    def __len__(self) -> int:
        return len(self.parts[0])

    def sample(self, rng: np.random.Generator) -> Array:
        return self._assemble([part.sample(rng) for part in self.parts])

    def log_prob(self, actions: Array) -> Array:
        columns = np.asarray(actions).reshape(len(self), len(self.parts)).T
        return np.asarray(sum(p.log_prob(a) for p, a in zip(self.parts, columns, strict=True)))

    def mode(self) -> Array:
        return self._assemble([part.mode() for part in self.parts])

    def support(self, rng: np.random.Generator, draws: int) -> tuple[Array, Array]:
        sizes, starts = choices(self.space)
        if math.prod(sizes) > max(draws, _MOST_LISTED):
            return super().support(rng, draws)
        grid = np.indices(sizes).reshape(len(sizes), -1)
        weights = np.ones((len(self), grid.shape[1]))
        for part, columns in zip(self.parts, grid, strict=True):
            weights *= part.probabilities[:, columns]
        actions = self._assemble(list(grid + np.array(starts)[:, None]))
        return np.broadcast_to(actions, (len(self), *actions.shape)), weights

    def _assemble(self, columns: list[Array]) -> Array:
        actions = np.stack(columns, axis=1).astype(self.space.dtype)
        return actions.reshape(len(actions), *(self.space.shape or ()))


def _greedy_rows(modes: Array, n_actions: int, epsilon: float) -> Array:
    return np.asarray(
        (1 - epsilon) * (modes[:, None] == np.arange(n_actions)) + epsilon / n_actions
    )


@lru_cache(maxsize=16)
def _all_greedy_rows(n_actions: int, epsilon: float) -> tuple[Array, Array]:
    modes = np.arange(n_actions)
    table = _greedy_rows(modes, n_actions, epsilon)
    table.flags.writeable = modes.flags.writeable = False
    return table, modes


def choices(space: Space) -> tuple[list[int], list[int]]:
    """How many values each component of a finite action has, and the first of them."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)], [int(space.start)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist(), space.start.ravel().tolist()
    size = math.prod(space.shape or ())
    return [2] * size, [0] * size


def from_parts(parts: Sequence[Categorical], space: Space) -> Categorical | Factored:
    """The distribution over `space` whose components, counted from 0, are `parts`."""
    shifted = [
        replace(part, start=start) if start else part
        for part, start in zip(parts, choices(space)[1], strict=True)
    ]
    return shifted[0] if isinstance(space, spaces.Discrete) else Factored(tuple(shifted), space)


def from_logits(logits: Array, space: Space) -> Categorical | Factored:
    """Softmax over each component's columns, which lie side by side in `logits`."""
    if isinstance(space, spaces.Discrete):
        return Categorical.from_logits(logits, int(space.start))
    blocks = split_components(logits, space)
    return from_parts([Categorical.from_logits(block) for block in blocks], space)


def split_components(columns: Array, space: Space) -> list[Array]:
    """Cut (N, total choices) into one block for each component of the action."""
    if isinstance(space, spaces.Discrete):
        return [columns]
    return np.split(columns, np.cumsum(choices(space)[0][:-1], dtype=int), axis=1)


def per_choice(scores: Array, space: Space) -> Array:
    """A score for each choice. A network gives a MultiBinary bit only the log-odds of a 1."""
    if not isinstance(space, spaces.MultiBinary):
        return scores
    pairs = np.stack([np.minimum(-scores, 0), np.minimum(scores, 0)], axis=-1)
    return pairs.reshape(len(scores), 2 * math.prod(scores.shape[1:]))
