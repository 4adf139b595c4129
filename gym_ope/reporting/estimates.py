"""Plots of the answers: estimates with their intervals, parts of a gain, and returns."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gym_ope.batches import Array
from gym_ope.display import style
from gym_ope.display.intervals import draw_intervals
from gym_ope.display.privacy import FEWEST_EPISODES
from gym_ope.display.style import labels, size_for
from gym_ope.inference import Estimate
from gym_ope.inference.comparison import Comparison
from gym_ope.inference.distribution import ReturnDistribution
from gym_ope.inference.explanation import Explanation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CDF_POINTS, _ROUND_POINTS = 300, 50


def plot_estimates(
    estimates: Mapping[Any, Estimate] | Iterable[Estimate] | Estimate,
    *,
    truth: float | Mapping[Any, float] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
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
    behaviour = estimates.behaviour.value if isinstance(estimates, Comparison) else None
    return draw_intervals(rows, style.axes(ax, size_for(len(rows))), level, behaviour, truth)


def plot_explanation(
    explanation: Explanation, by: str = "regions", *, ax: Axes | None = None
) -> Axes:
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


def plot_returns(
    distributions: ReturnDistribution | Mapping[Any, ReturnDistribution],
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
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
    return draw_returns(named, ax, level)


def draw_returns(
    named: Mapping[Any, ReturnDistribution],
    ax: Axes | None,
    level: float = 0.95,
    identifiable: bool = True,
) -> Axes:
    first = next(iter(named.values()))
    logged = np.sort(first.returns if first.logged is None else first.logged)
    if len(logged) == 0:
        raise ValueError("No episode is finished, so there are no returns. Log whole episodes.")
    if identifiable:
        points = _points(np.concatenate([each.returns for each in named.values()]))
    else:
        points = _round_points(logged, named.values())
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


def _round_points(logged: Array, distributions: Iterable[ReturnDistribution]) -> Array:
    """A grid that stops short of the most extreme episodes, so no step marks one's own return."""
    from matplotlib.ticker import MaxNLocator

    share = FEWEST_EPISODES / len(logged)
    samples = (logged, *(each.returns for each in distributions))
    ends = np.array([np.quantile(each, [share, 1 - share]) for each in samples])
    reach = 0.02 * np.ptp(ends) or 0.5
    grid = MaxNLocator(_ROUND_POINTS).tick_values(ends.min() - reach, ends.max() + reach)
    return np.asarray(grid)
