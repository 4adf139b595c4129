"""A model's bias, from its Bellman residuals `delta_t = r_t + gamma v_{t+1} - q_t`.

Under the target, q_t has the mean of v_t. So `sum_t gamma^t delta_t` telescopes, in the mean, to
the true value less the model's. On the log, with w_t the product of importance ratios rho up to t,

    bias = E[sum_t gamma^t w_t delta_t].

That product is noisy, so simpler weights come first. Each assumes less than the one before:

    0                             the model is right
    the marginal ratio of (s, a)  observations are Markov        `with_bias`
    the product, to first order   past actions' effects add up   `checked_against_past`
    the product, to second order  they interact in pairs         `checked_against_past`
    the whole product             the propensities are right     `checked_against_weights`

The answer moves to the next estimate as far as the log calls for it. Rules marked as heuristic have
no derivation; `gym_ope.benchmark.harness` measures the coverage that they give.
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
_SIGNIFICANT = 2.5  # a z-score that is reported, and acted on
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
    """Bellman residuals on the N rows of some whole episodes, with what the tests need.

    Attributes:
        discounts: Each row's discount, times how many rows it stands for after dropout.
        own: Each row's residual at its own step.
        pooled: The same at an average step. The weighted regression `fitted` finds nothing in it.
        weights: Each row's weight, given its state and action.
        shifts: Its action's ratio less 1, or its linear part: the change from behaviour to target.
        fitted: The part of each of (N, K) columns that the state and action predict.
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
    """Adds the share of an estimated `bias` that stands out from its noise.

    Taking a share c of an estimate of b, with standard error s, leaves the mean squared error
    `(1 - c)^2 b^2 + c^2 s^2`. That is least at `c = b^2 / (b^2 + s^2)`. Putting `bias^2 - s^2` for
    b^2 gives James and Stein's `1 - 1 / z^2`, and the bias's `likely` size gives the posterior
    mean's share. The lesser is taken, unless z is large enough to overrule both. With a `likely`
    size of 0, only the interval takes the bias.

    The interval has all of the noise in `influence` (episodes,), whatever the share: a model is no
    surer than the log can confirm. `spread` is the standard deviation of a return.
    """
    noise = model.error_of(influence)
    z = abs(bias) / noise if noise else inf
    # Heuristic: a standard error that rests on a few episodes is itself unsure.
    sample_factor = min(episodes_behind(influence) / TOO_FEW_EPISODES, 1.0) ** 4
    james_stein = (1 - 1 / max(z, 1) ** 2) * sample_factor * _usefulness(noise, spread)
    share = 0.0
    if likely:
        share = max(min(james_stein, 1 / (1 + (noise / likely) ** 2)), doubt_of(z) ** 2)
    corrected = replace(
        model, value=model.value + share * bias, influence=model.influence + influence
    )
    # Two standard errors reach the whole correction, which may itself be partly wrong.
    error = max((1 - share) / 2, SHARED_ERROR) * bias
    return corrected.adding(doubts={"correction": np.array([error])})


def past_bias(residuals: Residuals, count: int) -> Array:
    """(2, count): each episode's part in the bias that past actions reveal, to two orders.

    With `rho = 1 + shift`, the product of the ratios before step t expands to

        1 + sum_{u<t} shift_u + sum_{u<v<t} shift_u shift_v + ...

    The first row weights the residuals by the first two terms, and the second by the third. The
    part of a weight that the state and action predict adds nothing to the total, since `pooled` is
    orthogonal to it. It is taken out, so that it adds nothing to the noise either.
    """
    singles = residuals.so_far(residuals.shifts)
    pairs = residuals.so_far(residuals.shifts * singles)
    factors = residuals.discounts * np.array([1 + singles, pairs])
    terms = factors * residuals.own - residuals.fitted(factors.T).T * residuals.pooled
    return np.array(
        [by_episode(residuals.weights * row, residuals.episodes, count) for row in terms]
    )


