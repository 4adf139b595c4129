"""The value in the best-validated model, with an interval that allows for that model's error."""

from dataclasses import dataclass, replace
from math import hypot, inf

import numpy as np

from gym_ope.data import Dataset
from gym_ope.inference import Estimate, Uncertainty
from gym_ope.inference.diagnostics import outside_concerns, size_concerns
from gym_ope.inference.uncertainty import Pair, error_of_mean, shift_towards
from gym_ope.models.dynamics.coordinates import Coordinates
from gym_ope.models.dynamics.coverage import coverage
from gym_ope.models.dynamics.fitting import ranked_models
from gym_ope.models.dynamics.history import (
    Forgetful,
    history_dependence,
    unexplained_endings,
    with_last_step,
    without_last_step,
)
from gym_ope.models.dynamics.learned import LearnedDynamics
from gym_ope.models.dynamics.refits import refit_errors
from gym_ope.models.dynamics.replay import sure_step_bias
from gym_ope.models.dynamics.selection import Ranked, is_noisy
from gym_ope.models.dynamics.simulation import Rollouts, act, roll_out
from gym_ope.models.dynamics.transitions import HALVES
from gym_ope.models.log import Log
from gym_ope.models.problem import Problem
from gym_ope.models.support import may_hide_a_goal

HISTORY_MATTERS = 0.05
_WIDEST_HISTORY = 32
_LAWFUL = 1e-4  # a held-out error so small that the model has found the law of motion
_STABLE = 0.5  # a held-out error
_NOTICEABLE = 0.02  # a share of rollouts
_ERROR_CARRIED = 0.1  # deviations of the return, for each unit of held-out error


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RolloutEstimate(Estimate):
    """An `Estimate` with the simulated episodes behind it, as a `Dataset`."""

    trajectories: Dataset


def sampled_estimate(problem: Problem, rollouts: Rollouts) -> RolloutEstimate:
    """The mean return, with the error of sampling starts and rollouts alone."""
    starts, means = rollouts.by_start()
    value, influence = float(means.mean()), np.zeros(len(problem.data))
    influence[starts] = (means - value) * len(influence) / len(starts)
    error = hypot(error_of_mean(means), 1e-9 * value)
    return RolloutEstimate(
        value=value,
        uncertainties=(Uncertainty(value, error, len(starts) - 1),),
        influence=influence,
        diagnostics={"effective_sample_size": float(len(starts)), "rollouts": len(rollouts.starts)},
        trajectories=rollouts.trajectories,
    )


def best_estimate(problem: Problem) -> RolloutEstimate:
    """Where the step before explains the model's errors, it joins the state."""
    log = problem.log
    dependence = log.shared(_dependence)
    if dependence > HISTORY_MATTERS and log.shared(Coordinates).width <= _WIDEST_HISTORY:
        longer = log.shared(with_last_step)
        before, after = (ranked_models(each)[0].replay.error for each in (log, longer))
        # Feeding its own steps back in can make a model run away.
        if after < max(1.25 * before, _STABLE) and longer.shared(_dependence) < 0.75 * dependence:
            estimate = _estimate(Problem(longer, Forgetful(problem.policy)))
            method = f"{estimate.diagnostics['method']}; the state includes the step before"
            trajectories = without_last_step(estimate.trajectories, problem.data)
            return replace(estimate, trajectories=trajectories).noting(
                method=method, uses_last_step=True
            )
    return _estimate(problem)


def _dependence(log: Log) -> float:
    best = ranked_models(log)[0].model
    # An interpolation wins only where observations fix the next state; its refits show its error.
    interpolates = isinstance(best, LearnedDynamics) and best.motion.family.interpolates
    return history_dependence(best) * (0.25 if interpolates else 1.0)


