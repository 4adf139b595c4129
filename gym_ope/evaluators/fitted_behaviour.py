"""The error that a target takes on by consulting the fitted behaviour."""

import numpy as np

from gym_ope.batches import Array, by_value, is_finite_space
from gym_ope.evaluators.checker import checker_of
from gym_ope.evaluators.valuations.simulation import some_decisions
from gym_ope.inference import Evidence, ladder
from gym_ope.inference.constants import SHARED_ERROR
from gym_ope.nuisance.behaviour_policy import NUDGE, Probe, probing
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.states import listed_probabilities, number_actions, numbered_actions
from gym_ope.policies import Categorical, Distribution, decide


def with_fitting_error(problem: Problem, evidence: Evidence) -> Evidence:
    """For a target that consults the fitted behaviour, each logged action also moves the target.

    Its term is the derivative of `sum_a pi(a | s) Q(s, a)` as the fit is drawn towards that action.
    The terms' mean is the fit's bias, to first order, and their spread is its error.
    """
    if (usual := problem.fitted_behaviour) is None or len(evidence.influence) != len(problem.data):
        return evidence
    log, data, rows = problem.log, problem.data, some_decisions(problem.log)
    action_values = checker_of(problem).valuation.q

    def nudged(towards: int, own: Array) -> Distribution:
        with probing(Probe(towards)):
            return decide(problem.policy, problem.logged_context.take(own)).distribution

    space, terms = data.action_space, np.zeros(len(rows))
    if is_finite_space(space):
        rng = log.rng("nudges")
        changes = -listed_probabilities(problem.target.take(rows), space, rng, 64)
        for action, own in by_value(number_actions(data.actions[rows], space)):
            changes[own] += listed_probabilities(nudged(action, rows[own]), space, rng, 64)
        sizes = np.abs(changes).sum(axis=1) / 2
        for sign in (1, -1):
            shares = np.maximum(sign * changes, 0) + 1e-300
            picked = Categorical(shares / shares.sum(axis=1, keepdims=True)).sample(rng)
            terms += sign * sizes / NUDGE * action_values(rows, numbered_actions(picked, space))
    else:
        base = action_values(rows, problem.target.take(rows).sample(log.rng("nudges")))
        for axis, errors in enumerate((usual.residuals[rows] / usual.deviation).T):
            moved = action_values(rows, nudged(axis, rows).sample(log.rng("nudges")))
            terms += (moved - base) / (5 * NUDGE) * errors
    terms *= log.discounts[data.steps[rows]] * log.presence[0][rows]
    scores = ladder.by_episode(terms, data.episodes[rows], len(data))
    bias = float(scores.mean())
    return evidence.plus(bias, scores - bias).adding(
        doubts={"fitted behaviour": np.array([SHARED_ERROR * bias])}
    )
