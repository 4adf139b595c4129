"""The sepsis simulator of Oberst and Sontag. A research benchmark, not a clinical tool.

Its rules are expanded into exact tables. Given the treatment, the four vital signs move
independently. Each rule is a stochastic matrix over one sign's levels, and stages that follow one
another multiply.
"""

import itertools
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from gym_ope.envs import checks, drawing
from gym_ope.envs.base import Array, NativeVectorEnv, Policies, SingleEnv
from gym_ope.envs.tabular import FiniteSimulator, Tables

_HORIZON = 20
_CLINICIAN_GAMMA = 0.99
_CLINICIAN_LAPSE = 0.05
LEVELS = {
    "diabetic": 2,
    "heart_rate": 3,
    "blood_pressure": 3,
    "oxygen": 2,
    "glucose": 5,
    "antibiotics": 2,
    "vasopressors": 2,
    "ventilation": 2,
}
SHAPE = tuple(LEVELS.values())
VITALS = slice(1, 5)
_NORMAL_VITALS = (1, 1, 1, 2)
_GLUCOSE_AT_START = [(0.05, 0.15, 0.6, 0.15, 0.05), (0.01, 0.05, 0.15, 0.6, 0.19)]
_N_VITALS, _N_TREATMENTS = 90, 8
_MOST_OUTCOMES = 54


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


class _Treatment(NamedTuple):
    """In the order of the state's digits. Actions put ventilation before vasopressors."""

    antibiotics: int
    vasopressors: int
    ventilation: int

    @property
    def action(self) -> int:
        return 4 * self.antibiotics + 2 * self.ventilation + self.vasopressors


def _moves(n_levels: int, chances: dict[tuple[int, int], float]) -> Array:
    """Go from one level to another with the given chance, and otherwise stay."""
    matrix = np.eye(n_levels)
    for (level, new_level), chance in chances.items():
        matrix[level, level] -= chance
        matrix[level, new_level] += chance
    return matrix


def _shifts(n_levels: int, *, up: float = 0.0, down: float = 0.0) -> Array:
    rises = {(level, level + 1): up for level in range(n_levels - 1)}
    return _moves(n_levels, rises | {(high, low): down for low, high in rises})


def _antibiotics(given: int, before: int) -> Array:
    return _moves(3, {(2, 1): 0.5} if given else {(1, 2): 0.1 * before})


def _heart_rate(now: _Treatment, before: _Treatment) -> Array:
    if now.antibiotics or before.antibiotics:
        return _antibiotics(now.antibiotics, before.antibiotics)
    return _shifts(3, up=0.1, down=0.1)


def _blood_pressure(now: _Treatment, before: _Treatment, diabetic: int) -> Array:
    if now.vasopressors and diabetic:
        pressors = _moves(3, {(0, 1): 0.5, (0, 2): 0.4, (1, 2): 0.9})
    elif now.vasopressors:
        pressors = _shifts(3, up=0.7)
    elif before.vasopressors:
        pressors = _shifts(3, down=0.05 if diabetic else 0.1)
    else:
        return _heart_rate(now, before)
    return _antibiotics(now.antibiotics, before.antibiotics) @ pressors


def _oxygen(now: _Treatment, before: _Treatment) -> Array:
    if now.ventilation:
        return _shifts(2, up=0.7)
    return _shifts(2, up=0.0 if before.ventilation else 0.1, down=0.1)


def _glucose(now: _Treatment, diabetic: int, rule: str) -> Array:
    if now.vasopressors:
        return _shifts(5, up=0.5 * diabetic)
    if diabetic:
        return _shifts(5, up=0.3, down=0.3)
    if rule == "2019":  # Every rise lands on level 1.
        rises = _moves(5, {(level, 1): 0.1 for level in range(5)})
        return np.asarray(_shifts(5, down=0.1) + rises - np.eye(5))
    return _shifts(5, up=0.1, down=0.1)


def _outcomes(glucose_rule: str) -> tuple[Array, Array]:
    """The probabilities and next states of every state and action, likeliest first."""
    shape = (2, _N_VITALS, _N_TREATMENTS, _N_TREATMENTS, _MOST_OUTCOMES)
    probabilities, next_states = np.zeros(shape), np.zeros(shape, np.int64)
    treatments = list(enumerate(map(_Treatment._make, np.ndindex(2, 2, 2))))
    for diabetic, (old, before), (new, now) in itertools.product((0, 1), treatments, treatments):
        signs = (
            _heart_rate(now, before),
            _blood_pressure(now, before, diabetic),
            _oxygen(now, before),
            _glucose(now, diabetic, glucose_rule),
        )
        joint = reduce(np.kron, signs)
        vitals = np.argsort(-joint, axis=1, kind="stable")[:, :_MOST_OUTCOMES]
        rows = np.s_[diabetic, :, old, now.action]
        probabilities[rows] = np.take_along_axis(joint, vitals, axis=1)
        next_states[rows] = (diabetic * _N_VITALS + vitals) * _N_TREATMENTS + new
    return probabilities.reshape(-1, *shape[3:]), next_states.reshape(-1, *shape[3:])


def _arrival_rewards() -> Array:
    """-1 for each state that is a death, +1 for a discharge, and 0 otherwise."""
    variables = np.indices(SHAPE).reshape(len(SHAPE), -1).T
    abnormal = (variables[:, VITALS] != _NORMAL_VITALS).sum(axis=1)
    untreated = ~variables[:, VITALS.stop :].any(axis=1)
    return np.select([abnormal >= 3, (abnormal == 0) & untreated], [-1.0, 1.0])


def _start(is_final: Array) -> Array:
    centred, untreated = (0.25, 0.5, 0.25), np.eye(_N_TREATMENTS)[0]
    groups = [
        share * reduce(np.kron, map(np.asarray, (centred, centred, (0.2, 0.8), glucose, untreated)))
        for share, glucose in zip((0.8, 0.2), _GLUCOSE_AT_START, strict=True)
    ]
    chances = np.where(is_final, 0.0, np.concatenate(groups))
    return np.asarray(chances / chances.sum())


@cache
def build_tables(glucose_rule: str, hide_diabetes: bool) -> Tables:
    probabilities, next_states = _outcomes(glucose_rule)
    arrival_rewards = _arrival_rewards()
    is_final = arrival_rewards != 0
    states = np.arange(len(is_final))
    next_states[is_final] = states[is_final, None, None]
    rewards = np.where(is_final[:, None, None], 0.0, arrival_rewards[next_states])
    observations = states % (len(states) // 2) if hide_diabetes else states
    terminated = is_final[next_states]
    return Tables(probabilities, next_states, rewards, terminated, _start(is_final), observations)
