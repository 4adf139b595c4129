"""The distribution of returns, from weighted episodes."""

from dataclasses import dataclass
from itertools import product
from math import log
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize_scalar
from scipy.special import betaincinv, logsumexp, softmax

from gym_ope.batches import Array
from gym_ope.inference.estimate import Estimate
from gym_ope.inference.evidence import Verdict
from gym_ope.inference.joint import simultaneous_level
from gym_ope.inference.uncertainty import Pair

_FEW_RETURNS, _VAST = 30, 1e100
_MOST_BOUNDS = 4000  # with more distinct returns, neighbours share the widest of their bounds


class _Steps(NamedTuple):
    """A CDF that rises to `heights[i]` at `points[i]`, and so reaches 1."""

    points: Array
    heights: Array

    def at(self, values: Any) -> Any:
        return np.r_[0.0, self.heights][np.searchsorted(self.points, values, side="right")]

    def quantile(self, share: Any) -> Any:
        return self.points[np.searchsorted(self.heights, _checked(share) * (1 - 1e-12))]

    def cvar(self, share: float) -> float:
        masses = np.diff(np.minimum(self.heights, _checked(share)), prepend=0.0)
        return float(masses[masses > 0] @ self.points[masses > 0] / share)


@dataclass(frozen=True, eq=False, repr=False)
class ReturnDistribution:
    """A policy's distribution of returns. Every interval comes from one band, so all hold at once.

    `weights[0, i]` is the importance weight of the episode with `returns[i]`. The band also spans
    the other rows of weights, and lets a share `missing` of episodes have any possible return.
    `estimate` is the mean, whose verdict and warnings apply here too. The band counts `dilution`
    episodes as one. Where `returns` are simulated, `logged` holds the log's own.
    """

    returns: Array
    weights: Array
    missing: float
    estimate: Estimate
    dilution: float = 1.0
    logged: Array | None = None

    @property
    def verdict(self) -> Verdict:
        return self.estimate.verdict

    def cdf(self, value: Any) -> Any:
        """P(return <= value), for a number or an array of them."""
        return self._steps().at(value)

    def cdf_interval(self, value: Any, level: float = 0.95) -> tuple[Any, Any]:
        """The low and high edges of a band that holds the whole CDF with probability `level`."""
        worst, best = self._band(level)
        return best.at(value), worst.at(value)

    def quantile(self, share: Any) -> Any:
        """The least return that at least this share of episodes do not exceed."""
        return self._steps().quantile(share)

    def quantile_interval(self, share: Any, level: float = 0.95) -> tuple[Any, Any]:
        worst, best = self._band(level)
        return worst.quantile(share), best.quantile(share)

    def cvar(self, share: float) -> float:
        """The mean return of the worst `share` of episodes."""
        return self._steps().cvar(share)

    def cvar_interval(self, share: float, level: float = 0.95) -> Pair:
        worst, best = self._band(level)
        return worst.cvar(share), best.cvar(share)

    def __repr__(self) -> str:
        shares = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
        names = [f"{share:.0%} quantile" for share in shares]
        rows = [
            *zip(names, self.quantile(shares), *self.quantile_interval(shares), strict=True),
            ("mean of worst 10%", self.cvar(0.1), *self.cvar_interval(0.1)),
        ]
        form = "  {0}: {1:.4g}" if self.weights[0].any() else "  {0}: unknown,"
        lines = [
            "Returns, with simultaneous 95% intervals",
            *((form + " [{2:.4g}, {3:.4g}]").format(*row) for row in rows),
            f"  policy: {self.estimate.policy}",
            *["  simulated in the checked model"] * (self.logged is not None),
            f"  {self.verdict}: {self.estimate.reason}",
        ]
        return "\n".join(lines)

    def _steps(self) -> _Steps:
        if not self.weights[0].any():
            return _Steps(np.array([self.estimate.value]), np.ones(1))
        points, places = np.unique(self.returns, return_inverse=True)
        totals = np.bincount(places, self.weights[0]).cumsum()
        return _Steps(points, totals / totals[-1])

    def _band(self, level: float) -> tuple[_Steps, _Steps]:
        """The distributions with the lowest and the highest returns that the log allows."""
        points, places = np.unique(self.returns, return_inverse=True)
        # Neighbouring points of a CDF err together: n of them act like about log(n)^2 tests.
        count = (
            np.count_nonzero(self.weights[0]) / self.dilution if self.dilution > 1 else len(places)
        )
        n_tests = min(len(points) + 1, round(2 + 1.2 * log(count + 1) ** 2))
        upper = (1 + simultaneous_level(level, n_tests)) / 2
        edges = []
        for order in (places, len(points) - 1 - places):
            bounds = [_most_below(order, row, upper, self.dilution) for row in self.weights]
            shares = np.max(bounds, axis=0)
            edges.append(np.minimum(shares + self.missing * (1 - shares), 1.0))
        low, high = self.estimate.limits
        if self.logged is not None and self.verdict != "unsupported":
            reach = points[-1] - points[0]
            low, high = max(low, points[0] - reach / 4), min(high, points[-1] + reach / 4)
        points = np.r_[points.min(initial=low), points, points.max(initial=high)]
        return (
            _Steps(points, np.r_[edges[0], 1.0]),
            _Steps(points, np.r_[1 - edges[1][::-1], 1.0]),
        )


