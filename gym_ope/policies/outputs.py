"""Read what a network or a function returns: actions, or a score for each action."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from gym_ope.batches import Array, Space
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.distributions import Distribution, from_logits, point_mass
from gym_ope.policies.distributions.discrete import choices, off_and_on, split_components

OUTPUTS = ("logits", "probabilities", "values", "actions")


def check_outputs(kind: str | None, space: Space) -> None:
    if kind not in (None, *OUTPUTS):
        raise PolicyError(f"outputs={kind!r} is unknown. Give one of {OUTPUTS}.")
    if isinstance(space, Box) and kind not in (None, "actions"):
        raise PolicyError(f"{space} has no list of actions for {kind} to score. Return actions.")


def from_scores(scores: Array, kind: str, space: Space) -> Distribution:
    """A softmax of logits, the probabilities themselves, or the action of greatest value."""
    scores, bits = _columns(scores, space).astype(np.float64), isinstance(space, MultiBinary)
    if kind == "probabilities":
        if bits:
            scores = np.stack([1 - scores, scores], axis=-1).reshape(len(scores), -1)
        return validation.from_probabilities(split_components(scores, space), space)
    scores = off_and_on(scores) if bits else scores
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
        self._kind, self._space = kind, space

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
        blocks = split_components(_columns(values, self._space), self._space)
        sums = np.array([block.sum(axis=1) for block in blocks])
        normalised = (values >= 0).all() and (abs(sums - 1) <= validation.SUM_TOLERANCE).all()
        return "probabilities" if normalised else "logits"


def _columns(values: Array, space: Space) -> Array:
    sizes = choices(space)[0]
    width = len(sizes) if isinstance(space, MultiBinary) else sum(sizes)
    if values.ndim < 2 or math.prod(values.shape[1:]) != width:
        raise PolicyError(
            f"The policy returned the shape {values.shape}, but {space} needs {width} logits, "
            "probabilities or values for each observation. Return those, or integer actions."
        )
    return values.reshape(len(values), width)
