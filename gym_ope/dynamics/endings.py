"""The chance that a step terminates its episode."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gym_ope.batches import Array
from gym_ope.dynamics.candidates import examples_at, sample_rows, views
from gym_ope.dynamics.transitions import Transitions
from gym_ope.learners import bases
from gym_ope.learners.cross_fitting import Examples, Predictor
from gym_ope.learners.ridge import Basis
from gym_ope.learners.scikit import constant, logistic
from gym_ope.learners.selection import Candidate, best, viewed
from gym_ope.learners.trees import Tree

_USUAL_ROWS = 2000


class Ending:
    """`fit` learns from `rows`, each of which stands for `weights` of the flagged ones."""

    def __init__(self, transitions: Transitions, teachers: Array) -> None:
        data = transitions.log.data
        ended = data.terminated
        close_calls = np.roll(ended, -1) | np.roll(ended, -2) | np.roll(ended, -3)
        self.rows, self.weights = sample_rows(
            transitions, teachers, [ended, close_calls], _USUAL_ROWS
        )
        examples = examples_at(transitions, self.rows, self.weights, ended)
        most = 2 * self.weights.max() / self.weights.mean()

        def total(errors: Array) -> float:
            """An episode ends once, so one that lingers near an ending cannot outvote the rest."""
            return float(np.bincount(data.episodes[self.rows], errors).clip(max=most).sum())

        (self.fit,) = best(examples, _families(examples, views(transitions)), 0.04, total)


def _families(examples: Examples, by_name: dict[str, Array]) -> Iterator[Candidate]:
    yield Candidate("a constant", np.zeros(0, int), constant)
    for view, columns in by_name.items():
        yield Candidate(f"thresholds on {view}", columns, partial(Tree, max_leaf_nodes=32))
    view, columns = next(iter(by_name.items()))
    yield Candidate(f"logistic in {view}", columns, partial(_logistic, bases.linear, 1.0))
    yield Candidate(f"a plane in {view}", columns, partial(_logistic, bases.linear, 1e-4))
    if bases.count_terms(viewed(examples, columns), 2) < 100:
        curved = partial(_logistic, partial(bases.polynomial, degree=2), 1e-4)
        yield Candidate(f"a curved boundary in {view}", columns, curved)
    view, columns = list(by_name.items())[-1]
    smooth = partial(Tree, max_leaf_nodes=8, min_samples_leaf=30)
    yield Candidate(f"a tree on {view}", columns, smooth)


def _logistic(basis: Callable[[Examples], Basis], penalty: float, examples: Examples) -> Predictor:
    return logistic(examples, basis(examples).features, penalty)
