"""The rungs and tests against plain loops and theory."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from gym_ope.inference import Bound, Estimate, Evidence, ladder
from gym_ope.inference.evidence import OUTSIDE, difference, mixture
from gym_ope.learners.ridge import Balance


def residuals_of(own, shifts, gamma=1.0):
    """From (episodes, steps) arrays, with a regression on a constant."""
    episodes, steps = np.indices(own.shape).reshape(2, -1)
    own, ones = own.ravel() - own.mean(), np.ones(own.size)
    fitted = Balance(ones[:, None], ones).fitted
    return ladder.Residuals(episodes, steps, gamma**steps, own, own, ones, shifts.ravel(), fitted)


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 1000), st.floats(0.1, 1))
def test_the_past_rungs_are_the_first_terms_of_the_product(seed, gamma):
    own, shifts = np.random.default_rng(seed).normal(size=(2, 7, 5))
    own -= own.mean()
    singles = pairs = 0.0
    for episode, step in np.ndindex(own.shape):
        term, past = gamma**step * own[episode, step] / 7, shifts[episode, :step]
        singles += term * (1 + past.sum())
        pairs += term * sum(one * other for one, other in combinations(past, 2))
    found = ladder.past_bias(residuals_of(own, shifts, gamma), 7).mean(axis=1)
    assert found == pytest.approx([singles, pairs], abs=1e-8)


def test_balancing_weights_match_the_targets_features():
    rng = np.random.default_rng(0)
    features, totals = (
        np.c_[np.ones(5000), rng.normal(size=(5000, 2))],
        np.array([[3.0], [1.0], [-2.0]]),
    )
    ratios = Balance(features, rng.random(5000)).ratios(totals)
    assert features.T @ ratios == pytest.approx(totals, rel=1e-3)


def test_the_tests_hold_their_level_under_heavy_tails_and_find_a_lag():
    rng, statistics = np.random.default_rng(0), []
    for _ in range(300):
        own, shifts = rng.standard_t(2.5, (60, 10)), rng.choice([-0.8, 0.8], (60, 10))
        statistics.append(
            ladder.strongest(list(ladder.history_tests(residuals_of(own, shifts)).values()))
        )
    assert np.mean(np.greater(statistics, 1.96)) < 0.07
    own[:, 3:] += shifts[:, :-3]
    found = ladder.history_tests(residuals_of(own, shifts))
    assert max(found, key=found.get) == ("actions", 3)


def mean_of(samples, **parts):
    return Evidence(
        value=samples.mean(), influence=samples - samples.mean(), size=len(samples), **parts
    )


def test_rare_events_get_about_wilsons_interval():
    found = Estimate.of(mean_of(1.0 * (np.arange(2000) < 12))).interval
    assert found == pytest.approx(
        stats.binomtest(12, 2000).proportion_ci(method="wilson"), rel=0.05
    )


def test_the_standard_error_is_sampling_error_alone():
    samples = np.random.default_rng(0).normal(size=100)
    doubted = Estimate.of(
        mean_of(samples, doubts={"a": np.ones(1)}, bounds={OUTSIDE: Bound(1, 2, 0.1)})
    )
    assert doubted.standard_error == pytest.approx(stats.sem(samples))
    assert np.ptp(doubted.interval) > 3 + 2 * 1.96


@given(st.floats(0, 1))
def test_a_bound_counts_only_where_the_policies_differ(share):
    samples, count = np.random.default_rng(0).normal(size=100), round(100 * share)
    first, second = (
        mean_of(samples + shift, bounds={OUTSIDE: Bound(4, 4, 0.4)}, choices={"logged": own})
        for shift, own in ((1, np.zeros(100)), (0, np.arange(100) < count))
    )
    gap = difference(first, second)
    assert gap.standard_error == pytest.approx(0, abs=1e-12)
    assert gap.bounds[OUTSIDE].above == pytest.approx(20 * np.clip(count / 100, 0.01, 0.4))


@given(st.floats(0, 1))
def test_a_mixture_is_the_evidence_of_the_mixed_scores(share):
    first, second = np.random.default_rng(0).normal(size=(2, 50))
    mixed, expected = (
        mixture(mean_of(first), mean_of(second), share),
        mean_of((1 - share) * first + share * second),
    )
    assert (mixed.value, mixed.standard_error) == pytest.approx(
        (expected.value, expected.standard_error)
    )


def test_the_interval_widens_smoothly_as_a_higher_rung_disagrees():
    base, noise = np.random.default_rng(0).normal(size=(2, 400))
    noise, gaps = 4 * (noise - noise.mean()), np.linspace(0, 1.2, 121)
    found = [
        Estimate.of(
            ladder.checked_against_past(
                mean_of(base), np.array([noise + gap, 0 * noise]), ladder.PastTests(0.0, 400), 10.0
            )
        )
        for gap in gaps
    ]
    assert found[0].value == pytest.approx(base.mean())
    assert found[-1].value == pytest.approx(base.mean() + 1.2)
    assert np.abs(np.diff([each.interval for each in found], axis=0)).max() < 0.1
