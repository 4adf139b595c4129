"""A model's replays of held-out episodes, beside the real ones."""

from typing import TYPE_CHECKING

import numpy as np

from gym_ope.display import style
from gym_ope.display.privacy import FEWEST_EPISODES
from gym_ope.dynamics.fitted import FittedModel
from gym_ope.dynamics.replays import Replays

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_replays(
    model: FittedModel, column: str | None = None, *, n_episodes: int = 3, ax: Axes | None = None
) -> Axes:
    """One column over time, in real episodes and as the model replays their actions.

    Bands are the mean and a standard deviation each way, and `n_episodes` are also drawn singly.
    `column` is an observed number or "reward"; by default, the one that is replayed least well.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> model = gym_ope.fit(gym_ope.collect("SparseGrid-v0", uniform, 100, seed=0))
    >>> plot_replays(model).get_ylabel()
    'reward'
    """
    if not isinstance(model, FittedModel):
        raise ValueError(f"{model!r:.100} is not a fitted model. Give `gym_ope.fit(data)`.")
    if column is not None and column not in (known := model.replays.real):
        raise ValueError(f"The model replays no number {column!r}. Choose from {list(known)[:30]}.")
    column = column or model.replays.worst_numbers()[0]
    return draw_replays(model.replays, column, n_episodes, style.axes(ax))


def draw_replays(
    replays: Replays, column: str, n_episodes: int, ax: Axes, identifiable: bool = True
) -> Axes:
    """Unless it may be `identifiable`, it stops at the step that few episodes reach."""
    counts, key = np.isfinite(replays.real[column]).sum(axis=0), {}
    shown = counts >= (1 if identifiable else FEWEST_EPISODES)
    steps = 1 + np.flatnonzero(shown)
    singles = np.linspace(0, counts[0], n_episodes, endpoint=False).astype(int)
    for name, table, colour, dash in (
        ("real", replays.real, style.GREY, "-"),
        ("replayed", replays.replayed, style.BLUE, "--"),
    ):
        values = table[column][:, shown]
        mean, deviation = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
        ax.fill_between(steps, mean - deviation, mean + deviation, color=colour, alpha=0.15, lw=0)
        ax.plot(steps, values[singles].T, color=colour, ls=dash, lw=0.6)
        marker = "o" if len(steps) == 1 else ""
        key[ax.plot(steps, mean, color=colour, ls=dash, lw=2, marker=marker)[0]] = name
    style.name_axes(ax, "steps taken", column)
    style.legend(ax, key)
    return ax
