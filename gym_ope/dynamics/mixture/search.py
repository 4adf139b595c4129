"""Upper-confidence tree search for the cheapest sequence of experts, in many trees at once.

A node is a state with the policy's action there, and an edge is an expert. Each iteration walks
from the root to the end of the window: along the cheapest untried edge if there is one, which
makes the rollout greedy, and otherwise along the edge with the lowest

    mean cost / best cost - sqrt(2 ln(node's visits) / edge's visits).

Costs are never negative, so a walk stops once it costs as much as the best one. An edge with
nothing left to find below it is closed, and no sequence is walked twice.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, concatenate, map_leaves, take
from gym_ope.compiled import compiled

MISSING = -1


class Nodes(NamedTuple):
    """The nodes of all trees, one a row, with a column for each expert."""

    errors: Array
    children: Array
    # One flag a node: the episode terminated on the way here.
    ended: Array
    visits: Array
    totals: Array
    closed: Array


class Searches(NamedTuple):
    """Row i searches from node i: the iterations left, the best cost and that walk's first edge."""

    budgets: Array
    best: Array
    choices: Array


class NewNodes(NamedTuple):
    """New nodes: what it takes to go on from them, their (N, experts, 2) errors, and endings."""

    states: Batch
    errors: Array
    ended: Array


class BatchedUCT:
    """Trees whose nodes come from `expand(states, experts)`, called once for many trees."""

    _nodes: Nodes
    _states: Batch

    def __init__(self, expand: Callable[[Batch, Array], NewNodes]) -> None:
        self._expand, self._size = expand, 0

    def search(self, roots: NewNodes, reused: Array, weights: Array, budget: int) -> Array:
        """The best first expert at each root, over a window with these (depth, 2) `weights`.

        A root keeps the subtree of the node `reused`, unless that is `MISSING`.
        """
        self._set_roots(roots, reused)
        count = len(reused)
        searches = Searches(np.full(count, budget), np.full(count, np.inf), np.zeros(count, int))
        while True:
            parents, experts = _run_searches(self._nodes, searches, weights)
            if len(parents) == 0:
                return searches.choices
            first = self._size
            self._append(self._expand(take(self._states, parents), experts))
            self._nodes.children[parents, experts] = np.arange(first, self._size)

    def children(self, trees: Array, experts: Array) -> tuple[Array, Batch, Array]:
        """The node that the last search reached by each first expert, its state and its ending."""
        nodes = self._nodes.children[trees, experts]
        return nodes, take(self._states, nodes), self._nodes.ended[nodes]

    def _set_roots(self, roots: NewNodes, reused: Array) -> None:
        reusing = np.flatnonzero(reused != MISSING)
        children = np.full(roots.errors.shape[:2], MISSING)
        if len(reusing):
            old, kept = self._nodes, _descendants(self._nodes.children, reused[reusing])
            renumbered = np.full(self._size + 1, MISSING)
            renumbered[kept] = len(reused) + np.arange(len(kept))
            children[reusing] = old.children[reused[reusing]]
            children = renumbered[np.concatenate([children, old.children[kept]])]
            subtrees = take((self._states, old.errors, old.ended), kept)
            roots = NewNodes(*concatenate([roots, subtrees]))
        self._states, self._size = roots.states, len(children)
        unvisited = (np.zeros(children.shape, kind) for kind in (np.int64, float, bool))
        self._nodes = Nodes(np.ascontiguousarray(roots.errors), children, roots.ended, *unvisited)

    def _append(self, new_nodes: NewNodes) -> None:
        rows = slice(self._size, self._size + len(new_nodes.ended))
        if rows.stop > len(self._nodes.ended):
            self._enlarge(3 * rows.stop)
        put(self._states, rows, new_nodes.states)
        self._nodes.errors[rows], self._nodes.ended[rows] = new_nodes.errors, new_nodes.ended
        self._nodes.children[rows] = MISSING
        self._size = rows.stop

    def _enlarge(self, capacity: int) -> None:
        def enlarged(leaf: Array) -> Array:
            larger = np.zeros((capacity, *leaf.shape[1:]), leaf.dtype)
            larger[: len(leaf)] = leaf
            return larger

        self._states = map_leaves(enlarged, self._states)
        self._nodes = Nodes(*map(enlarged, self._nodes))


