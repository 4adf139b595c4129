import itertools

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from gym_ope.errors import UnknownProbabilitiesError
from gym_ope.policies import Categorical, ClippedGaussian, SquashedGaussian
from gym_ope.policies.distributions import (
    from_logits,
    join,
    point_mass,
    uniform,
    with_epsilon,
    with_noise,
)

LINE = spaces.Box(-1, 3, (1,))


def one_row(kind, mean, std):
    return kind(np.array([[mean]]), np.array([std]), LINE)


def density(distribution, actions):
    actions = np.reshape(actions, (-1, 1))
    return np.exp(distribution.take(np.zeros(len(actions), int)).log_prob(actions))


def noisy(base, std, shift=0.0):
    return with_noise(base, 1, LINE, np.array(std), shift)


BOX_CASES = {
    "clipped": one_row(ClippedGaussian, 0.5, 1.5),
    "squashed": one_row(SquashedGaussian, 0.4, 0.7),
    "uniform": uniform(1, LINE),
    "epsilon": with_epsilon(one_row(ClippedGaussian, 0.5, 1.5), 1, LINE, 0.3),
    "noisy clipped": noisy(one_row(ClippedGaussian, 0.5, 1.5), 0.3),
    "noisy squashed": noisy(one_row(SquashedGaussian, 0.4, 3.0), 0.2, 0.1),
    "noisy uniform": noisy(uniform(1, LINE), 0.5),
    "noisy point": noisy(point_mass(np.array([[7.0]]), LINE), 0.5),
}


@pytest.mark.parametrize("name", BOX_CASES)
def test_box_densities_sum_to_one_and_match_the_draws(name):
    distribution = BOX_CASES[name]
    grid = np.linspace(-1 + 1e-5, 3 - 1e-5, 2001)
    low, high = density(distribution, [-1, 3])
    cdf = low + integrate.cumulative_trapezoid(density(distribution, grid), grid, initial=0)
    assert cdf[-1] + high == pytest.approx(1, abs=1e-4)
    draws = distribution.take(np.zeros(100_000, int)).sample(np.random.default_rng(0))
    assert draws.dtype == np.float32
    np.testing.assert_allclose((draws <= grid[::100]).mean(axis=0), cdf[::100], atol=0.008)
    assert density(distribution, [-1.1, 3.1]).tolist() == [0, 0]


@pytest.mark.parametrize(("std", "noise"), [(1, 1), (1, 1e-3), (1e-3, 1), (5, 0.1)])
def test_noise_on_a_gaussian_adds_variances_at_any_ratio_of_widths(std, noise):
    line = spaces.Box(-np.inf, np.inf, (1,))
    base = ClippedGaussian(np.full((9, 1), 0.3), np.array(std), line)
    total = np.hypot(std, noise)
    actions = 0.3 + total * np.linspace(-4, 4, 9)
    found = with_noise(base, 9, line, np.array(noise)).log_prob(actions[:, None])
    np.testing.assert_allclose(found, stats.norm.logpdf(actions, 0.3, total), atol=1e-7)


def test_a_saturated_tanh_is_a_mass_on_the_bound():
    saturated = one_row(SquashedGaussian, 8.0, 2.0).take(np.zeros(50_000, int))
    draws = saturated.sample(np.random.default_rng(0))
    chances = np.exp(saturated.log_prob(draws))
    on_bound = draws[:, 0].astype(float) >= 3 - 3e-6
    assert np.isfinite(chances).all()
    np.testing.assert_allclose(chances[on_bound], on_bound.mean(), atol=0.015)


@pytest.mark.parametrize("kind", [ClippedGaussian, SquashedGaussian])
def test_a_dimension_with_equal_bounds_is_certain(kind):
    space = spaces.Box(np.float32([-1, 2]), np.float32([3, 2]))
    both = kind(np.array([[0.5, 0.0]]), np.ones(2), space).log_prob(np.array([[1.0, 2.0]]))
    assert both == pytest.approx(one_row(kind, 0.5, 1.0).log_prob(np.array([[1.0]])))


