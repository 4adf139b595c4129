"""Tasks that never reset. The log is cut into blocks, which stand in for episodes.

A block starts where the behaviour was, so its value per step is not yet the target's own. The
model supplies that difference, by running on, and the log corrects the model over a block.
"""

from dataclasses import replace
from math import ceil, inf, sqrt
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, take
from gym_ope.data.episodes import STEP_FIELDS
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.simulation import Rollouts, run_on, step_budget
from gym_ope.errors import LogError
from gym_ope.evaluators.checker import checker_of
from gym_ope.evaluators.valuations.base import Valuation
from gym_ope.inference import Bound, Concern, Evidence
from gym_ope.inference.constants import ENOUGH_EPISODES, FAR, SHARED_ERROR, SURPRISING
from gym_ope.inference.evidence import OUTSIDE, deviations
from gym_ope.inference.uncertainty import error_of_mean, shift_across
from gym_ope.nuisance.censoring import lost_rows
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem

_SETTLING, _SETTLED = 2, 6  # blocks that a long rollout runs before, and while, it is counted
_LONGEST_BLOCK = 400
_UNSETTLED = Concern(
    "caution",
    "The target's simulated reward is still changing after {:,} steps, so it may have no long-run "
    "level, or reach it slowly. Ask about a horizon instead, with logs of episodes that long.",
)


class Span(NamedTuple):
    """What the blocks stand for. `discounts` are those of the whole horizon, and None asks for
    the average. `firsts` are the blocks that begin episodes, whose mean return is `logged`."""

    horizon: int
    scale: float
    discounts: Array | None
    firsts: Array
    logged: float | None