def put(batch: Batch, rows: Array | slice, values: Batch) -> None:
    """Overwrite these rows of a batch."""
    map_leaves(lambda leaf, new: leaf.__setitem__(rows, new), batch, values)


def _descendants(children: Array, nodes: Array) -> Array:
    generations = []
    while len(nodes):
        below = children[nodes]
        nodes = below[below != MISSING]
        generations.append(nodes)
    return np.concatenate(generations)


@compiled
def _run_searches(nodes: Nodes, searches: Searches, weights: Array) -> tuple[Array, Array]:
    """Run each search until it is over or needs a new node. Returns the edges that need one."""
    wanted = np.empty((2, len(searches.budgets)), np.int64)
    path = np.empty((len(weights), 2), np.int64)
    count = 0
    for root in range(len(searches.budgets)):
        while searches.budgets[root] > 0:
            last, cost = _walk(nodes, root, searches.best[root], weights, path)
            if cost < 0:
                wanted[0, count], wanted[1, count] = path[last, 0], path[last, 1]
                count += 1
                break
            _back_up(nodes, path, last, cost)
            if cost < searches.best[root]:
                searches.best[root], searches.choices[root] = cost, path[0, 1]
            searches.budgets[root] -= 1
            if not _has_rival(nodes, root, searches.choices[root], searches.best[root], weights):
                searches.budgets[root] = 0
    return wanted[0, :count], wanted[1, :count]


@partial(compiled, inline="always")
def _cost(nodes: Nodes, node: int, expert: int, weights: Array, level: int) -> float:
    transition: float = weights[level, 0] * nodes.errors[node, expert, 0]
    reward: float = weights[level, 1] * nodes.errors[node, expert, 1]
    return transition + reward


@partial(compiled, inline="always")
def _walk(nodes: Nodes, node: int, best: float, weights: Array, path: Array) -> tuple[int, float]:
    """Fill `path` with edges. Returns its last level and its cost: -1 if a node is missing."""
    cost = 0.0
    for level in range(len(weights)):
        expert = _select(nodes, node, best, weights, level)
        path[level, 0], path[level, 1] = node, expert
        cost += _cost(nodes, node, expert, weights, level)
        if cost >= best or level == len(weights) - 1:
            break
        child = nodes.children[node, expert]
        if child == MISSING:
            return level, -1.0
        if nodes.ended[child]:
            # Were the rest free, the search would favour any expert that ends episodes early.
            for later in range(level + 1, len(weights)):
                cost += _cost(nodes, node, expert, weights, later)
            break
        node = child
    return level, cost


@partial(compiled, inline="always")
def _select(nodes: Nodes, node: int, best: float, weights: Array, level: int) -> int:
    visits, fewest = 0, nodes.visits[node, 0]
    for expert in range(nodes.visits.shape[1]):
        visits += nodes.visits[node, expert]
        fewest = min(fewest, nodes.visits[node, expert])
    chosen, lowest = 0, np.inf
    for expert in range(nodes.visits.shape[1]):
        tries = nodes.visits[node, expert]
        if tries == 0:
            score = _cost(nodes, node, expert, weights, level)
        elif fewest == 0 or nodes.closed[node, expert]:
            continue
        else:
            score = nodes.totals[node, expert] / tries - best * np.sqrt(2 * np.log(visits) / tries)
        if score < lowest:
            chosen, lowest = expert, score
    return chosen


@partial(compiled, inline="always")
def _back_up(nodes: Nodes, path: Array, last: int, cost: float) -> None:
    exhausted = True
    for level in range(last, -1, -1):
        node, expert = path[level, 0], path[level, 1]
        nodes.visits[node, expert] += 1
        nodes.totals[node, expert] += cost
        nodes.closed[node, expert] = exhausted
        for other in range(nodes.closed.shape[1]):
            exhausted &= nodes.closed[node, other]


@partial(compiled, inline="always")
def _has_rival(nodes: Nodes, root: int, choice: int, best: float, weights: Array) -> bool:
    """Whether any other first expert could still win."""
    for expert in range(nodes.closed.shape[1]):
        is_open = expert != choice and not nodes.closed[root, expert]
        if is_open and _cost(nodes, root, expert, weights, 0) < best:
            return True
    return False
