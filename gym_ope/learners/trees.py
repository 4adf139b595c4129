"""Regression trees, grown by scikit-learn and read by one compiled loop for all members.

A rollout asks at every step, and scikit-learn's cost for each call would outweigh the reading.
"""

from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.compiled import compiled
from gym_ope.learners.cross_fitting import Examples, Inputs


class _Nodes(NamedTuple):
    """`children` (nodes, 2) is negative at a leaf, and `values` is (nodes, targets)."""

    columns: Array
    thresholds: Array
    children: Array
    values: Array


def grow_tree(inputs: Array, targets: Array, weights: Array | None, **limits: float) -> Any:
    """The compiled structure of a regression tree. It reads float32, and checks nothing."""
    from sklearn.tree import DecisionTreeRegressor

    tree = DecisionTreeRegressor(random_state=0, **limits)
    return tree.fit(inputs, targets, sample_weight=weights).tree_


class Tree:
    """Each member's tree is grown when that member is first asked."""

    def __init__(self, examples: Examples, **limits: int) -> None:
        self._examples, self._limits = examples, limits
        self._trees: list[_Nodes] = []
        self._roots = np.full(len(examples.training), -1)

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        results = np.zeros((len(members), self._examples.targets.shape[1]))
        if (missing := self._roots[members] < 0).any():
            self._grow(np.unique(members[missing]))
        if len(members):
            queries = inputs.joined().astype(np.float32)
            _read_leaves(queries, self._roots[members], *self._nodes, results)
        return results

    def _grow(self, members: Array) -> None:
        for member in members:
            own = self._examples.take(self._examples.rows_of(member))
            grown = grow_tree(own.inputs.joined(), own.targets, own.weights, **self._limits)
            children = np.column_stack([grown.children_left, grown.children_right])
            self._roots[member] = sum(len(each.columns) for each in self._trees)
            self._trees.append(
                _Nodes(grown.feature, grown.threshold, children, grown.value[..., 0])
            )
        self._nodes = _Nodes(*map(np.concatenate, zip(*self._trees, strict=True)))


@compiled
def _read_leaves(
    queries: Array,
    roots: Array,
    columns: Array,
    thresholds: Array,
    children: Array,
    values: Array,
    results: Array,
) -> None:
    for row in range(len(queries)):
        node = roots[row]
        while children[node, 0] >= 0:
            node = roots[row] + children[node, int(queries[row, columns[node]] > thresholds[node])]
        for target in range(values.shape[1]):
            results[row, target] = values[node, target]
