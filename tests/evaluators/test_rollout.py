from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsRegressor

import gym_ope
from gym_ope import as_policy
from gym_ope.evaluators import ModelRollout
from gym_ope.inference.conclusion import NO_CONFOUNDING
from tests.coverage import admits, covers
from tests.dynamics.dynamics_logs import TWO, play, spring, spring_log, starts, towards_half

TARGET = as_policy(towards_half, TWO, batched=True)
MODELS = ["auto", "linear", "local_linear", "nearest", "tabular", KNeighborsRegressor(1)]


def value_of(step, first, horizon, choose=towards_half, gamma=1.0, **options):
    return play(step, first, horizon, lambda s, _: choose(s), **options).returns(gamma).mean()


def always(action):
    return as_policy(lambda _: action, TWO)


def test_an_exact_model_gives_the_value_of_the_logged_starts():
    estimate = ModelRollout().evaluate(spring_log(60), TARGET, gamma=0.9)
    assert estimate.value == pytest.approx(value_of(spring, starts(60), 20, gamma=0.9), rel=1e-4)
    assert estimate.concerns == (NO_CONFOUNDING,)
    assert "degree 3" in estimate.diagnostics["method"]
    assert estimate.diagnostics["held_out_error"] < 1e-4
    assert estimate.trajectories.lengths.max() == 20
    assert estimate.influence.std(ddof=1) / 60**0.5 == pytest.approx(estimate.standard_error, 0.01)


def test_cartpole_is_within_one_percent_with_a_narrow_interval():
    def balance(observations):
        return (observations @ [0.02, 0.05, 1, 0.3] > 0).astype(int)

    behaviour = as_policy(balance, TWO, batched=True, epsilon=0.6)
    data = gym_ope.collect("CartPole-v1", behaviour, 100, seed=0)
    for rule in (balance, lambda o: (o[:, 2] > 0).astype(int)):
        target = as_policy(rule, TWO, batched=True)
        first = data.observations[data.steps == 0]
        truth = np.mean(
            [cartpole_return(state, rule) for state in first[:: 1 + 9 * (rule is balance)]]
        )
        estimate = ModelRollout().evaluate(data, target, gamma=0.99)
        assert estimate.value == pytest.approx(truth, rel=0.01)
        assert np.ptp(estimate.interval) < 0.15 * truth


def cartpole_return(state, rule):
    env = gym.make("CartPole-v1").unwrapped
    env.reset(seed=0)
    env.state = state.astype(float)
    steps, terminated = 0, False
    while steps < 500 and not terminated:
        state, _, terminated, _, _ = env.step(rule(state[None])[0])
        steps += 1
    return (1 - 0.99**steps) / 0.01


def test_intervals_cover_under_noise_and_are_not_vacuous():
    def shaken(states, actions, rng):
        after, rewards, ended = spring(states, actions)
        return after + rng.normal(0, 0.08, after.shape), rewards, ended

    truth = value_of(shaken, starts(40_000, seed=99), 10)
    logs = (play(shaken, starts(40, seed=seed), 10, seed=seed) for seed in range(20))
    estimates = [ModelRollout().evaluate(data, TARGET) for data in logs]
    error = np.sqrt(np.mean([(estimate.value - truth) ** 2 for estimate in estimates]))
    assert sum(covers(estimate, truth) for estimate in estimates) >= 17
    assert np.median([np.ptp(estimate.interval) for estimate in estimates]) < 8 * error


def test_a_wrong_model_is_called_out_and_its_interval_still_covers():
    def sluggish(states, actions):
        return 0.99 * states, *spring(states, actions)[1:]

    estimate = ModelRollout(model=sluggish).evaluate(spring_log(100), TARGET)
    own, truth = (
        value_of(lambda s, a, _: sluggish(s, a), starts(100), 20),
        value_of(spring, starts(100), 20),
    )
    assert estimate.diagnostics["model_value"] == pytest.approx(own)
    assert abs(estimate.value - truth) < abs(own - truth) / 5
    assert covers(estimate, value_of(spring, starts(5000, seed=9), 20))
    assert "chosen by held-out error" in estimate.reason


