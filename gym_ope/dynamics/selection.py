"""Choose among families by how well they replay episodes that they have not seen."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.dynamics import bases
from gym_ope.dynamics.base import Dynamics
from gym_ope.dynamics.learned import LearnedDynamics, Rules
from gym_ope.dynamics.local import bending_metric, kriging, local_linear
from gym_ope.dynamics.motion import Changes, Family, Motion
from gym_ope.dynamics.neighbours import TREE_DIMENSIONS, Predictor
from gym_ope.dynamics.neural import neural
from gym_ope.dynamics.noise import precisions
from gym_ope.dynamics.replay import Replay, replay, step_error
from gym_ope.dynamics.ridge import Basis, ridge
from gym_ope.dynamics.stitching import Nearest
from gym_ope.dynamics.transitions import Examples
from gym_ope.dynamics.trees import tree

_EXACT = 1e-4  # a held-out error at which the search stops
_CLOSE_ENOUGH = 3e-3  # and one at which no costly family is tried
_MARGIN = 0.01  # each family must beat the simpler one before it by this share
_NEURAL_FROM = 20  # coordinates
_TREE_ROWS = 4000
_NOISY = 0.02  # as a share of the usual change of state


class Ranked(NamedTuple):
    model: Dynamics
    replay: Replay
    score: float


def _small_tree(examples: Examples) -> Predictor:
    some = examples.take(slice(None, None, len(examples.groups) // _TREE_ROWS + 1))
    return tree(some, max_leaf_nodes=64, min_samples_leaf=5)


LINEAR = Family("linear", partial(ridge, make_basis=bases.linear))
LOCAL_LINEAR = Family("local linear", local_linear, is_slow=True)
NEURAL = Family("a neural ensemble", neural)


class _Search:
    """Each family is tried only while those before it leave enough error."""

    def __init__(self, changes: Changes, rules: Rules) -> None:
        self._changes, self._rules, self._examples = changes, rules, changes.examples
        self._entries: list[Ranked] = []
        self._step_error = cache(step_error)
        self._bases: dict[Dynamics, Callable[..., Basis]] = {}

    def ranked(self) -> list[Ranked]:
        """By the multi-step error, unless the model that is best at single steps finds noise."""
        by_replay = _in_order(self._entries, _MARGIN)
        if self._error < _CLOSE_ENOUGH:
            return by_replay
        stepwise = [entry._replace(score=self._step_error(entry.model)) for entry in self._entries]
        by_step = _in_order(stepwise, _MARGIN / 10)
        return by_step if is_noisy(by_step[0].model) else by_replay

    def run(self) -> None:
        for name, basis in self._polynomials():
            self._try_ridge(name, basis)
            if self._error < _EXACT:
                return self._trust_further()
        if self._error < _CLOSE_ENOUGH:
            return
        smooth = self._try_ridge("radial basis functions", partial(bases.radial, width=0.7))
        self._try_weighting()
        self._try(Family("a tree", _small_tree))
        coordinates = self._changes.transitions.coordinates
        if self._examples.variables(self._examples.inputs).shape[1] <= TREE_DIMENSIONS:
            self._try_local(smooth.motion.predictor)
        if coordinates.is_reduced:
            self._enter(Nearest(self._changes.transitions))
        is_wide = coordinates.width > _NEURAL_FROM
        if is_wide and self._error > _CLOSE_ENOUGH and find_spec("torch") is not None:
            self._try(NEURAL)

    @property
    def _error(self) -> float:
        return min(entry.replay.error for entry in self._entries)

    def _polynomials(self) -> Iterator[tuple[str, Callable[[Examples], Basis]]]:
        yield "linear", bases.linear
        for degree in (2, 3, 4, 5):
            if bases.count_terms(self._examples, degree) <= bases.MOST_FEATURES:
                yield f"a polynomial of degree {degree}", partial(bases.polynomial, degree=degree)

    def _trust_further(self) -> None:
        """A polynomial with no error is the law itself, so it is followed well beyond the log."""
        if len(self._entries) > 1:
            law = self._entries.pop().model
            self._try_ridge(law.name, partial(self._bases[law], margin=3.0))

    def _try_weighting(self) -> None:
        """Where noise is uneven, quiet rows say more. Such a fit may take the best one's place."""
        best = self.ranked()[0].model
        assert isinstance(best, LearnedDynamics)
        if not is_noisy(best) or best.coordinates.width > TREE_DIMENSIONS:
            return
        inputs = self._examples.inputs
        weights = precisions(inputs.take(best.motion.checked), best.motion.residuals, inputs)
        place = [entry.model for entry in self._entries].index(best)
        self._try_ridge(f"{best.name}, weighted by precision", self._bases[best], weights)
        weighted = self._entries.pop()
        if self._step_error(weighted.model) < self._step_error(best) * (1 + _MARGIN / 2):
            self._entries[place] = weighted

    def _try_local(self, smooth: Predictor) -> None:
        self._try(LOCAL_LINEAR)
        local = partial(kriging, metric=bending_metric(self._examples, smooth))
        exact = self._try(Family("local kriging", partial(local, noise=1e-7), True, True))
        if self.ranked()[0].model is not exact:
            self._try(Family("smoothed local kriging", partial(local, noise=1e-2), is_slow=True))

    def _try_ridge(
        self, name: str, basis: Callable[[Examples], Basis], weights: Array | None = None
    ) -> LearnedDynamics:
        model = self._try(Family(name, partial(ridge, make_basis=basis, precisions=weights)))
        self._bases[model] = basis
        return model

    def _try(self, family: Family) -> LearnedDynamics:
        model = LearnedDynamics(Motion(self._changes, family), self._rules)
        self._enter(model)
        return model

    def _enter(self, model: Dynamics) -> None:
        self._entries.append(Ranked(model, replayed := replay(model), replayed.error))


def _in_order(entries: list[Ranked], margin: float) -> list[Ranked]:
    handicapped = [entry.score * (1 + margin * place) for place, entry in enumerate(entries)]
    return [entries[place] for place in np.argsort(handicapped, kind="stable")]


def is_noisy(model: Dynamics) -> bool:
    return isinstance(model, LearnedDynamics) and model.noise.size > _NOISY


def rank(changes: Changes, rules: Rules) -> list[Ranked]:
    """The families that were tried, the best first."""
    search = _Search(changes, rules)
    search.run()
    return search.ranked()
