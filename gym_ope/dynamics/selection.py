"""Choose among families by how well they replay episodes that they have not seen."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np

from gym_ope.batches import leaves
from gym_ope.dynamics.history import History
from gym_ope.dynamics.inputs import MOST_ROWS
from gym_ope.dynamics.learned import Changes, Family, LearnedModel
from gym_ope.dynamics.local import Kriging, LocalLinear, bending_metric
from gym_ope.dynamics.model import Model
from gym_ope.dynamics.neighbours import TREE_DIMENSIONS
from gym_ope.dynamics.neural import leaves_own_error, with_networks
from gym_ope.dynamics.stitching import Nearest
from gym_ope.dynamics.transitions import Transitions
from gym_ope.dynamics.validation import MultiStepError, multi_step_error, step_error
from gym_ope.learners import bases
from gym_ope.learners.bases import Basis
from gym_ope.learners.ridge import Tethered, ridge
from gym_ope.learners.selection import rank
from gym_ope.learners.stepwise import Terms

_EXACT = 1e-4  # a held-out error at which the search stops
_CLOSE_ENOUGH = 3e-3  # and one at which no costly family is tried
_MARGIN = 0.01  # each family must beat the simpler one before it by this share
_ROWS_FOR_NETWORKS = 2000
_FEW_VARIABLES = 6
_FAR_BETTER = 0.75
_NOISY = 0.02  # as a share of the usual change of state

LINEAR = Family("linear", partial(ridge, make_basis=bases.linear))
_RADIAL = Family(
    "radial basis functions", partial(Tethered, make_basis=partial(bases.radial, width=0.7))
)
LOCAL_LINEAR = Family("local linear", LocalLinear, is_slow=True)


class Search:
    """Each family is tried only while those before it leave enough error.

    It starts with the polynomials, which are cheap, and goes on to the others when asked.
    """

    def __init__(self, transitions: Transitions) -> None:
        self._changes, self._tried = transitions.shared(Changes), dict[Model, Transitions]()
        self._history = transitions.model.layer(History)
        self._is_dense = transitions.is_dense
        for name, basis in self._polynomials():
            model = self._try(Family(name, partial(ridge, make_basis=basis)))
            if self._error < _EXACT:
                if len(self._tried) > 1:  # It is the law itself, so it holds well beyond the log.
                    del self._tried[model]
                    self._try(Family(name, partial(ridge, make_basis=partial(basis, margin=3.0))))
                break

    @cached_property
    def simple(self) -> Model:
        """The best regression that needs no training."""
        if self._error >= _CLOSE_ENOUGH:
            if self._is_dense:
                self._try_sparse()
            else:
                _ = self._smooth
        return self.best()

    @cached_property
    def is_too_simple(self) -> bool:
        """Whether the log shows more than the simple model, or a hundred or so terms, can hold."""
        if self._error < _CLOSE_ENOUGH:
            return False
        return self._leaves_own_error or not self._terms.is_complete

    @property
    def n_variables(self) -> int:
        examples = self._changes.examples
        return int(examples.variables(examples.inputs.take(slice(1))).shape[1])

    @property
    def is_wide(self) -> bool:
        """Among few variables, ridge leaves only noise unless neighbours share its errors."""
        return self.n_variables > _FEW_VARIABLES

    @cached_property
    def final(self) -> Model:
        """The best of all that are worth trying."""
        changes, simple, transitions = self._changes, self.simple, self._changes.transitions
        assert isinstance(simple, LearnedModel)
        has_images = any(leaf.ndim > 2 for leaf in leaves(transitions.log.data.observations))
        if has_images and transitions.coordinates.is_reduced and self._error >= _CLOSE_ENOUGH:
            self._enter(Nearest(transitions.log))  # Real images may beat drawn ones.
        if self._needs_networks(simple) and transitions.log.data.n_steps >= _ROWS_FOR_NETWORKS:
            self._enter(networks := with_networks(changes, simple))
            # It holds the simple model, and so need not beat that by a margin.
            self._tried = {networks: self._tried[networks]} | self._tried
        return self.best()

    def _needs_networks(self, simple: LearnedModel) -> bool:
        """Kriging is tried first, where it can be."""
        if self._error < _CLOSE_ENOUGH:
            return self.is_wide and self.errors_of(simple).reward_error > _NOISY
        if self._is_dense:
            return self.is_too_simple
        if self._changes.transitions.coordinates.is_reduced:
            return self.is_wide
        if self.n_variables <= TREE_DIMENSIONS and self._kriging_suffices():
            return False
        return self.is_wide or self._leaves_own_error

    def best(self) -> Model:
        """By the multi-step error, unless the model that is best at single steps finds noise."""
        by_replay = self._least(lambda model: self.errors_of(model).error, _MARGIN)
        if self._error < _CLOSE_ENOUGH:
            return by_replay
        by_step = self._least(self._step_error, _MARGIN / 10)
        if isinstance(by_step, LearnedModel) and by_step.fit_noise(self._changes).size > _NOISY:
            return by_step
        return by_replay

    def rows_of(self, model: Model) -> Transitions:
        return self._tried[model]

    def errors_of(self, model: Model) -> MultiStepError:
        return multi_step_error(self._tried[model])

    @property
    def errors(self) -> dict[str, float]:
        """Each family's held-out error."""
        return {model.name: self.errors_of(model).error for model in self._tried}

    @property
    def _error(self) -> float:
        return min(self.errors.values())

    def _least(self, error_of: Callable[[Model], float], margin: float) -> Model:
        errors = np.maximum(list(map(error_of, self._tried)), _EXACT)
        return list(self._tried)[rank(errors * (1 + margin * np.arange(len(errors))))[0]]

    @cached_property
    def _leaves_own_error(self) -> bool:
        assert isinstance(self.simple, LearnedModel)
        return leaves_own_error(self._changes, self.simple.residuals(self._changes))

    @cached_property
    def _smooth(self) -> LearnedModel:
        return self._try(_RADIAL)

    @cached_property
    def _terms(self) -> Terms:
        return bases.telling_terms(self._changes.examples)

    def _try_sparse(self) -> None:
        """A memory leaves no room for whole polynomials, so these take some of their products.

        Terms that are selected for the log carry over poorly to other policies, so they stay only
        where they are far better.
        """
        assert self._history is not None
        covariates = self._changes.transitions.seen.covariates
        assert covariates is not None
        averages = partial(self._history.averages, n_covariates=covariates.shape[1])
        inputs, outputs, clocks = map(averages, ("actions", "observations", "steps"))
        fading = int(clocks[-1]) if len(clocks) else None
        bilinear = bases.bilinear(self._changes.examples, inputs, outputs, fading)
        if len(bilinear.penalties) <= 2 * bases.MOST_FEATURES:
            self._try(Family("bilinear", partial(Tethered, make_basis=lambda _: bilinear)))
        least = min(map(self._step_error, self._tried))
        basis = partial(bases.stepwise, terms=self._terms)
        selected = self._try(Family("selected terms", partial(Tethered, make_basis=basis)))
        if self._step_error(selected) > _FAR_BETTER * least:
            del self._tried[selected]

    def _step_error(self, model: Model) -> float:
        return self._tried[model].shared(_step_error, model)

    def _kriging_suffices(self) -> bool:
        """If it wins, networks follow only with more effort, or more rows than it can use."""
        metric = bending_metric(self._changes.examples, self._smooth.predictor)
        family = Family(
            "local kriging", partial(Kriging, metric=metric), is_slow=True, interpolates=True
        )
        model, log = self._try(family), self._changes.transitions.log
        is_modest = log.training.effort <= 1 and log.data.n_steps <= 2 * MOST_ROWS
        return is_modest and model is self.best()

    def _polynomials(self) -> Iterator[tuple[str, Callable[..., Basis]]]:
        yield "linear", bases.linear
        for degree in () if self._is_dense else (2, 3, 4, 5):
            if bases.count_terms(self._changes.examples, degree) <= bases.MOST_FEATURES:
                yield f"a polynomial of degree {degree}", partial(bases.polynomial, degree=degree)

    def _try(self, family: Family) -> LearnedModel:
        self._enter(model := LearnedModel(self._changes, family))
        return model

    def _enter(self, model: Model) -> None:
        self._tried[model] = self._changes.transitions.of(model)


def _step_error(transitions: Transitions, model: Model) -> float:
    if not isinstance(model, LearnedModel):
        return step_error(transitions)
    return step_error(transitions, model.mean_states)