def test_a_true_function_needs_no_coverage_but_a_fitted_model_does():
    def paying(states, actions, rng=None):
        return spring(states, actions)[0], 1.0 + 100 * actions, False

    data = play(paying, starts(40), 5, lambda states, _: np.zeros(len(states), int))
    trusted = ModelRollout(model=paying).evaluate(data, always(1))
    assert trusted.interval == pytest.approx((505, 505))
    assert trusted.concerns == (NO_CONFOUNDING,)
    fitted = ModelRollout().evaluate(data, always(1))
    assert (fitted.value, fitted.verdict) == (pytest.approx(5), "unsupported")
    assert admits(fitted, 505)


def test_a_cliff_beyond_the_data_widens_the_interval():
    def cliff(states, actions, rng):
        after = states + np.where(actions, 0.3, -0.3)[:, None]
        return after, np.ones(len(states)), after[:, 0] > 3

    def homing(states, rng):
        return (states[:, 0] + rng.normal(0, 0.2, len(states)) < 0).astype(int)

    data = play(cliff, 0.3 * starts(50, 1), 30, homing)
    estimate = ModelRollout().evaluate(data, always(1))
    assert admits(
        estimate, value_of(cliff, 0.3 * starts(50, 1), 30, lambda s: np.ones(len(s), int))
    )
    assert estimate.verdict == "unsupported"
    assert estimate.diagnostics["rollout_distance"] > 100


def test_rewards_beyond_the_logged_ones_leave_the_interval_open():
    def growth(states, actions, rng):
        return states + np.where(actions, 0.3, -0.3)[:, None], states[:, 0], False

    data = play(
        growth, 0.3 * starts(50, 1), 30, lambda s, rng: (rng.normal(0, 0.3, len(s)) > s[:, 0]) * 1
    )
    assert ModelRollout().evaluate(data, always(1)).interval[1] == np.inf


def test_a_hidden_velocity_is_recovered_from_the_step_before():
    first = starts(100) * [1, 0]
    data = play(spring, first, 20, show=lambda states: states[:, :1])
    estimate = ModelRollout().evaluate(data, TARGET)
    assert "the last observation" in estimate.diagnostics["method"]
    assert estimate.value == pytest.approx(value_of(spring, first, 20), rel=0.01)
    assert estimate.trajectories.observation_space == data.observation_space


def test_a_hidden_cause_of_endings_is_learned_or_else_corrected_for(monkeypatch):
    def wear(states, actions, rng):
        after = states * [0.9, 1] + np.c_[0.1 * rng.normal(size=len(states)), actions]
        return after, np.ones(len(states)), after[:, 1] > 10

    data = play(wear, starts(100), 60, show=lambda states: states[:, :1])
    assert ModelRollout().evaluate(data, always(0)).diagnostics["model_value"] == pytest.approx(60)
    monkeypatch.setattr("gym_ope.dynamics.structure.telling_traces", lambda *_: ())
    estimate = ModelRollout().evaluate(replace(data), always(0))
    assert covers(estimate, 60)
    assert abs(estimate.value - 60) < abs(estimate.diagnostics["model_value"] - 60) / 2


def test_finite_states_use_the_table():
    uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    data = gym_ope.collect("SparseGrid-v0", uniform, 500, seed=0)
    estimate = ModelRollout().evaluate(data, target, gamma=0.98)
    assert "table" in estimate.diagnostics["method"]
    assert covers(estimate, gym_ope.true_value("SparseGrid-v0", target, gamma=0.98))
    assert np.ptp(estimate.interval) < 0.1 * estimate.value


def test_continuous_actions_and_a_policy_that_only_samples():
    torque, rng = spaces.Box(0, 1, (1,), np.float64), np.random.default_rng(0)

    def step(states, actions, rng):
        return spring(states, actions[:, 0])

    def push(states):
        return rng.uniform(0.5, 0.9, (len(states), 1))

    data = play(step, starts(60), 10, lambda s, rng: rng.random((len(s), 1)), action_space=torque)
    target = as_policy(push, torque, batched=True)
    truth = value_of(step, np.tile(starts(60), (99, 1)), 10, push, action_space=torque)
    assert ModelRollout().evaluate(data, target).value == pytest.approx(truth, rel=0.01)


