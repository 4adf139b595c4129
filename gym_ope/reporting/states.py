"""Plots over the log's states: where the target goes, SCOPE's potential, and rollouts."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Batch, concatenate, is_finite_space, some_rows, take
from gym_ope.data import Column, Dataset, Layout
from gym_ope.data.layout import unpack, width
from gym_ope.display import style
from gym_ope.display.privacy import FEWEST_EPISODES, count_episodes
from gym_ope.display.style import label
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.simulation import roll_out
from gym_ope.inference import Estimate
from gym_ope.nuisance.columns import shareable_observations
from gym_ope.nuisance.features import encode_observations
from gym_ope.nuisance.log import FittedLog, kept_log
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.states import number_rows
from gym_ope.policies.randomness import seeded_globals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROLLOUTS = 1000
_MOST_STEPS = 50_000
_TARGET_POINTS = 1200  # More would hide the log beneath them.
_MOST_NUMBERED_CELLS = 8  # along one side
_BINS = 24
STEP = "step"
_WIDEST = 256  # Wider observations, such as images, are shown by their principal components.
_MOST_POINTS = 5000
_MOST_TICKS = 12
_CROWD_BINS = (24, 16, 10, 6, 3)  # The grid is the finest whose shown cells hold
_CROWDED = 0.8  # this share of the logged steps.


def plot_coverage(
    data: Dataset,
    policy: Any,
    *,
    columns: Sequence[str | int] | None = None,
    gamma: float = 1.0,
    seed: int | None = 0,
    ax: Axes | None = None,
) -> Axes:
    """The log beside the target's episodes, simulated in a model that is fitted to it.

    Where states and actions recur, each point is a pair of them: how often the log has it, and
    how often the target needs it. Otherwise, or with `columns` (two names or positions), both
    sets of observations are scattered. The model knows least where the log is thin, so the
    plot shows where the target leaves the log better than what it does next.

    >>> import gym_ope
    >>> safe = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.3)
    >>> data = gym_ope.collect("SparseGrid-v0", safe, 100, seed=0)
    >>> plot_coverage(data, safe).get_xlabel()
    'logged steps with that state and action'
    """
    return draw_coverage(Problem(kept_log(data, gamma, seed), policy), style.axes(ax), columns)


def draw_coverage(
    problem: Problem,
    ax: Axes,
    columns: Sequence[str | int] | None = None,
    target: Dataset | None = None,
    identifiable: bool = True,
) -> Axes:
    """Single observations are drawn only if the figure may be `identifiable`."""
    data = problem.data
    if target is None:
        with seeded_globals(problem.log.seed):
            target = _target_episodes(problem)
    recurs = is_finite_space(data.action_space) and problem.log.states is not None
    if recurs and columns is None:
        return _draw_pairs(data, target, ax)
    projection = Projection(data, columns, target, identifiable)
    projection.name_axes(ax)
    if identifiable:
        logged = projection.scatter_log(ax)
        simulated = projection.scatter(
            ax, target, _TARGET_POINTS, color=style.BLUE, marker="^", markersize=2.5
        )
    else:
        logged, simulated = _draw_crowds(projection, data, target, ax)
    style.legend(ax, {logged: "logged", simulated: "target, simulated"})
    return ax


def _draw_crowds(projection: Projection, data: Dataset, target: Dataset, ax: Axes) -> list[Any]:
    """Both logs on a grid, which is blank where few episodes go. Gives their marks for the key."""
    samples = [projection.sample(each, _MOST_STEPS) for each in (data, target)]
    both = np.hstack([points for points, _ in samples])
    # Simulated episodes repeat the logged starts, so they count for no more than the log's.
    worths = 1.0, min(len(data) / len(target), 1.0)
    for n_bins in _CROWD_BINS:
        edges = [_round_edges(values, n_bins) for values in both]
        logged, simulated = (
            _crowds(*sample, edges, worth) for sample, worth in zip(samples, worths, strict=True)
        )
        if logged.sum() >= _CROWDED:
            break
    shades = np.ma.masked_equal(np.sqrt(logged), 0).T
    ax.pcolormesh(*edges, shades, cmap="Greys", vmin=0, vmax=2 * np.sqrt(logged.max()) or 1)
    x, y = np.meshgrid(*((own[1:] + own[:-1]) / 2 for own in edges), indexing="ij")
    sizes = 4 + 60 * simulated / (simulated.max() or 1)
    ax.scatter(*(each[simulated > 0] for each in (x, y, sizes)), color=style.BLUE, linewidths=0)
    ax.set(xlim=edges[0][[0, -1]], ylim=edges[1][[0, -1]])
    marks = (style.PALE, "s"), (style.BLUE, "o")
    return [ax.plot([], [], ls="", color=colour, marker=mark)[0] for colour, mark in marks]


def _round_edges(values: Array, n_bins: int) -> Array:
    """Round numbers about the bulk of the values. Whole numbers lie inside their bins."""
    from matplotlib.ticker import MaxNLocator

    low, high = np.quantile(values, [0.01, 0.99])
    is_whole = bool((values == values.round()).all())
    locator = MaxNLocator(n_bins, integer=is_whole)
    edges = locator.tick_values(low, high + (is_whole or low == high))
    return np.asarray(np.subtract(edges, 0.5 * is_whole))


def _crowds(points: Array, episodes: Array, edges: list[Array], worth: float) -> Array:
    """Each cell's share of the (2, N) points, or 0 if its episodes are `worth` too few."""
    shape = [len(own) + 1 for own in edges]  # with a bin beyond each end
    cells = np.ravel_multi_index(list(map(np.digitize, points, edges, strict=True)), shape)
    is_crowded = worth * count_episodes(cells, episodes, prod(shape)) >= FEWEST_EPISODES
    shares = is_crowded * np.bincount(cells, minlength=prod(shape)) / len(cells)
    return np.asarray(shares.reshape(shape)[1:-1, 1:-1])