def history_tests(residuals: Residuals) -> dict[tuple[str, int], float]:
    """How well each summary of the past predicts the residuals, as z-scores.

    Given the state and action, a right model's residual has mean 0 whatever came before. So its
    product with any summary is a martingale, and `sum / sqrt(sum of squares)` is about normal.
    """
    weighted, found = residuals.weights * residuals.own, dict[tuple[str, int], float]()
    summaries, size = _summaries(residuals), max(_VALUES_AT_ONCE // len(weighted), 1)
    while some := dict(islice(summaries, size)):
        names, columns = list(some), np.array(list(some.values())).T
        products = (columns - residuals.fitted(columns)) * weighted[:, None]
        # What is left of a summary that the state holds whole is rounding.
        floor = 1e-6 * np.sqrt(weighted**2 @ columns**2) + 1e-300
        norms = np.maximum(np.sqrt(np.einsum("nk,nk->k", products, products)), floor)
        found |= dict(zip(names, np.abs(products.sum(axis=0) / norms).tolist(), strict=True))
    return found


def _summaries(residuals: Residuals) -> Iterator[tuple[tuple[str, int], Array]]:
    """(N,) series, each with its kind and number."""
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
    """Bonferroni's correction of the greatest of K z-scores: `P(Z > result) = K P(Z > max)`."""
    log_chance = log_ndtr(-max(statistics, default=0.0)) + np.log(max(len(statistics), 1))
    return float(-ndtri_exp(min(log_chance, np.log(0.5))))


def doubt_of(statistic: float) -> float:
    """From 0 at a suspicious z-score to 1 at a surprising one. Values move by its square."""
    return float(np.clip((statistic - SUSPICIOUS) / (SURPRISING - SUSPICIOUS), 0, 1))


class PastTests(NamedTuple):
    """The strongest `statistic` of the tests on so many `rows`, past the `margin` that a model's
    own error accounts for."""

    statistic: float
    rows: int
    margin: float = 0.0

    @property
    def blindness(self) -> float:
        """The chance that they miss a weak correlation r, whose z-score is N(r sqrt(rows), 1)."""
        return float(ndtr(SURPRISING - WEAK_CORRELATION * np.sqrt(self.rows)))


def checked_against_past(
    model: Evidence, scores: Array, tests: PastTests, spread: float
) -> Evidence:
    """Corrects for past actions, as far as the `scores` of `past_bias` or the `tests` call for it.

    `spread` is the standard deviation of a return. The check's power is its chance of noticing a
    bias of half that, whose z-score is normal about `spread / 2 / noise`.
    """
    gap, noise = float(scores[0].mean()), model.error_of(scores[0])
    if noise == inf:
        return replace(model, checks=(*model.checks, Check("the past", 0.0, 0.0)))
    z = max(tests.statistic, abs(gap) / noise - tests.margin if noise else 0.0)
    matters = hypot(gap, noise) > max(model.standard_error, 1e-6 * abs(model.value))
    scale = max(spread, model.standard_error)
    power = float(ndtr(scale / 2 / noise - SUSPICIOUS)) if matters and noise else 1.0

    # Heuristic: part of a typical bias always remains possible. One as large as the spread remains
    # as far as both this check and the tests would miss it.
    typical_bias, tests_miss = SHARED_ERROR * scale, tests.blindness
    undetected = REMAINING_DOUBT * max(_capped_share(typical_bias, gap, noise), tests_miss)
    undetected += (tests_miss * (1 - power)) ** 2 * _capped_share(scale, gap, noise)
    reach = 1.0 if z > _SIGNIFICANT else max(_usefulness(noise, typical_bias), tests_miss)
    share = doubt_of(z) ** 2 * _usefulness(noise, scale)
    result = _towards(model, _moved(model, scores[0]), "the past", z, share, undetected, reach)
    if share:  # Where single actions matter, pairs may too.
        gap, noise = float(scores[1].mean()), model.error_of(scores[1])
        with_pairs = _moved(replace(result, rivals={}), share * scores[1])
        pairs_z = abs(gap) / noise if noise else 0.0
        pairs_share = doubt_of(pairs_z) ** 2 * _usefulness(noise, scale)
        result = _towards(
            result, with_pairs, "pairs of actions", pairs_z, pairs_share, SHARED_ERROR
        )

    errors = (hypot(each.standard_error, each.doubt) for each in (result, *result.rivals.values()))
    if max(errors) > SUSPICIOUS * scale > 0:
        result = result.adding(_BEYOND_REPAIR)
    finding = _PAST_MATTERS if matters and z > _SIGNIFICANT else None
    return replace(result, checks=(*model.checks, Check("the past", z, power, finding)))


def checked_against_weights(model: Evidence, weighted: Evidence) -> Evidence:
    """Moves to the estimate by whole importance weights as far as that disagrees, or is narrower.

    Their difference may be skewed, so its z-score is read off its own interval, whose side towards
    0 is about two standard errors long.
    """
    gap = difference(weighted, model)
    low, high = interval_of(replace(gap, limits=(-inf, inf)))
    margin = gap.value - low if gap.value > 0 else high - gap.value
    z = SUSPICIOUS * abs(gap.value) / margin if margin > 1e-9 * abs(model.value) else 0.0
    model_width, weighted_width = width_of(model), width_of(weighted)
    if weighted_width == inf:
        return model
    # Heuristic: from none of the way at equal widths, to all of it at half the model's.
    narrowing = 1 - weighted_width / model_width if weighted_width < model_width else 0.0
    for_precision = min(2 * narrowing, 1.0) ** 2
    share = max(doubt_of(z) ** 2, for_precision)
    result = _towards(model, weighted, "weights", z, share)
    finding = _CONTRADICTED if z > _SIGNIFICANT and for_precision < 0.5 else None
    checks = (*(model.checks if share <= 0.5 else ()), Check("weights", z, 1.0, finding))
    diagnostics = {**weighted.diagnostics, **model.diagnostics, "weighted_share": share}
    return replace(result, checks=checks, choices=model.choices, diagnostics=diagnostics)


def _moved(evidence: Evidence, scores: Array) -> Evidence:
    """With the mean of `scores` added. They may be those of a sample of the episodes."""
    moved = replace(evidence, value=evidence.value + float(scores.mean()))
    if len(scores) == len(evidence.influence):
        return replace(moved, influence=evidence.influence + scores - scores.mean())
    return moved.adding(replicates={("sample", len(evidence.replicates)): deviations(scores)})


def _usefulness(noise: float, size: float) -> float:
    """Heuristic: 1 where the `noise` is well below the `size` of a bias, and 0 well above."""
    return 1 / (1 + min(noise / size, 1e9) ** 4) if size else float(noise == 0)


def _capped_share(size: float, gap: float, noise: float) -> float:
    """The share of `E = gap^2 + noise^2` that stays open, for a bias of about this `size`.

    A prior of variance size^2 and a measurement of variance E leave the posterior variance
    `1 / (1 / size^2 + 1 / E)`, which is E times this share and exceeds neither.
    """
    return (size / hypot(size, gap, noise)) ** 2 if size else 0.0


def _towards(
    current: Evidence,
    other: Evidence,
    name: str,
    z: float,
    share: float,
    undetected: float = 0.0,
    reach: float = 1.0,
) -> Evidence:
    """Moves a `share` of the way to the `other` estimate, from which it differs by `z`.

    The variance gains the part `undetected` of the difference's `gap^2 + noise^2`, less the
    `share^2` that moving accounts for. The interval extends towards the other estimate one
    standard error before the value moves, up to the part `reach` of the way.
    """
    result = mixture(current, other, share)
    if undetected > share**2:
        gap = difference(replace(other, choices={}, rivals={}), replace(current, rivals={}))
        sampling = deviations(gap.influence, gap.clusters)
        errors = np.concatenate([sampling, *gap.replicates.values(), [gap.value]])
        result = result.adding(doubts={name: np.sqrt(undetected - share**2) * errors})
    if (extent := reach * doubt_of(z + 1)) > share:
        result = result.adding(rivals={name: mixture(replace(current, rivals={}), other, extent)})
    return result
