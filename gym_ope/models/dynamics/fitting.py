"""From what a user names as the model to a fitted `Dynamics`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gymnasium.spaces import Discrete

from gym_ope.models.dynamics.base import Dynamics
from gym_ope.models.dynamics.functions import FunctionDynamics
from gym_ope.models.dynamics.learned import LearnedDynamics, Rules
from gym_ope.models.dynamics.learners import scikit
from gym_ope.models.dynamics.motion import Changes, Family, Motion
from gym_ope.models.dynamics.selection import LINEAR, LOCAL_LINEAR, NEURAL, Ranked, rank
from gym_ope.models.dynamics.stitching import Nearest, Tabular
from gym_ope.models.dynamics.transitions import Transitions
from gym_ope.models.log import Log
from gym_ope.models.regressors import is_regressor
from gym_ope.models.states import count_actions, number_states

_FAMILIES = {"linear": LINEAR, "local_linear": LOCAL_LINEAR, "neural": NEURAL}
_STITCHING: dict[str, Callable[[Transitions], Dynamics]] = {"nearest": Nearest, "tabular": Tabular}
NAMES = ("auto", *_FAMILIES, *_STITCHING)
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
    if not (model in NAMES if isinstance(model, str) else is_regressor(model) or callable(model)):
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


def ranked_models(log: Log, episodes: Episodes = None) -> list[Ranked]:
    """The families that "auto" tries where states do not recur, the best first."""
    return log.shared(_ranked, episodes)


def _ranked(log: Log, episodes: Episodes) -> list[Ranked]:
    return rank(log.shared(_changes, episodes), log.shared(_rules, episodes))


def _named(log: Log, name: str, episodes: Episodes) -> Dynamics:
    if name == "auto":
        return (
            log.shared(_named, "tabular", episodes)
            if is_finite(log)
            else ranked_models(log, episodes)[0].model
        )
    if name == "nearest" and isinstance(log.data.observation_space, Discrete) and is_finite(log):
        return Tabular(log.shared(Transitions, episodes))  # No state is nearer than any other.
    if name in _STITCHING:
        return _STITCHING[name](log.shared(Transitions, episodes))
    return _learned(log, _FAMILIES[name], episodes)


def _own(log: Log, key: _ByIdentity, episodes: Episodes) -> Dynamics:
    if is_regressor(key.model):
        learner = partial(scikit, regressor=key.model, seed=log.seed)
        return _learned(log, Family(type(key.model).__name__, learner, is_slow=True), episodes)
    rules = log.shared(_rules, episodes)
    return FunctionDynamics(log.shared(Transitions, episodes), key.model, rules.given)


def _learned(log: Log, family: Family, episodes: Episodes) -> Dynamics:
    motion = Motion(log.shared(_changes, episodes), family)
    return LearnedDynamics(motion, log.shared(_rules, episodes))


def _changes(log: Log, episodes: Episodes) -> Changes:
    return Changes(log.shared(Transitions, episodes))


def _rules(log: Log, episodes: Episodes) -> Rules:
    return Rules(log.shared(Transitions, episodes))


def is_finite(log: Log) -> bool:
    listed = count_actions(log.data.action_space) is not None
    return listed and log.shared(number_states) is not None
