"""Simulated episodes that advance together, so that policy and model are called in batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, concatenate, leaves, take
from gym_ope.data import Dataset
from gym_ope.dynamics.model import Member, Model, Outcome, State
from gym_ope.dynamics.neighbours import LoggedMasks
from gym_ope.dynamics.transitions import Transitions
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

    state: State
    actions: Array
    rollouts: Array
    memory: Batch
    notes: dict[str, Array]


Step = Callable[[Move], tuple[State, Outcome]]


class Rollouts(NamedTuple):
    """Simulated episodes, and the logged episode that each started in.

    `states` and `successors` are the model's, before and after each row of the `trajectories`.
    """

    trajectories: Dataset
    starts: Array
    states: State
    successors: State
    discounts: Array

    @property
    def returns(self) -> Array:
        episodes = self.trajectories
        return np.bincount(episodes.episodes, self.discounts[episodes.steps] * episodes.rewards)

    def by_start(self) -> tuple[Array, Array]:
        """The distinct starts, and the mean return from each."""
        starts, codes, counts = np.unique(self.starts, return_inverse=True, return_counts=True)
        return starts, np.bincount(codes, self.returns) / counts


def act(problem: Problem, context: Context, rng: np.random.Generator) -> tuple[Array, Batch]:
    """The target's actions and memory. With no masks given, the nearest logged state's are used."""
    if problem.data.masks is not None and context.masks is None:
        context = replace(context, masks=problem.log.shared(LoggedMasks)(context.observations))
    distribution, memory = decide(problem.policy, context)
    return distribution.sample(rng), memory


def sampling(model: Model, rng: np.random.Generator, members: Member = 0) -> Step:
    """The step that draws from one model, with one member for all rollouts or for each."""

    def step(move: Move) -> tuple[State, Outcome]:
        member = members[move.rollouts] if isinstance(members, np.ndarray) else members
        return model.step(move.state, move.actions, rng, member)

    return step


def simulate(
    problem: Problem, states: State, step: Step, starts: Array, rng: np.random.Generator
) -> Rollouts:
    """Run the target to the horizon, once from the start of each logged episode in `starts`.

    `states` are the model's at the logged rows.
    """
    data, first = problem.data, problem.data.offsets[starts]
    context = Context(take(data.observations, first), data.steps[first], take(data.masks, first))
    return _run(problem, step, states.take(first), context, starts, rng)


def roll_out(problem: Problem, logged: Transitions, count: int | None = None) -> Rollouts:
    """`count` rollouts. By default one for each start, or more where that reduces the noise.

    Every policy meets the same random numbers, so that they cancel in a difference.
    """
    log, data = problem.log, problem.data
    order = log.rng("starts").permutation(len(data))

    def run(starts: Array) -> Rollouts:
        step = sampling(logged.model, log.rng("rollouts"))
        return simulate(problem, logged.states, step, starts, log.rng("actions"))

    if count is not None:
        return run(np.sort(np.resize(order, count)))
    budget, length = step_budget(logged), min(data.horizon, 10 * data.lengths.max())
    most = max(min(4 * budget, storable_steps(log)) // length, _FEWEST_STARTS)
    starts = np.sort(order[: min(most, MOST_ROLLOUTS)])
    first = run(np.r_[starts, starts[:_REPEATED]])
    once, again = np.split(first.returns, [len(starts)])
    if np.mean((again - once[: len(again)]) ** 2) <= 2e-3 * once.var() + 1e-18 * once[0] ** 2:
        return first
    affordable = min(budget / first.trajectories.lengths.mean(), MOST_ROLLOUTS)
    repeats = min(int(affordable / len(starts)), max(_MOST_REPEATS, 2000 // len(starts)))
    return run(starts.repeat(repeats)) if repeats > 1 else first


def member_rollouts(problem: Problem, logged: Transitions, starts: Array) -> Rollouts:
    """Those of each member of an ensemble in turn, from some of these `starts`."""
    log, count = problem.log, max(len(starts) // (2 * FOLDS), _FEWEST_STARTS)
    starts = np.resize(log.rng("members").permutation(np.unique(starts)), count)
    step = sampling(logged.model, log.rng("rollouts"), np.arange(1, FOLDS + 1).repeat(count))
    return simulate(problem, logged.states, step, np.tile(starts, FOLDS), log.rng("actions"))


def run_on(problem: Problem, logged: Transitions, starts: Array, n_steps: int) -> Rollouts:
    """Rollouts of so many steps, whatever the horizon, for a target that reads no clock."""
    return _from_rows(problem, logged, problem.data.offsets[starts], "long run", n_steps)


def explore(problem: Problem, logged: Transitions) -> Rollouts:
    """Rollouts of the target from random logged rows."""
    data = problem.data
    length = max(min(data.horizon, 10 * data.lengths.max()) // 2, 1)
    count = min(max(step_budget(logged) // 8 // length, _FEWEST_STARTS), MOST_ROLLOUTS // 4)
    rows = problem.log.rng("exploring starts").integers(data.n_steps, size=count)
    return _from_rows(problem, logged, rows, "exploring")


def step_budget(logged: Transitions) -> int:
    """How many simulated steps are spent on reducing rollout noise.

    A log's own noise is at least that of as many rollouts, so five times its steps add a tenth to
    the standard error at most.
    """
    most = 100_000 if logged.model.is_slow else 150_000 if logged.model.is_ensemble else 500_000
    useful = max(5 * logged.log.data.n_steps, 60_000)
    return min(most, useful, storable_steps(logged.log))


def storable_steps(log: FittedLog) -> int:
    return int(_MOST_VALUES // sum(leaf[0].size for leaf in leaves(log.data.observations)))


def _from_rows(
    problem: Problem, logged: Transitions, rows: Array, purpose: str, n_steps: int | None = None
) -> Rollouts:
    log, context = problem.log, problem.logged_context.take(rows)
    step, starts = sampling(logged.model, log.rng("rollouts")), problem.data.episodes[rows]
    return _run(problem, step, logged.states.take(rows), context, starts, log.rng(purpose), n_steps)


def _run(
    problem: Problem,
    step: Step,
    state: State,
    context: Context,
    starts: Array,
    rng: np.random.Generator,
    n_steps: int | None = None,
) -> Rollouts:
    """With `n_steps`, the clock stops short of the horizon."""
    running, records, last = np.arange(len(context)), [], problem.data.horizon - 1
    counted = np.count_nonzero(problem.log.discounts > _NEGLIGIBLE_DISCOUNT)
    for _ in track(range(n_steps or counted), "Simulating"):
        actions, memory = act(problem, context, rng)
        after, outcome = step(move := Move(state, actions, running, memory, {}))
        records.append((running, state[:3], actions, tuple(outcome), after.memory, move.notes))
        goes_on = ~outcome.terminated & (state.steps < last)
        if not goes_on.any():
            break
        state = after._replace(steps=np.minimum(after.steps, last - bool(n_steps)))
        previous = actions if problem.policy.uses_memory else None
        context = Context(state.observations, state.steps, None, memory, previous)
        if not goes_on.all():
            state, context, running = state.take(goes_on), context.take(goes_on), running[goes_on]
    columns = concatenate(records)
    records.clear()
    return _in_episodes(problem.log, columns, starts)


def _in_episodes(log: FittedLog, columns: Batch, starts: Array) -> Rollouts:
    rollouts, before, actions, (observations, rewards, terminated), memory, notes = take(
        columns, np.argsort(columns[0], kind="stable")
    )
    states = State(*before)
    trajectories = Dataset(
        offsets=np.r_[0, np.cumsum(np.bincount(rollouts))],
        observations=states.observations,
        actions=actions,
        rewards=rewards,
        next_observations=observations,
        terminated=terminated,
        truncated=(np.diff(rollouts, append=-1) != 0) & ~terminated,
        observation_space=log.data.observation_space,
        action_space=log.data.action_space,
        horizon=log.data.horizon,
        infos=notes,
        layout=log.data.layout,
    )
    successors = State(observations, states.steps + 1, memory)
    return Rollouts(trajectories, starts, states, successors, log.discounts)
