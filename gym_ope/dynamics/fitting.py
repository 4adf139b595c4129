"""From a log, and what a user names as the model, to a fitted `Model`."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from gym_ope.batches import is_finite_space
from gym_ope.dynamics.extrapolation import SupportDistance
from gym_ope.dynamics.fitted import FittedModel, cache_key
from gym_ope.dynamics.functions import FunctionModel, OwnModel
from gym_ope.dynamics.history import History
from gym_ope.dynamics.known_payoff import KnownPayoff, checked_rules
from gym_ope.dynamics.learned import Changes, Family, LearnedModel
from gym_ope.dynamics.memory import Traces
from gym_ope.dynamics.model import Model, Outcome
from gym_ope.dynamics.neural import with_networks
from gym_ope.dynamics.one_step import OneStep
from gym_ope.dynamics.payoff import WithPayoff
from gym_ope.dynamics.selection import LINEAR, LOCAL_LINEAR, Search
from gym_ope.dynamics.stitching import Nearest, Table, TableWithPrior
from gym_ope.dynamics.storage import read_entry, write_entry
from gym_ope.dynamics.structure import chosen_traces, wrapped
from gym_ope.dynamics.transitions import Transitions
from gym_ope.errors import LogError
from gym_ope.fits import Fits
from gym_ope.inference import Check
from gym_ope.learners.encoder import MOST_LEVELS
from gym_ope.learners.scikit import is_regressor, scikit
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.states import count_actions

_FAMILIES = {"linear": LINEAR, "local_linear": LOCAL_LINEAR}
NAMES = ("auto", *_FAMILIES, "neural", "nearest", "tabular")


class Models(Fits):
    """The models of one log, each with the log's rows as it meets them.

    None depends on a target policy, or on the discount.
    """

    def __init__(self, log: FittedLog) -> None:
        self.log = log

    @cached_property
    def default(self) -> Transitions:
        """The model behind `Auto`: the best that the log offers, with the memory that it needs."""
        return self._fresh if self._kept is None else self.log.shared(self._kept.meet)

    @cached_property
    def fitted(self) -> FittedModel:
        """The default, as users may keep it."""
        return self._kept or self._packed

    @cached_property
    def checks(self) -> tuple[Check, ...]:
        """The tests of a user's rules, or of their model on episodes that it has not seen."""
        given = self.log.knowledge.model
        return tuple(self._rule_checks.values()) if given is None else given.checks_on(self.log)

    @cached_property
    def regression(self) -> Transitions:
        """The default, unless that answers with logged transitions or has no dynamics."""
        is_regression = not (self._is_bandit or self._stitches)
        return self.default if is_regression else self._regression(wrapped(self.log))

    @cached_property
    def support(self) -> SupportDistance:
        return self.log.shared(SupportDistance) if self._kept is None else self._kept.support

    @cached_property
    def is_table(self) -> bool:
        """Whether next states come from the empirical MDP alone."""
        return self._is_fresh_table if self._kept is None else self._kept.is_table

    def fit(self, model: Any = "auto") -> Transitions:
        """For anything that `ModelRollout` takes. A regression gets the default's memory."""
        check_model(model)
        if isinstance(model, str):
            return self.shared(Models._named, model)
        return self.log.borrow(_fit_own, model)

    @cached_property
    def _kept(self) -> FittedModel | None:
        """The user's model, or the cache's. A plain table is only counts, so it counts again."""
        given, folder = self.log.knowledge.model, self.log.knowledge.cache
        if given is not None:
            is_refuted = any(check.finding for check in self.checks)
            return None if is_refuted or isinstance(given.model, Table) else given
        if folder is None or (key := cache_key(self.log)) is None:
            return None
        if isinstance(found := read_entry(folder, key), FittedModel):
            return found
        write_entry(folder, key, self._packed)
        return None

    @cached_property
    def _packed(self) -> FittedModel:
        return FittedModel(self._fresh, self._is_fresh_table)

    @cached_property
    def _fresh(self) -> Transitions:
        if self._is_bandit:
            return Transitions(self.log, OneStep(self.log), 1 + np.arange(self.log.data.n_steps))
        rules = self.log.knowledge.rules
        rules = {
            name: rules[name] for name, check in self._rule_checks.items() if not check.finding
        }
        return (
            Transitions(self.log, KnownPayoff(self._learned.model, rules))
            if rules
            else self._learned
        )

    @cached_property
    def _learned(self) -> Transitions:
        fit = partial(self.shared, Models._default_with)
        is_searched = not self._stitches and self.log.knowledge.regressor is None
        return fit(chosen_traces(self.log, fit, is_searched))

    @cached_property
    def _rule_checks(self) -> dict[str, Check]:
        rules = self.log.knowledge.rules
        return checked_rules(self._learned, rules) if rules else {}

    @property
    def _is_fresh_table(self) -> bool:
        return self._stitches and self.log.knowledge.simulator is None

    @property
    def _recurs(self) -> bool:
        log = self.log
        return count_actions(log.data.action_space) is not None and log.states is not None

    @cached_property
    def _stitches(self) -> bool:
        """Numbers that recur are a table, unless that lacks some pair and a polynomial is exact."""
        log, knowledge = self.log, self.log.knowledge
        if not self._recurs or knowledge.needs_regression:
            return False
        if is_finite_space(log.data.observation_space):
            return True
        if knowledge.simulator is not None or log.table is None:
            return False
        if log.table.has_every_pair:
            return True
        search = wrapped(self.log).shared(Search)
        return not search.errors_of(search.best()).is_exact

    @cached_property
    def _is_bandit(self) -> bool:
        """Among hundreds of items, or along a dial, few rows match a target. A model must then
        share strength between actions, as those of dynamics do."""
        log, knowledge = self.log, self.log.knowledge
        is_listed = 0 < (count_actions(log.data.action_space) or 0) <= MOST_LEVELS
        is_informed = knowledge.simulator is not None or knowledge.action_features is not None
        is_informed |= bool(knowledge.rules)
        return log.is_one_step and is_listed and not is_informed and not self._stitches

    def _default_with(self, traces: Traces) -> Transitions:
        log = self.log
        if not self._stitches:
            return self._regression(wrapped(self.log, traces))
        if (simulator := log.knowledge.simulator) is None:
            table: Model = Table(log)
        else:
            table = TableWithPrior(log, _fit_own(simulator, log).model)
        if not traces:
            return Transitions(log, table)
        return (rows := wrapped(log, traces)).of(WithPayoff(table, rows))

    def _regression(self, rows: Transitions) -> Transitions:
        if (regressor := self.log.knowledge.regressor) is not None:
            return _fit_family(rows, _own_family(regressor, self.log))
        search = rows.shared(Search)
        if isinstance(best := search.final, LearnedModel):
            best.fit_noise(rows.shared(Changes))
        best.families = search.errors
        return rows.of(best)

    def _named(self, name: str) -> Transitions:
        log = self.log
        if name == "auto":
            return self.default
        if name == "tabular" and count_actions(log.data.action_space) is None:
            raise LogError(
                f"A tabular model needs actions that can be listed, not {log.data.action_space}. "
                'Use model="auto".'
            )
        if name in ("tabular", "nearest"):
            # Among Discrete states, none is nearer than any other.
            is_table = name == "tabular" or isinstance(log.data.observation_space, Discrete)
            return Transitions(log, Table(log) if is_table and self._recurs else Nearest(log))
        if name in _FAMILIES:
            return _fit_family(self.remembering, _FAMILIES[name])
        changes = self.remembering.shared(Changes)
        (networks := with_networks(changes, LearnedModel(changes, LINEAR))).fit_noise(changes)
        return self.remembering.of(networks)

    @cached_property
    def remembering(self) -> Transitions:
        """The default's wrappers, around no model yet."""
        history = self.default.model.layer(History)
        return wrapped(self.log, history.traces if history else ())


