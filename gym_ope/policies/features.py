"""Observations as the matrix, or the named columns, that a model was fitted on."""

import copy
import math
from typing import TYPE_CHECKING, Self

import numpy as np

from gym_ope.batches import Array, Batch, Space, leaves
from gym_ope.errors import PolicyError
from gym_ope.policies import validation

if TYPE_CHECKING:
    from gym_ope.data.layout import Layout


class NamedInputs:
    """A batched function that, if it has `names`, reads the columns with those names."""

    names: list[str] | None = None
    _table: "tuple[Layout, Space] | None" = None

    def reading(self, layout: "Layout", space: Space) -> Self:
        """This function, for the observations of a log that came from a table."""
        present = [column.name for column in layout.observations]
        if missing := [name for name in self.names or () if name not in present]:
            raise PolicyError(
                f"The model was fitted on the columns {missing}, but the log's observations are "
                f"{present}. Read the table with the model's columns, under the same names."
            )
        twin = copy.copy(self)
        twin._table = layout, space
        return twin

    def columns(self, observations: Batch, names: list[str]) -> dict[str, Array]:
        """A table's columns with its labels, or a Dict's keys. Else the numbers in their order."""
        if self._table is not None:
            observations = self._table[0].observation_columns(observations, self._table[1])
        if isinstance(observations, dict) and observations.keys() >= set(names):
            return {name: observations[name] for name in names}
        # An env's numbers have no names but those that `to_dataframe` gives them.
        matrix = feature_matrix(observations, None)
        numbered = {f"observation_{place}": column for place, column in enumerate(matrix.T)}
        if numbered.keys() >= set(names):
            return {name: numbered[name] for name in names}
        return dict(zip(names, feature_matrix(observations, len(names)).T, strict=True))


def feature_matrix(observations: Batch, width: int | None) -> Array:
    """Flatten each row, Dict keys in sorted order. One integer is one-hot if `width` exceeds 1."""
    columns = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in leaves(observations)]
    matrix = np.concatenate(columns, axis=1)
    if width in (None, matrix.shape[1]):
        return matrix
    if matrix.shape[1] != 1 or matrix.dtype.kind not in "iu":
        raise PolicyError(
            f"The policy reads {width} features, but an observation has {matrix.shape[1]}. "
            "Use a policy fitted on this env, or a function that builds its features."
        )
    one_hot = matrix == np.arange(width or 0)
    validation.refuse_rows(
        ~one_hot.any(axis=1),
        lambda row: (
            f"The policy reads {width} one-hot features, and state {matrix[row, 0]} is not among "
            "them. Use a policy fitted on this env, or a function that builds its features."
        ),
    )
    return np.asarray(one_hot, np.float64)
