"""The joint error of estimates that were made from the same episodes."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, isfinite, sqrt
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from gym_ope.batches import Array
from gym_ope.inference.estimate import Estimate, rounded
from gym_ope.inference.uncertainty import Pair

_DRAWS = 20_000


class Difference(NamedTuple):
    """One value less another. `standard_error` is the sampling error alone."""

    value: float
    interval: Pair
    standard_error: float

    def __repr__(self) -> str:
        return "{} [{}, {}]".format(*(rounded(end, 3, "+") for end in (self.value, *self.interval)))


class _Margins(NamedTuple):
    """(below, above) distances: an interval's own, and those it would have with no sampling."""

    whole: Array
    unsampled: Array


def simultaneous_level(level: float, count: int) -> float:
    """Sidak's level for each of `count` intervals, which holds whatever their correlation."""
    if not 0 < level < 1:
        raise ValueError(f"level={level} is outside (0, 1). Give 0.95 for 95% confidence.")
    return float(level ** (1 / count))


class Joint:
    """Sampling errors correlate as the episodes' influences do. Nothing else ever cancels."""

    def __init__(self, estimates: Sequence[Estimate]) -> None:
        self.estimates = estimates
        self._covariance = _covariance(estimates)
        self._errors = np.sqrt(self._covariance.diagonal())
        self._known_margins: dict[tuple[int, float], _Margins] = {}

    def difference(self, first: int, second: int, level: float) -> Difference:
        """The paired normal interval, plus all that each interval holds beyond its own."""
        if first == second:
            return Difference(0.0, (0.0, 0.0), 0.0)
        errors, quantile = self._errors[[first, second]], ndtri((1 + level) / 2)
        error = sqrt(max(errors @ errors - 2 * self._covariance[first, second], 0.0))
        ours, theirs = self._margins(first, level), self._margins(second, level)
        wholes = np.stack([ours.whole, theirs.whole[::-1]])
        beyond = np.maximum(wholes - quantile * errors[:, None], 0).sum(axis=0)
        margins = np.maximum(quantile * error + beyond, ours.unsampled + theirs.unsampled[::-1])
        below, above = np.minimum(margins, wholes.sum(axis=0)).tolist()
        one, other = self.estimates[first], self.estimates[second]
        value, known = one.value - other.value, isfinite(one.standard_error + other.standard_error)
        return Difference(value, (value - below, value + above), error if known else inf)

    def chance_of_greatest(self, places: Sequence[int]) -> Array:
        """How often each is greatest in draws that match the 95% intervals; ties are shared."""
        rng, estimates = np.random.default_rng(0), [self.estimates[place] for place in places]
        errors = self._errors[places]
        units = np.where(errors > 0, errors, 1.0)
        correlation = self._covariance[np.ix_(places, places)] / units / units[:, None]
        scales, axes = np.linalg.eigh(correlation)
        noise, doubt = rng.standard_normal((2, _DRAWS, len(places)))
        noise = noise * np.sqrt(scales * (scales > 1e-12)) @ axes.T * errors
        deviations = np.array([self._margins(place, 0.95).whole for place in places]).T / 1.96
        below, above = np.sqrt(np.maximum(deviations**2 - errors**2, 0))
        draws = noise + doubt * np.where(doubt < 0, below, above) + [e.value for e in estimates]
        draws = np.clip(draws, *np.transpose([estimate.limits for estimate in estimates]))
        wins = np.isclose(draws, draws.max(axis=1, keepdims=True), rtol=1e-12, atol=0)
        return np.asarray((wins / wins.sum(axis=1, keepdims=True)).mean(axis=0))

    def _margins(self, place: int, level: float) -> _Margins:
        if (place, level) not in self._known_margins:
            estimate = self.estimates[place]
            parts = tuple(replace(part, standard_error=0.0) for part in estimate.uncertainties)
            forms = estimate, replace(estimate, uncertainties=parts)
            ends = np.array([form.confidence_interval(level) for form in forms])
            self._known_margins[place, level] = _Margins(*np.abs(ends - estimate.value))
        return self._known_margins[place, level]


def _covariance(estimates: Sequence[Estimate]) -> Array:
    """An infinite error counts as 0 here, and so lies wholly in its interval's margins."""
    errors = np.nan_to_num([estimate.standard_error for estimate in estimates], posinf=0.0)
    influences = [estimate.influence for estimate in estimates]
    n_episodes = max((len(each) for each in influences if each is not None), default=0)
    parts = np.zeros((len(estimates), n_episodes))
    for part, influence, error in zip(parts, influences, errors, strict=True):
        if influence is not None and len(influence) == n_episodes > 1:
            part[:] = (influence - influence.mean()) / sqrt(n_episodes * (n_episodes - 1))
            if (own := np.linalg.norm(part)) > error:
                part *= error / own
    covariance = parts @ parts.T
    np.fill_diagonal(covariance, errors**2)
    return covariance