def models_of(log: FittedLog) -> Models:
    return log.shared(Models)


def check_model(model: Any) -> None:
    if isinstance(model, type):
        raise ValueError(f"model is the class {model.__name__}. Pass {model.__name__}() instead.")
    is_own = isinstance(model, Model) or callable(model) or is_regressor(model)
    if not (model in NAMES if isinstance(model, str) else is_own):
        raise ValueError(
            f"model={model!r} is not a dynamics model. Give one of {', '.join(map(repr, NAMES))}, "
            "a scikit-learn regressor, a function of (observations, actions), or a `gym_ope.Model`."
        )


def _fit_family(rows: Transitions, family: Family) -> Transitions:
    (model := LearnedModel(changes := rows.shared(Changes), family)).fit_noise(changes)
    return rows.of(model)


def _own_family(regressor: Any, log: FittedLog) -> Family:
    learner = partial(scikit, regressor=regressor, seed=log.seed)
    return Family(type(regressor).__name__, learner, is_slow=True)


def _fit_own(model: Any, log: FittedLog) -> Transitions:
    if isinstance(model, FittedModel):
        return model.meet(log)
    if isinstance(model, Model):
        return Transitions(log, OwnModel(model))
    if is_regressor(model):
        return _fit_family(models_of(log).remembering, _own_family(model, log))
    function, plain = FunctionModel(model, log), log.shared(Transitions)
    if function.n_parts == len(Outcome._fields):
        return plain.of(function)
    return plain.of(WithPayoff(function, plain, keeps_rewards=function.n_parts > 1))