def test_a_point_mass_has_no_density_until_it_is_smoothed():
    point = point_mass(np.array([[0.5], [9.0]]), LINE)
    assert not point.has_density
    with pytest.raises(UnknownProbabilitiesError, match="deterministic on a Box"):
        point.log_prob(np.zeros((2, 1)))
    actions, weights = point.support(np.random.default_rng(0), 10)
    assert (actions.tolist(), weights.tolist()) == ([[[0.5]], [[3.0]]], [[1], [1]])
    kernel = np.exp(point.smoothed(np.array([0.2])).log_prob(np.array([[0.6], [3.0]])))
    np.testing.assert_allclose(kernel, [stats.norm.pdf(0.6, 0.5, 0.2), 0.5])


def test_smoothing_reaches_a_point_mass_beneath_epsilon():
    mixed = with_epsilon(point_mass(np.array([[0.5]]), LINE), 1, LINE, 0.2)
    assert not mixed.has_density
    expected = 0.8 * stats.norm.pdf(0.6, 0.5, 0.2) + 0.2 / 4
    assert density(mixed.smoothed(np.array([0.2])), 0.6) == pytest.approx(expected)
    actions, weights = mixed.support(np.random.default_rng(0), 2000)
    assert (actions[..., 0] * weights).sum() == pytest.approx(0.8 * 0.5 + 0.2 * 1, abs=0.03)


@given(st.integers(1, 6), st.integers(1, 5), st.integers(1, 20), st.integers(-3, 3), st.integers(0))
def test_an_indexed_categorical_acts_as_its_expanded_table(states, actions, n_rows, start, seed):
    rng = np.random.default_rng(seed)
    table, rows = rng.dirichlet(np.ones(actions), states), rng.integers(states, size=n_rows)
    picked = Categorical(table, start=start).take(rows)
    columns = rng.integers(actions, size=n_rows)
    np.testing.assert_array_equal(picked.probabilities, table[rows])
    np.testing.assert_allclose(np.exp(picked.log_prob(columns + start)), table[rows, columns])
    np.testing.assert_array_equal(picked.mode(), table[rows].argmax(axis=1) + start)
    keep = rng.random(n_rows) < 0.5
    glued = join([picked.take(keep), picked], [keep.sum(), n_rows])
    np.testing.assert_array_equal(glued.probabilities, table[np.r_[rows[keep], rows]])


def test_categorical_rows_are_drawn_independently_and_never_at_zero_chance():
    coin = Categorical(np.array([[0.0, 0.3, 0.0, 0.7, 0.0]]), np.zeros(20_000, int))
    draws = coin.sample(np.random.default_rng(0))
    assert set(draws) == {1, 3}
    assert (draws == 1).mean() == pytest.approx(0.3, abs=0.015)
    assert abs(np.corrcoef(draws[:-1], draws[1:])[0, 1]) < 0.03


@pytest.mark.parametrize("n_actions", [3, 100])
def test_greedy_rows_alone_and_in_a_batch_draw_alike(n_actions):
    columns = np.array([2, 0, 2, 1] * 5)
    greedy = Categorical.greedy(columns, n_actions, start=4, epsilon=0.5)
    expected = 0.5 * np.eye(n_actions)[columns] + 0.5 / n_actions
    np.testing.assert_allclose(join([greedy, greedy], [20, 20]).probabilities[20:], expected)
    rng = np.random.default_rng(0)
    alone = [greedy.take([row]).sample(rng)[0] for row in range(20)]
    assert alone == greedy.sample(np.random.default_rng(0)).tolist()


def test_column_actions_do_not_broadcast_and_foreign_ones_are_impossible():
    coin = Categorical(np.full((3, 2), 0.5))
    assert np.exp(coin.log_prob(np.array([[-1], [1], [2]]))).tolist() == [0, 0.5, 0]


@pytest.mark.parametrize(
    "space", [spaces.MultiDiscrete([2, 3], start=[5, -1]), spaces.MultiBinary([1, 2])]
)
def test_factored_support_lists_every_action_with_its_probability(space):
    rng = np.random.default_rng(0)
    width = 5 if isinstance(space, spaces.MultiDiscrete) else 4
    mixed = with_epsilon(from_logits(rng.normal(size=(2, width)), space), 2, space, 0.25)
    actions, weights = mixed.support(rng, 1)
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    for row, k in itertools.product(range(2), range(actions.shape[1])):
        same = (actions[row] == actions[row, k]).reshape(actions.shape[1], -1).all(axis=1)
        chance = np.exp(mixed.take([row]).log_prob(actions[row, k][None]))
        assert actions[row, k] in space
        assert chance == pytest.approx(weights[row, same].sum())