def _estimate(problem: Problem) -> RolloutEstimate:
    log, ranked = problem.log, ranked_models(problem.log)
    rollouts = roll_out(problem, ranked[0].model)
    sampled = sampled_estimate(problem, rollouts)
    refits = refit_errors(problem, ranked, rollouts)
    is_lawful = ranked[0].replay.error < _LAWFUL and not is_noisy(ranked[0].model)
    covered = coverage(log, rollouts.trajectories, trust_endings=is_lawful)
    deviation = max(float(rollouts.returns.std()), log.returns.deviation)
    fitting = hypot(refits.fitting, refits.family, _replay_error(log, ranked[0], rollouts))
    error = hypot(sampled.standard_error, fitting)
    n_starts = len(np.unique(rollouts.starts))
    freedom = _freedom((sampled.standard_error, n_starts - 1), (fitting, len(HALVES)))
    unseen = _rare_outcomes(log, sampled.value, rollouts, refits.extremes)
    size = min(len(log.data), (deviation / error) ** 2 if deviation and error else inf)
    size *= 1 - covered.mass_outside
    limits = _limits(log, rollouts, covered.mass_outside)
    # Rewards far beyond the log's may be a runaway model's, so neither side is then bounded by it.
    is_open = np.isinf(limits).any() & (covered.mass_outside > _NOTICEABLE)
    below, above = np.where(is_open, inf, covered.ignorance)
    assert sampled.influence is not None
    return replace(
        sampled,
        uncertainties=(Uncertainty(sampled.value, error, freedom, unseen, (below, above)),),
        influence=sampled.influence + refits.influence,
        limits=limits,
        concerns=(*outside_concerns(covered.mass_outside), *size_concerns(size, len(log.data))),
    ).noting(
        method=_method(ranked),
        effective_sample_size=size,
        mass_outside_data=covered.mass_outside,
        rollout_distance=covered.distance,
        held_out_error=ranked[0].replay.error,
        held_out_errors={entry.model.name: entry.replay.error for entry in ranked},
        history_dependence=max(log.shared(_dependence), unexplained_endings(ranked[0].model)),
        reconstruction_error=_reconstruction_error(problem, ranked[0]),
    )


def _replay_error(log: Log, best: Ranked, rollouts: Rollouts) -> float:
    """What replays of the log reveal."""
    duration = log.discounts[rollouts.trajectories.steps].sum() / len(rollouts.starts)
    bias = 0.5 * best.replay.reward_bias * duration if log.shared(_is_biased) else 0.0
    return hypot(bias, _ERROR_CARRIED * best.replay.error * log.returns.deviation)


def _is_biased(log: Log) -> bool:
    """Under noise, a replay's bias is the logged feedback's, unless single steps show it too."""
    model, replayed, _ = ranked_models(log)[0]
    return not is_noisy(model) or sure_step_bias(model) > 0.1 * abs(replayed.reward_bias)


def _freedom(*parts: tuple[float, int]) -> float:
    """Satterthwaite's degrees of freedom for a sum of squared errors."""
    total = hypot(*(error for error, _ in parts))
    if not 0 < total < inf:
        return inf
    return 1 / sum((error / total) ** 4 / max(freedom, 1) for error, freedom in parts)


def _rare_outcomes(log: Log, value: float, rollouts: Rollouts, extremes: Pair) -> Pair:
    """Starts that the log lacks may give extreme returns, all the more where episodes can end."""
    usual, known = 2 * float(rollouts.returns.std()), (*log.returns.seen, *extremes)
    ends_early = log.data.terminated[log.data.steps < log.data.horizon - 1].any()
    mass = min((3 if ends_early else 0.5) / len(np.unique(rollouts.starts)), 1.0)
    return shift_towards((min(known) + usual, max(known) - usual), value, mass)


def _limits(log: Log, rollouts: Rollouts, mass_outside: float) -> Pair:
    """A side on which the rollouts outdo the log's range has no known bound."""
    (low, high), logged = log.returns.possible, log.data.rewards
    if log.data.reward_range is not None:
        return low, high
    if may_hide_a_goal(log, mass_outside):
        return -inf, inf
    least, most = np.quantile(rollouts.trajectories.rewards, [0.01, 0.99])
    margin = 0.25 * np.ptp(logged)
    return (
        -inf if least < logged.min() - margin else low,
        inf if most > logged.max() + margin else high,
    )


def _reconstruction_error(problem: Problem, best: Ranked) -> float:
    """How much the target's actions change when it is shown images as the model draws them."""
    coordinates, transitions = best.model.coordinates, best.model.transitions
    if not coordinates.is_reduced or not isinstance(best.model, LearnedDynamics):
        return 0.0
    rows = transitions.some(transitions.usable, 256)
    real = problem.context.take(rows)
    drawn = replace(real, observations=coordinates.decode(coordinates.encode(real.observations)))
    actions = [act(problem, seen, problem.log.rng("drawn"))[0] for seen in (real, drawn)]
    first, second = (transitions.inputs(rows, chosen).actions for chosen in actions)
    return float(np.minimum(np.abs(first - second).max(axis=1), 1.0).mean())


def _method(ranked: list[Ranked]) -> str:
    best = ranked[0]
    why = f"the best of {len(ranked)} families" if len(ranked) > 1 else "exact"
    text = (
        f"dynamics: {best.model.name}, {why} on held-out episodes (error {best.replay.error:.2g})"
    )
    if isinstance(best.model, LearnedDynamics):
        text += f"; {best.model.rules.usual.name}"
    return text
