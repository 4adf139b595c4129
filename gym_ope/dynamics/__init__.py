"""Models of the process behind a log, and rollouts in them."""

from gym_ope.dynamics.model import Model, Outcome, State

__all__ = ["Model", "Outcome", "State"]
