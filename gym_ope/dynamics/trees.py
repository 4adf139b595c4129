"""Regression trees, grown by scikit-learn and read by one compiled loop for all members.

A rollout asks at every step, and scikit-learn's cost for each call would outweigh the reading.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.compiled import compiled
from gym_ope.dynamics.neighbours import Predictor
from gym_ope.dynamics.transitions import Examples, Inputs

_BINS = 63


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


def tree(examples: Examples, **limits: int) -> Predictor:
    joined, weights = examples.inputs.joined(), examples.weights

    def fit(rows: Array) -> list[_Nodes]:
        own = None if weights is None else weights[rows]
        grown = grow_tree(joined[rows], examples.targets[rows], own, **limits)
        children = np.column_stack([grown.children_left, grown.children_right])
        return [_Nodes(grown.feature, grown.threshold, children, grown.value[:, :, 0])]

    return _Forest(examples, fit)


def boosted(examples: Examples) -> Predictor:
    from sklearn.ensemble import HistGradientBoostingRegressor

    joined, weights = np.apply_along_axis(_binned, 0, examples.inputs.joined()), examples.weights

    def fit(rows: Array) -> list[_Nodes]:
        model = HistGradientBoostingRegressor(
            max_iter=50, max_leaf_nodes=12, max_bins=_BINS, early_stopping=False, random_state=0
        )
        own = None if weights is None or np.ptp(weights) == 0 else weights[rows]
        model.fit(joined[rows], examples.targets[rows, 0], own)
        trees = [_boosting_stage(stage.nodes) for (stage,) in model._predictors]
        return [trees[0]._replace(values=trees[0].values + model._baseline_prediction), *trees[1:]]

    return _Forest(examples, fit)


def _binned(values: Array) -> Array:
    """The nearest of a few quantiles. Binning once spares each member most of its fitting time."""
    levels = np.unique(values)
    if len(levels) > _BINS:
        levels = np.quantile(values, (np.arange(_BINS) + 0.5) / _BINS)
    return np.asarray(levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, values)])


def _boosting_stage(nodes: Array) -> _Nodes:
    children = np.column_stack([nodes["left"], nodes["right"]]).astype(np.int64)
    children[nodes["is_leaf"] == 1] = -1
    return _Nodes(nodes["feature_idx"], nodes["num_threshold"], children, nodes["value"][:, None])


class _Forest:
    """The sum of each member's trees, which `fit(rows)` grows when that member is first asked."""

    def __init__(self, examples: Examples, fit: Callable[[Array], list[_Nodes]]) -> None:
        self._examples, self._fit = examples, fit
        self._trees: list[_Nodes] = []
        self._spans = np.zeros((len(examples.training), 2), np.int64)  # of each member's trees

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        results = np.zeros((len(members), self._examples.targets.shape[1]))
        if not self._spans[members, 1].all():
            self._grow(np.unique(members[self._spans[members, 1] == 0]))
        if len(members):
            queries = inputs.joined().astype(np.float32)
            _add_leaves(queries, self._spans[members], self._roots, *self._nodes, results)
        return results

    def _grow(self, members: Array) -> None:
        for member in members:
            first = len(self._trees)
            self._trees += self._fit(self._examples.rows_of(member))
            self._spans[member] = first, len(self._trees)
        self._nodes = _Nodes(*map(np.concatenate, zip(*self._trees, strict=True)))
        self._roots = np.cumsum([0, *(len(each.columns) for each in self._trees)])


@compiled
def _add_leaves(
    queries: Array,
    spans: Array,
    roots: Array,
    columns: Array,
    thresholds: Array,
    children: Array,
    values: Array,
    results: Array,
) -> None:
    for row in range(len(queries)):
        for number in range(spans[row, 0], spans[row, 1]):
            node = roots[number]
            while children[node, 0] >= 0:
                side = int(queries[row, columns[node]] > thresholds[node])
                node = roots[number] + children[node, side]
            for target in range(values.shape[1]):
                results[row, target] += values[node, target]
