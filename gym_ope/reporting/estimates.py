"""Plots of the answers: estimates with their intervals, parts of a gain, and returns."""

from collections.abc import Iterable, Mapping
from math import inf, isfinite
from typing import TYPE_CHECKING, Any

import numpy as np

from gym_ope.inference import Estimate
from gym_ope.inference.comparison import Comparison
from gym_ope.inference.distribution import ReturnDistribution
from gym_ope.inference.explanation import Explanation
from gym_ope.reporting import style
from gym_ope.reporting.style import labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKS: dict[str, dict[str, Any]] = {
    "reliable": {"color": style.BLUE, "marker": "o"},
    "caution": {"color": style.ORANGE, "marker": "D"},
    "unsupported": {"color": style.RED, "marker": "X"},
}
_REACH = 2  # how far an unsupported row may stretch the scale, in spans of the others
_MARGIN = 0.1
_CDF_POINTS = 300


def plot_estimates(
    estimates: Mapping[Any, Estimate] | Iterable[Estimate] | Estimate,
    *,
    truth: float | Mapping[Any, float] | None = None,
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """A row for each estimate: its value, interval and verdict.

    An arrow is an end that is unbounded or off the scale. Only an unsupported estimate can run
    off it, and a value that does is written out.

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
    key, scale = {}, _scale([estimate for _, estimate in rows], level)
    for place, (_, estimate) in enumerate(rows):
        key[estimate.verdict] = _draw(ax, place, estimate, level, scale)
    entries: dict[Any, str] = {key[verdict]: verdict for verdict in key}
    if isinstance(estimates, Comparison):
        ax.axvline(estimates.behaviour.value, color=style.PALE, linestyle=":", zorder=0)
    if truth is not None:
        entries[_mark_truth(ax, [name for name, _ in rows], truth)] = "true value"
    ax.set_yticks(range(len(rows)), labels(name for name, _ in rows), **style.LITERAL)
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"value, with its {100 * level:g}% interval")
    ax.tick_params(axis="y", length=0)
    ax.locator_params(axis="x", nbins=5)
    ax.margins(x=_MARGIN)
    style.legend(ax, entries, columns=3)
    return ax


def plot_explanation(
    explanation: Explanation, by: str = "regions", *, ax: "Axes | None" = None
) -> "Axes":
    """The parts of a gain, `by` "regions", "steps" or "actions", with their intervals.

    >>> import gym_ope
    >>> uniform, safe = (gym_ope.reference_policy("SparseGrid-v0", x) for x in ("uniform", "safe"))
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 200, seed=0)
    >>> explanation = gym_ope.compare(data, {"safe": safe}).explain("safe")
    >>> plot_explanation(explanation, "actions").get_ylabel()
    'action'
    """
    if by not in ("regions", "steps", "actions"):
        raise ValueError(f'by={by!r} is no table of a gain. Give "regions", "steps" or "actions".')
    table = getattr(explanation, by)
    ax, places = style.axes(ax, size_for(len(table))), range(len(table))
    reach = 4 * table["gain"].abs().max()
    ax.barh(places, table["gain"], color=style.SKY)
    ax.hlines(places, table["low"].clip(lower=-reach), table["high"].clip(upper=reach), style.GREY)
    ax.axvline(0, color=style.PALE, linewidth=1, zorder=0)
    ax.set_yticks(places, labels(table.index, 40), **style.LITERAL)
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel="part of the gain", ylabel=table.index.name)
    ax.locator_params(axis="x", nbins=5)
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


def _scale(estimates: list[Estimate], level: float) -> tuple[float, float]:
    """The range to draw, so that one wild interval does not shrink the sound ones to dots."""
    sound = [each for each in estimates if each.verdict != "unsupported"]
    numbers = [end for each in sound for end in each.confidence_interval(level) if isfinite(end)]
    numbers += [each.value for each in (sound if len(sound) > 1 else estimates)]
    low, high = min(numbers), max(numbers)
    if not sound or low == high:
        return -inf, inf
    reach = _REACH * (high - low)
    ends = (end for each in estimates for end in (each.value, *each.confidence_interval(level)))
    near = [end for end in ends if low - reach <= end <= high + reach]
    return min(near), max(near)


def _draw(
    ax: "Axes", place: int, estimate: Estimate, level: float, scale: tuple[float, float]
) -> Any:
    mark, value = _MARKS[estimate.verdict], estimate.value
    colour, anchor = mark["color"], min(max(value, scale[0]), scale[1])
    ends = estimate.confidence_interval(level)
    shown = [end if isfinite(end) and scale[0] <= end <= scale[1] else anchor for end in ends]
    ax.hlines(place, shown[0], shown[1], color=colour, lw=2)
    arrow = {"arrowstyle": "-|>", "color": colour, "lw": 2, "shrinkA": 0, "shrinkB": 1}
    for edge in {int(end > anchor) for end, at in zip(ends, shown, strict=True) if end != at}:
        ax.annotate("", (edge, place), (anchor, place), ("axes fraction", "data"), "data", arrow)
    if value != anchor:
        side, plate = "left" if value < anchor else "right", {"fc": "white", "lw": 0, "pad": 1}
        text = f"{value:,.5g}"
        ax.text(anchor, place, text, color=colour, size="small", ha=side, va="center", bbox=plate)
    point = [value] if value == anchor else []
    return ax.plot(
        point, [place] * len(point), ls="", ms=6.5, mec="white", mew=0.6, zorder=4, **mark
    )[0]


def _mark_truth(ax: "Axes", names: list[Any], truth: float | Mapping[Any, float]) -> Any:
    if not isinstance(truth, Mapping):
        return ax.axvline(float(truth), color="black", linestyle="--", linewidth=1)
    if unknown := [name for name in truth if name not in names]:
        raise ValueError(f"truth names {unknown[0]!r}, which has no estimate. Choose from {names}.")
    values, places = [float(value) for value in truth.values()], list(map(names.index, truth))
    return ax.plot(values, places, "|", color="black", markersize=13, zorder=5)[0]


def plot_returns(
    distributions: ReturnDistribution | Mapping[Any, ReturnDistribution],
    *,
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """The CDF and band of one `return_distribution`, or of a dict of them, beside the log's own.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("DenseGrid-v0", "uniform")
    >>> data = gym_ope.collect("DenseGrid-v0", uniform, 50, seed=0)
    >>> plot_returns(gym_ope.return_distribution(data, uniform)).get_xlabel()
    'return, with 95% bands'
    """
    named = style.named(distributions, "target")
    if not all(isinstance(each, ReturnDistribution) for each in named.values()):
        raise ValueError("Give the result of `gym_ope.return_distribution`, or a dict of them.")
    first = next(iter(named.values()))
    logged = np.sort(first.returns if first.logged is None else first.logged)
    if len(logged) == 0:
        raise ValueError("No episode is finished, so there are no returns. Log whole episodes.")
    points = _points(np.concatenate([each.returns for each in named.values()]))
    ax, key = style.axes(ax), {}
    for (name, each), line in zip(named.items(), style.line_styles(), strict=False):
        low, high = each.cdf_interval(points, level)
        ax.fill_between(points, low, high, step="post", color=line["color"], alpha=0.15, lw=0)
        # With no weight there is no curve, and the band covers everything.
        heights = np.where(each.weights[0].any(), each.cdf(points), np.nan)
        doubt = ": unsupported" if each.verdict == "unsupported" else ""
        key[ax.step(points, heights, where="post", **line)[0]] = f"{name}{doubt}"
    heights = np.searchsorted(logged, points, side="right") / len(logged)
    key[ax.step(points, heights, where="post", color=style.GREY, linewidth=1)[0]] = "logged"
    ax.set(xlabel=f"return, with {100 * level:g}% bands", ylabel="chance of this return or less")
    ax.set(xlim=(points[0], points[-1]), ylim=(-0.02, 1.02))
    ax.locator_params(axis="x", nbins=6)
    style.legend(ax, key)
    return ax


def _points(returns: Any) -> Any:
    """The returns themselves where they are few, with a margin at each end."""
    points = np.unique(returns)
    low, high = points[0], points[-1]
    if len(points) > _CDF_POINTS:
        shares = np.linspace(0, 1, _CDF_POINTS)
        points = np.union1d(np.quantile(returns, shares), low + shares * (high - low))
    margin = 0.04 * (high - low) or 0.5
    return np.r_[low - margin, points, high + margin]
