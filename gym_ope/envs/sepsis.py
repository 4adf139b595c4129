"""The sepsis simulator of Oberst and Sontag. A research benchmark, not a clinical tool."""

from typing import Any

import numpy as np

from gym_ope.envs import checks, drawing
from gym_ope.envs.base import Array, NativeVectorEnv, Policies, SingleEnv
from gym_ope.envs.finite import FiniteSimulator
from gym_ope.envs.sepsis_rules import LEVELS, SHAPE, build_tables

_HORIZON = 20
_CLINICIAN_GAMMA = 0.99
_CLINICIAN_LAPSE = 0.05


class Sepsis(FiniteSimulator):
    """Treat a patient until discharge (+1) or death (-1).

    The action is `4 * antibiotics + 2 * ventilation + vasopressors`. The observation numbers one
    of 1,440 states, or of 720 with `hide_diabetes`; `decode` names its parts.
    `glucose_rule="2019"` keeps the original simulator's slip, in which every upward drift of a
    non-diabetic patient's glucose lands on level 1.

    >>> int(SepsisEnv().decode(376)["glucose"])
    2
    """

    def __init__(self, *, glucose_rule: str = "corrected", hide_diabetes: bool = False) -> None:
        checks.choice("glucose_rule", glucose_rule, ("corrected", "2019"))
        self.hide_diabetes = bool(checks.choice("hide_diabetes", hide_diabetes, (False, True)))
        super().__init__(build_tables(glucose_rule, self.hide_diabetes))

    def decode(self, observations: Any) -> dict[str, Array]:
        """The level of each visible variable, for one observation or an array of them."""
        names = list(LEVELS)[self.hide_diabetes :]
        levels = np.unravel_index(observations, SHAPE[self.hide_diabetes :])
        return dict(zip(names, levels, strict=True))

    def reference_policies(self) -> Policies:
        """Three constant policies, `uniform`, `optimal` and `clinician`.

        `optimal` is a (20, S, A) table that maximises the undiscounted return. `clinician` is
        stationary: it takes the best action at discount 0.99 with probability 0.95, and shares
        the rest among the others. Where diabetes is hidden, both average their action values
        over its prevalence, which is a good guess but no longer the best one possible.
        """
        planned = self._greedy(self._long_run_action_values())
        lapse = _CLINICIAN_LAPSE / (self.n_actions - 1)
        return {
            "never": self._always(0),
            "antibiotics": self._always(4),
            "everything": self._always(7),
            "uniform": self._uniform(),
            "optimal": np.stack([self._greedy(q) for q in self._action_values_by_step()]),
            "clinician": np.where(planned > 0, 1 - _CLINICIAN_LAPSE, lapse),
        }

    def describe(self, state: Array) -> str:
        levels = self.decode(self.observe(state))
        return "\n".join(f"{name:<15}{level}" for name, level in levels.items())

    def draw(self, state: Array) -> Array:
        levels = self.decode(self.observe(state))
        return drawing.bars(np.array([levels[name] / (LEVELS[name] - 1) for name in levels]))

    def _greedy(self, action_values: Array) -> Array:
        if self.hide_diabetes:
            prevalence = self.tables.start.reshape(2, -1).sum(axis=1)
            action_values = np.tensordot(prevalence, np.split(action_values, 2), axes=1)
        # Rounding breaks ties towards the lower action, the same way on every machine.
        return self._always(action_values.round(10).argmax(axis=1))

    def _action_values_by_step(self) -> list[Array]:
        backwards = [self.tables.action_values(np.zeros(len(self.tables.start)))]
        while len(backwards) < _HORIZON:
            backwards.append(self.tables.action_values(backwards[-1].max(axis=1)))
        return backwards[::-1]

    def _long_run_action_values(self) -> Array:
        """Policy iteration."""
        tables = self.tables
        states = np.arange(len(tables.start))
        rewards = action_values = tables.action_values(np.zeros(len(states)))
        while True:
            chosen = states, action_values.argmax(axis=1)
            system = np.eye(len(states))
            onward = _CLINICIAN_GAMMA * tables.probabilities[chosen] * ~tables.terminated[chosen]
            np.subtract.at(system, (states[:, None], tables.next_states[chosen]), onward)
            values = np.linalg.solve(system, rewards[chosen])
            action_values = tables.action_values(_CLINICIAN_GAMMA * values)
            if (action_values.max(axis=1) - values).max() < 1e-10:
                return action_values


class SepsisEnv(SingleEnv, Sepsis):
    """`Sepsis-v0`. See `Sepsis` for the rules and options."""


class SepsisVectorEnv(NativeVectorEnv, Sepsis):
    """The vector form of `SepsisEnv`."""
