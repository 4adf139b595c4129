"""The evidence in simulated episodes: their mean, its correction, and how far they stray."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, is_finite_space, leaves, take
from gym_ope.data import Dataset
from gym_ope.dynamics import Dynamics, Rollouts, act
from gym_ope.dynamics.extrapolation import Extrapolation
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.history import as_logged
from gym_ope.dynamics.residuals import MOST_ROWS, Correction, Corrector
from gym_ope.dynamics.simulation import member_gaps, member_rollouts
from gym_ope.dynamics.validation import multi_step_error
from gym_ope.inference import Bound, Concern, Evidence, ladder
from gym_ope.inference.constants import ENSEMBLE_ERROR, NOTICEABLE_MASS, TOO_MUCH_MASS
from gym_ope.inference.evidence import EXPLAINED, MODELLED, OUTSIDE, UNTRIED, Tail, typical_weight
from gym_ope.inference.uncertainty import Pair, shift_across
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import lacking_mass

_ITEMS_UNCHECKED = Concern(
    "caution",
    "Among so many actions, few logged rows show the target's own choice, so the log can hardly "
    "check how an action suits a state. Describe them with `Auto(action_features=...)`.",
)
_ACTS_DIFFERENTLY = Concern(
    "caution",
    "The target acts differently on the model's images than on logged ones. "
    "Log the state behind the images if you can.",
)


class SimulatedMetric(NamedTuple):
    """Another outcome: `rescore` gives it to simulated episodes, and `misses` are its held-out
    errors, whose size is this `error` in its own deviations."""

    rescore: Callable[[Dataset], Dataset]
    misses: Array
    error: float


class Simulation:
    """Rollouts in `models` of the `posed` problem, with all that no reward changes.

    `shown` holds them as the log would show them.
    """

    def __init__(
        self, problem: Problem, posed: Problem, models: Sequence[Dynamics], rollouts: Rollouts
    ) -> None:
        self.problem, self.posed, self.models, self.rollouts = problem, posed, models, rollouts
        self.corrector = Corrector(posed, problem, models, rollouts.trajectories)
        self.model = model = self.corrector.leader
        self._alone = member_rollouts(posed, model, rollouts) if model.is_ensemble else None
        self.shown = as_logged(rollouts.trajectories, posed.log, problem.data)

    @cached_property
    def extrapolation(self) -> Extrapolation:
        log = self.problem.log
        return Extrapolation(log, models_of(log).support, self.shown)

    def scored(self, metric: SimulatedMetric | None) -> tuple[Rollouts, Correction, Array | None]:
        """The rollouts, their correction, and how much more each member of an ensemble earns."""
        rollouts, alone, explored = self.rollouts, self._alone, self.corrector.explored
        if metric is not None:

            def rescored(each: Rollouts) -> Rollouts:
                return Rollouts.of(metric.rescore(each.trajectories), each.starts, self.posed.log)

            rollouts, alone = rescored(rollouts), None if alone is None else rescored(alone)
            explored = metric.rescore(explored)
        correction = self.corrector(rollouts.trajectories, explored, metric and metric.misses)
        return rollouts, correction, None if alone is None else member_gaps(alone, rollouts)


def rollout_evidence(
    problem: Problem,
    rollouts: Rollouts,
    correction: Correction,
    gaps: Array | None,
    spread: float,
    error: float,
    is_fitted: bool,
) -> Evidence:
    """The mean return plus its bias under the ratio of frequencies.

    An ensemble's `gaps` are how much more each member earns alone. `error` is the model's on
    held-out episodes.
    """
    log, count = problem.log, len(problem.data)
    starts, means = rollouts.by_start()
    value, influence = float(means.mean()), np.zeros(count)
    influence[starts] = (means - value) * count / len(starts)
    rounding = {"rounding": np.array([1e-9 * value])}
    if len(starts) == 1 < count:
        rounding["one rollout"] = np.array([inf])
    sampled = Evidence(
        value=value,
        influence=influence,
        clusters=log.clusters,
        size=count,
        replicates=rounding,
        limits=log.returns.possible,
    )
    likely, sampled = inf, sampled.adding(doubts={"items": correction.unchecked})
    if gaps is not None:
        likely = float(np.sqrt(np.mean(gaps**2)))
        sampled = sampled.adding(doubts={"ensemble": gaps * ENSEMBLE_ERROR / np.sqrt(len(gaps))})
    evidence = ladder.with_bias(sampled, correction.bias, correction.influence, spread, likely)
    is_open = np.linalg.norm(correction.unchecked) > 2 * evidence.standard_error
    evidence = evidence.adding(
        *[_ITEMS_UNCHECKED] * bool(is_open and log.knowledge.action_features is None)
    )
    noise, exactness = evidence.standard_error, max(1 - error / NOTICEABLE_MASS, 0)
    by_error = (spread / noise) ** 2 if spread and noise else inf
    relevance = np.minimum(np.abs(correction.ratios) / (typical_weight(correction.ratios) or 1), 1)
    tails = {
        "starts": unseen_starts(log, value, influence, len(starts), rollouts.returns, is_fitted),
        "steps": unseen_steps(
            log, correction.ratios, relevance * correction.residuals.own, exactness
        ),
    }
    return replace(
        evidence,
        size=min(count, max(by_error, 1 / (typical_weight(correction.ratios) or inf))),
        grows_until=MOST_ROWS / problem.data.lengths.mean(),
        tails=tails,
        choices={"simulated": rollouts.returns},
        by_episode={EXPLAINED: correction.explained, MODELLED: influence},
        diagnostics={"model_value": value, "rollouts": len(rollouts.starts)},
    )


def unseen_starts(
    log: FittedLog,
    value: float,
    influence: Array,
    count: int,
    returns: Array,
    is_fitted: bool = True,
) -> Tail:
    """Where starts vary, one that the log lacks may give the least or the most of these `returns`.

    Where episodes can end, or all have the same return, a fitted model may also have missed
    that it gives any logged one.
    """
    data, first = log.data, leaves(take(log.data.observations, log.data.offsets[:-1]))
    are_alike = count == 1 or log.returns.deviation == 0
    varies = are_alike or any((leaf != leaf[0]).any() for leaf in first)
    if count == 1 or (is_fitted and (are_alike or data.terminated.any())):
        returns = np.r_[returns, log.returns.seen]
    return Tail.of(varies / count, (value - returns.min(), returns.max() - value), influence)


def unseen_steps(log: FittedLog, ratios: Array, residuals: Array, exactness: float = 0.0) -> Tail:
    """A step that the target relies on may err as much as any has, and pay what is declared.

    An exact model does not lean on the few rows nearest the target, but on all episodes alike.
    """
    (below, above), (low, high) = log.returns.unseen, log.returns.possible
    stakes = min(below - residuals.min(), high - low), min(above + residuals.max(), high - low)
    weight = typical_weight(ratios)
    return Tail.of(weight - exactness * max(weight - 1 / len(log.data), 0), stakes, ratios)


def outside_the_data(
    problem: Problem, evidence: Evidence, simulation: Simulation, simulated: Dataset
) -> Evidence:
    """With bounds for the states and actions that a fitted model knows nothing of."""
    log, model, found = problem.log, simulation.model, simulation.extrapolation
    limits, bound = (
        _limits(log, simulated),
        found.bound(log, simulated.rewards, multi_step_error(model).error),
    )
    if model.is_ensemble:  # Its members' spread already shows a part of this.
        bound = bound.times(ENSEMBLE_ERROR)._replace(mass=bound.mass)
    # Rewards far beyond the log's may be a runaway model's, so neither side is then bounded by it.
    if inf in map(abs, limits) and bound.mass > NOTICEABLE_MASS:
        bound = Bound(inf, inf, bound.mass)
    bounds = {OUTSIDE: bound, UNTRIED: Bound(0, 0, _untried_mass(problem, model))}
    if model.is_drawn and (changed := simulation.problem.shared(redrawn_actions)):
        mass = float(1 - ((1 - changed) ** simulated.lengths).mean())
        bounds["images"] = Bound(*shift_across(limits, mass), mass)
        evidence = evidence.adding(*[_ACTS_DIFFERENTLY] * (mass > NOTICEABLE_MASS))
    places = np.bincount(simulation.rollouts.starts[found.chosen], found.masses, len(log.data))
    evidence = replace(evidence, limits=limits).adding(bounds=bounds, by_episode={OUTSIDE: places})
    return evidence.noting(rollout_distance=found.distance)


def _untried_mass(problem: Problem, model: Dynamics) -> float:
    """Networks are smooth in Box actions, and their spread shows the odd unusual one. So those
    count only as far as they are the rule."""
    chances = problem.untried_probability
    if model.is_ensemble and chances is not None and not is_finite_space(problem.data.action_space):
        return min(float(chances.mean() / TOO_MUCH_MASS) ** 4, problem.untried_mass)
    return lacking_mass(problem)


def _limits(log: FittedLog, simulated: Dataset) -> Pair:
    """A side has no known bound where rewards well past the logged ones make part of the value."""
    (low, high), logged = log.returns.possible, log.data.rewards
    if log.data.reward_range is not None:
        return low, high
    margin, weights = TOO_MUCH_MASS * np.ptp(logged), log.discounts[simulated.steps]
    excesses = logged.min() - margin - simulated.rewards, simulated.rewards - logged.max() - margin
    noticeable = NOTICEABLE_MASS * (weights @ np.abs(simulated.rewards))
    below, above = (weights @ np.maximum(excess, 0) > noticeable for excess in excesses)
    return -inf if below else low, inf if above else high


def redrawn_actions(problem: Problem) -> float:
    """How much the target's actions change when it is shown images as the model draws them."""
    transitions = models_of(problem.log).transitions
    if not transitions.coordinates.is_reduced:
        return 0.0
    coordinates, rows = (
        transitions.coordinates,
        transitions.rows[:: len(transitions.rows) // 256 + 1],
    )
    real = problem.logged_context.take(rows)
    drawn = replace(real, observations=coordinates.decode(coordinates.encode(real.observations)))
    actions = [act(problem, seen, problem.log.rng("drawn"))[0] for seen in (real, drawn)]
    first, second = (transitions.inputs(rows, chosen).actions for chosen in actions)
    return float(np.minimum(np.abs(first - second).max(axis=1), 1.0).mean())
