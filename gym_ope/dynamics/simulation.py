"""Simulated episodes that advance together, so that policy and model are called in batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, concatenate, take
from gym_ope.data import Dataset
from gym_ope.dynamics.base import Dynamics, Outcome, Query
from gym_ope.dynamics.fitting import models_of
from gym_ope.learners.cross_fitting import FOLDS
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.policies import Context, decide
from gym_ope.progress import track

MOST_ROLLOUTS = 20_000
_FEWEST_STARTS = 16
_REPEATED = 32  # starts that run twice, to show whether rollouts are random
_MOST_REPEATS = 40
_MOST_VALUES = 2**24  # of stored observations
_NEGLIGIBLE_DISCOUNT = 1e-12


class Move(NamedTuple):
    """One step of the rollouts that are still running, whose numbers are `rollouts`.

    `memory` is what the policy returned with its actions. An array that a step function puts in
    `notes`, at every step, becomes a column of the trajectories' `infos`.
    """

    query: Query
    rollouts: Array
    memory: Batch
    notes: dict[str, Array]


class Rollouts(NamedTuple):
    """Simulated episodes, the logged episode that each started from, and their returns."""

    trajectories: Dataset
    starts: Array
    returns: Array

    @classmethod
    def of(cls, trajectories: Dataset, starts: Array, log: FittedLog) -> "Rollouts":
        discounted = log.discounts[trajectories.steps] * trajectories.rewards
        return cls(trajectories, starts, np.bincount(trajectories.episodes, discounted))

    def by_start(self) -> tuple[Array, Array]:
        """The distinct starts, and the mean return from each."""
        starts, codes, counts = np.unique(self.starts, return_inverse=True, return_counts=True)
        return starts, np.bincount(codes, self.returns) / counts


Step = Callable[[Move], Outcome]


def act(problem: Problem, context: Context, rng: np.random.Generator) -> tuple[Array, Batch]:
    """The target's actions and memory. With no masks given, the nearest logged state's are used."""
    masks = problem.data.masks
    if masks is not None and context.masks is None:
        states = models_of(problem.log).logged_states
        context = replace(context, masks=masks[states.first_rows[states(context.observations)[0]]])
    distribution, memory = decide(problem.policy, context)
    return distribution.sample(rng), memory


def simulate(problem: Problem, step: Step, starts: Array, rng: np.random.Generator) -> Rollouts:
    """Run the target to the horizon, once from the start of each logged episode in `starts`."""
    data, first = problem.data, problem.data.offsets[starts]
    context = Context(take(data.observations, first), data.steps[first], take(data.masks, first))
    return Rollouts.of(_trajectories(problem, step, context, rng, first), starts, problem.log)


def roll_out(problem: Problem, model: Dynamics, count: int | None = None) -> Rollouts:
    """`count` rollouts. By default one for each start, or more where that reduces the noise.

    Every policy meets the same random numbers, so that they cancel in a difference.
    """
    data, order = problem.data, problem.log.rng("starts").permutation(len(problem.data))

    def run(starts: Array) -> Rollouts:
        return simulate(problem, _sampling(problem, model), starts, problem.log.rng("actions"))

    if count is not None:
        return run(np.sort(np.resize(order, count)))
    budget, storable = step_budget(model), _MOST_VALUES // model.coordinates.size
    length = min(data.horizon, 10 * data.lengths.max())
    most = max(min(4 * budget, storable) // length, _FEWEST_STARTS)
    starts = np.sort(order[: min(most, MOST_ROLLOUTS)])
    first = run(np.r_[starts, starts[:_REPEATED]])
    once, again = np.split(first.returns, [len(starts)])
    if np.mean((again - once[: len(again)]) ** 2) <= 2e-3 * once.var() + 1e-18 * once[0] ** 2:
        return first
    affordable = min(budget / first.trajectories.lengths.mean(), MOST_ROLLOUTS)
    repeats = min(int(affordable / len(starts)), max(_MOST_REPEATS, 2000 // len(starts)))
    return run(starts.repeat(repeats)) if repeats > 1 else first


def member_rollouts(problem: Problem, model: Dynamics, rollouts: Rollouts) -> Rollouts:
    """Those of each member of an ensemble in turn, from some of the same starts."""
    starts, count = (
        np.unique(rollouts.starts),
        max(len(rollouts.starts) // (2 * FOLDS), _FEWEST_STARTS),
    )
    starts = np.resize(starts[problem.log.rng("members").permutation(len(starts))], count)
    rng = problem.log.rng("rollouts")

    def step(move: Move) -> Outcome:
        return model.sample(move.query._replace(members=1 + move.rollouts // count), rng)

    return simulate(problem, step, np.tile(starts, FOLDS), problem.log.rng("actions"))


def member_gaps(alone: Rollouts, rollouts: Rollouts) -> Array:
    """How much more each member earns alone."""
    starts, means = rollouts.by_start()
    usual = means[np.searchsorted(starts, alone.starts)].mean()
    return np.asarray(alone.returns.reshape(FOLDS, -1).mean(axis=1) - usual)


def run_on(problem: Problem, model: Dynamics, starts: Array, n_steps: int) -> Dataset:
    """Rollouts of so many steps, whatever the horizon, for a target that reads no clock."""
    first, rng = problem.data.offsets[starts], problem.log.rng("long run")
    context = problem.logged_context.take(first)
    return _trajectories(problem, _sampling(problem, model), context, rng, first, n_steps)


def explore(problem: Problem, model: Dynamics) -> Dataset:
    """Rollouts of the target from random logged rows."""
    log, data = problem.log, problem.data
    length = max(min(data.horizon, 10 * data.lengths.max()) // 2, 1)
    count = min(max(step_budget(model) // 8 // length, _FEWEST_STARTS), MOST_ROLLOUTS // 4)
    rows = log.rng("exploring starts").integers(data.n_steps, size=count)
    step, context = _sampling(problem, model), problem.logged_context.take(rows)
    return _trajectories(problem, step, context, log.rng("exploring"), rows)


def step_budget(model: Dynamics) -> int:
    """How many simulated steps are spent on reducing rollout noise."""
    steps = 100_000 if model.is_slow else 150_000 if model.is_ensemble else 500_000
    return min(steps, _MOST_VALUES // model.coordinates.size)


def _sampling(problem: Problem, model: Dynamics) -> Step:
    rng = problem.log.rng("rollouts")
    return lambda move: model.sample(move.query, rng)


def queries(simulated: Dataset) -> Query:
    """What the model was asked at each row of some rollouts."""
    steps, rows = simulated.infos["step"], simulated.infos.get("row")
    return Query(simulated.observations, simulated.actions, steps, None, rows)


def _trajectories(
    problem: Problem,
    step: Step,
    context: Context,
    rng: np.random.Generator,
    rows: Array | None,
    n_steps: int | None = None,
) -> Dataset:
    """`rows` are where they start in the log. With `n_steps`, the clock stops short of the end."""
    running, records, last = np.arange(len(context)), [], problem.data.horizon - 1
    has_exogenous = problem.log.knowledge.exogenous is not None
    hints = models_of(problem.log).hints if has_exogenous else None
    rows = rows if has_exogenous else None
    counted = np.count_nonzero(problem.log.discounts > _NEGLIGIBLE_DISCOUNT)
    for _ in track(range(n_steps or counted), "Simulating"):
        actions, memory = act(problem, context, rng)
        query = Query(context.observations, actions, context.steps, None, rows)
        notes = {"step": context.steps} | ({} if rows is None else {"row": rows})
        outcome = step(Move(query, running, memory, notes))
        records.append((running, context.observations, actions, *outcome, notes))
        goes_on = ~outcome.terminated & (context.steps < last)
        if not goes_on.any():
            break
        previous = actions if problem.policy.uses_memory else None
        steps = np.minimum(context.steps + 1, last - bool(n_steps))
        context = Context(outcome.observations, steps, None, memory, previous)
        if hints and hints.exogenous:
            rows = hints.exogenous.following[rows]
        if not goes_on.all():
            context, running, rows = context.take(goes_on), running[goes_on], take(rows, goes_on)
    columns = concatenate(records)
    records.clear()
    return _as_dataset(problem.data, columns)


def _as_dataset(like: Dataset, columns: Batch) -> Dataset:
    rollouts, observations, actions, successors, rewards, terminated, notes = take(
        columns, np.argsort(columns[0], kind="stable")
    )
    return Dataset(
        offsets=np.r_[0, np.cumsum(np.bincount(rollouts))],
        observations=observations,
        actions=actions,
        rewards=rewards,
        next_observations=successors,
        terminated=terminated,
        truncated=(np.diff(rollouts, append=-1) != 0) & ~terminated,
        observation_space=like.observation_space,
        action_space=like.action_space,
        horizon=like.horizon,
        infos=notes,
        layout=like.layout,
    )
