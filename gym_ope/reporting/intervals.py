"""Estimates and their intervals, side by side."""

from collections.abc import Iterable, Mapping
from math import isfinite
from typing import TYPE_CHECKING, Any

from gym_ope.inference import Estimate
from gym_ope.inference.comparison import Comparison
from gym_ope.reporting import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKS: dict[str, dict[str, Any]] = {
    "reliable": {"color": style.BLUE, "marker": "o"},
    "caution": {"color": style.ORANGE, "marker": "D"},
    "unsupported": {"color": style.RED, "marker": "X"},
}


def plot_estimates(
    estimates: Mapping[Any, Estimate] | Iterable[Estimate] | Estimate,
    *,
    truth: float | Mapping[Any, float] | None = None,
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """A row for each estimate: its value, interval and verdict. An arrow is an unbounded end.

    Args:
        estimates: A `Comparison`, a dict from names to estimates, or a list of estimates, which
            are then named by their evaluators.
        truth: The true value, or a dict from names to true values.
        level: The intervals' confidence level.
        ax: The axes to draw on.

    >>> from gym_ope.inference import Uncertainty
    >>> estimate = Estimate(value=2.0, uncertainties=(Uncertainty(2.0, 0.1),))
    >>> plot_estimates({"new": estimate}, truth=2.1).get_yticklabels()[0].get_text()
    'new'
    """
    rows = _rows(estimates)
    ax = style.axes(ax, size_for(len(rows)))
    key = {}
    for place, (_, estimate) in enumerate(rows):
        key[estimate.verdict] = _draw(ax, place, estimate, level)
    entries: dict[Any, str] = {key[verdict]: verdict for verdict in key}
    if isinstance(estimates, Comparison):
        ax.axvline(estimates.behaviour.value, color=style.PALE, linestyle=":", zorder=0)
    if truth is not None:
        entries[_mark_truth(ax, [name for name, _ in rows], truth)] = "true value"
    ax.set_yticks(range(len(rows)), style.labels(name for name, _ in rows), **style.LITERAL)
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"value, with its {100 * level:g}% interval")
    ax.tick_params(axis="y", length=0)
    ax.locator_params(axis="x", nbins=5)
    ax.margins(x=0.1)
    style.legend(ax, entries, columns=3)
    return ax


def size_for(n_rows: int) -> tuple[float, float]:
    return style.SIZE[0], 1.0 + min(0.3 * n_rows, 2.0 + 0.2 * n_rows)


def _rows(estimates: Any) -> list[tuple[Any, Estimate]]:
    if isinstance(estimates, Comparison):
        estimates = estimates.with_behaviour()
    if isinstance(estimates, Mapping):
        rows = list(estimates.items())
    else:
        listed = estimates if isinstance(estimates, Iterable) else [estimates]
        rows = [(getattr(each, "evaluator", None), each) for each in listed]
    if not rows or not all(isinstance(estimate, Estimate) for _, estimate in rows):
        raise ValueError("Give the result of `compare`, or a dict or list of estimates to plot.")
    return rows


def _draw(ax: "Axes", place: int, estimate: Estimate, level: float) -> Any:
    mark, value = _MARKS[estimate.verdict], estimate.value
    ends = estimate.confidence_interval(level)
    low, high = (end if isfinite(end) else value for end in ends)
    ax.hlines(place, low, high, color=mark["color"], lw=2)
    arrow = {"arrowstyle": "-|>", "color": mark["color"], "lw": 2, "shrinkA": 0, "shrinkB": 1}
    for edge, end in enumerate(ends):
        if not isfinite(end):
            to_edge = ("axes fraction", "data")
            ax.annotate("", (edge, place), (value, place), to_edge, "data", arrow)
    return ax.plot(
        value, place, linestyle="", markersize=6.5, mec="white", mew=0.6, zorder=4, **mark
    )[0]


def _mark_truth(ax: "Axes", names: list[Any], truth: float | Mapping[Any, float]) -> Any:
    if not isinstance(truth, Mapping):
        return ax.axvline(float(truth), color="black", linestyle="--", linewidth=1)
    if unknown := [name for name in truth if name not in names]:
        raise ValueError(f"truth names {unknown[0]!r}, which has no estimate. Choose from {names}.")
    values, places = [float(value) for value in truth.values()], list(map(names.index, truth))
    return ax.plot(values, places, "|", color="black", markersize=13, zorder=5)[0]
