"""A user's own rules for the reward and the ending, in place of the learned ones."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gym_ope.batches import Array, Batch, map_leaves, take
from gym_ope.data import Dataset
from gym_ope.dynamics.inputs import MOST_ROWS
from gym_ope.dynamics.model import Generator, Member, Model, Outcome, State, Wrapper
from gym_ope.dynamics.transitions import Transitions
from gym_ope.errors import LogError
from gym_ope.inference import Check
from gym_ope.inference.constants import SURPRISING

type Rule = Callable[[Batch, Array, Batch], Any]

_FIELDS = {"reward_function": "rewards", "termination_function": "terminated"}
_ROUNDING = 1e-3  # of an outcome's deviation


class KnownPayoff(Wrapper):
    """`rules` has a function for each of `_FIELDS` that is known. It remembers nothing."""

    def __init__(self, model: Model, rules: dict[str, Rule]) -> None:
        super().__init__(model)
        self._rules, self.note = rules, f"your {' and '.join(rules)} is applied"

    def first_memory(self, observations: Batch) -> None:
        return None

    def next_memory(self, state: State, actions: Array, observations: Batch) -> None:
        return None

    def shown(self, state: State) -> State:
        return state

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        after, outcome = super().step(state, actions, rng, member)
        step = state.observations, actions, outcome.observations
        known = {_FIELDS[name]: _applied(name, rule, step) for name, rule in self._rules.items()}
        return after, outcome._replace(**known)

    def replay(self, episodes: Dataset, member: Member = 0) -> State:
        inside = self.model.replay(episodes, member)
        return inside._replace(memory=(None, inside.memory))


def checked_rules(logged: Transitions, rules: dict[str, Rule]) -> dict[str, Check]:
    """Whether each rule's errors on the log have mean 0, and are no larger than the model's."""
    data, checks = logged.log.data, {}
    if data.terminated.any() and not data.final_observations_known:
        raise LogError(
            f"{next(iter(rules))} reads the next observation, which this log lacks where an "
            "episode ends. Give the table's `next_observation` columns, or leave it out."
        )
    rows = logged.some(logged.log.has_successor, MOST_ROWS)
    step = take((data.observations, data.actions, data.next_observations), rows)
    real, learned = logged.outcomes(rows), logged.step(rows, None)[1]
    for name, rule in rules.items():
        # Whether the last step terminates makes no difference, and time limits often say so.
        field = _FIELDS[name]
        counted = data.steps[rows] < data.horizon - (field == "terminated")
        wanted = 1.0 * getattr(real, field)
        own, other = (
            (wanted - x) * counted for x in (_applied(name, rule, step), getattr(learned, field))
        )
        floor = _ROUNDING * (wanted.std() or 1.0)
        statistic = max(abs(_deviate(own, floor)), _deviate(own**2 - other**2, floor**2))
        worst = int(np.abs(own).argmax())
        finding = (
            f"The log refutes {name}, so that was not used. At row {rows[worst]} it gives "
            f"{wanted[worst] - own[worst]:.4g}, for a logged {wanted[worst]:.4g}. Mend it."
        )
        checks[name] = Check(name, statistic, 1.0, finding if statistic > SURPRISING else None)
    return checks


def _deviate(values: Array, floor: float) -> float:
    return float(values.mean() / (values.std() / np.sqrt(len(values)) + floor))


def _applied(name: str, rule: Rule, step: tuple[Batch, Array, Batch]) -> Array:
    values = np.asarray(rule(*map_leaves(np.copy, step)), float)
    if values.size != len(step[1]) or not np.isfinite(values).all():
        raise ValueError(
            f"{name} gave {values!r:.100} for {len(step[1])} rows. It takes batches of "
            "(observations, actions, next_observations), and must give a finite number for each."
        )
    return values.ravel() if name == "reward_function" else values.ravel() > 0
