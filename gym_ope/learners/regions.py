"""A few readable regions, between which the mean of a series plainly differs."""

from collections.abc import Iterator, Mapping
from math import inf

import numpy as np

from gym_ope.batches import Array
from gym_ope.learners.encoder import common_levels
from gym_ope.learners.trees import grow_tree

_MOST_REGIONS = 6
_MOST_ROWS = 20_000
_LEAST_SHARE = 0.02
_CONFIRMED = 3.0  # standard errors, on rows that the tree has not seen


class Regions:
    """A tree is grown on the flagged rows, and keeps the splits that the others confirm.

    `parts` gives each row's place among the `names`, such as "age > 65 and sex = F".
    """

    def __init__(self, columns: Mapping[str, Array], series: Array, is_training: Array) -> None:
        self.parts, self.names = np.zeros(len(series), np.int64), ["everywhere"]
        self._series, self._is_held = series, ~is_training
        self._features = list(_features(columns))
        rows = np.flatnonzero(is_training)
        rows = rows[:: len(rows) // _MOST_ROWS + 1]
        if not self._features or len(rows) < 2 or not series.std():
            return
        inputs = np.column_stack([values[rows] for _, _, values in self._features])
        self._tree = grow_tree(
            inputs,
            series[rows] / series.std(),
            None,
            max_leaf_nodes=_MOST_REGIONS,
            min_samples_leaf=_LEAST_SHARE,
        )
        leaves = self._leaves(0, np.arange(len(series)), {})
        self.names = [self._name(ranges) for _, ranges in leaves]
        for place, (own, _) in enumerate(leaves):
            self.parts[own] = place

    def _leaves(
        self, node: int, rows: Array, ranges: dict[int, tuple[float, float]]
    ) -> list[tuple[Array, dict[int, tuple[float, float]]]]:
        left, right = self._tree.children[node]
        if left < 0:
            return [(rows, ranges)]
        feature, threshold = self._tree.columns[node], self._tree.thresholds[node]
        values = self._features[feature][2][rows]
        is_whole = (values % 1 == 0).all()
        digits = 2 - int(np.floor(np.log10(values.std() or 1)))
        threshold = float(np.floor(threshold) if is_whole else round(threshold, digits))
        (low, high), is_low = ranges.get(feature, (-inf, inf)), values <= threshold
        sides = [self._series[own[self._is_held[own]]] for own in (rows[is_low], rows[~is_low])]
        if min(map(len, sides)) < 2:
            return [(rows, ranges)]
        leaves = [
            *self._leaves(left, rows[is_low], ranges | {feature: (low, threshold)}),
            *self._leaves(right, rows[~is_low], ranges | {feature: (threshold, high)}),
        ]
        noise = np.sqrt(sum(side.var() / len(side) for side in sides))
        is_confirmed = abs(sides[0].mean() - sides[1].mean()) > _CONFIRMED * noise
        return leaves if is_confirmed or len(leaves) > 2 else [(rows, ranges)]

    def _name(self, ranges: dict[int, tuple[float, float]]) -> str:
        words = []
        for feature, (low, high) in ranges.items():
            name, label, _ = self._features[feature]
            if label is not None:
                words.append(f"{name} {'=' if high == inf else '!='} {label}")
            elif high == inf:
                words.append(f"{name} > {low:g}")
            else:
                words.append(f"{low:g} < " * (low > -inf) + f"{name} <= {high:g}")
        return " and ".join(words) or "everywhere"


def _features(columns: Mapping[str, Array]) -> Iterator[tuple[str, str | None, Array]]:
    """Numbers as they are, and a flag for each label."""
    for name, values in columns.items():
        if values.dtype.kind in "iuf":
            yield name, None, values.astype(float)
        else:
            texts = values.astype(str)
            labels = common_levels(texts)
            yield from (
                (name, x, 1.0 * (texts == x)) for x in labels[-1 if len(labels) == 2 else 0 :]
            )
