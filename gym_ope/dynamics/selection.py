"""Choose among families by how well they replay episodes that they have not seen."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gym_ope.batches import leaves
from gym_ope.dynamics.base import Dynamics
from gym_ope.dynamics.learned import DeltaTargets, Family, LearnedDynamics, TransitionModel
from gym_ope.dynamics.local import bending_metric, kriging, local_linear
from gym_ope.dynamics.neighbours import TREE_DIMENSIONS
from gym_ope.dynamics.neural import leaves_own_error, with_networks
from gym_ope.dynamics.payoff import PayoffByStep
from gym_ope.dynamics.stitching import Nearest
from gym_ope.dynamics.transitions import MOST_ROWS
from gym_ope.dynamics.validation import MultiStepError, multi_step_error, step_error
from gym_ope.learners import bases
from gym_ope.learners.bases import Basis
from gym_ope.learners.cross_fitting import Examples
from gym_ope.learners.ridge import ridge

_EXACT = 1e-4  # a held-out error at which the search stops
_CLOSE_ENOUGH = 3e-3  # and one at which no costly family is tried
_MARGIN = 0.01  # each family must beat the simpler one before it by this share
_ROWS_FOR_NETWORKS = 2000
_FEW_VARIABLES = 6
_NOISY = 0.02  # as a share of the usual change of state


class Ranked(NamedTuple):
    model: Dynamics
    errors: MultiStepError
    score: float


LINEAR = Family("linear", partial(ridge, make_basis=bases.linear))
LOCAL_LINEAR = Family("local linear", local_linear, is_slow=True)


class _Search:
    """Each family is tried only while those before it leave enough error."""

    def __init__(self, changes: DeltaTargets, payoff: PayoffByStep) -> None:
        self._changes, self._payoff, self._examples = changes, payoff, changes.examples
        self._entries: list[Ranked] = []
        self._step_error = cache(step_error)

    def ranked(self) -> list[Ranked]:
        """By the multi-step error, unless the model that is best at single steps finds noise."""
        by_replay = _in_order(self._entries, _MARGIN)
        if self._error < _CLOSE_ENOUGH:
            return by_replay
        stepwise = [entry._replace(score=self._step_error(entry.model)) for entry in self._entries]
        by_step = _in_order(stepwise, _MARGIN / 10)
        return by_step if is_noisy(by_step[0].model) else by_replay

    def run(self) -> None:
        transitions, examples = self._changes.transitions, self._examples
        n_variables = examples.variables(examples.inputs).shape[1]
        self._try_polynomials()
        if self._error >= _CLOSE_ENOUGH:
            smooth = self._try_ridge("radial basis functions", partial(bases.radial, width=0.7))
        simple, found, _ = self.ranked()[0]
        assert isinstance(simple, LearnedDynamics)
        # Among few variables, ridge leaves only noise unless neighbours share its errors.
        needs_more = n_variables > _FEW_VARIABLES
        if self._error < _CLOSE_ENOUGH:
            needs_more &= found.reward_error > _NOISY
        elif transitions.coordinates.is_reduced:
            if any(leaf.ndim > 2 for leaf in leaves(transitions.log.data.observations)):
                self._enter(Nearest(transitions))  # Real images may beat drawn ones.
        else:
            needs_more |= leaves_own_error(simple.regression)
            if n_variables <= TREE_DIMENSIONS and self._kriging_suffices(smooth.regression):
                needs_more = False
        if needs_more and transitions.log.data.n_steps >= _ROWS_FOR_NETWORKS:
            self._enter(with_networks(simple))
            # It holds the simple model, and so need not beat that by a margin.
            self._entries.insert(0, self._entries.pop())

    def _kriging_suffices(self, smooth: TransitionModel) -> bool:
        """If it wins, networks follow only with more effort, or more rows than it can use."""
        local = partial(kriging, metric=bending_metric(self._examples, smooth.predictor))
        model = self._try(Family("local kriging", local, is_slow=True, interpolates=True))
        log = self._changes.transitions.log
        is_modest = log.training.effort <= 1 and log.data.n_steps <= 2 * MOST_ROWS
        return is_modest and model is self.ranked()[0].model

    def _try_polynomials(self) -> None:
        for name, basis in self._polynomials():
            self._try_ridge(name, basis)
            if self._error < _EXACT:
                if len(self._entries) > 1:  # It is the law itself, so it holds well beyond the log.
                    self._entries.pop()
                    self._try_ridge(name, partial(basis, margin=3.0))
                return

    @property
    def _error(self) -> float:
        return min(entry.errors.error for entry in self._entries)

    def _polynomials(self) -> Iterator[tuple[str, Callable[..., Basis]]]:
        yield "linear", bases.linear
        for degree in (2, 3, 4, 5):
            if bases.count_terms(self._examples, degree) <= bases.MOST_FEATURES:
                yield f"a polynomial of degree {degree}", partial(bases.polynomial, degree=degree)

    def _try_ridge(self, name: str, basis: Callable[[Examples], Basis]) -> LearnedDynamics:
        return self._try(Family(name, partial(ridge, make_basis=basis)))

    def _try(self, family: Family) -> LearnedDynamics:
        model = LearnedDynamics(TransitionModel(self._changes, family), self._payoff)
        self._enter(model)
        return model

    def _enter(self, model: Dynamics) -> None:
        self._entries.append(Ranked(model, found := multi_step_error(model), found.error))


def _in_order(entries: list[Ranked], margin: float) -> list[Ranked]:
    handicapped = [
        max(entry.score, _EXACT) * (1 + margin * place) for place, entry in enumerate(entries)
    ]
    return [entries[place] for place in np.argsort(handicapped, kind="stable")]


def is_noisy(model: Dynamics) -> bool:
    return isinstance(model, LearnedDynamics) and model.noise.size > _NOISY


def rank(changes: DeltaTargets, payoff: PayoffByStep) -> list[Ranked]:
    """The families that were tried, the best first."""
    search = _Search(changes, payoff)
    search.run()
    return search.ranked()
