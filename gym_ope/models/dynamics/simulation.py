"""Simulated episodes that advance together, so that policy and model are called in batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, concatenate, take
from gym_ope.data import Dataset
from gym_ope.models.dynamics.base import Outcome, Query
from gym_ope.models.dynamics.neighbours import LoggedStates
from gym_ope.models.problem import Problem
from gym_ope.policies import Context, decide
from gym_ope.progress import track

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


def act(problem: Problem, context: Context, rng: np.random.Generator) -> tuple[Array, Batch]:
    """The target's actions and memory. With no masks given, the nearest logged state's are used."""
    masks = problem.data.masks
    if masks is not None and context.masks is None:
        states = problem.log.shared(LoggedStates)
        context = replace(context, masks=masks[states.first_rows[states(context.observations)[0]]])
    distribution, memory = decide(problem.policy, context)
    return distribution.sample(rng), memory


def simulate(
    problem: Problem, step: Callable[[Move], Outcome], starts: Array, rng: np.random.Generator
) -> Rollouts:
    """Run the target to the horizon, once from the start of each logged episode in `starts`."""
    data, policy = problem.data, problem.policy
    first, running = data.offsets[starts], np.arange(len(starts))
    context = Context(take(data.observations, first), data.steps[first], take(data.masks, first))
    records = []
    n_steps = np.count_nonzero(problem.log.discounts > _NEGLIGIBLE_DISCOUNT)
    for _ in track(range(n_steps), "Simulating"):
        actions, memory = act(problem, context, rng)
        move = Move(Query(context.observations, actions, context.steps), running, memory, {})
        outcome = step(move)
        records.append((running, context.observations, actions, *outcome, move.notes))
        previous = actions if policy.uses_memory else None
        context = Context(outcome.observations, context.steps + 1, None, memory, previous)
        if outcome.terminated.all():
            break
        if outcome.terminated.any():
            context, running = context.take(~outcome.terminated), running[~outcome.terminated]
    trajectories = _as_dataset(data, concatenate(records))
    discounted = problem.log.discounts[trajectories.steps] * trajectories.rewards
    return Rollouts(trajectories, starts, np.bincount(trajectories.episodes, discounted))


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
