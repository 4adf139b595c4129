from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression
from sklearn.svm import SVR

from gym_ope import as_policy
from gym_ope.batches import leaves, stack
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.inputs import MOST_ROWS, InputEncoder
from gym_ope.dynamics.learned import Changes
from gym_ope.dynamics.local import Kriging
from gym_ope.dynamics.simulation import sampling, simulate
from gym_ope.dynamics.transitions import Transitions
from gym_ope.dynamics.validation import step_residuals
from gym_ope.learners.cross_fitting import Examples, Inputs
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from tests.dynamics.dynamics_logs import TWO, answer, fitted, play, spring, spring_log, starts

RNG = np.random.default_rng


def spread(model, states, action=1):
    """The deviations of the next states and of the rewards."""
    draws = [answer(model, states, action, rng=RNG(seed))[:2] for seed in range(16)]
    return [np.std(part, axis=0, ddof=1) for part in zip(*draws, strict=True)]


def test_a_polynomial_law_is_recovered_exactly():
    model, states = fitted(FittedLog(spring_log())), starts(50, seed=9)
    assert model.name == "a polynomial of degree 3"
    for guess, truth in zip(answer(model, states), spring(states, 1), strict=True):
        np.testing.assert_allclose(guess, truth, atol=1e-5)
    assert spread(model, states)[0].max() < 1e-12


def test_a_wavy_law_goes_to_a_local_family_that_adds_no_noise():
    def wavy(states, actions, rng=None):
        x, y = states.T
        after = np.column_stack([np.sin(14 * y) + 0.1 * actions, 0.9 * y + 0.05 * np.cos(9 * x)])
        return after, x, False

    model, states = fitted(FittedLog(play(wavy, starts(300), 8))), 0.5 * starts(50, seed=3)
    assert model.name == "local kriging"
    assert np.abs(answer(model, states, rng=RNG(0))[0] - wavy(states, 1)[0]).mean() < 5e-3


def test_kriging_equals_the_textbook_formula():
    points, targets, query = RNG(0).normal(size=(15, 1)), RNG(1).normal(size=(15, 2)), [[0.3]]

    def inputs(states):
        return Inputs(np.array(states), np.zeros((len(states), 0)), np.zeros(len(states), int))

    examples = Examples(inputs(points), targets, np.zeros(15, int), np.ones((1, 1), bool), 1)
    offsets = (points - query) / np.abs(points - query).max()

    def kernel(a, b):
        r = np.abs(a - b.T) / 3
        return (1 + r + r**2 / 3) * np.exp(-r) + a @ b.T + 100

    weights = np.linalg.solve(kernel(offsets, offsets) + 0.01 * np.eye(15), targets)
    guess = Kriging(examples, np.eye(1), 0.01)(inputs(query), np.zeros(1, int))
    np.testing.assert_allclose(guess, kernel(np.zeros((1, 1)), offsets) @ weights, atol=1e-6)


def test_noise_is_carried_where_it_occurs_and_only_there():
    def uneven(states, actions, rng):
        noise = np.c_[0.2 * actions * rng.normal(size=len(states)), 0 * actions]
        return 0.5 * states + noise, states[:, 0] + rng.normal(0, 0.5, len(states)), False

    model, states = (
        fitted(FittedLog(play(uneven, starts(300), 10))),
        0.2 * starts(200, seed=5),
    )
    loud, quiet = (spread(model, states, action) for action in (1, 0))
    sizes = loud[0].mean(axis=0)
    assert sizes == pytest.approx([0.2, 0.0], abs=0.025)
    assert quiet[0].mean() < 0.02 * loud[0][:, 0].mean()
    assert quiet[1].mean() == pytest.approx(0.5, rel=0.12)


def test_a_reward_that_is_pure_noise_keeps_its_mean_and_spread():
    data = spring_log(100)
    model = fitted(FittedLog(replace(data, rewards=RNG(0).normal(3, 2, data.n_steps))))
    rewards = answer(model, data.observations, rng=RNG(1)).rewards
    assert (rewards.mean(), rewards.std()) == pytest.approx((3, 2), abs=0.2)


