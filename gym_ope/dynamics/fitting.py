"""From what a user names as the model to a fitted `Dynamics`."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from gymnasium.spaces import Discrete

from gym_ope.dynamics.base import Dynamics
from gym_ope.dynamics.extrapolation import SupportDistance
from gym_ope.dynamics.functions import FunctionDynamics
from gym_ope.dynamics.hints import Hints, TableWithPrior
from gym_ope.dynamics.learned import DeltaTargets, Family, LearnedDynamics, TransitionModel
from gym_ope.dynamics.neighbours import LoggedStates
from gym_ope.dynamics.neural import with_networks
from gym_ope.dynamics.payoff import PayoffByStep
from gym_ope.dynamics.selection import LINEAR, LOCAL_LINEAR, Ranked, rank
from gym_ope.dynamics.stitching import Nearest, Tabular
from gym_ope.dynamics.transitions import Transitions
from gym_ope.dynamics.validation import multi_step_error
from gym_ope.learners.scikit import is_regressor, scikit
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.states import count_actions
from gym_ope.parallel import Cache

_FAMILIES = {"linear": LINEAR, "local_linear": LOCAL_LINEAR}
_STITCHING: dict[str, Callable[[Transitions], Dynamics]] = {"nearest": Nearest, "tabular": Tabular}
NAMES = ("auto", *_FAMILIES, "neural", *_STITCHING)


class Models:
    """The dynamics models of one log, and the parts that they share."""

    def __init__(self, log: FittedLog) -> None:
        self.transitions = Transitions(log)
        self.payoff = PayoffByStep(self.transitions)
        self._by_name = Cache(self._named)
        self.hints: Hints | None = None
        self.simulator: FunctionDynamics | None = None
        knowledge = log.knowledge
        if (base := getattr(log, "base", None)) is not None:  # Its observations hold a history too.
            if hints := models_of(base).hints:
                self.hints = hints
                self.transitions.hints = lambda q: hints(q._replace(observations=q.observations[0]))
        elif knowledge.simulator is not None or knowledge.exogenous is not None:
            if knowledge.simulator is not None:
                self.simulator = FunctionDynamics(
                    self.transitions, knowledge.simulator, self.payoff.given
                )
            self.hints = self.transitions.hints = Hints(self.transitions, self.simulator)

    @cached_property
    def changes(self) -> DeltaTargets:
        return DeltaTargets(self.transitions)

    @cached_property
    def ranked(self) -> list[Ranked]:
        """The families that "auto" tries where states do not recur, the best first."""
        if (regressor := self.transitions.log.knowledge.regressor) is not None:
            model = _fit_own(regressor, self.transitions.log)
            return [Ranked(model, found := multi_step_error(model), found.error)]
        return rank(self.changes, self.payoff)

    @cached_property
    def support(self) -> SupportDistance:
        return SupportDistance(self.transitions)

    @cached_property
    def logged_states(self) -> LoggedStates:
        return LoggedStates(self.transitions)

    def summary(self) -> dict[str, Any]:
        """The diagnostics of the search among families."""
        model, found, _ = self.ranked[0]
        why = f"the best of {len(self.ranked)} families" if len(self.ranked) > 1 else "exact"
        why = why if self.transitions.log.knowledge.regressor is None else "checked"
        method = f"dynamics: {model.name}, {why} on held-out episodes (error {found.error:.2g})"
        if isinstance(model, LearnedDynamics):
            method += f"; {model.payoff_name}"
        errors = {entry.model.name: entry.errors.error for entry in self.ranked}
        return {"method": method, "held_out_errors": errors}

    def fit(self, model: Any) -> Dynamics:
        if isinstance(model, str):
            return self._by_name(model)
        return self.transitions.log.borrow(_fit_own, model)

    def _named(self, name: str) -> Dynamics:
        log = self.transitions.log
        if name == "auto":
            if not is_finite(log):
                return self.ranked[0].model
            if self.simulator is not None:
                return TableWithPrior(Tabular(self.transitions), self.simulator)
            return self.fit("tabular")
        if (
            name == "nearest"
            and isinstance(log.data.observation_space, Discrete)
            and is_finite(log)
        ):
            return Tabular(self.transitions)  # No state is nearer than any other.
        if name == "neural":
            return with_networks(
                LearnedDynamics(TransitionModel(self.changes, LINEAR), self.payoff)
            )
        if name in _STITCHING:
            return _STITCHING[name](self.transitions)
        return LearnedDynamics(TransitionModel(self.changes, _FAMILIES[name]), self.payoff)


def _fit_own(model: Any, log: FittedLog) -> Dynamics:
    models = models_of(log)
    if not is_regressor(model):
        return FunctionDynamics(models.transitions, model, models.payoff.given)
    learner = partial(scikit, regressor=model, seed=log.seed)
    family = Family(type(model).__name__, learner, is_slow=True)
    return LearnedDynamics(TransitionModel(models.changes, family), models.payoff)


def models_of(log: FittedLog) -> Models:
    return log.shared(Models)


def check_model(model: Any) -> None:
    if isinstance(model, type):
        raise ValueError(f"model is the class {model.__name__}. Pass {model.__name__}() instead.")
    if not (model in NAMES if isinstance(model, str) else is_regressor(model) or callable(model)):
        raise ValueError(
            f"model={model!r} is not a dynamics model. Give one of {', '.join(map(repr, NAMES))}, "
            "a scikit-learn regressor, or a function of (observations, actions)."
        )


def is_learned(model: Any) -> bool:
    """Whether the model is a regression, which can be given more columns."""
    return model not in _STITCHING if isinstance(model, str) else is_regressor(model)


def fit_dynamics(log: FittedLog, model: Any = "auto") -> Dynamics:
    """The log keeps the result for the next caller."""
    check_model(model)
    return models_of(log).fit(model)


def is_finite(log: FittedLog) -> bool:
    listed = count_actions(log.data.action_space) is not None
    return listed and log.states is not None and not log.knowledge.needs_regression
