"""The six-state HIV treatment model. A research benchmark, not a clinical tool."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from gym_ope.compiled import compiled
from gym_ope.envs import checks, drawing
from gym_ope.envs.base import Array, NativeVectorEnv, Policies, SingleEnv
from gym_ope.envs.continuous import ContinuousSimulator, run_kernel
from gym_ope.envs.ode import Slopes, inlined, integrate

NOMINAL_PATIENT = {
    "lambda1": 1e4,
    "lambda2": 31.98,
    "d1": 0.01,
    "d2": 0.01,
    "k1": 8e-7,
    "k2": 1e-4,
    "f": 0.34,
    "delta": 0.7,
    "m1": 1e-5,
    "m2": 1e-5,
    "N_T": 100.0,
    "c": 13.0,
    "rho1": 1.0,
    "rho2": 1.0,
    "lambda_E": 1.0,
    "b_E": 0.3,
    "K_b": 100.0,
    "d_E": 0.25,
    "K_d": 500.0,
    "delta_E": 0.1,
}
_START = np.array([163573.0, 5.0, 11945.0, 46.0, 63919.0, 24.0])
_EFFICACIES = np.array([(0.0, 0.0), (0.7, 0.0), (0.0, 0.3), (0.7, 0.3)])
_CONSTANTS = np.dtype([(name, np.float64) for name in (*NOMINAL_PATIENT, "u1", "u2")], align=True)
_DAYS = 5.0
_LOG_LIMIT = 20.0

# One row a drug, found by cross-entropy search on the nominal patient with varied starts.
_FEEDBACK_WEIGHTS = np.array([[-3.2, -4.7, 4.9, -3.7, 4.8, 3.6], [8.9, 0.3, 0.7, 3.9, 4.1, -0.5]])
_FEEDBACK_THRESHOLDS = np.array([-1.8, 70.9])


@inlined
def _rates(state: Array, p: Any) -> Slopes:
    t1, t2, i1, i2, virus, effectors = state[0], state[1], state[2], state[3], state[4], state[5]
    infected = i1 + i2
    b1, b2 = (1 - p.u1) * p.k1 * t1, (1 - p.f * p.u1) * p.k2 * t2
    response = p.b_E * infected / (infected + p.K_b) - p.d_E * infected / (infected + p.K_d)
    return (
        p.lambda1 - p.d1 * t1 - b1 * virus,
        p.lambda2 - p.d2 * t2 - b2 * virus,
        b1 * virus - (p.delta + p.m1 * effectors) * i1,
        b2 * virus - (p.delta + p.m2 * effectors) * i2,
        (1 - p.u2) * p.N_T * p.delta * infected - (p.c + p.rho1 * b1 + p.rho2 * b2) * virus,
        p.lambda_E + effectors * (response - p.delta_E),
    )


@partial(compiled, error_model="numpy")
def _treat(states: Array, actions: Array, constants: Array) -> Array:
    treated = states.copy()
    for row in range(len(states)):
        integrate(_rates, treated[row], constants[actions[row]], _DAYS)
    return treated


class HIV(ContinuousSimulator):
    """Choose one of four drug combinations for each five days.

    Actions set the efficacies (u1, u2) of the reverse-transcriptase and protease inhibitors:
    0 is (0, 0), 1 is (0.7, 0), 2 is (0, 0.3) and 3 is (0.7, 0.3). On the state after the step,

        reward = 1000 * immune_effectors - 0.1 * virus - 20000 * u1**2 - r2 * u2**2

    The observation is log10 of the counts per ml, kept within +-20. `start_variation` scales each
    start count by its own 1 + U(-p, p). `patient` replaces entries of `NOMINAL_PATIENT`.

    >>> env = HIVEnv()
    >>> _ = env.reset(seed=0)
    >>> round(env.step(3)[1])
    16019
    """

    variables = (
        "healthy_cd4",
        "healthy_macrophages",
        "infected_cd4",
        "infected_macrophages",
        "virus",
        "immune_effectors",
    )
    n_actions = len(_EFFICACIES)

    def __init__(
        self,
        *,
        start_variation: float = 0.0,
        patient: Mapping[str, float] | None = None,
        r2: float = 2000.0,
    ) -> None:
        self.space = gym.spaces.Box(-_LOG_LIMIT, _LOG_LIMIT, _START.shape, np.float64)
        self._variation = checks.number("start_variation", start_variation, 0, 1)
        parameters = _check_patient({} if patient is None else patient)
        self._constants = np.array([(*parameters, *drugs) for drugs in _EFFICACIES], _CONSTANTS)
        self._drug_costs = _EFFICACIES**2 @ (20000.0, checks.number("r2", r2, 0))

    def sample_start(self, rng: np.random.Generator, size: int | None) -> Array:
        return self._scaled(_START, rng, size, self._variation)

    def observe(self, states: Array) -> Array:
        return np.log10(np.minimum(np.maximum(states, 10**-_LOG_LIMIT), 10**_LOG_LIMIT))

    def reference_policies(self) -> Policies:
        """`never` and `always` (both drugs), `cycle` (8 steps on, 4 off) and `feedback`.

        `feedback` interrupts treatment so as to build up the immune effectors.
        """
        return {
            "never": self._schedule([0]),
            "always": self._schedule([3]),
            "cycle": self._schedule([3] * 8 + [0] * 4, repeat=True),
            "feedback": _feedback,
        }

    def draw(self, state: Array) -> Array:
        return drawing.bars(self.observe(state) / 7)

    def _state_behind(self, observations: Array) -> Array:
        return np.asarray(10 ** observations.clip(-_LOG_LIMIT, _LOG_LIMIT))

    def _move(self, states: Array, actions: Any) -> tuple[Array, Array]:
        after = run_kernel(_treat, states, actions, self._constants)
        return after, 1000 * after.T[5] - 0.1 * after.T[4] - self._drug_costs[actions]


def _check_patient(changes: Mapping[str, float]) -> list[float]:
    if not isinstance(changes, Mapping):
        raise ValueError(f"patient must be a dict such as {{'k1': 9e-7}}, not {changes!r}.")
    patient = dict(NOMINAL_PATIENT)
    for name, value in changes.items():
        checks.choice("A key of patient", name, NOMINAL_PATIENT)
        high = 1.0 if name == "f" else 100 * NOMINAL_PATIENT[name]
        patient[name] = checks.number(f"patient[{name!r}]", value, 0, high)
    return list(patient.values())


def _feedback(observations: Array) -> Array:
    """Give each drug while a weighted sum of the log counts is above its threshold."""
    drugs_given = observations @ _FEEDBACK_WEIGHTS.T > _FEEDBACK_THRESHOLDS
    actions: Array = drugs_given @ (1, 2)
    return np.eye(len(_EFFICACIES))[actions]


class HIVEnv(SingleEnv, HIV):
    """`HIV-v0`. See `HIV` for the rules and options."""


class HIVVectorEnv(NativeVectorEnv, HIV):
    """The vector form of `HIVEnv`."""