def test_a_threshold_and_its_bonus_are_learned():
    def walk(states, actions, rng):
        after = states + 0.1 * actions[:, None] + 0.03
        return after, np.where(after[:, 0] > 1.5, 10.0, -1.0), after[:, 0] > 1.5

    model = fitted(FittedLog(play(walk, starts(100), 60)))
    _, rewards, chances = answer(model, np.array([[1.3, 1.0], [1.42, 1.0]]))
    assert (rewards, chances) == (pytest.approx([-1, 10], abs=1e-4), pytest.approx([0, 1]))


def test_a_random_ending_keeps_its_chance():
    def mortal(states, actions, rng):
        return *spring(states, actions)[:2], rng.random(len(states)) < 0.1

    model = fitted(FittedLog(play(mortal, starts(800), 30)))
    assert answer(model, starts(100)).terminated.mean() == pytest.approx(0.1, abs=0.015)


def test_a_reward_on_a_logarithmic_state_extrapolates():
    data = play(lambda s, a, _: (0.9 * s + 0.1 * a[:, None], 10 ** s[:, 0], False), starts(40), 9)
    reward = answer(fitted(FittedLog(data)), np.array([[1.2, 0.0]])).rewards
    assert reward == pytest.approx([10**1.2], rel=1e-3)


@pytest.mark.parametrize("model", ["auto", "nearest"])
def test_a_final_reward_is_paid_only_at_the_last_step(model):
    data = spring_log()
    own = fitted(FittedLog(replace(data, rewards=50.0 * (data.steps == 19))), model)
    paid = [answer(own, starts(5), step=step).rewards for step in (18, 19)]
    np.testing.assert_allclose(paid, [[0] * 5, [50] * 5], atol=1e-9)


def test_nearest_matches_a_plain_search_and_is_held_out_by_episode():
    log = FittedLog(spring_log())
    data, model, states = log.data, fitted(log, "nearest"), starts(20, seed=4)
    for state, after in zip(states, answer(model, states).observations, strict=True):
        gaps = np.linalg.norm(
            (data.observations - state) / log.shared(InputEncoder).coordinates.scale, axis=1
        )
        row = np.where(data.actions == 1, gaps, np.inf).argmin()
        assert (after == data.next_observations[row]).all()
    residuals = step_residuals(models_of(log).fit("nearest"), np.arange(data.n_steps))
    assert np.abs(residuals[:, :2]).sum(axis=1).min() > 0


def test_a_table_samples_logged_outcomes_and_pools_unseen_pairs():
    def slip(states, actions, rng):
        return (rng.random(len(states)) < 0.3).astype(int), 5.0 + states, False

    data = play(slip, np.zeros(500, int), 4, lambda s, _: 0 * s, space=spaces.Discrete(3))
    model = fitted(FittedLog(data))
    drawn = answer(model, np.zeros(20_000, int), 0, rng=RNG(0)).observations
    logged = data.next_observations[data.observations == 0]
    assert drawn.mean() == pytest.approx(logged.mean(), abs=0.015)
    rewards = answer(model, np.arange(3), 1).rewards
    assert rewards == pytest.approx([5, 6, data.rewards.mean()])


def test_regressors_are_cloned_and_fitted_for_each_action():
    def turn(states, actions, rng=None):
        return states * np.where(actions, 0.9, -0.5).reshape(-1, 1), states[:, 0], False

    log, own, states = FittedLog(play(turn, starts(40), 5)), LinearRegression(), starts(9, seed=2)
    for regressor, tolerance in [(own, 1e-9), (SVR(kernel="linear", epsilon=0.01), 0.02)]:
        guess = answer(fitted(log, regressor), states, 0).observations
        np.testing.assert_allclose(guess, -0.5 * states, atol=tolerance)
    assert not hasattr(own, "coef_")
    assert fitted(log, own) is fitted(log, own)


def one_row(state, action):
    x, v = state
    (after,), (reward,), _ = spring(np.array([[x, v]]), action)
    return after.tolist(), reward, False


def in_place(states, actions):
    states[:], rewards, _ = spring(states, actions)
    return states, rewards


def one_row_that_broadcasts(state, action):
    reward = -((state.ravel()[0] - 0.5) ** 2)
    return spring(np.atleast_2d(state), action)[0].reshape(state.shape), reward


