"""The arrays that a model reads and returns: features in, and actions or their scores out."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from gym_ope.batches import Array, Batch, Space, count_rows, leaves, take
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.distributions import Distribution, from_logits, point_mass
from gym_ope.policies.distributions.discrete import choices, per_choice, split_components

if TYPE_CHECKING:
    from gym_ope.data.layout import Layout

type Method = Callable[[Batch], Array]
OUTPUTS = ("logits", "probabilities", "values", "actions")
# Logits do not all come this near to summing to 1, in this many rows.
_NEARLY_ONE, _TELLING_ROWS = 0.05, 8


class NamedInputs:
    """A batched function that, if it has `names`, reads the columns with those names."""

    names: list[str] | None = None
    _table: tuple[Layout, Space] | None = None

    def reading(self, layout: Layout, space: Space) -> Self:
        """This function, for the observations of a log that came from a table."""
        present = [column.name for column in layout.observations]
        if missing := [name for name in self.names or () if name not in present]:
            raise PolicyError(
                f"The model was fitted on the columns {missing}, but the log's observations are "
                f"{present}. Read the table with the model's columns, under the same names."
            )
        clone = copy.copy(self)
        clone._table = layout, space
        return clone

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


def shaped(observations: Batch, shape: Any) -> Array:
    """Rows of a network's input `shape`, in which an axis of unknown length is no number."""
    known = [size if isinstance(size, int) else None for size in shape]
    if len(known) == 1:
        return feature_matrix(observations, known[0])
    if isinstance(observations, np.ndarray):
        own = observations.shape[1:]
        if not known and math.prod(own) == 1:
            return observations.ravel()
        if len(own) == len(known) and all(k in (None, n) for k, n in zip(known, own, strict=True)):
            return observations
    raise PolicyError(
        f"The network reads a batch of rows of the shape {tuple(shape)}, which the observations "
        "lack. Pass a function that converts them and calls the network."
    )


def in_batches(run: Callable[[Batch], Any], inputs: Batch, fewest: int, most: int | None) -> Array:
    """`run` for an export that limits its batch. A short batch is filled up with repeats."""
    n_rows, answers = count_rows(inputs), []
    for first in range(0, n_rows, most or n_rows):
        rows = np.arange(first, min(first + (most or n_rows), n_rows))
        answers.append(run(take(inputs, np.resize(rows, max(len(rows), fewest))))[: len(rows)])
    return np.concatenate(answers)


def from_tensor(tensor: Any) -> Array:
    """Floats become doubles, as NumPy lacks bfloat16."""
    tensor = tensor.detach().cpu()
    return np.asarray((tensor.double() if tensor.is_floating_point() else tensor).numpy())


def check_outputs(kind: str | None, space: Space) -> None:
    if kind not in (None, *OUTPUTS):
        raise PolicyError(f"outputs={kind!r} is unknown. Give one of {OUTPUTS}.")
    if isinstance(space, Box) and kind not in (None, "actions"):
        raise PolicyError(f"{space} has no list of actions for {kind} to score. Return actions.")


def from_scores(scores: Array, kind: str, space: Space) -> Distribution:
    """A softmax of logits, the probabilities themselves, or the action of greatest value."""
    scores = _columns(scores, space).astype(np.float64)
    if kind == "probabilities":
        if isinstance(space, MultiBinary):
            scores = np.stack([1 - scores, scores], axis=-1).reshape(len(scores), -1)
        return validation.from_probabilities(split_components(scores, space), space)
    scores = per_choice(scores, space)
    blocks = split_components(scores, space)
    for block in blocks:
        validation.finite(block.max(axis=1))  # -inf rules one action out, which is fine.
    if kind == "logits":
        return from_logits(scores, space)
    best = np.column_stack([block.argmax(axis=1) for block in blocks]) + choices(space)[1]
    return point_mass(best.reshape(len(best), *(space.shape or ())), space)


class NetworkOutputs:
    """`kind` says what a network's floats hold. If it is None, the first batch settles it."""

    def __init__(self, kind: str | None, space: Space) -> None:
        check_outputs(kind, space)
        self._kind, self._space, self._is_told = kind, space, kind is not None

    @property
    def guessed_logits(self) -> bool:
        """Action values look the same, and the user has not said which these are."""
        return self._kind == "logits" and not self._is_told

    def first(self, outputs: Any, holds_floats: bool) -> Any:
        """The first of several outputs. Floats there could be anything, unless the user says."""
        if len(outputs) > 1 and holds_floats and self._kind is None:
            raise PolicyError(
                f"The network returned a tuple of {len(outputs)} outputs. To use the first, say "
                f"what it holds with outputs=...: one of {OUTPUTS}."
            )
        return outputs[0]

    def read(self, values: Array) -> Array | Distribution:
        if isinstance(self._space, Box) or (values.dtype.kind != "f" and self._kind is None):
            return values
        self._kind = self._kind or self._recognise(values)
        return values if self._kind == "actions" else from_scores(values, self._kind, self._space)

    def _recognise(self, values: Array) -> str:
        if isinstance(self._space, MultiBinary):
            raise PolicyError(
                "The network's floats could be the logits, the probabilities or the bits of "
                f"MultiBinary actions. Say which with as_policy(..., outputs=...): {OUTPUTS}."
            )
        if not (values >= 0).all():
            return "logits"
        blocks = split_components(_columns(values, self._space), self._space)
        exact = all(validation.sums_to_one(block).all() for block in blocks)
        nearly = all((abs(block.sum(axis=1) - 1) <= _NEARLY_ONE).all() for block in blocks)
        return "probabilities" if exact or (nearly and len(values) >= _TELLING_ROWS) else "logits"


class Network:
    """A batched function whose reading is checked on each log.

    `rounding` bounds how far its answers move with the size of the batch.
    """

    outputs: NetworkOutputs
    rounding: float = 5e-3

    @contextmanager
    def acting_methods(self) -> Iterator[dict[str, Method]]:
        """The other methods by which it acts, by name. Each takes a batch of one row."""
        yield {}


def _columns(values: Array, space: Space) -> Array:
    sizes = choices(space)[0]
    width = len(sizes) if isinstance(space, MultiBinary) else sum(sizes)
    if values.ndim < 2 or math.prod(values.shape[1:]) != width:
        raise PolicyError(
            f"The policy returned the shape {values.shape}, but {space} needs {width} logits, "
            "probabilities or values for each observation. Return those, or integer actions."
        )
    return values.reshape(len(values), width)
