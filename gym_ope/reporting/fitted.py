"""What an evaluator learned: SCOPE's potential, and simulated episodes."""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, some_rows
from gym_ope.data import Dataset
from gym_ope.inference import Estimate
from gym_ope.reporting import style
from gym_ope.reporting.plane import Plane, sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NUMBERED_CELLS = 8  # along one side
_BINS = 24


def plot_potential(
    estimate: Estimate,
    data: Dataset,
    *,
    shape: tuple[int, int] | None = None,
    columns: Sequence[str | int] | None = None,
    step: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """The potential of a `SCOPE` estimate at one `step`. It is blank where no step was logged.

    `shape` lays `Discrete` states out as (rows, columns). Without it, the mean potential of the
    logged observations is shown on a grid over two `columns`, given by name or position; by
    default, those with which it varies most.

    >>> import gym_ope
    >>> safe = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.3)
    >>> data = gym_ope.collect("SparseGrid-v0", safe, 100, seed=0)
    >>> estimate = gym_ope.evaluators.SCOPE().evaluate(data, safe, gamma=0.98)
    >>> plot_potential(estimate, data, shape=(3, 4)).images[0].get_array().shape
    (3, 4)
    """
    if (potential := getattr(estimate, "potential", None)) is None:
        raise ValueError(
            "This estimate has no potential. Give one from `SCOPE().evaluate`, "
            "made in this process."
        )
    if shape is None:
        observations, steps = sample(data)
        values = potential(observations, step)
        plane, ax = Plane(data, columns, values), style.axes(ax)
        picture = _draw_bins(ax, plane.at(observations, steps), values)
        plane.name_axes(ax)
    else:
        states = _states(data, shape)
        values = np.ma.masked_where(~np.isin(states, data.observations), potential(states, step))
        ax = style.axes(ax)
        picture = _draw_cells(ax, values.reshape(shape))
    ax.figure.colorbar(picture, ax=ax, label=f"potential at step {step}")
    return ax


def plot_rollouts(
    estimate: Estimate,
    data: Dataset,
    *,
    columns: Sequence[str | int] | None = None,
    n_rollouts: int = 20,
    ax: "Axes | None" = None,
) -> "Axes":
    """Simulated episodes over the logged observations, coloured by the expert used at each step.

    `estimate` comes from `GreedyMoE`, `MCTSMoE` or `ModelRollout`. `columns` are two names or
    positions; by default, those in which the rollouts differ most from the log.

    >>> import gym_ope
    >>> safe = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.3)
    >>> data = gym_ope.collect("SparseGrid-v0", safe, 100, seed=0)
    >>> estimate = gym_ope.evaluators.ModelRollout().evaluate(data, safe)
    >>> plot_rollouts(estimate, data).get_xlabel()
    'step'
    """
    if (simulated := getattr(estimate, "trajectories", None)) is None:
        raise ValueError(
            "This estimate has no rollouts. Give one from GreedyMoE, MCTSMoE or ModelRollout."
        )
    if n_rollouts < 1:
        raise ValueError(f"n_rollouts={n_rollouts} leaves nothing to draw. Give at least 1.")
    plane, ax = Plane(data, columns, simulated), style.axes(ax)
    shown = simulated[some_rows(len(simulated), n_rollouts, np.random.default_rng(0))]
    starts = plane.at(shown.observations, shown.steps)
    ends = plane.at(shown.next_observations, shown.steps + 1)
    segments = np.stack([starts, ends, np.full_like(ends, np.nan)], axis=2)
    experts = shown.infos.get("expert", np.zeros(shown.n_steps))
    key = {plane.scatter_log(ax): "logged"}
    lines = zip(getattr(estimate, "expert_names", ["simulated"]), style.line_styles(), strict=False)
    for expert, (name, line) in enumerate(lines):
        key[ax.plot(*segments[:, experts == expert].reshape(2, -1), lw=1.4, **line)[0]] = name
    key[ax.plot(*starts[:, shown.offsets[:-1]], "o", color="black", markersize=3)[0]] = "start"
    plane.name_axes(ax)
    style.legend(ax, key)
    return ax


def _states(data: Dataset, shape: tuple[int, int]) -> Array:
    space = data.observation_space
    if not isinstance(space, spaces.Discrete) or np.shape(shape) != (2,) or prod(shape) != space.n:
        raise ValueError(
            f"shape={shape!r} does not lay out {space}. Give (rows, columns) whose product is "
            "the number of Discrete states, or give `columns` instead."
        )
    return np.arange(space.start, space.start + space.n)


def _draw_cells(ax: "Axes", values: Any) -> Any:
    picture: Any = ax.imshow(values, cmap="cividis")
    if max(values.shape) <= _MOST_NUMBERED_CELLS:
        for row, column in np.argwhere(~np.ma.getmaskarray(values)):
            value = values[row, column]
            ink = "black" if picture.norm(value) > 0.5 else "white"
            ax.text(column, row, f"{value:.3g}", color=ink, ha="center", va="center", size="small")
    ax.set(xlabel="column", ylabel="row")
    ax.locator_params(integer=True, min_n_ticks=1)
    return picture


def _draw_bins(ax: "Axes", points: Array, values: Array) -> Any:
    edges = [_edges(coordinate) for coordinate in points]
    counts, totals = (
        np.histogram2d(points[0], points[1], edges, weights=weights)[0]
        for weights in (None, values)
    )
    return ax.pcolormesh(*edges, (totals / np.ma.masked_equal(counts, 0)).T, cmap="cividis")


def _edges(values: Array) -> Array:
    """Whole numbers get a bin each, if they are few."""
    low, high = values.min(), values.max()
    if (values == values.round()).all() and high - low < 2 * _BINS:
        return np.arange(low - 0.5, high + 1)
    return np.histogram_bin_edges(values, _BINS)
