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
    """A fit, with its held-out loss for one `target`."""

    name: str
    columns: Array
    predictor: Predictor
    loss: float
    target: int

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        return self.every_target(inputs, members)[:, self.target]

    def every_target(self, inputs: Inputs, members: Array) -> Array:
        return self.predictor(_reading(inputs, self.columns), members)

    def residuals(self, examples: Examples) -> Array:
        """(N, 1) held-out errors on the examples that it was fitted to."""
        return np.asarray(examples.targets - held_out(self.every_target, examples))[
            :, [self.target]
        ]


def best(
    examples: Examples,
    candidates: Iterable[Candidate],
    good_enough: float,
    total: Callable[[Array], float] = np.sum,
) -> list[Chosen]:
    """A fit for each target. The first candidate is the constant, which the others are held to.

    Candidates come simplest first, and a later one must win by more than chance. `total` adds up
    the rows' weighted squared errors.
    """
    fits: list[list[Chosen]] = [[] for _ in examples.targets.T]
    unsettled = list(range(len(fits)))
    for name, columns, learner in candidates:
        own = viewed(examples, columns)
        predictor = learner(own)
        residuals = own.targets - held_out(predictor, own)
        for target in unsettled:
            loss = total(examples.weights * residuals[:, target] ** 2) / len(residuals)
            if not fits[target] or loss * (1 + 0.5 / len(residuals) ** 0.5) < fits[target][-1].loss:
                fit = Chosen(name, columns, predictor, loss, target)
                fits[target].append(fit)
        unsettled = [k for k in unsettled if fits[k][-1].loss > good_enough * fits[k][0].loss]
        if not unsettled:
            break
    return [own[-1] for own in fits]


def viewed(examples: Examples, columns: Array) -> Examples:
    return examples._replace(inputs=_reading(examples.inputs, columns))


def _reading(inputs: Inputs, columns: Array) -> Inputs:
    return inputs._replace(states=inputs.states[:, columns])
