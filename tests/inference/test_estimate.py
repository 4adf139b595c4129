import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from gym_ope.inference import Concern, Estimate, Uncertainty
from gym_ope.inference.returns import return_range
from gym_ope.inference.uncertainty import betting_lower_bound
from gym_ope.inference.weighted import tail_shape


def test_a_plain_interval_is_students():
    estimate = Estimate(value=3.0, uncertainties=(Uncertainty(3.0, 0.5, 9),))
    assert estimate.confidence_interval(0.8) == pytest.approx(stats.t.interval(0.8, 9, 3, 0.5))
    with pytest.raises(ValueError, match="outside"):
        estimate.confidence_interval(95)


@given(st.floats(0.01, 0.98), st.floats(0, 5), st.floats(0, 5))
def test_intervals_nest_and_stay_possible(level, unseen, ignorance):
    part = Uncertainty(1.0, 0.3, 12, (unseen, 0), (0, ignorance))
    estimate = Estimate(value=1.0, uncertainties=(part,), limits=(0, 4))
    inner, outer = map(estimate.confidence_interval, (level, level + 0.01))
    assert 0 <= outer[0] <= inner[0] < 1 < inner[1] <= outer[1] <= 4


def test_the_worst_concern_is_the_verdict():
    estimate = Estimate(value=1.0, uncertainties=(Uncertainty(1.0, 0.1),))
    estimate = estimate.noting(Concern("caution", "Mild."), Concern("unsupported", "Grave."))
    assert (estimate.verdict, estimate.warnings) == ("unsupported", ["Grave.", "Mild."])
    assert "unsupported: Grave." in str(estimate)


def test_the_betting_bound_holds_for_skewed_samples():
    rng = np.random.default_rng(0)
    bounds = np.array([betting_lower_bound(rng.exponential(size=30), 0.9) for _ in range(150)])
    assert np.mean(bounds > 1) <= 0.1
    assert np.median(bounds) > 0.5


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_tail_shape_recovers_a_pareto_tail(shape):
    weights = np.random.default_rng(0).random(20_000) ** -shape
    assert tail_shape(weights) == pytest.approx(shape, rel=0.15)


@settings(deadline=None)
@given(st.lists(st.lists(st.floats(-9, 9), min_size=1, max_size=5), min_size=2), st.floats(0, 1))
def test_every_logged_return_is_possible(episodes, gamma):
    discounts = gamma ** np.arange(5)
    returns = np.array([discounts[: len(episode)] @ episode for episode in episodes])
    last_rows = np.cumsum([len(episode) for episode in episodes]) - 1
    found = return_range(np.concatenate(episodes), last_rows, returns, discounts, None, True)
    assert found.possible[0] - 1e-9 <= returns.min() <= returns.max() <= found.possible[1] + 1e-9


def test_a_goal_is_paid_once():
    rewards, last_rows = np.array([0, 50, 0, 0, 50.0]), np.array([1, 4])
    found = return_range(rewards, last_rows, np.array([50, 50]), np.ones(100), (0, 50), True)
    assert found.possible == (0, 50)
