"""Distributions of returns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gym_ope.inference.distribution import ReturnDistribution
from gym_ope.reporting import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 300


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
    if len(points) > _MOST_POINTS:
        shares = np.linspace(0, 1, _MOST_POINTS)
        points = np.union1d(np.quantile(returns, shares), low + shares * (high - low))
    margin = 0.04 * (high - low) or 0.5
    return np.r_[low - margin, points, high + margin]
