"""One search tree for each simulated episode, all grown together."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, concatenate, map_leaves, take
from gym_ope.dynamics.mixture.uct import MISSING, Nodes, Searches, advance


class Sprouts(NamedTuple):
    """New nodes: what it takes to go on from them, their (N, experts, 2) errors, and endings."""

    situations: Batch
    errors: Array
    ended: Array


class Forest:
    """Trees whose nodes come from `grow(situations, experts)`, called once for many trees."""

    _nodes: Nodes
    _situations: Batch

    def __init__(self, grow: Callable[[Batch, Array], Sprouts]) -> None:
        self._grow, self._size = grow, 0

    def search(self, roots: Sprouts, inherited: Array, weights: Array, budget: int) -> Array:
        """The best first expert at each root, over a window with these (depth, 2) `weights`.

        A root keeps the subtree of the node `inherited`, unless that is `MISSING`.
        """
        self._replant(roots, inherited)
        count = len(inherited)
        searches = Searches(
            np.arange(count), np.full(count, budget), np.full(count, np.inf), np.zeros(count, int)
        )
        while True:
            parents, experts = advance(self._nodes, searches, weights)
            if len(parents) == 0:
                return searches.choices
            first = self._size
            self._append(self._grow(take(self._situations, parents), experts))
            self._nodes.children[parents, experts] = np.arange(first, self._size)

    def foreseen(self, trees: Array, experts: Array) -> tuple[Array, Batch]:
        """The node that the last search reached by each first expert, and its situation."""
        nodes = self._nodes.children[trees, experts]
        return nodes, take(self._situations, nodes)

    def ended(self, nodes: Array) -> Array:
        return np.asarray(self._nodes.ended[nodes])

    def _replant(self, roots: Sprouts, inherited: Array) -> None:
        heirs = np.flatnonzero(inherited != MISSING)
        children = np.full(roots.errors.shape[:2], MISSING)
        if len(heirs):
            old, kept = self._nodes, _descendants(self._nodes.children, inherited[heirs])
            renumbered = np.full(self._size + 1, MISSING)
            renumbered[kept] = len(inherited) + np.arange(len(kept))
            children[heirs] = old.children[inherited[heirs]]
            children = renumbered[np.concatenate([children, old.children[kept]])]
            survivors = take((self._situations, old.errors, old.ended), kept)
            roots = Sprouts(*concatenate([tuple(roots), survivors]))
        self._situations, self._size = roots.situations, len(children)
        self._nodes = _unvisited(roots.errors, children, roots.ended)

    def _append(self, sprouts: Sprouts) -> None:
        rows = slice(self._size, self._size + len(sprouts.ended))
        if rows.stop > len(self._nodes.ended):
            self._enlarge(3 * rows.stop)
        put(self._situations, rows, sprouts.situations)
        self._nodes.errors[rows], self._nodes.ended[rows] = sprouts.errors, sprouts.ended
        self._nodes.children[rows] = MISSING
        self._size = rows.stop

    def _enlarge(self, capacity: int) -> None:
        def enlarged(leaf: Array) -> Array:
            larger = np.zeros((capacity, *leaf.shape[1:]), leaf.dtype)
            larger[: len(leaf)] = leaf
            return larger

        self._situations = map_leaves(enlarged, self._situations)
        self._nodes = Nodes(*map(enlarged, self._nodes))


def put(batch: Batch, rows: Array | slice, values: Batch) -> None:
    """Overwrite these rows of a batch."""
    map_leaves(lambda leaf, new: leaf.__setitem__(rows, new), batch, values)


def _unvisited(errors: Array, children: Array, ended: Array) -> Nodes:
    shape = children.shape
    statistics = np.zeros(shape, np.int64), np.zeros(shape), np.zeros(shape, bool)
    return Nodes(np.ascontiguousarray(errors), children, ended, *statistics)


def _descendants(children: Array, nodes: Array) -> Array:
    generations = []
    while len(nodes):
        below = children[nodes]
        nodes = below[below != MISSING]
        generations.append(nodes)
    return np.concatenate(generations)
