"""What single logged decisions are worth to a policy, by the model behind its estimate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, by_value, chunks, is_finite_space, some_rows, take
from gym_ope.data import Dataset
from gym_ope.dynamics import Dynamics, Outcome
from gym_ope.dynamics.residuals import backed_up
from gym_ope.dynamics.simulation import roll_out
from gym_ope.evaluators.checker import checker_of
from gym_ope.inference import Evidence, ladder
from gym_ope.inference.constants import SHARED_ERROR
from gym_ope.inference.uncertainty import Pair
from gym_ope.nuisance.behaviour_policy import NUDGE, Probe, probing
from gym_ope.nuisance.fitting import fit_chosen_values, table_values
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.states import listed_probabilities, number_actions, numbered_actions
from gym_ope.nuisance.values import bellman_residuals
from gym_ope.policies import Categorical, Distribution, decide

_MOST_ROWS, _DRAWS = 60_000, 100_000  # the draws are in all
_SHOWN_STEPS = 50_000


class Simulated(NamedTuple):
    """What later questions need of a policy's rollouts. It is small enough to keep.

    `values` are the coefficients of its V, and `spreads` the least and greatest factor by which
    the deviation of the `returns` may be off.
    """

    model: Dynamics
    values: Array | None
    episodes: Dataset
    returns: Array
    spreads: Pair

    def action_values(self, rows: Array, actions: Array) -> Array:
        """By one simulated step. Every call meets the same random numbers."""
        assert self.values is not None
        transitions, parts = self.model.transitions, []
        draws, rng = int(np.clip(_DRAWS // len(rows), 1, 8)), transitions.log.rng("lookahead")
        for part in chunks(len(rows), 256):
            query = transitions.logged(rows[part])._replace(actions=actions[part])
            outcomes = (self.model.sample(query, rng) for _ in range(draws))
            parts.append(
                sum(backed_up(transitions.log, self.values, query.steps, x) for x in outcomes)
            )
        return np.concatenate(parts) / draws


def simulated(problem: Problem) -> Simulated:
    checker = checker_of(problem)
    checked, model = checker.model, checker.dynamics
    if checked.simulation is None:
        shown, _, returns = roll_out(problem, model)
    else:
        shown, returns = checked.simulation.shown, checked.simulation.rollouts.returns
    count = int(np.clip(_SHOWN_STEPS / shown.lengths.mean(), 20, 1000))
    episodes = shown[some_rows(len(shown), count, problem.log.rng("shown"))]
    return Simulated(model, checked.values, episodes, returns, _spreads(checked.residuals))


def _spreads(residuals: ladder.Residuals) -> Pair:
    """A model adds up independent noise, so residuals that run together widen the true returns."""
    terms = residuals.discounts * residuals.own
    sums = np.bincount(residuals.episodes, terms)
    dependence = np.sqrt((sums @ sums + 1e-300) / (terms @ terms + 1e-300))
    slack = SHARED_ERROR / 3 + 1 / np.sqrt(np.count_nonzero(sums) + 1)
    return min(dependence, 1.0) / (1 + slack), max(dependence, 1.0) * (1 + slack)


class Advantages(NamedTuple):
    """At some whole episodes' `rows`: `V(s) - Q(s, a)` for the logged action, and its residual."""

    rows: Array
    gaps: Array
    residuals: Array


def advantages(problem: Problem, kept: Simulated | None = None) -> Advantages:
    log, data, checker = problem.log, problem.data, checker_of(problem)
    if kept is None or kept.values is None:
        control = None
        if checker.is_bandit:
            control = log.outcomes.control(problem)
        elif checker.cannot_simulate:
            control = fit_chosen_values(problem, log.folds(2), "neural").control
        elif checker.model.simulation is None:
            control = table_values(problem).control
        if control is not None:
            residuals = bellman_residuals(log, control)
            return Advantages(np.arange(data.n_steps), control.v - control.q, residuals)
        kept = simulated(problem)
    assert kept.values is not None
    rows, posed = _some_episodes(problem), kept.model.transitions.log
    wanted = problem.target.take(rows).sample(log.rng("advantages"))
    q, v = (kept.action_values(rows, actions) for actions in (data.actions[rows], wanted))
    logged = Outcome(*take((posed.data.next_observations, data.rewards, data.terminated), rows))
    return Advantages(rows, v - q, backed_up(posed, kept.values, data.steps[rows], logged) - q)


def with_fitting_error(problem: Problem, evidence: Evidence) -> Evidence:
    """For a target that consults the fitted behaviour, each logged action also moves the target.

    Its term is the derivative of `sum_a pi(a | s) Q(s, a)` as the fit is drawn towards that action.
    The terms' mean is the fit's bias, to first order, and their spread is its error.
    """
    usual, checker = problem.fitted_behaviour, checker_of(problem)
    if usual is None or checker.cannot_simulate or len(evidence.influence) != len(problem.data):
        return evidence
    log, data, rows = problem.log, problem.data, _some_episodes(problem)
    action_values: Callable[[Array, Array], Array]
    if checker.is_bandit:
        action_values = log.outcomes.action_values
    elif checker.model.simulation is None:
        action_values = table_values(problem).action_values
    else:
        action_values = simulated(problem).action_values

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


def _some_episodes(problem: Problem) -> Array:
    data = problem.data
    count = max(int(_MOST_ROWS / data.lengths.mean()), 1)
    chosen = some_rows(len(data), count, problem.log.rng("decisions"))
    return np.flatnonzero(np.isin(data.episodes, chosen))