def in_blocks(log: FittedLog, average: bool) -> FittedLog:
    """Of about sqrt(N) steps. Runs of them are clusters, which allows for dependence in time."""
    data = log.given
    if average and log.gamma != 1:
        raise ValueError("average=True has no discount. Leave out `gamma`, or `average`.")
    if data.layout is None and data.terminated.any():
        raise LogError(
            f"average=True is for tasks that never end, and {data.terminated.sum():,} of these "
            "episodes terminate. Leave it out to estimate the return of an episode."
        )
    # A table's last rows have no next observation.
    rows = np.setdiff1d(np.flatnonzero(~data.terminated), lost_rows(data))
    if len(rows) < 4:
        raise LogError("average=True needs steps that follow one another. Log a longer run.")
    episodes, steps = data.episodes[rows], data.steps[rows]
    longest = int(steps.max()) + 1
    length = max(longest // ceil(longest / min(sqrt(len(rows)), _LONGEST_BLOCK)), 2)
    firsts = np.flatnonzero(steps % length == 0)
    offsets = np.r_[firsts, len(rows)]
    columns = {name: take(getattr(data, name), rows) for name in STEP_FIELDS}
    columns["truncated"] = np.isin(np.arange(len(rows)), offsets[1:] - 1)
    if data.clusters is None:
        runs = np.arange(len(firsts)) * min(ENOUGH_EPISODES, len(firsts)) // len(firsts)
        is_many = len(data) >= ENOUGH_EPISODES / 2
        columns["clusters"] = episodes if is_many else runs.repeat(np.diff(offsets))
    pairs = zip(data.episode_ids[episodes[firsts]].tolist(), steps[firsts].tolist(), strict=True)
    ids = np.array([f"{episode}, from step {step}" for episode, step in pairs])
    cut = replace(
        data,
        **columns,
        offsets=offsets,
        episode_ids=ids,
        horizon=length,
        final_observations_known=True,
    )

    blocks = FittedLog(cut, log.gamma)
    blocks.seed, blocks.borrowed = log.seed, log.borrowed
    scale = (1.0 if average else log.discounts.sum()) / blocks.discounts.sum()
    logged = float(log.episode_returns.mean()) if data.finished.all() and not average else None
    begins = np.flatnonzero(steps[firsts] == 0)
    blocks.span = Span(
        data.horizon, float(scale), None if average else log.discounts, begins, logged
    )
    return blocks


def in_the_long_run(problem: Problem, evidence: Evidence) -> Evidence:
    """The model's own answer, plus what the `evidence` finds that it misses over a block."""
    log, length = problem.log, problem.data.horizon
    valuation = checker_of(problem).valuation.in_model()
    span: Span = log.span
    simulated = valuation.simulate(_long_rollouts).trajectories
    rewards = simulated.rewards.reshape(len(simulated), -1)
    settled = rewards[:, _SETTLING * length :]
    level, levels = float(settled.mean()), settled.mean(axis=1)
    value, weight, errors = level, 1.0, {}
    if span.discounts is not None:
        opening = valuation.simulate(_opening_rollouts).trajectories
        profile = np.full(len(span.discounts), level)
        known = rewards[:, : _SETTLING * length].mean(axis=0)
        known[:length] = opening.rewards.reshape(-1, length).mean(axis=0)
        profile[: len(known)] = known[: len(profile)]
        value, weight = float(span.discounts @ profile), float(span.discounts[length:].sum())
        # The real starts are few, and may vary as much as the blocks' do.
        errors = {"starts": np.array([np.nanstd(valuation.start_values) / sqrt(len(span.firsts))])}
        errors["opening"] = deviations(opening.returns(log.gamma))
    model_value = valuation.evidence.diagnostics["model_value"]
    moved = evidence.times(span.scale).plus(value - span.scale * model_value)

    first, second = (half.mean(axis=1) for half in np.array_split(settled, 2, axis=1))
    change, noise = float(np.mean(second - first)), error_of_mean(second - first)
    doubts = {
        "settling": np.array([weight * SHARED_ERROR / 2 * (level - rewards[:, :length].mean())]),
        "unsettled": np.array([2 * weight * np.sign(change) * max(abs(change) - 2 * noise, 0)]),
    }
    is_unsettled = abs(change) > max(SURPRISING * noise, moved.standard_error / (weight or inf))
    concerns = [_UNSETTLED._replace(text=_UNSETTLED.text.format(rewards.shape[1]))] * is_unsettled
    limits = min(moved.limits[0], moved.value), max(moved.limits[1], moved.value)
    bounds = {}
    if not models_of(log).is_table and weight > 0.01 * span.scale:
        ends = take(simulated.observations, simulated.offsets[1:] - 1)
        mass = float(np.mean(np.minimum(models_of(log).support.overshoots(ends) / FAR, 1) ** 2))
        if mass > moved.mass(OUTSIDE):
            bounds[OUTSIDE] = Bound(*shift_across(limits, mass), mass)
    errors["long rollouts"] = weight * deviations(levels)
    method = f"{evidence.diagnostics.get('method', 'weights')}; on blocks of {length} steps"
    return (
        replace(moved, limits=limits)
        .adding(*concerns, replicates=errors, doubts=doubts, bounds=bounds)
        .noting(model_value=value, method=method)
    )


def behaviour_in_the_long_run(log: FittedLog, evidence: Evidence) -> Evidence:
    span: Span = log.span
    scaled = evidence.times(span.scale)
    if span.discounts is None:
        return scaled
    error = np.array([log.returns.deviation / sqrt(len(span.firsts))])
    shift = 0.0 if span.logged is None else span.logged - scaled.value
    return scaled.plus(shift).adding(replicates={"logged starts": error})


def _long_rollouts(valuation: Valuation) -> Rollouts:
    """From every block's start."""
    order, count = (
        valuation.log.rng("starts").permutation(len(valuation.log.data)),
        _count(valuation),
    )
    starts = np.resize(order, count // len(order) * len(order) or count)
    n_steps = (_SETTLING + _SETTLED) * valuation.log.data.horizon
    return run_on(valuation.problem, valuation.logged, starts, n_steps)


def _opening_rollouts(valuation: Valuation) -> Rollouts:
    """For one block, from the real starts."""
    starts = np.resize(valuation.log.span.firsts, 2 * _count(valuation))
    return run_on(valuation.problem, valuation.logged, starts, valuation.log.data.horizon)


def _count(valuation: Valuation) -> int:
    n_steps = (_SETTLING + _SETTLED) * valuation.log.data.horizon
    return max(2 * step_budget(valuation.logged) // n_steps, ENOUGH_EPISODES)