def _target_episodes(problem: Problem) -> Dataset:
    data, log = problem.data, problem.log
    count = int(np.clip(_MOST_STEPS / data.lengths.mean(), 20, _ROLLOUTS))
    if log.is_one_step:  # The states are the logged starts, so no model is needed.
        rng = np.random.default_rng(log.seed)
        rows = rng.integers(len(data), size=count)
        return replace(data[rows], actions=problem.target.take(rows).sample(rng))
    return roll_out(problem, models_of(log).default, count).trajectories


def _draw_pairs(data: Dataset, target: Dataset, ax: Axes) -> Axes:
    examples, codes = number_rows(
        concatenate([(each.observations, each.actions) for each in (data, target)])
    )
    logged, needed = (
        np.bincount(part, minlength=len(examples)) for part in np.split(codes, [data.n_steps])
    )
    key = {}
    for name, chosen, marks in (
        ("logged", logged > 0, {"color": style.BLUE, "marker": "o", "alpha": 0.6, "mew": 0}),
        ("never logged", logged == 0, {"color": style.RED, "marker": "x"}),
    ):
        if (shown := chosen & (needed > 0)).any():
            points = np.unique([logged[shown], needed[shown] / len(target)], axis=1)
            share = needed[shown].sum() / needed.sum()
            key[ax.plot(*points, linestyle="", **marks)[0]] = f"{name}: {share:.1%} of steps"
    ends = np.array([max(len(data) / len(target), 1), max(logged.max(), 2)])
    key[ax.plot(ends, ends / len(data), color=style.PALE, lw=1, zorder=0)[0]] = (
        "the behaviour's rate"
    )
    ax.set_xscale("symlog", linthresh=1, linscale=0.5)
    ax.set(yscale="log", xlim=(-0.4, 2 * ends[1]), ylabel="target's visits in an episode")
    ax.set_xlabel("logged steps with that state and action")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:,.7g}")
    style.legend(ax, key)
    return ax


