"""Two columns of a log, as the axes of a plot."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gym_ope.batches import Array, Batch, some_rows, take
from gym_ope.data import Column, Dataset, Layout
from gym_ope.data.layout import unpack, width
from gym_ope.nuisance.features import encode_observations
from gym_ope.nuisance.log import Log
from gym_ope.reporting import style
from gym_ope.reporting.names import label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STEP = "step"
_WIDEST = 256  # Wider observations, such as images, are shown by their principal components.
_MOST_POINTS = 5000
_MOST_TICKS = 12


class Plane:
    """The two `columns`, by name or position. A lone column is shown against the step.

    By default they are the two that show `subject` best. It is either another log, or a number
    for each row of `sample(data)`.
    """

    def __init__(
        self, data: Dataset, columns: Sequence[str | int] | None, subject: Dataset | Array
    ) -> None:
        self._data, space = data, data.observation_space
        self._encoder = encode_observations(Log(data)) if width(space) > _WIDEST else None
        if self._encoder is None:
            self._columns = (data.layout or Layout.unnamed(space, data.action_space)).observations
        else:
            self._columns = (Column("component 1"), Column("component 2"))
        names = [column.name for column in self._columns]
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

    def scatter(self, ax: "Axes", data: Dataset, most: int, **marks: Any) -> Any:
        """A sample of the rows. Whole numbers are scattered a little, so that crowds show."""
        points = self.at(*sample(data, most))
        is_whole = (points == points.round()).all(axis=1, keepdims=True)
        points += is_whole * np.random.default_rng(0).uniform(-0.25, 0.25, points.shape)
        ax.plot(*points, linestyle="", mew=0, alpha=0.5, rasterized=True, **marks)
        return ax.plot([], [], linestyle="", **{**marks, "markersize": 5})[0]

    def scatter_log(self, ax: "Axes") -> Any:
        return self.scatter(
            ax, self._data, _MOST_POINTS, color=style.PALE, marker="o", markersize=4
        )

    def name_axes(self, ax: "Axes") -> None:
        style.name_axes(ax, *self.names)
        labels = {column.name: column.labels for column in self._columns}
        for axis, name in zip((ax.xaxis, ax.yaxis), self.names, strict=True):
            if own := labels.get(name):
                places = range(0, len(own), -(-len(own) // _MOST_TICKS))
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
        logged = self._values(*sample(self._data))
        if isinstance(subject, Dataset):
            other = self._values(*sample(subject))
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


def sample(data: Dataset, most: int = _MOST_POINTS) -> tuple[Batch, Array]:
    """The observations and steps of as many rows as a picture can show."""
    rows = some_rows(data.n_steps, most, np.random.default_rng(0))
    return take(data.observations, rows), data.steps[rows]


def _chosen(columns: Sequence[str | int], names: list[str]) -> list[str]:
    known: dict[Any, str] = {**dict(enumerate(names)), STEP: STEP, **{name: name for name in names}}
    if np.shape(columns) != (2,) or any(column not in known for column in columns):
        raise ValueError(
            f"columns={columns!r} is not two of the log's. Give positions, "
            f"or names from {[STEP, *names][:20]}."
        )
    return [known[column] for column in columns]