def around_simulated(
    returns: Array, estimate: Estimate, spreads: Pair, logged: Array, size: float
) -> ReturnDistribution:
    """Simulated `returns`, moved to the estimate's value. The band spans them at both ends of its
    80% interval, with their deviations times both of the `spreads`, and counts `size` episodes.

    Where the `logged` returns take few values, these are rounded to them at random. Such returns
    are tilted, where others are shifted.
    """
    levels = np.unique(logged)
    if 1 < len(levels) <= min(_FEW_RETURNS, len(logged) / _FEW_RETURNS):
        is_inside = np.abs(returns - returns.clip(*levels[[0, -1]])) <= np.diff(levels).min() / 2
        places = np.interp(returns, levels, np.arange(len(levels)))
        rounded = levels[(places + np.random.default_rng(0).random(len(places))).astype(int)]
        returns = np.where(is_inside, rounded, returns)
    is_lumpy = len(np.unique(returns)) <= _FEW_RETURNS
    deviations, samples = returns - returns.mean(), []
    ends = np.nan_to_num(estimate.confidence_interval(0.8), posinf=_VAST, neginf=-_VAST)
    for mean, spread in [(estimate.value, 1.0), *product(ends, spreads)]:
        if is_lumpy and returns.min() < mean < returns.max():
            samples.append((returns, _tilted(returns, mean)))
        else:
            moved = np.clip(mean + spread * deviations, *estimate.limits)
            samples.append((moved, np.ones(len(returns))))
    values, weights = zip(*samples, strict=True)
    dilution = max(len(returns) / size, 1 + 1e-9)
    return ReturnDistribution(
        np.concatenate(values), block_diag(*weights), 0.0, estimate, dilution, logged
    )


def _tilted(returns: Array, mean: float) -> Array:
    """The weights `exp(slope * return)` that give this mean."""
    standard = (returns - mean) / np.ptp(returns)
    slope = minimize_scalar(lambda x: logsumexp(x * standard), bounds=(-200, 200)).x
    return np.asarray(softmax(slope * standard))


def _most_below(places: Array, weights: Array, probability: float, dilution: float) -> Array:
    """For k = 0, 1, ..., an upper bound on the share of weight at places below k.

    The weights below and above are taken as gamma variables with matched moments, and one more
    of the largest weight goes below. With equal weights, this is Clopper and Pearson's bound.
    """
    if not weights.any():
        return np.ones(places.max(initial=-1) + 2)
    weights = weights / weights.max()
    sums = np.stack([np.bincount(places, weights), np.bincount(places, weights**2)]) / dilution
    below = 1 + np.pad(sums, ((0, 0), (1, 0))).cumsum(axis=1)
    above = 1e-100 + np.pad(sums[:, ::-1], ((0, 0), (1, 0))).cumsum(axis=1)[:, ::-1]
    count = below.shape[1]
    marks = np.unique(np.linspace(0, count - 1, min(count, _MOST_BOUNDS)).round().astype(int))
    below, above = below[:, marks], above[:, marks]
    shapes = [np.maximum(total**2 / squares, 1.0) for total, squares in (below, above)]
    beta = betaincinv(*shapes, probability)
    ours, theirs = beta * below[0] / shapes[0], (1 - beta) * above[0] / shapes[1]
    return np.maximum.accumulate(ours / (ours + theirs)).repeat(np.diff(marks, prepend=-1))


def _checked(share: Any) -> Array:
    shares = np.asarray(share, float)
    if not ((shares > 0) & (shares <= 1)).all():
        raise ValueError(f"share={share} is outside (0, 1]. Give 0.1 for the worst tenth.")
    return shares