@pytest.mark.parametrize(
    "function",
    [
        spring,
        one_row,
        in_place,
        one_row_that_broadcasts,
        lambda s, a: spring(s, a)[0],
        lambda s, a: list(spring(s, a)),
        lambda s, a, step: (*spring(s, a + 0 * step), False, {}),
    ],
)
def test_the_ways_of_writing_a_function_agree(function):
    states = starts(2, seed=7)
    outcome = answer(fitted(FittedLog(spring_log(10)), function), states)
    for guess, truth in zip(outcome, spring(starts(2, seed=7), 1), strict=True):
        np.testing.assert_allclose(guess, truth, atol=1e-5)
    assert (states == starts(2, seed=7)).all()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("cubic", "Give one of"),
        (LinearRegression, r"LinearRegression\(\)"),
        (lambda s, a: (np.zeros(3), 0.0), "takes .observations, actions."),
        (lambda s, a: (s * np.nan, 0.0), "NaN"),
    ],
)
def test_a_bad_model_is_explained(model, message):
    with pytest.raises(ValueError, match=message):
        answer(fitted(FittedLog(spring_log(5)), model), starts(3))


def test_an_unstable_fit_stays_finite_and_an_angle_stays_on_its_circle():
    def show(states):
        return np.c_[np.cos(states[:, 0]), np.sin(states[:, 0]), states[:, 1]]

    data = play(lambda s, a, _: (s * [1, 3] + [0.4, 0], s[:, 0], False), starts(30), 4, show=show)
    model, states = fitted(FittedLog(data), "linear"), data.observations[:10]
    for _ in range(1000):
        states = answer(model, states).observations
    assert np.abs(states).max() < 10 * np.abs(data.next_observations).max()
    np.testing.assert_allclose(np.hypot(*states.T[:2]), 1)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), size=st.floats(1e-6, 1e6))
def test_coordinates_lose_nothing(seed, size):
    parts = (spaces.Box(0, 9, (2, 2), np.uint8), spaces.MultiDiscrete([2, 3], start=[5, -1]))
    space = spaces.Dict(b=spaces.Tuple(parts), a=spaces.Box(-size, size, (2,)), seed=seed)

    def show(states):
        return stack([space.sample() for _ in states], space)

    data = play(spring, starts(20), 1, show=show, space=space)
    coordinates = InputEncoder(FittedLog(data)).coordinates
    again = coordinates.decode(coordinates.encode(data.observations), RNG(0))
    for copy, original in zip(leaves(again), leaves(data.observations), strict=True):
        assert copy.dtype == original.dtype
        np.testing.assert_allclose(copy, original, rtol=1e-6)


def test_a_large_log_is_fitted_on_a_sample():
    assert len(Changes(Transitions(FittedLog(spring_log(1500)))).rows) == MOST_ROWS


def test_lockstep_rollouts_match_a_plain_loop_with_memory_and_early_endings():
    def ending(states, actions):
        after, rewards, _ = spring(states, actions)
        return after, rewards, after[:, 0] > 0.4

    def policy(state, step, history):
        return 1 - history[-1].action if step % 3 == 2 else int(state[1] > 0)

    data = spring_log(12)
    problem = Problem(FittedLog(data, 0.9), as_policy(policy, TWO))
    logged = models_of(problem.log).fit(ending)
    rollouts = simulate(
        problem, logged.states, sampling(logged.model, RNG(0)), np.arange(12), RNG(0)
    )
    assert len(set(rollouts.trajectories.lengths)) > 2
    for state, episode, value in zip(
        starts(12), rollouts.trajectories, rollouts.returns, strict=True
    ):
        total, action, actions = 0.0, None, []
        for step in range(20):
            action = 1 - action if step % 3 == 2 else int(state[1] > 0)
            (state,), (reward,), (done,) = ending(state[None], action)
            total, actions = total + 0.9**step * reward, [*actions, action]
            if done:
                break
        assert (episode.actions.tolist(), value) == (actions, pytest.approx(total))


def test_noise_stops_at_a_wall_and_keeps_its_mean():
    def stock(states, actions, rng):
        after = np.maximum(states + actions[:, None] - rng.exponential(0.7, states.shape), 0)
        return after, -after[:, 0], False

    data = play(stock, 3 + 3 * starts(100, 1), 20)
    model = fitted(FittedLog(data), "linear")
    states = np.full((40_000, 1), 0.5)
    drawn = answer(model, states, 0, rng=RNG(0)).observations
    assert drawn.min() == pytest.approx(0, abs=1e-12)
    assert drawn.mean() == pytest.approx(answer(model, states, 0).observations.mean(), abs=0.015)
