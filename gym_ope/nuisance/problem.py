"""One question: what is this policy worth, on this log?"""

from functools import cached_property
from typing import Any

import numpy as np

from gym_ope.batches import Array, concatenate, take
from gym_ope.data import Dataset
from gym_ope.fits import Fits
from gym_ope.learners.cross_fitting import FOLDS
from gym_ope.nuisance import support
from gym_ope.nuisance.behaviour_policy import BehaviourPolicy, Probe, probing
from gym_ope.nuisance.fitted_q import state_inputs
from gym_ope.nuisance.fitting import fit_values, full_values
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.ratios import (
    action_weights,
    any_ratios,
    pessimistic_scores,
    step_ratios,
    step_weights,
)
from gym_ope.nuisance.tabular import policy_table
from gym_ope.nuisance.values import Values
from gym_ope.policies import Context, Distribution, Policy, as_policy, decide, replay
from gym_ope.policies.batching import Replay
from gym_ope.policies.distributions import join


class Problem(Fits):
    """A log and a target policy, with what has been fitted for the pair."""

    ratios = cached_property(step_ratios)
    any_ratios = cached_property(any_ratios)
    weights = cached_property(step_weights)
    action_weights = cached_property(action_weights)
    choices = cached_property(support.draw_choices)
    values = cached_property(full_values)
    state_inputs = cached_property(state_inputs)
    untried_probability = cached_property(support.untried_probability)
    untried_mass = cached_property(support.untried_mass)
    pessimistic_scores = cached_property(pessimistic_scores)

    def __init__(self, log: FittedLog, policy: Any) -> None:
        self.log: FittedLog = log
        self.data: Dataset = log.data
        self.gamma: float = log.gamma
        self.policy: Policy = as_policy(policy, log.data.action_space).for_log(log.data)
        # At each point, inputs for Q-functions in place of the encoded observation.
        self.remembered: Array | None = None

    def restricted(self, episodes: Array) -> Problem:
        """The same question, asked of some of the episodes."""
        return Problem(FittedLog(self.log.given[episodes], self.gamma, self.log.seed), self.policy)

    def rescored(self, log: FittedLog) -> Problem:
        """The same target on a `FittedLog.rescored`."""
        problem = Problem(log, self.policy)
        self.lend(problem, "_asked", "ratios", "any_ratios", "action_weights")
        self.lend(problem, "choices", "untried_probability", "untried_mass")
        return problem

    def held_out_values(self, n_folds: int = FOLDS) -> Values:
        """The default Q-function, cross-fitted."""
        return self.shared(_cross_fitted, n_folds)

    def policy_table(self, step: int) -> Array:
        """(S, A) probabilities of the target, for a log that is a table."""
        return self.shared(policy_table, step if self.policy.uses_step else 0)

    @property
    def target(self) -> Distribution:
        """The target's action distribution at every logged row."""
        return self._replay.distribution

    @property
    def logged_context(self) -> Context:
        """What the target sees at every logged row."""
        return self._replay.context

    @cached_property
    def context(self) -> Context:
        """What the target sees at every point of the log."""
        logged, final = self._replay.context, self._final_context
        return Context(
            self.log.points,
            np.r_[logged.steps, final.steps],
            concatenate([logged.masks, final.masks]),
            concatenate([logged.memory, final.memory]),
            concatenate([logged.previous_actions, final.previous_actions]),
        )

    @cached_property
    def target_at_points(self) -> Distribution:
        final = self._final_context
        if len(final) == 0:
            return self.target
        parts = [self.target, decide(self.policy, final).distribution]
        return join(parts, [self.data.n_steps, len(final)])

    @property
    def fitted_behaviour(self) -> BehaviourPolicy | None:
        """The `behaviour_policy` of this log, if the target consults it."""
        return self._asked[1]

    @property
    def _replay(self) -> Replay:
        return self._asked[0]

    @cached_property
    def _asked(self) -> tuple[Replay, BehaviourPolicy | None]:
        data = self.data
        with probing(Probe()) as probe:
            logged = data.observations, data.actions, data.offsets, data.masks
            found = replay(self.policy, *logged, steps=data.steps, episode_ids=data.episode_ids)
        return found, next((each for each in probe.asked if each.is_of(data)), None)

    @cached_property
    def _final_context(self) -> Context:
        data, rows = self.data, self.log.open_ends
        return Context(
            take(data.next_observations, rows),
            np.minimum(data.steps[rows] + 1, data.horizon - 1),
            self._final_masks(),
            take(self._replay.next_memory, rows),
            data.actions[rows] if self.policy.uses_memory else None,
        )

    def _final_masks(self) -> Array | None:
        """No mask is logged after a last step: take the state's own, or else the one before."""
        data, rows = self.data, self.log.open_ends
        if data.masks is None:
            return None
        if (states := self.log.states) is not None:
            first = states.examples[states.codes[data.n_steps :]]
            rows = np.where(first < data.n_steps, first, rows)
        return np.asarray(data.masks[rows])


def _cross_fitted(problem: Problem, n_folds: int) -> Values:
    return fit_values(problem, problem.log.folds(n_folds))
