"""A log and a target policy as tables, where states recur and actions can be listed."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gym_ope.batches import Array, distinct_rows
from gym_ope.nuisance.states import count_actions, listed_probabilities, number_actions
from gym_ope.policies import decide

if TYPE_CHECKING:
    from gym_ope.nuisance.log import Log
    from gym_ope.nuisance.problem import Problem

_MOST_CELLS = 50_000_000  # states times steps, and states times actions
_POLICY_DRAWS = 200_000


class Tabulation(NamedTuple):
    """The distinct transitions. The state numbered S, one past the last, is the ending."""

    examples: Array  # a point in each state
    states: Array  # of each point
    row_pairs: Array
    row_codes: Array
    pairs: Array
    next_states: Array
    pools: tuple[Array, Array]
    n_actions: int


def tabulate(log: Log) -> Tabulation | None:
    """None where states do not recur, or actions cannot be listed."""
    data = log.data
    n_actions = count_actions(data.action_space)
    if n_actions is None or (numbered := log.states) is None:
        return None
    examples, states = numbered
    if len(examples) * max(data.horizon, n_actions) > _MOST_CELLS:
        return None
    pairs = states[: data.n_steps] * n_actions + number_actions(data.actions, data.action_space)
    next_states = np.r_[states, len(examples)][log.successors]
    rows, codes = distinct_rows(2 * (pairs * (len(examples) + 1) + next_states) + log.pools[0])
    pools = (log.pools[0][rows], log.pools[1][rows])
    return Tabulation(
        examples, states, pairs, codes, pairs[rows], next_states[rows], pools, n_actions
    )


def is_tabular(problem: Problem) -> bool:
    """Whether both the log and the target fit in tables."""
    table, masks = problem.log.table, problem.data.masks
    if table is None or problem.policy.uses_memory:
        return False
    if masks is None or not problem.policy.uses_mask:
        return True
    first_rows = table.examples[table.states[: len(masks)]]
    return bool(np.array_equal(masks, masks[first_rows]))


def policy_table(problem: Problem, step: int) -> Array:
    """(S, A) probabilities of the target; frequencies if it can only be sampled."""
    table, policy = problem.log.table, problem.policy
    assert table is not None
    context = problem.context.take(table.examples)
    context = replace(context, steps=np.full(len(context), step))
    distribution = decide(policy, context).distribution
    rng, space = problem.log.rng(f"table {step}"), problem.data.action_space
    return listed_probabilities(distribution, space, rng, policy_draws(problem))


def policy_draws(problem: Problem) -> int:
    table = problem.log.table
    assert table is not None
    cells = len(table.examples) * (problem.data.horizon if problem.policy.uses_step else 1)
    draws = int(np.clip(_POLICY_DRAWS // cells, 32, 10_000))
    return draws if problem.policy.samples_only else table.n_actions
