"""Plots. Each draws on `ax`, or on a new figure, and returns the Matplotlib axes."""

from gym_ope.reporting.coverage import plot_coverage
from gym_ope.reporting.fitted import plot_potential, plot_rollouts
from gym_ope.reporting.intervals import plot_estimates, plot_explanation
from gym_ope.reporting.returns import plot_returns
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
    "plot_returns",
    "plot_rollouts",
    "plot_weight_tail",
]
