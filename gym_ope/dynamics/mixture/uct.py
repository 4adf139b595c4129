"""Upper-confidence tree search for the cheapest sequence of experts, compiled.

A node is a state with the policy's action there, and an edge is an expert. Each iteration walks
from the root to the end of the window: along the cheapest untried edge if there is one, which
makes the rollout greedy, and otherwise along the edge with the lowest

    mean cost / best cost - sqrt(2 ln(node's visits) / edge's visits).

Costs are never negative, so a walk stops once it costs as much as the best one. An edge with
nothing left to find below it is closed, and no sequence is walked twice.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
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
    """One search a row: its root, the iterations left, the best cost and that walk's first edge."""

    roots: Array
    budgets: Array
    best: Array
    choices: Array


@compiled
def advance(nodes: Nodes, searches: Searches, weights: Array) -> tuple[Array, Array]:
    """Run each search until it is over or needs a new node. Returns the edges that need one."""
    wanted = np.empty((2, len(searches.roots)), np.int64)
    path = np.empty((len(weights), 2), np.int64)
    count = 0
    for tree, root in enumerate(searches.roots):
        while searches.budgets[tree] > 0:
            last, cost = _walk(nodes, root, searches.best[tree], weights, path)
            if cost < 0:
                wanted[0, count], wanted[1, count] = path[last, 0], path[last, 1]
                count += 1
                break
            _back_up(nodes, path, last, cost)
            if cost < searches.best[tree]:
                searches.best[tree], searches.choices[tree] = cost, path[0, 1]
            searches.budgets[tree] -= 1
            if not _has_rival(nodes, root, searches.choices[tree], searches.best[tree], weights):
                searches.budgets[tree] = 0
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
