"""Choose among learners by their held-out error."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.learners.cross_fitting import Examples, Inputs, Learner, Predictor, held_out


def rank(
    losses: Sequence[float] | Array,
    margin: float = 0.0,
    standard_errors: float = 0.0,
    tolerance: float = 0.0,
) -> list[int]:
    """The places of candidates that are listed simplest first, from the best to the worst.

    A later one displaces the leader only if its loss is lower by a `margin` of itself, plus a
    `tolerance`, plus so many `standard_errors` of the paired difference. For those, `losses` is
    (candidates, independent units). Each next place goes to the leader among the rest.
    """
    by_unit = np.reshape(losses, (len(losses), -1))
    means, order = by_unit.mean(axis=1), list[int]()

    def leader(earlier: int, later: int) -> int:
        needed = means[later] * (1 + margin) + tolerance
        if standard_errors:
            gaps = by_unit[earlier] - by_unit[later]
            needed += standard_errors * gaps.std(ddof=1) / np.sqrt(len(gaps))
        return later if needed < means[earlier] else earlier

    while rest := [place for place in range(len(means)) if place not in order]:
        order.append(reduce(leader, rest))
    return order


class Candidate(NamedTuple):
    """A family, and which columns of the states it reads.

    It displaces an earlier one only with less than this `share` of that one's loss.
    """

    name: str
    columns: Array
    learner: Learner
    share: float = 1.0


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
        residuals = examples.targets - held_out(self.every_target, examples)
        return np.asarray(residuals[:, [self.target]])


def best(
    examples: Examples,
    candidates: Iterable[Candidate],
    good_enough: float,
    total: Callable[[Array], float] = np.sum,
) -> list[Chosen]:
    """A fit for each target. The first candidate is the constant, which the others are held to.

    Candidates come simplest first. They are tried until each target's loss is within a share
    `good_enough` of the constant's. `total` adds up the rows' weighted squared errors.
    """
    count, leaders, goals = len(examples.groups), dict[int, Chosen](), dict[int, float]()
    margin = 0.5 / np.sqrt(count)  # Smaller relative gains are mostly chance.
    unsettled = list(range(examples.targets.shape[1]))
    for name, columns, learner, share in candidates:
        own = viewed(examples, columns)
        predictor = learner(own)
        residuals = own.targets - held_out(predictor, own)
        for target in unsettled:
            loss = total(examples.weights * residuals[:, target] ** 2) / count
            goals.setdefault(target, good_enough * loss)
            if target not in leaders or rank([share * leaders[target].loss, loss], margin)[0] == 1:
                leaders[target] = Chosen(name, columns, predictor, loss, target)
        unsettled = [target for target in unsettled if leaders[target].loss > goals[target]]
        if not unsettled:
            break
    return list(leaders.values())


def viewed(examples: Examples, columns: Array) -> Examples:
    return examples._replace(inputs=_reading(examples.inputs, columns))


def _reading(inputs: Inputs, columns: Array) -> Inputs:
    return inputs._replace(states=inputs.states[:, columns])
