"""From what a user names as the model to a fitted `Dynamics`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gym_ope.models.dynamics import bases, selection
from gym_ope.models.dynamics.base import Dynamics
from gym_ope.models.dynamics.functions import FunctionDynamics
from gym_ope.models.dynamics.learned import LearnedDynamics, Rules
from gym_ope.models.dynamics.learners import scikit
from gym_ope.models.dynamics.motion import Changes, Motion
from gym_ope.models.dynamics.neighbours import local_linear
from gym_ope.models.dynamics.ridge import ridge
from gym_ope.models.dynamics.stitching import Nearest, Tabular
from gym_ope.models.dynamics.transitions import Transitions
from gym_ope.models.log import Log
from gym_ope.models.states import count_actions, number_states

NAMES = ("auto", "linear", "nearest", "local_linear", "tabular")
Episodes = tuple[int, ...] | None


@dataclass(frozen=True, eq=False)
class _ByIdentity:
    """A cache key for a model that may be unhashable."""

    model: Any

    def __hash__(self) -> int:
        return id(self.model)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.model is self.model


def check_model(model: Any) -> None:
    if isinstance(model, type):
        raise ValueError(f"model is the class {model.__name__}. Pass {model.__name__}() instead.")
    if not (model in NAMES if isinstance(model, str) else _is_regressor(model) or callable(model)):
        raise ValueError(
            f"model={model!r} is not a dynamics model. Give one of {', '.join(map(repr, NAMES))}, "
            "a scikit-learn regressor, or a function of (observations, actions)."
        )


def fit_dynamics(log: Log, model: Any = "auto", episodes: Iterable[int] | None = None) -> Dynamics:
    """Fit a model on some episodes, or on all. The log keeps the result for the next caller."""
    check_model(model)
    picked = None if episodes is None else tuple(map(int, episodes))
    if isinstance(model, str):
        return log.shared(_named, model, picked)
    return log.shared(_own, _ByIdentity(model), picked)


def _named(log: Log, name: str, episodes: Episodes) -> Dynamics:
    transitions = log.shared(Transitions, episodes)
    if name == "nearest":
        return Nearest(transitions)
    if name == "tabular" or (name == "auto" and _is_finite(log)):
        return Tabular(transitions)
    changes, rules = log.shared(_changes, episodes), log.shared(_rules, episodes)
    examples = changes.examples
    if name == "linear":
        return LearnedDynamics(
            Motion(changes, name, ridge(examples, bases.linear(examples))), rules
        )
    if name == "local_linear":
        return LearnedDynamics(Motion(changes, "local linear", local_linear(examples)), rules)
    return LearnedDynamics(selection.rank(changes)[0].motion, rules)


def _own(log: Log, key: _ByIdentity, episodes: Episodes) -> Dynamics:
    rules = log.shared(_rules, episodes)
    if not _is_regressor(key.model):
        return FunctionDynamics(log.shared(Transitions, episodes), key.model, rules.given)
    changes = log.shared(_changes, episodes)
    predictor = scikit(changes.examples, key.model, log.seed)
    return LearnedDynamics(Motion(changes, type(key.model).__name__, predictor), rules)


def _changes(log: Log, episodes: Episodes) -> Changes:
    return Changes(log.shared(Transitions, episodes))


def _rules(log: Log, episodes: Episodes) -> Rules:
    return Rules(log.shared(Transitions, episodes))


def _is_finite(log: Log) -> bool:
    listed = count_actions(log.data.action_space) is not None
    return listed and log.shared(number_states) is not None


def _is_regressor(model: Any) -> bool:
    return all(hasattr(model, method) for method in ("fit", "predict", "get_params"))
