"""Observations as the matrix that a classifier or a plain network was fitted on."""

import math

import numpy as np

from gym_ope.batches import Array, Batch, leaves
from gym_ope.errors import PolicyError
from gym_ope.policies import validation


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
