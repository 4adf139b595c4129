"""Choose among learners by their held-out error."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.learners.cross_fitting import Examples, Inputs, Learner, Predictor, held_out


class Candidate(NamedTuple):
    """A family, and which columns of the states it reads."""

    name: str
    columns: Array
    learner: Learner


class Chosen(NamedTuple):
    """A fit, with its held-out residuals and their loss."""

    name: str
    columns: Array
    predictor: Predictor
    residuals: Array
    loss: float

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        return self.predictor(_reading(inputs, self.columns), members)[:, 0]


def best(
    examples: Examples,
    candidates: Iterable[Candidate],
    good_enough: float,
    total: Callable[[Array], float] = np.sum,
) -> Chosen:
    """The first candidate is the constant, whose loss the others are measured against.

    Candidates come simplest first, and a later one must win by more than chance. `total` adds up
    the rows' weighted squared errors.
    """
    fits: list[Chosen] = []
    for name, columns, learner in candidates:
        own = viewed(examples, columns)
        predictor = learner(own)
        residuals = own.targets - held_out(predictor, own)
        loss = total(examples.weights * residuals[:, 0] ** 2) / len(residuals)
        if not fits or loss * (1 + 0.5 / len(residuals) ** 0.5) < fits[-1].loss:
            fits.append(Chosen(name, columns, predictor, residuals, loss))
        if loss <= good_enough * fits[0].loss:
            break
    return fits[-1]


def viewed(examples: Examples, columns: Array) -> Examples:
    return examples._replace(inputs=_reading(examples.inputs, columns))


def _reading(inputs: Inputs, columns: Array) -> Inputs:
    return Inputs(inputs.states[:, columns], inputs.actions, inputs.cells)
