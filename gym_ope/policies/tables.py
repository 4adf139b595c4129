"""Policies given as an array with one row for each state."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from gym_ope.batches import Array, Space
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.base import Context, Decision, Policy
from gym_ope.policies.distributions import Categorical


class TablePolicy(Policy):
    """pi(a | s) = table[s, a], or table[t, s, a] at step t. The table is copied."""

    description = "table, sampling"
    is_lookup = True

    def __init__(self, table: Any, action_space: Space | None) -> None:
        table = _as_table(table)
        *self._sizes, n_actions = table.shape
        self.action_space = Discrete(n_actions) if action_space is None else action_space
        if not isinstance(self.action_space, Discrete) or self.action_space.n != n_actions:
            raise PolicyError(
                f"The table has {n_actions} columns, but the action space is {action_space}. "
                "Give one column for each Discrete action, or a function for other actions."
            )
        self.observation_space = Discrete(self._sizes[-1])
        self.uses_step = table.ndim == 3
        self._first_state = 0
        try:
            checked = validation.probabilities(table.reshape(-1, n_actions), self._label)
        except validation.RowError as error:
            raise PolicyError(str(error)) from None  # Its row is the table's, not a log's.
        self._rows = Categorical(checked, start=int(self.action_space.start))

    def check_observation_space(self, space: Space) -> None:
        if not isinstance(space, Discrete) or space.n != self._sizes[-1]:
            raise validation.observation_mismatch(
                self.observation_space,
                space,
                "Give a table with one row for each Discrete state, or a function.",
            )
        self.observation_space, self._first_state = space, int(space.start)

    def decide(self, context: Context) -> Decision:
        index = self._states(context.observations)
        if self.uses_step:
            horizon, n_states = self._sizes
            validation.refuse_rows(
                context.steps >= horizon,
                lambda row: (
                    f"The table covers {horizon} steps, but step {context.steps[row]} was "
                    "reached. Give an (H, S, A) table whose H is the horizon."
                ),
            )
            index = context.steps.astype(np.int64, copy=False) * n_states + index
        return Decision(self._rows.take(index))

    def _states(self, observations: Any) -> Array:
        states = np.asarray(observations)
        if states.ndim != 1 or states.dtype.kind not in "iu":
            raise PolicyError(
                "A table needs Discrete observations, one integer each. Give a function for others."
            )
        index = states.astype(np.int64, copy=False)
        index = index - self._first_state if self._first_state else index
        validation.refuse_rows(
            index.view(np.uint64) >= self._sizes[-1],
            lambda row: (
                f"The table has {self._sizes[-1]} rows and none for state {states[row]}. "
                "Give one row for each state."
            ),
        )
        return index

    def _label(self, row: int) -> str:
        step, state = divmod(row, self._sizes[-1])
        return f"The table's probabilities for state {state}" + f" at step {step}" * self.uses_step


def _as_table(table: Any) -> Array:
    remedy = "Give probabilities of shape (states, actions) or (steps, states, actions)"
    try:
        array = np.asarray(table, np.float64)
    except (TypeError, ValueError) as error:
        raise PolicyError(f"The table is not a rectangle of numbers. {remedy}.") from error
    if array.ndim not in (2, 3) or array.size == 0:
        raise PolicyError(
            f"The table has the shape {array.shape}. {remedy}; numpy.eye(n_actions)[actions] "
            "makes them from one action a state."
        )
    return array
