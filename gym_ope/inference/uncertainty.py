"""How far an estimate may be from the truth, at any confidence level."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import hypot, inf, sqrt

import numpy as np
from scipy.special import logsumexp, ndtri, stdtrit

from gym_ope.batches import Array

type Pair = tuple[float, float]
_STAKES = 0.9 * 0.5 ** np.arange(10)


@dataclass(frozen=True)
class Uncertainty:
    """The interval `centre -+ (hypot(t * standard_error, unseen) + ignorance)`.

    `unseen` and `ignorance` are (below, above) distances. `unseen` stands for rare outcomes that
    a sample may have missed: it is given at 95% and scales with the level. `ignorance` stands
    for what the log cannot tell, and is the same at every level. `skew` is how fast the variance
    grows towards each side, which leans `t * standard_error` as in Wilson's score interval.
    """

    centre: float
    standard_error: float
    degrees_of_freedom: float = inf
    unseen: Pair = (0.0, 0.0)
    ignorance: Pair = (0.0, 0.0)
    skew: Pair = (0.0, 0.0)

    def interval(self, level: float) -> Pair:
        upper = (1 + level) / 2
        noise = float(stdtrit(max(self.degrees_of_freedom, 1.0), upper)) * self.standard_error
        square = float(ndtri(upper)) ** 2
        scale = square / float(ndtri(0.975)) ** 2
        leans = (square * slope / 2 for slope in self.skew)
        below, above = (
            hypot(lean + hypot(noise, lean), scale * unseen) + ignorance
            for lean, unseen, ignorance in zip(leans, self.unseen, self.ignorance, strict=True)
        )
        return self.centre - below, self.centre + above


def span(parts: Iterable[Uncertainty], level: float, value: float, limits: Pair) -> Pair:
    """The interval that holds all of these within the `limits`, and the `value` in any case."""
    ends = [min(max(end, limits[0]), limits[1]) for part in parts for end in part.interval(level)]
    return float(min(*ends, value)), float(max(*ends, value))


def error_of_mean(samples: Array) -> float:
    """The standard error of the mean of independent samples; infinite for fewer than two."""
    return float(samples.std(ddof=1)) / sqrt(len(samples)) if len(samples) > 1 else inf


def shift_towards(limits: Pair, value: float, mass: float) -> Pair:
    """How far down and up `value` moves if a share `mass` of episodes ends at a limit."""
    if mass <= 0:
        return 0.0, 0.0
    return mass * max(value - limits[0], 0.0), mass * max(limits[1] - value, 0.0)


def shift_across(limits: Pair, mass: float) -> Pair:
    """The same, where that share was counted at some unknown worth between the limits."""
    shift = float(mass * (limits[1] - limits[0])) if mass > 0 else 0.0
    return shift, shift


def betting_lower_bound(samples: Array, level: float) -> float:
    """The greatest m at which betting on `mean > m` multiplies wealth by 1 / (1 - level).

    Wealth is the average over stakes c of prod_i (1 + c * (x_i / m - 1)). Its expectation is at
    most 1 if the mean is at most m, so Markov's inequality gives the guarantee. The samples
    need no upper bound.
    """
    goal = np.log(len(_STAKES) / (1 - level))
    low, high = 0.0, float(samples.mean())
    for _ in range(30 if high > 0 else 0):
        middle = (low + high) / 2
        gains = samples / middle - 1
        wealth = logsumexp([np.log1p(stake * gains).sum() for stake in _STAKES])
        low, high = (middle, high) if wealth >= goal else (low, middle)
    return low
