"""A model's bias, from its Bellman residuals under ever more trusting weights.

    bias = E[sum_t gamma^t w_t delta_t]

The weights are 0, the ratio of state-action frequencies, that of the past actions to first order,
and the product of all ratios. Each rung assumes less than the one below, and is noisier.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from math import hypot, inf
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri_exp

from gym_ope.batches import Array
from gym_ope.inference.conclusion import episodes_behind, interval_of, width_of
from gym_ope.inference.constants import (
    REMAINING_DOUBT,
    SHARED_ERROR,
    SURPRISING,
    SUSPICIOUS,
    TOO_FEW_EPISODES,
    WEAK_CORRELATION,
)
from gym_ope.inference.evidence import Check, Concern, Evidence, deviations, difference, mixture

LAGS = 24
_FOUND = (3 * SUSPICIOUS + SURPRISING) / 4  # a statistic that is reported, and acted on
_VALUES_AT_ONCE = 2**21
_PAST_MATTERS = (
    "Outcomes depend on the episode's past or clock in a way that the model lacks, so the value "
    "was corrected as if the effects of past actions add up. Log the hidden variables if you can."
)
_BEYOND_REPAIR = Concern(
    "unsupported",
    "The log can neither vouch for the model nor correct it: the target differs too much from the "
    "behaviour, for too long. Log with a policy nearer the target.",
)
_CONTRADICTED = (
    "Importance weights contradict the fitted model, so the answer leans on them. "
    "The observations may hide something that matters; log it if you can."
)


class Residuals(NamedTuple):
    """Bellman residuals on the rows of some whole episodes, with what the tests need.

    Attributes:
        discounts: Each row's discount, times how many rows it stands for after dropout.
        own: Each row's residual at its own step.
        pooled: The same at an average step. The weighted regression `fitted` finds nothing in it.
        weights: Each row's weight, given its state and action.
        shifts: Its action's ratio less 1, or its linear part: the change from behaviour to target.
        fitted: The part of each column that the state and action predict.
    """

    episodes: Array
    steps: Array
    discounts: Array
    own: Array
    pooled: Array
    weights: Array
    shifts: Array
    fitted: Callable[[Array], Array]

    def so_far(self, series: Array) -> Array:
        return so_far(series, self.steps)

    def lagged(self, series: Array, lag: int) -> Array:
        return np.asarray(np.roll(series, lag) * (self.steps >= lag))


def so_far(series: Array, steps: Array) -> Array:
    """The sum over each row's earlier steps."""
    earlier = np.cumsum(series) - series
    return np.asarray(earlier - earlier[np.arange(len(series)) - steps])


def by_episode(terms: Array, episodes: Array, count: int) -> Array:
    """Each of `count` episodes' sum, scaled so that those with rows stand for the rest."""
    used = 1 + np.count_nonzero(np.diff(episodes))
    return np.asarray(np.bincount(episodes, terms, count) * (count / used))


def with_bias(
    model: Evidence, bias: float, influence: Array, spread: float, likely: float = inf
) -> Evidence:
    """The first step up. The value takes as much of the bias as stands out from its noise.

    That is James and Stein's share, unless the noise drowns the `spread` of returns or comes from a
    few episodes. Where the `likely` size of the bias is known, it is at most Bayes's share. The
    interval has all of the noise: a model is no surer than the log can confirm.
    """
    noise = model.error_of(influence)
    statistic = abs(bias) / noise if noise else inf
    witnesses = min(episodes_behind(influence) / TOO_FEW_EPISODES, 1.0)
    stands_out = (1 - 1 / max(statistic, 1) ** 2) * witnesses**4
    bayes = 1 / (1 + (noise / likely) ** 2) if likely else 0.0
    share = max(min(stands_out * _worth(noise, spread), bayes), doubt_of(statistic) ** 2)
    corrected = replace(
        model, value=model.value + share * bias, influence=model.influence + influence
    )
    return corrected.adding(
        doubts={"correction": np.array([max((1 - share) / 2, SHARED_ERROR) * bias])}
    )


