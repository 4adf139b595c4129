"""The joint error of estimates that were made from the same episodes."""

from collections.abc import Sequence
from itertools import combinations
from math import inf
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.inference.estimate import Estimate, rounded
from gym_ope.inference.evidence import Evidence, Verdict, difference
from gym_ope.inference.uncertainty import Pair

_DRAWS = 20_000


class _Numbers(NamedTuple):
    value: float
    interval: Pair
    standard_error: float


class Difference(_Numbers):
    """One value less another. `standard_error` is the sampling error alone.

    It has a `verdict` and `reason` of its own: what the two values share is no doubt about it.
    """

    verdict: Verdict = "reliable"
    reason: str = "The log covers this difference."

    @classmethod
    def of(cls, estimate: Estimate, level: float) -> Difference:
        found = cls(estimate.value, estimate.confidence_interval(level), estimate.standard_error)
        if estimate.concerns:
            found.verdict, found.reason = estimate.verdict, estimate.reason
        return found

    def __repr__(self) -> str:
        return "{} [{}, {}]".format(*(rounded(end, 3, "+") for end in (self.value, *self.interval)))


def simultaneous_level(level: float, count: int) -> float:
    """Sidak's level for each of `count` intervals, which holds whatever their correlation."""
    if not 0 < level < 1:
        raise ValueError(f"level={level} is outside (0, 1). Give 0.95 for 95% confidence.")
    return float(level ** (1 / count))


class Joint:
    """The differences between estimates, each concluded from the difference of their evidence."""

    def __init__(self, estimates: Sequence[Estimate]) -> None:
        self.estimates = estimates
        self._evidence: list[Evidence] = [
            estimate.as_evidence(place) for place, estimate in enumerate(estimates)
        ]
        self._gaps: dict[tuple[int, int], Estimate] = {}

    def gap(self, first: int, second: int) -> Evidence:
        return difference(self._evidence[first], self._evidence[second])

    def difference(self, first: int, second: int, level: float) -> Difference:
        if first == second:
            return Difference(0.0, (0.0, 0.0), 0.0)
        if (first, second) not in self._gaps:
            self._gaps[first, second] = Estimate.of(self.gap(first, second)).without_evidence()
        return Difference.of(self._gaps[first, second], level)

    def chance_of_greatest(self, places: Sequence[int]) -> Array:
        """How often each is greatest in normal draws whose differences match their 95% intervals.

        Ties are shared.
        """
        values = np.array([self.estimates[place].value for place in places])
        widths = np.zeros((len(places), len(places)))
        for row, column in combinations(range(len(places)), 2):
            low, high = self.difference(places[row], places[column], 0.95).interval
            widths[row, column] = widths[column, row] = (high - low) / (2 * 1.96)
        # An unbounded estimate is as likely to lie far above as far below.
        vast = 1e3 * (np.ptp(values) + widths[widths < inf].max())
        variances = np.minimum(widths, vast) ** 2
        # Classical scaling gives a covariance with these variances of differences.
        centred = variances - variances.mean(axis=0)
        scales, axes = np.linalg.eigh((centred.mean(axis=1, keepdims=True) - centred) / 2)
        scales *= scales > 1e-12 * scales.max()
        noise = np.random.default_rng(0).standard_normal((_DRAWS, len(places)))
        draws = values + noise * np.sqrt(np.abs(scales)) @ axes.T
        wins = draws >= draws.max(axis=1, keepdims=True) - 1e-12 * vast
        return np.asarray((wins / wins.sum(axis=1, keepdims=True)).mean(axis=0))
