"""Plots. Each draws on `ax`, or on a new figure, and returns the Matplotlib axes."""

from gym_ope.reporting.estimates import plot_estimates, plot_explanation, plot_returns
from gym_ope.reporting.replays import plot_replays
from gym_ope.reporting.states import plot_coverage, plot_potential, plot_rollouts
from gym_ope.reporting.weights import (
    plot_balance,
    plot_calibration,
    plot_effective_sample_size,
    plot_weight_tail,
)

__all__ = [
    "plot_balance",
    "plot_calibration",
    "plot_coverage",
    "plot_effective_sample_size",
    "plot_estimates",
    "plot_explanation",
    "plot_potential",
    "plot_replays",
    "plot_returns",
    "plot_rollouts",
    "plot_weight_tail",
]