def past_bias(residuals: Residuals, count: int) -> Array:
    """(2, count): each episode's part in the bias that past actions reveal, to two orders.

    These are the first terms of `prod_{u < t} (1 + shift_u)`: single actions, and then pairs.
    """
    singles = residuals.so_far(residuals.shifts)
    pairs = residuals.so_far(residuals.shifts * singles)
    factors = residuals.discounts * np.array([1 + singles, pairs])
    terms = factors * residuals.own - residuals.fitted(factors.T).T * residuals.pooled
    return np.array(
        [by_episode(residuals.weights * row, residuals.episodes, count) for row in terms]
    )


def history_tests(residuals: Residuals) -> dict[tuple[str, int], float]:
    """How well each trace of the past predicts the residuals, as normal deviates.

    Given the state and action, a right model's residual has mean 0 whatever came before. So its
    product with any trace is a martingale, and `sum / sqrt(sum of squares)` is about normal.
    """
    weighted, found = residuals.weights * residuals.own, dict[tuple[str, int], float]()
    traces, size = _traces(residuals), max(_VALUES_AT_ONCE // len(weighted), 1)
    while some := dict(islice(traces, size)):
        names, columns = list(some), np.array(list(some.values())).T
        products = (columns - residuals.fitted(columns)) * weighted[:, None]
        # What is left of a trace that the state holds whole is rounding.
        floor = 1e-6 * np.sqrt(weighted**2 @ columns**2) + 1e-300
        norms = np.maximum(np.sqrt(np.einsum("nk,nk->k", products, products)), floor)
        found |= dict(zip(names, np.abs(products.sum(axis=0) / norms).tolist(), strict=True))
    return found


def _traces(residuals: Residuals) -> Iterator[tuple[tuple[str, int], Array]]:
    """Each is named for the columns that would give it to a model, and numbered."""
    steps, own, shifts = residuals.steps, residuals.own, residuals.shifts
    clock, total = np.pi * steps / max(steps.max(), 1), residuals.so_far(shifts)
    recent = np.zeros(len(steps))
    yield ("step", 0), np.log1p(steps)
    for wave in (1, 2, 3):
        yield ("step", wave), np.cos(wave * clock)
    for lag in range(1, min(LAGS, steps.max()) + 1):
        yield ("actions", lag), (lagged := residuals.lagged(shifts, lag))
        recent += 0.8**lag * lagged
    yield ("first", 0), residuals.so_far(shifts * (steps == 0))
    yield ("totals", 0), total
    yield ("totals", 1), total * clock**4
    yield ("totals", 2), residuals.so_far(shifts * total)
    yield ("last step", 0), residuals.lagged(own, 1)
    yield ("averages", 0), residuals.so_far(own) / np.sqrt(np.maximum(steps, 1))
    yield ("averages", 1), recent


def strongest(statistics: list[float]) -> float:
    """The deviate that is as surprising alone as the greatest of these is among them."""
    log_chance = log_ndtr(-max(statistics, default=0.0)) + np.log(max(len(statistics), 1))
    return float(-ndtri_exp(min(log_chance, np.log(0.5))))


def doubt_of(statistic: float) -> float:
    return float(np.clip((statistic - SUSPICIOUS) / (SURPRISING - SUSPICIOUS), 0, 1))


class PastTests(NamedTuple):
    """The strongest `statistic` of the tests on so many `rows`, past the `margin` that a model's
    own error accounts for."""

    statistic: float
    rows: int
    margin: float = 0.0

    @property
    def blindness(self) -> float:
        """The chance that they would miss a weak correlation with the past."""
        return float(ndtr(SURPRISING - WEAK_CORRELATION * np.sqrt(self.rows)))


def checked_against_past(
    model: Evidence, scores: Array, tests: PastTests, spread: float
) -> Evidence:
    """Climb the two rungs of `past_bias`, as far as their `scores` or the `tests` ask.

    `spread` is the standard deviation of a return. Doubt remains where a test has little power,
    and about the second order wherever the first was needed.
    """
    gap, noise = float(scores[0].mean()), model.error_of(scores[0])
    if noise == inf:
        return replace(model, checks=(*model.checks, Check("the past", 0.0, 0.0)))
    statistic = max(tests.statistic, abs(gap) / noise - tests.margin if noise else 0.0)
    matters = hypot(gap, noise) > max(model.standard_error, 1e-6 * abs(model.value))
    scale = max(spread, model.standard_error)
    power = float(ndtr(scale / 2 / noise - SUSPICIOUS)) if matters and noise else 1.0
    # A rung with no power leaves room for a bias as large as its noise: up to the spread where
    # the tests are blind too, and a small part of it where they are not.
    blind, likely = tests.blindness, SHARED_ERROR * scale
    room, little = ((x / hypot(x, gap, noise)) ** 2 if scale else 0.0 for x in (scale, likely))
    remaining = REMAINING_DOUBT * max(little, blind) + (blind * (1 - power)) ** 2 * room
    share = doubt_of(statistic) ** 2 * _worth(noise, scale)
    reach = 1.0 if statistic > _FOUND else max(_worth(noise, likely), blind)
    climbed = _climbed(
        model, _moved(model, scores[0]), "the past", statistic, share, remaining, reach
    )
    if share:
        gap, noise = float(scores[1].mean()), model.error_of(scores[1])
        higher = _moved(replace(climbed, rivals={}), share * scores[1])
        pairs = abs(gap) / noise if noise else 0.0
        taken = doubt_of(pairs) ** 2 * _worth(noise, scale)
        climbed = _climbed(climbed, higher, "pairs of actions", pairs, taken, SHARED_ERROR)
    errors = (
        hypot(each.standard_error, each.doubt) for each in (climbed, *climbed.rivals.values())
    )
    if max(errors) > SUSPICIOUS * scale > 0:
        climbed = climbed.adding(_BEYOND_REPAIR)
    finding = _PAST_MATTERS if matters and statistic > _FOUND else None
    return replace(climbed, checks=(*model.checks, Check("the past", statistic, power, finding)))


def checked_against_weights(model: Evidence, weighted: Evidence) -> Evidence:
    """Climb to the top rung as far as it disagrees, or is the narrower."""
    gap = difference(weighted, model)
    low, high = interval_of(replace(gap, limits=(-inf, inf)))
    margin = gap.value - low if gap.value > 0 else high - gap.value
    statistic = SUSPICIOUS * abs(gap.value) / margin if margin > 1e-9 * abs(model.value) else 0.0
    ours, theirs = width_of(model), width_of(weighted)
    if theirs == inf:
        return model
    free = min(2 * (1 - theirs / ours), 1.0) ** 2 if theirs < ours else 0.0
    share = max(doubt_of(statistic) ** 2, free)
    climbed = _climbed(model, weighted, "weights", statistic, share)
    finding = _CONTRADICTED if statistic > _FOUND and free < 0.5 else None
    checks = (*(model.checks if share <= 0.5 else ()), Check("weights", statistic, 1.0, finding))
    diagnostics = {**weighted.diagnostics, **model.diagnostics, "weighted_share": share}
    return replace(climbed, checks=checks, choices=model.choices, diagnostics=diagnostics)


def _moved(evidence: Evidence, scores: Array) -> Evidence:
    """With the mean of `scores` added. They may be those of a sample of the episodes."""
    moved = replace(evidence, value=evidence.value + float(scores.mean()))
    if len(scores) == len(evidence.influence):
        return replace(moved, influence=evidence.influence + scores - scores.mean())
    return moved.adding(replicates={("sample", len(evidence.replicates)): deviations(scores)})


def _worth(noise: float, spread: float) -> float:
    """How much of a rung to take: none of one whose noise drowns any likely bias."""
    return 1 / (1 + min(noise / spread, 1e9) ** 4) if spread else float(noise == 0)


def _climbed(
    lower: Evidence,
    higher: Evidence,
    name: str,
    statistic: float,
    share: float,
    doubt: float = 0.0,
    worth: float = 1.0,
) -> Evidence:
    """The value goes a `share` of the way up, and the variance keeps `doubt` of the gap's square.

    The interval reaches towards the higher rung one standard error before the value moves,
    as far as that rung is `worth` it.
    """
    climbed = mixture(lower, higher, share)
    if doubt > share**2:
        gap = difference(replace(higher, choices={}, rivals={}), replace(lower, rivals={}))
        sampling = deviations(gap.influence, gap.clusters)
        errors = np.concatenate([sampling, *gap.replicates.values(), [gap.value]])
        climbed = climbed.adding(doubts={name: np.sqrt(doubt - share**2) * errors})
    if (reach := worth * doubt_of(statistic + 1)) > share:
        climbed = climbed.adding(rivals={name: mixture(replace(lower, rivals={}), higher, reach)})
    return climbed
