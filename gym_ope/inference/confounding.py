"""How far hidden confounding of a given strength can move a weighted mean of returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, sqrt
from numbers import Real

import numpy as np

from gym_ope.batches import Array
from gym_ope.inference.conclusion import design_effect
from gym_ope.inference.constants import TOO_FEW_EPISODES
from gym_ope.inference.estimate import Estimate
from gym_ope.inference.evidence import Concern, Tail, Verdict
from gym_ope.inference.uncertainty import Pair, Uncertainty, shift_towards

_STRONGEST = 1000.0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sensitivity:
    """What a policy may be worth if each step's true odds are within `odds_ratio` of the log's.

    `bounds` is the range of estimates, and `interval` adds the other errors at 95%. `estimate`
    assumes no confounding. The log itself refutes any strength below `least_odds_ratio`.
    `dropout_odds_ratio` bounds the odds of being lost in the same way; None is `odds_ratio`.
    """

    odds_ratio: float
    dropout_odds_ratio: float | None = None
    least_odds_ratio: float
    estimate: Estimate
    # By episode. The first row of weights gives the bounds; the interval also spans the others.
    returns: Array
    log_weights: Array
    # By step, with a row for each row of weights.
    propensities: Array
    episodes: Array
    staying: Array  # the chance of not having been lost at that step
    # The share of the target's episodes that the log does not show.
    missing: float

    def __post_init__(self) -> None:
        check_odds_ratio(self.odds_ratio)
        check_odds_ratio(self._dropout)

    @property
    def verdict(self) -> Verdict:
        return self._widened.verdict

    @property
    def reason(self) -> str:
        return self._widened.reason

    @property
    def bounds(self) -> Pair:
        low, high = self._extremes[:2]
        return max(low.centre, self.estimate.limits[0]), min(high.centre, self.estimate.limits[1])

    @property
    def interval(self) -> Pair:
        return self.confidence_interval(0.95)

    def confidence_interval(self, level: float = 0.95) -> Pair:
        return self._widened.confidence_interval(level)

    def at(self, odds_ratio: float) -> Sensitivity:
        """The same analysis at another strength, with nothing refitted."""
        return replace(self, odds_ratio=odds_ratio)

    def tipping_point(self, value: float, level: float = 0.95) -> float:
        """The least odds ratio at which the interval reaches `value`; infinite past 1,000."""

        def reaches(odds_ratio: float) -> bool:
            low, high = self.at(odds_ratio).confidence_interval(level)
            return low <= value <= high

        return weakest(reaches, min(self.least_odds_ratio, _STRONGEST))

    def __repr__(self) -> str:
        low, high = self.interval
        plain = (
            f"{self.estimate.value:.4g}" if np.isfinite(self.log_weights[0]).any() else "unknown"
        )
        lines = [
            "{:.4g} to {:.4g}".format(*self.bounds) + f", 95% interval [{low:.4g}, {high:.4g}]",
            f"  if each step's odds are off by at most {self.odds_ratio:g} times",
            *[f"  and its odds of dropout by {self._dropout:g} times"]
            * bool(self.staying.min(initial=1) < 1),
            f"  with no confounding: {plain}",
            f"  policy: {self.estimate.policy}",
            f"  {self.verdict}: {self.reason}",
        ]
        return "\n".join(lines)

    @property
    def _dropout(self) -> float:
        return self.odds_ratio if self.dropout_odds_ratio is None else self.dropout_odds_ratio

    @cached_property
    def _widened(self) -> Estimate:
        estimate = self.estimate.spanning(*self._extremes)
        if self.odds_ratio >= self.least_odds_ratio:
            return estimate
        text = (
            "The log itself shows that its propensities' odds are off by more: at least "
            f"{self.least_odds_ratio:.3g} times. Check them, or give a greater odds_ratio."
        )
        refuted = estimate.spanning(Uncertainty(estimate.value, inf))
        return refuted.noting(Concern("unsupported", text))

    @cached_property
    def _extremes(self) -> list[Uncertainty]:
        """The least and the greatest mean for each row of weights."""
        extremes = []
        for logs, chances in zip(self.log_weights, self.propensities, strict=True):
            if not np.isfinite(logs).any():
                extremes += [Uncertainty(-inf, 0.0), Uncertainty(inf, 0.0)]
                continue
            least, most = (
                logs
                + np.bincount(self.episodes, log_corrections(chances, self.odds_ratio**power))
                + np.bincount(self.episodes, log_corrections(self.staying, self._dropout**power))
                for power in (-1.0, 1.0)
            )
            extremes += [self._mean(favouring(s * self.returns, least, most)) for s in (-1, 1)]
        return extremes

    def _mean(self, weights: Array) -> Uncertainty:
        value, size = float(weights @ self.returns), 1 / float(weights @ weights)
        seen = float(self.returns.min()), float(self.returns.max())
        return Uncertainty(
            value,
            float(np.linalg.norm(weights * (self.returns - value)))
            * sqrt(design_effect(self.estimate.evidence)),
            max(size, TOO_FEW_EPISODES) - 1,
            unseen=Tail.of(1 / size, (value - seen[0], seen[1] - value), weights)[:2],
            ignorance=shift_towards(self.estimate.limits, value, self.missing),
        )


def log_corrections(propensities: Array, factor: float) -> Array:
    """The change in each log-ratio if the true odds are `factor` times less than those given."""
    return np.asarray(np.log(propensities + (1 - propensities) * factor))


def e_value(base: float, gain: float, returns: Array) -> float:
    """`RR + sqrt(RR (RR - 1))`, for the risk ratio RR of `base + gain` to `base`.

    With two possible returns the risk is that of the rarer. Otherwise RR is `exp(0.91 d)`, for a
    gain of d standard deviations.
    """
    if not gain or len(kinds := np.unique(returns)) < 2:
        return inf if gain else 1.0
    if len(kinds) == 2:
        chances = np.clip((base + np.array([0, gain]) - kinds[0]) / np.ptp(kinds), 1e-9, 1 - 1e-9)
        risks = chances if chances[0] < 0.5 else 1 - chances
        ratio = float(risks.max() / risks.min())
    else:
        ratio = float(np.exp(min(0.91 * abs(gain) / returns.std(), 100)))
    return ratio + sqrt(ratio * (ratio - 1))


def weakest(suffices: Callable[[float], bool], weak: float = 1.0) -> float:
    """The least odds ratio from `weak` up that suffices, by bisection; infinite past 1,000."""
    if suffices(weak):
        return weak
    if not suffices(strong := _STRONGEST):
        return inf
    while strong > 1.001 * weak:
        middle = sqrt(weak * strong)
        weak, strong = (weak, middle) if suffices(middle) else (middle, strong)
    return strong


def check_odds_ratio(odds_ratio: float) -> None:
    if not isinstance(odds_ratio, Real) or not 1 <= odds_ratio < inf:
        raise ValueError(
            f"odds_ratio={odds_ratio!r} is not a finite number from 1 up. Give 1 for no "
            "confounding, or 2 if something unlogged may double or halve an action's odds."
        )


def favouring(values: Array, least: Array, most: Array) -> Array:
    """The weights, between `exp(least)` and `exp(most)` and then normalised, with the top mean.

    They are the most for values above that mean and the least below it, so try each threshold.
    """
    order = np.argsort(values)
    rises, least, most = values[order] - values.min(), least[order], most[order]

    def log_sums(factors: Array | float) -> Array:
        before = np.logaddexp.accumulate(least + factors)
        after = np.logaddexp.accumulate((most + factors)[::-1])[::-1]
        return np.asarray(np.logaddexp(np.r_[-inf, before[:-1]], after))

    with np.errstate(divide="ignore"):
        threshold = np.argmax(log_sums(np.log(rises)) - log_sums(0.0))
    logs = np.r_[least[:threshold], most[threshold:]]
    weights = np.empty(len(values))
    weights[order] = np.exp(logs - logs.max())
    return np.asarray(weights / weights.sum())