def test_masks_follow_the_simulated_state():
    data = spring_log(choose=lambda s, rng: rng.integers(2, size=len(s)) * (s[:, 0] < 0.3))
    data = replace(data, masks=np.c_[np.ones(data.n_steps, bool), data.observations[:, 0] < 0.3])
    simulated = ModelRollout().evaluate(data, lambda state, mask: int(mask[1])).trajectories
    clear = np.abs(simulated.observations[:, 0] - 0.3) > 0.2
    assert (simulated.actions == (simulated.observations[:, 0] < 0.3))[clear].all()


def test_images_are_simulated():
    space = spaces.Box(0, 255, (24, 24), np.uint8)

    def slide(states, actions, rng):
        return (states + 2 * actions - 1).clip(0, 7), 1.0 * (states == 7), False

    def show(states):
        return np.broadcast_to(
            (np.arange(24) // 3 == states[:, None, None]) * 255, (len(states), 24, 24)
        )

    first = np.arange(40) % 8
    data = play(slide, first, 10, show=show, space=space)
    estimate = ModelRollout().evaluate(data, always(1))
    assert estimate.value == pytest.approx(6.5, rel=1e-3)
    assert estimate.trajectories.observations.dtype == np.uint8


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.parametrize(("count", "horizon"), [(1, 1), (1, 20), (3, 2), (30, 1)])
def test_tiny_logs_give_a_number_and_an_honest_interval(model, count, horizon):
    estimate = ModelRollout(model=model).evaluate(play(spring, starts(count), horizon), TARGET)
    assert np.isfinite(estimate.value)
    assert admits(estimate, value_of(spring, starts(2000, seed=9), horizon))


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.parametrize("known", [True, False])
def test_the_last_reward_counts_once_with_duplicate_states(model, known):
    def step(states, actions, rng):
        return states + 1, 1.0 * (states[:, 0] == 2), states[:, 0] == 2

    data = replace(play(step, np.zeros((30, 2)), 9), final_observations_known=known)
    assert ModelRollout(model=model).evaluate(data, TARGET, gamma=0.9).value == pytest.approx(0.81)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(scale=st.floats(-9, 9), pay=st.floats(-9, 9), constant=st.floats(-1e9, 1e9))
def test_units_and_constant_features_change_nothing(scale, pay, constant):
    data = spring_log(show=lambda s: np.c_[s * [1, 10**scale], np.full(len(s), constant)])
    value = ModelRollout().evaluate(replace(data, rewards=data.rewards * 10**pay), TARGET).value
    assert value / 10**pay == pytest.approx(value_of(spring, starts(40), 20), rel=1e-3)


def test_the_seed_and_the_number_of_rollouts_are_respected():
    data, target = spring_log(), as_policy(towards_half, TWO, batched=True, epsilon=0.3)
    one, same, other = (
        ModelRollout(n_rollouts=70).evaluate(data, target, seed=s) for s in (1, 1, 2)
    )
    assert len(one.trajectories) == 70
    assert one.interval == same.interval != other.interval
    with pytest.raises(ValueError, match="n_rollouts=0"):
        ModelRollout(n_rollouts=0)


def test_simulated_states_stop_at_a_floor_that_only_the_log_shows():
    rng = np.random.default_rng(0)
    actions, stock = rng.integers(2, size=(100, 10)), [rng.uniform(0, 4, 100)]
    for orders in actions.T:
        stock.append(np.maximum(stock[-1] + 2 * orders - rng.exponential(1.5, 100), 0))
    levels = np.transpose(stock)
    data = gym_ope.Dataset.from_arrays(
        episode=np.repeat(np.arange(100), 10),
        observations=levels[:, :-1].reshape(-1, 1),
        actions=actions.ravel(),
        rewards=-levels[:, 1:].ravel(),
        next_observations=levels[:, 1:].reshape(-1, 1),
        terminated=np.zeros(1000, bool),
        truncated=np.arange(1000) % 10 == 9,
        observation_space=spaces.Box(-50, 50, (1,), np.float64),
        action_space=TWO,
    )
    simulated = ModelRollout().evaluate(data, lambda _: 0).trajectories
    assert simulated.next_observations.min() == pytest.approx(0, abs=1e-9)
