"""Models of one step of the process behind a log, and rollouts in them."""

from gym_ope.dynamics.base import Deviations, Dynamics, Outcome, Query
from gym_ope.dynamics.fitting import check_model, fit_dynamics
from gym_ope.dynamics.simulation import Move, Rollouts, act, simulate

__all__ = [
    "Deviations",
    "Dynamics",
    "Move",
    "Outcome",
    "Query",
    "Rollouts",
    "act",
    "check_model",
    "fit_dynamics",
    "simulate",
]
