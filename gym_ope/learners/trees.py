"""Regression trees, grown by scikit-learn and read by one compiled loop for all members.

A rollout asks at every step, and scikit-learn's cost for each call would outweigh the reading.
"""

from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.compiled import compiled
from gym_ope.learners.cross_fitting import Examples, Inputs


class Nodes(NamedTuple):
    """A row goes to a node's second child if its entry in `columns` is above the threshold.

    `children` (nodes, 2) counts from the root and is negative at a leaf. `values` is
    (nodes, targets).
    """

    columns: Array
    thresholds: Array
    children: Array
    values: Array

    def apply(self, inputs: Array, roots: Array | None = None) -> Array:
        """The (N,) leaves of finite (N, D) inputs. `roots` (N,) picks among joined trees."""
        roots = np.zeros(len(inputs), np.int64) if roots is None else roots
        queries = np.ascontiguousarray(inputs, np.float32)  # as scikit-learn compares them
        return _find_leaves(queries, roots, self.columns, self.thresholds, self.children)


def grow_tree(inputs: Array, targets: Array, weights: Array | None, **limits: float) -> Nodes:
    """One regression tree, within the `limits` of a `DecisionTreeRegressor`."""
    from sklearn.tree import DecisionTreeRegressor

    tree = DecisionTreeRegressor(random_state=0, **limits).fit(inputs, targets, weights).tree_
    children = np.column_stack([tree.children_left, tree.children_right])
    return Nodes(tree.feature.copy(), tree.threshold.copy(), children, tree.value[..., 0].copy())


class Tree:
    """A tree for each member."""

    def __init__(self, examples: Examples, **limits: int) -> None:
        trees = [
            grow_tree(own.inputs.joined(), own.targets, own.weights, **limits)
            for own in map(examples.take, examples.split.training_rows())
        ]
        self._roots = np.cumsum([0, *(len(tree.columns) for tree in trees[:-1])])
        self._nodes = Nodes(*map(np.concatenate, zip(*trees, strict=True)))

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        leaves = self._nodes.apply(inputs.joined(), self._roots[members])
        return np.asarray(self._nodes.values[leaves])


@compiled
def _find_leaves(
    queries: Array, roots: Array, columns: Array, thresholds: Array, children: Array
) -> Array:
    leaves = np.empty(len(queries), np.int64)
    for row in range(len(queries)):
        node = roots[row]
        while children[node, 0] >= 0:
            node = roots[row] + children[node, int(queries[row, columns[node]] > thresholds[node])]
        leaves[row] = node
    return leaves
