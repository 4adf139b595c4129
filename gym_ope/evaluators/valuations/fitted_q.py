"""Values from a regression of Q: over one step, or where no model can draw the observations."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from gym_ope.batches import Array, concatenate, leaves
from gym_ope.data import Dataset
from gym_ope.dynamics.features import Features
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.model import State
from gym_ope.dynamics.one_step import OneStep
from gym_ope.dynamics.simulation import roll_out
from gym_ope.evaluators.valuations.base import (
    NO_EPISODES,
    Advantages,
    Bias,
    Ready,
    Valuation,
    count_shown,
)
from gym_ope.evaluators.valuations.simulation import Simulation
from gym_ope.inference import Bound, Concern, Evidence, ladder
from gym_ope.inference.evidence import UNTRIED
from gym_ope.nuisance.fitting import fit_chosen_values
from gym_ope.nuisance.outcomes import OutcomeValues
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import lacking_mass
from gym_ope.nuisance.values import Fitted, bellman_residuals

_NO_DYNAMICS = Concern(
    "caution",
    "No model can draw these observations as the target reads them, so the answer rests on a "
    "fitted Q-function. Log the few numbers behind the observations if you can.",
)


class FittedQValuation(Valuation):
    """With these `values`, or else a network's, which needs no model of the observations."""

    has_dynamics = False

    def __init__(self, problem: Problem, values: Fitted | None = None) -> None:
        super().__init__(problem)
        self._concerns = [_NO_DYNAMICS] if values is None else []
        if values is not None:
            self.values = values

    @cached_property
    def values(self) -> Fitted:
        return fit_chosen_values(self.problem, self.log.folds(2), "neural")

    @property
    def start_values(self) -> Array:
        return np.asarray(self.values.control.v[self.log.data.offsets[:-1]])

    def q(self, rows: Array, actions: Array) -> Array:
        return self.values.action_values(rows, actions)

    def advantages(self) -> Advantages:
        return Advantages.of(self.log, self.values)

    def bias(self) -> Bias:
        """Residuals weigh as their action's ratio, times the past ones' product to first order."""
        log, data, shifts = self.log, self.log.data, self.problem.action_weights.shifts
        weights = log.discounts[data.steps] * (1 + shifts) * (1 + ladder.so_far(shifts, data.steps))
        terms = (
            weights * np.prod(log.presence, axis=0) * bellman_residuals(log, self.values.control)
        )
        scores = ladder.by_episode(terms, data.episodes, len(data))
        return Bias(float(scores.mean()), scores - scores.mean())

    def allowing(self, evidence: Evidence, modelled: Array) -> Evidence:
        possible = replace(evidence, value=float(np.clip(evidence.value, *evidence.limits)))
        untried = {UNTRIED: Bound(0, 0, lacking_mass(self.problem))}
        method = f"Q from {self.values.name}"
        return possible.adding(*self._concerns, bounds=untried).noting(method=method)

    @property
    def spread(self) -> float:
        return self.log.returns.deviation

    def in_model(self) -> Valuation:
        return self.problem.shared(Simulation)

    def trajectories(self) -> Callable[[], Dataset | None]:
        return NO_EPISODES


class OneStepValuation(FittedQValuation):
    """Q is the model's reward. With one step, every choice of weights is that of `DR`."""

    def __init__(self, problem: Problem) -> None:
        logged = models_of(problem.log).default
        assert isinstance(logged.model, OneStep)
        super().__init__(problem, OutcomeValues(problem, logged.model.outcomes, logged.members - 1))
        self.control = self.values

    def in_model(self) -> Valuation:
        return self

    def trajectories(self) -> Callable[[], Dataset | None]:
        count = count_shown(self.log.data, self.log)
        return Ready(roll_out(self.problem, self.logged, count).trajectories)


def with_memory(problem: Problem) -> Problem:
    """The same question, where Q-functions read the state as the default model does."""
    log, logged = problem.log, models_of(problem.log).default
    if not leaves(logged.states.memory):
        return problem
    seen = State(*concatenate([logged.seen, logged.seen_next.take(log.open_ends)]))
    own = problem.state_inputs(np.arange(len(seen.steps)))[:, log.encoder.width :]
    memory, remembering = logged.shared(Features).remembered(seen), problem.rescored(log)
    remembering.remembered = np.hstack([log.encoder.encode(seen.observations), own, memory])
    return remembering
