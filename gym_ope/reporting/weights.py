"""What the importance weights of a log look like, and the fitted propensities behind them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gym_ope.data import Dataset
from gym_ope.display import style
from gym_ope.display.style import label, labels
from gym_ope.errors import blaming
from gym_ope.inference.constants import ENOUGH_EPISODES
from gym_ope.inference.weights import Weights
from gym_ope.nuisance.behaviour_policy import BehaviourPolicy
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import step_weights

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MOST_POINTS = 400


def plot_effective_sample_size(
    data: Dataset, policies: Any, *, seed: int | None = 0, ax: Axes | None = None
) -> Axes:
    """`(sum w_t)^2 / sum w_t^2` at each step t, for one policy or a dict from names to policies.

    It is about how many of the target's own episodes the log is worth to importance weights.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 50, seed=0)
    >>> round(plot_effective_sample_size(data, uniform).lines[0].get_ydata()[-1])
    50
    """
    return draw_sizes(_weigh(data, policies, seed), style.axes(ax))


def plot_weight_tail(
    data: Dataset, policies: Any, *, seed: int | None = 0, ax: Axes | None = None
) -> Axes:
    """The share of all weight that the k heaviest episodes hold, for one policy or a dict of them.

    A curve that starts high means that a few episodes decide an importance-sampling estimate.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 50, seed=0)
    >>> round(plot_weight_tail(data, uniform).lines[0].get_ydata()[0])
    2
    """
    return draw_tails(_weigh(data, policies, seed), style.axes(ax))


def plot_calibration(usual: BehaviourPolicy, *, ax: Axes | None = None) -> Axes:
    """The `calibration` of a `behaviour_policy`, beside the line that a perfect one follows."""
    table, ax = usual.calibration(), style.axes(ax)
    ax.plot([0, 1], [0, 1], color=style.PALE, linewidth=1)
    ax.plot(table["predicted"], table["observed"], "o-", color=style.BLUE, markersize=4)
    ax.set(xlabel="predicted probability", ylabel="observed share")
    return ax


def plot_balance(usual: BehaviourPolicy, *, ax: Axes | None = None) -> Axes:
    """The `balance` of a `behaviour_policy`, for the columns that were least balanced."""
    return draw_balance(usual.balance(), style.axes(ax))


def draw_balance(balance: pd.DataFrame, ax: Axes) -> Axes:
    table = balance.head(12)
    marks: dict[str, Any] = {
        "before": {"marker": "x", "color": style.ORANGE},
        "after": {"marker": "o", "color": style.BLUE},
    }
    places = range(len(table))
    key = {ax.plot(table[k], places, ls="", **own)[0]: f"{k} weighting" for k, own in marks.items()}
    ax.axvline(0.1, color=style.PALE, linewidth=1, zorder=0)
    ax.set_yticks(places, labels(table.index), **style.LITERAL)
    ax.set(xlabel="imbalance, in standard deviations", xlim=(0, None))
    ax.invert_yaxis()
    style.legend(ax, key)
    return ax


def draw_sizes(weights: Mapping[Any, Weights], ax: Axes) -> Axes:
    key = {
        ax.plot(own.effective_size, marker="o", markevery=[-1], markersize=4, **line)[0]: name
        for (name, own), line in zip(weights.items(), style.line_styles(), strict=False)
    }
    enough = ax.axhline(ENOUGH_EPISODES, color=style.PALE, linewidth=1, zorder=0)
    ax.set_yscale("symlog", linthresh=1, linscale=0.4)
    most = max(ENOUGH_EPISODES, *map(len, weights.values()))
    ax.set(xlabel="step", ylabel="effective sample size", ylim=(0, 2 * most))
    ax.yaxis.set_major_formatter("{x:,.0f}")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    style.legend(ax, {**key, enough: f"caution below {ENOUGH_EPISODES}"})
    return ax


def draw_tails(weights: Mapping[Any, Weights], ax: Axes) -> Axes:
    key, count = {}, max(int(own.finished.sum()) for own in weights.values())
    ranks = np.unique(np.geomspace(1, max(count, 1), _MOST_POINTS).round().astype(int))
    for (name, own), line in zip(weights.items(), style.line_styles(), strict=False):
        logs = np.sort(own.log_final[own.finished])[::-1]
        if np.isfinite(logs).any():
            held = np.cumsum(np.exp(logs - logs[0]))
            key[ax.plot(ranks, 100 * held[ranks - 1] / held[-1], **line)[0]] = name
        else:
            key[ax.plot([], [], **line)[0]] = f"{label(name, 12)}: no weight"
    (equal,) = ax.plot(ranks, 100 * ranks / ranks[-1], color=style.PALE, linewidth=1, zorder=0)
    ax.set(xscale="log", xlabel="the k heaviest episodes", ylabel="their share of all weight")
    ax.set_ylim(0, 103)
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.minorticks_off()
    ax.yaxis.set_major_formatter("{x:.0f}%")
    style.legend(ax, {**key, equal: "equal weights"})
    return ax


def _weigh(data: Dataset, policies: Any, seed: int | None) -> dict[Any, Weights]:
    log, weights = FittedLog(data, seed=seed), {}
    for name, policy in style.named(policies, "target").items():
        with blaming(name):
            weights[name] = step_weights(Problem(log, policy))
    return weights