def plot_potential(
    estimate: Estimate,
    data: Dataset,
    *,
    shape: tuple[int, int] | None = None,
    columns: Sequence[str | int] | None = None,
    step: int = 0,
    ax: Axes | None = None,
) -> Axes:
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
        observations, steps = _sample(data)
        values = potential(observations, step)
        projection, ax = Projection(data, columns, values), style.axes(ax)
        picture = _draw_bins(ax, projection.at(observations, steps), values)
        projection.name_axes(ax)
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
    ax: Axes | None = None,
) -> Axes:
    """Simulated episodes over the logged observations, coloured by the expert used at each step.

    `estimate` comes from `Auto`, `ModelRollout` or a mixture of experts. `columns` are two names or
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
            "This estimate has no rollouts. Give one from Auto, ModelRollout or a mixture."
        )
    if n_rollouts < 1:
        raise ValueError(f"n_rollouts={n_rollouts} leaves nothing to draw. Give at least 1.")
    projection, ax = Projection(data, columns, simulated), style.axes(ax)
    shown = simulated[some_rows(len(simulated), n_rollouts, np.random.default_rng(0))]
    starts = projection.at(shown.observations, shown.steps)
    ends = projection.at(shown.next_observations, shown.steps + 1)
    segments = np.stack([starts, ends, np.full_like(ends, np.nan)], axis=2)
    experts = shown.infos.get("expert", np.zeros(shown.n_steps))
    key = {projection.scatter_log(ax): "logged"}
    lines = zip(getattr(estimate, "expert_names", ["simulated"]), style.line_styles(), strict=False)
    for expert, (name, line) in enumerate(lines):
        key[ax.plot(*segments[:, experts == expert].reshape(2, -1), lw=1.4, **line)[0]] = name
    key[ax.plot(*starts[:, shown.offsets[:-1]], "o", color="black", markersize=3)[0]] = "start"
    projection.name_axes(ax)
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


def _draw_cells(ax: Axes, values: Any) -> Any:
    picture: Any = ax.imshow(values, cmap="cividis")
    if max(values.shape) <= _MOST_NUMBERED_CELLS:
        for row, column in np.argwhere(~np.ma.getmaskarray(values)):
            value = values[row, column]
            ink = "black" if picture.norm(value) > 0.5 else "white"
            ax.text(column, row, f"{value:.3g}", color=ink, ha="center", va="center", size="small")
    ax.set(xlabel="column", ylabel="row")
    ax.locator_params(integer=True, min_n_ticks=1)
    return picture


def _draw_bins(ax: Axes, points: Array, values: Array) -> Any:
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


class Projection:
    """The two `columns`, by name or position. A lone column is shown against the step.

    By default they are the two that show `subject` best. It is either another log, or a number
    for each row of `_sample(data)`. Ids and rare labels are shown only if `identifiable`.
    """

    def __init__(
        self,
        data: Dataset,
        columns: Sequence[str | int] | None,
        subject: Dataset | Array,
        identifiable: bool = True,
    ) -> None:
        self._data, space = data, data.observation_space
        self._encoder = encode_observations(FittedLog(data)) if width(space) > _WIDEST else None
        if self._encoder is None:
            self._columns = (data.layout or Layout.unnamed(space, data.action_space)).observations
        else:
            self._columns = (Column("component 1"), Column("component 2"))
        self._ticks = {
            column.name: dict(enumerate(column.labels or ())) for column in self._columns
        }
        if not identifiable and data.layout is not None and self._encoder is None:
            rows = _some_rows(data, _MOST_STEPS)
            self._ticks = {
                name: {
                    place: text
                    for place, text in self._ticks[name].items()
                    if (values == text).any()
                }
                for name, values in shareable_observations(data, rows).items()
            }
        names = list(self._ticks) or [STEP]
        if columns is not None:
            self.names = _chosen(columns, names)
        elif len(names) == 1:
            self.names = [STEP, *names]
        else:
            self.names = self._most_telling(subject, names)

    def at(self, observations: Batch, steps: Array) -> Array:
        """The (2, N) coordinates of these observations."""
        values = self._values(observations, steps)
        return np.stack([values[name] for name in self.names])

    def sample(self, data: Dataset, most: int) -> tuple[Array, Array]:
        """The (2, N) coordinates of at most this many rows, and their episodes."""
        rows = _some_rows(data, most)
        return self.at(take(data.observations, rows), data.steps[rows]), data.episodes[rows]

    def scatter(self, ax: Axes, data: Dataset, most: int, **marks: Any) -> Any:
        """A sample of the rows. Whole numbers are scattered a little, so that crowds show."""
        points = self.sample(data, most)[0]
        is_whole = (points == points.round()).all(axis=1, keepdims=True)
        points += is_whole * np.random.default_rng(0).uniform(-0.25, 0.25, points.shape)
        ax.plot(*points, linestyle="", mew=0, alpha=0.5, rasterized=True, **marks)
        return ax.plot([], [], linestyle="", **{**marks, "markersize": 5})[0]

    def scatter_log(self, ax: Axes) -> Any:
        return self.scatter(
            ax, self._data, _MOST_POINTS, color=style.PALE, marker="o", markersize=4
        )

    def name_axes(self, ax: Axes) -> None:
        style.name_axes(ax, *self.names)
        for axis, name in zip((ax.xaxis, ax.yaxis), self.names, strict=True):
            if own := self._ticks.get(name):
                places = list(own)[:: -(-len(own) // _MOST_TICKS)]
                slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if axis is ax.xaxis else {}
                texts = [label(own[place], 14) for place in places]
                axis.set_ticks(places, texts, **slant, **style.LITERAL)

    def _values(self, observations: Batch, steps: Array) -> dict[str, Array]:
        if self._encoder is None:
            values = unpack(observations, self._coded, self._data.observation_space)
        else:
            pairs = zip(self._columns, self._encoder.encode(observations).T, strict=False)
            values = {column.name: component for column, component in pairs}
        return {name: np.asarray(own, float) for name, own in {STEP: steps, **values}.items()}

    @property
    def _coded(self) -> list[Column]:
        """The columns, with each label replaced by its position."""
        return [Column(c.name, c.labels and tuple(range(len(c.labels)))) for c in self._columns]

    def _most_telling(self, subject: Dataset | Array, names: list[str]) -> list[str]:
        logged = self._values(*_sample(self._data))
        if isinstance(subject, Dataset):
            other = self._values(*_sample(subject))
            scores = {name: _gap(logged[name], other[name]) for name in names}
        else:
            scores = {name: _explained(logged[name], subject) for name in names}
        return sorted(sorted(names, key=scores.__getitem__)[-2:], key=names.index)


def _gap(logged: Array, other: Array) -> float:
    """The mean distance between two samples' quantiles, in standard deviations."""
    if len(np.unique(logged)) == 2:
        return 0.0  # A flag makes a poor axis: its points pile up on two lines.
    shares = np.linspace(0.02, 0.98, 25)
    distances = np.abs(np.quantile(logged, shares) - np.quantile(other, shares))
    return float(distances.mean() / (np.r_[logged, other].std() or 1))


def _explained(column: Array, values: Array) -> float:
    """The variance of the mean of `values` over the deciles of `column`."""
    deciles = np.searchsorted(np.quantile(column, np.linspace(0.1, 0.9, 9)), column)
    means = np.bincount(deciles, values) / np.bincount(deciles).clip(min=1)
    return float(means[deciles].var())


def _some_rows(data: Dataset, most: int) -> Array:
    return some_rows(data.n_steps, most, np.random.default_rng(0))


def _sample(data: Dataset) -> tuple[Batch, Array]:
    """The observations and steps of as many rows as a picture can show."""
    rows = _some_rows(data, _MOST_POINTS)
    return take(data.observations, rows), data.steps[rows]


def _chosen(columns: Sequence[str | int], names: list[str]) -> list[str]:
    known: dict[Any, str] = {**dict(enumerate(names)), STEP: STEP, **{name: name for name in names}}
    if np.shape(columns) != (2,) or any(column not in known for column in columns):
        raise ValueError(
            f"columns={columns!r} is not two of the log's. Give positions, "
            f"or names from {[STEP, *names][:20]}."
        )
    return [known[column] for column in columns]
