"""The mixtures as a user meets them: their errors, their options, and awkward logs."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy.spatial.distance import cityblock
from stable_baselines3 import PPO

import gym_ope
from gym_ope import Dataset, as_policy, reference_policy
from gym_ope.dynamics import State
from gym_ope.dynamics.mixture.experts import fit_experts
from gym_ope.dynamics.mixture.index import Query
from gym_ope.evaluators import GreedyMoE, MCTSMoE, ModelRollout
from gym_ope.evaluators.base import solve
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from tests.dynamics.dynamics_logs import play

BOTH = pytest.mark.parametrize("mixture", [GreedyMoE, MCTSMoE])
COLUMNS = "episode", "observations", "actions", "rewards", "next_observations"
COLUMNS += "terminated", "truncated"


def drift(states, actions):
    """The first coordinate halves and is pushed by the action; the others stay."""
    after = states.copy()
    after[:, 0] = states[:, 0] / 2 + actions.reshape(-1)
    return after, states[:, 0].copy()


def log_of(starts, horizon=6, actions=None, noise=0.0, seed=0):
    rng, states, rows = np.random.default_rng(seed), np.asarray(starts, float), []
    space = spaces.Box(-1, 1, (1,), np.float64) if actions == "box" else spaces.Discrete(2)
    for step in range(horizon):
        taken = rng.integers(actions if actions == 1 else 2, size=len(states))
        taken = rng.uniform(-1, 1, (len(states), 1)) if actions == "box" else taken
        after, rewards = drift(states, taken)
        after[:, 0] += noise * rng.standard_normal(len(states))
        last = np.full(len(states), step == horizon - 1)
        rows.append((np.arange(len(states)), states, taken, rewards, after, last & False, last))
        states = after
    return Dataset.from_arrays(
        **dict(zip(COLUMNS, map(np.concatenate, zip(*rows, strict=True)), strict=True)),
        observation_space=spaces.Box(-np.inf, np.inf, states.shape[1:], np.float64),
        action_space=space,
    )


def value_of(data, push=1.0):
    """Of always pushing by this much."""
    first = data.observations[data.offsets[:-1], 0].mean()
    return sum(2 * push + (first - 2 * push) / 2**step for step in range(data.horizon))


def always(state):
    return 1


def scattered(count, width=1):
    return np.random.default_rng(1).uniform(-2, 4, (count, width))


def query(states):
    """For up to three experts, none with a memory."""
    state = State(np.array(states, float), np.zeros(len(states), int), (None,) * 3)
    return Query(state, np.ones(len(states), int))


def euclidean(first, second):
    return np.linalg.norm(first - second, axis=-1)


def test_errors_are_held_out_residuals_and_lipschitz_constants_times_distance():
    def wrong_above_one(states, actions):
        after, rewards = drift(states, actions)
        return after + 0.3 * (states > 1), rewards - 2 * (states[:, 0] > 1)

    data = log_of(scattered(100))
    fitted = fit_experts(FittedLog(data), [wrong_above_one, "nearest"], euclidean)
    errors = fitted.errors(query([[-0.5], [1.9], [14.0]]))
    assert errors[:, 0] == pytest.approx(np.array([[0, 0], [0.3, 2], [0.3, 2]]), abs=1e-6)
    gap = 14 - data.observations[data.actions == 1].max()
    assert errors[2, 1] == pytest.approx([gap / 2, gap])
    assert fitted.constants == pytest.approx((0.5, 1.0))


@pytest.mark.parametrize("seed", range(3))
def test_noise_does_not_pass_for_a_slope(seed):
    data = log_of(scattered(300), noise=0.3, seed=seed)
    fitted = fit_experts(FittedLog(data), ["linear", "nearest"], euclidean)
    linear, nearest = fitted.errors(query([[-12.0], [14.0]]))[:, :, 0].T
    assert nearest == pytest.approx([5, 5], rel=0.4)
    assert (linear < nearest / 2).all()
    assert fitted.constants == pytest.approx((0.5, 1.0), rel=0.5)


def test_a_model_that_memorises_the_log_is_not_taken_for_exact():
    from sklearn.tree import DecisionTreeRegressor

    data = log_of(scattered(30))
    fitted = fit_experts(FittedLog(data), [DecisionTreeRegressor(), "linear"])
    tree, linear = fitted.errors(query(data.observations[data.actions == 1])).mean(axis=0)[:, 0]
    assert tree > 100 * linear


@pytest.mark.parametrize("is_told", [False, True])
def test_the_right_spread_beats_the_right_mean(is_told):
    def with_noise(size):
        def model(states, actions, rng):
            after, rewards = drift(states, actions)
            return after + size * rng.standard_normal(after.shape), rewards

        return model

    experts = [with_noise(0.0), with_noise(0.5), with_noise(2.0)]
    data = log_of(scattered(200), noise=0.5)
    fitted = fit_experts(FittedLog(data), experts, euclidean, experts[1] if is_told else None)
    silent, right, loud = fitted.errors(query(scattered(3000) / 2)).mean(axis=0)[:, 0]
    for error, size in [(silent, 0.0), (loud, 2.0)]:
        exact = (np.sqrt(2 * (size**2 + 0.5**2)) - size - 0.5) / np.sqrt(np.pi)
        assert error - right == pytest.approx(exact, abs=0.05)  # all share a sampling error
    planned = MCTSMoE(experts=experts).evaluate(data, always)
    assert planned.diagnostics["expert_shares"][1] > 0.9


@BOTH
def test_each_of_three_experts_is_used_where_it_is_right(mixture):
    def right_within(low, high):
        def model(states, actions):
            after, rewards = drift(states, actions)
            return after + ((states < low) | (states > high)), rewards

        return model

    data = log_of(scattered(300))
    experts = [right_within(-9, 0.2), right_within(-0.2, 2.7), right_within(2.3, 9)]
    estimate = mixture(experts=experts).evaluate(data, always)
    assert estimate.value == pytest.approx(value_of(data))
    assert set(estimate.experts) == {0, 1, 2}
    assert len(estimate.experts) == estimate.trajectories.n_steps == data.n_steps
    assert estimate.trajectories.returns().mean() == pytest.approx(estimate.value)


def test_the_expert_that_replays_best_is_left_only_for_a_much_smaller_error():
    def off_by(below, above):
        def model(states, actions):
            after, rewards = drift(states, actions)
            return after + np.where(states < -1, below, above), rewards

        return model

    def share_of_rival(error, **options):
        mixture = MCTSMoE(experts=[off_by(error, 1.0), off_by(0.1, 0.1)], **options)
        return mixture.evaluate(log_of(scattered(100)), always).diagnostics["expert_shares"][0]

    assert (
        share_of_rival(0.05)
        == 0
        < min(share_of_rival(0.05, switch_penalty=1), share_of_rival(0.001))
    )


@pytest.mark.parametrize(
    "metric",
    [
        lambda a, b: np.abs(a - b)[..., 0],
        lambda a, b: abs(a[0] - b[0]),
        lambda a, b: cityblock(a[:1], b[:1]),
    ],
)
def test_a_metric_decides_which_transition_is_nearest(metric):
    data = log_of(scattered(40, width=8))
    plain = GreedyMoE(experts=["nearest"]).evaluate(data, always).trajectories
    guided = GreedyMoE(experts=["nearest"], metric=metric).evaluate(data, always).trajectories
    logged = data.observations[data.actions == 1, 0]
    nearest = logged[np.abs(guided.observations[:, :1] - logged).argmin(axis=1)]
    assert guided.rewards == pytest.approx(nearest)
    assert plain.rewards != pytest.approx(nearest)


AWKWARD = {
    "duplicate states": np.ones((30, 1)),
    "a constant feature": np.c_[scattered(30), np.full(30, 7.0)],
    "badly scaled features": scattered(30, 3) * [1, 1e12, 1e-12],
}


@BOTH
@pytest.mark.parametrize("starts", AWKWARD.values(), ids=AWKWARD)
def test_awkward_states_do_no_harm(mixture, starts):
    data = log_of(starts)
    estimate = mixture().evaluate(data, always)
    assert estimate.value == pytest.approx(value_of(data), rel=1e-3)
    assert np.isfinite([*estimate.interval, estimate.bound]).all()


@BOTH
@pytest.mark.parametrize(
    "data",
    [log_of(scattered(30), actions=1), log_of([[0.3]]), log_of([[0.3]], 1), log_of([[0.0]], 6, 1)],
    ids=["an action never logged", "one episode", "one step", "one state"],
)
def test_a_log_that_cannot_tell_says_so(mixture, data):
    estimate = mixture().evaluate(data, always)
    assert np.isfinite([estimate.value, estimate.bound]).all()
    assert estimate.interval[0] <= value_of(data) <= estimate.interval[1]
    assert estimate.verdict == "unsupported"


@BOTH
def test_continuous_actions(mixture):
    data = log_of(scattered(60), actions="box")
    for experts, tolerance in [(None, 1e-3), (["nearest"], 0.15)]:
        estimate = mixture(experts=experts).evaluate(data, lambda state: np.array([0.5]))
        assert estimate.value == pytest.approx(value_of(data, 0.5), rel=tolerance)


def test_dict_observations():
    data = log_of(scattered(30, 2))

    def split(states):
        return {"x": states[:, :1], "side": (states[:, 1] > 1).astype(int)}

    data = replace(
        data,
        observations=split(data.observations),
        next_observations=split(data.next_observations),
        observation_space=spaces.Dict(x=spaces.Box(-9, 9, (1,), float), side=spaces.Discrete(2)),
    )
    expected = value_of(log_of(scattered(30, 2)))
    assert MCTSMoE().evaluate(data, always).value == pytest.approx(expected, rel=1e-3)


def test_the_step_before_reveals_a_hidden_velocity():
    data = log_of(np.zeros((60, 1)), horizon=10, noise=1e-3)  # its state becomes the velocity
    after = np.cumsum(data.next_observations.reshape(60, 10), axis=1).reshape(-1, 1)
    after += np.linspace(-10, 10, 60).repeat(10)[:, None]  # so that no place implies a velocity
    before = after - data.next_observations
    hidden = replace(data, observations=before, next_observations=after, rewards=before[:, 0])
    estimate = MCTSMoE().evaluate(hidden, always)
    assert estimate.value == pytest.approx(np.cumsum(2 - 2 / 2 ** np.arange(10)).sum(), rel=0.01)
    assert "hide something" in " ".join(estimate.warnings)
    assert estimate.trajectories.observation_space == hidden.observation_space


def test_planning_does_not_favour_the_actions_that_are_easier_to_predict():
    def poor_at_pushing(error):
        def model(states, actions):
            after, rewards = drift(states, actions)
            return after + error * (0.01 + actions[:, None]), rewards

        return model

    rng = np.random.default_rng(0)
    mixture = MCTSMoE(experts=[poor_at_pushing(0.1), poor_at_pushing(-0.1)], true_model=drift)
    data = log_of(scattered(50))
    estimate = mixture.evaluate(data, lambda state: int(rng.integers(2)))
    assert estimate.trajectories.actions.mean() == pytest.approx(0.5, abs=0.02)


def test_an_agent_on_cartpole_is_worth_what_it_earns():
    agent = PPO("MlpPolicy", "CartPole-v1", seed=0)
    env = gym.make("CartPole-v1", max_episode_steps=40)
    data = gym_ope.collect(env, as_policy(agent, epsilon=0.3), 60, seed=0)
    estimate = MCTSMoE(n_rollouts=600).evaluate(data, agent)
    truth = gym_ope.true_value(env, agent)
    assert estimate.value == pytest.approx(truth, rel=0.1)
    assert estimate.interval[0] < truth < estimate.interval[1]


@pytest.mark.parametrize(
    ("env_id", "options", "name", "n_episodes"),
    [
        ("Cancer-v0", {"noise": 0.05}, "first_10", 50),
        ("Sepsis-v0", {}, "antibiotics", 1000),
        ("DenseGrid-v0", {"max_episode_steps": 15}, "safe", 200),
    ],
)
def test_stochastic_processes_keep_up_with_the_best_model(env_id, options, name, n_episodes):
    env = gym.make(env_id, **options)
    data = gym_ope.collect(env, reference_policy(env, name, epsilon=0.4), n_episodes, seed=0)
    problem = Problem(FittedLog(data), reference_policy(env, name))
    planned, single = solve(MCTSMoE(n_rollouts=4000), problem), solve(ModelRollout(), problem)
    noise = planned.trajectories.returns().std() / np.sqrt(4000)
    assert planned.value == pytest.approx(single.value, abs=5 * noise)
    assert planned.interval[0] < gym_ope.true_value(env, problem.policy) < planned.interval[1]


def test_the_interval_covers_when_every_expert_is_poor():
    env = gym.make("Cancer-v0")
    data = gym_ope.collect(env, reference_policy(env, "first_10", epsilon=0.4), 30, seed=0)
    target = reference_policy(env, "every_third")
    truth = gym_ope.true_value(env, target, n_episodes=2)
    estimate = MCTSMoE(experts=["linear", "nearest"]).evaluate(data, target)
    assert np.ptp(estimate.trajectories.returns()) < 1e-9 < abs(estimate.value - truth) / 1e6
    assert estimate.interval[0] <= truth <= estimate.interval[1]


def test_a_seed_fixes_the_result():
    data = log_of(scattered(20), noise=0.3)
    first, again, other = (MCTSMoE().evaluate(data, always, seed=seed).value for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experts": []}, "no list of models"),
        ({"experts": "linear"}, "no list of models"),
        ({"experts": ["liner"]}, "not a dynamics model"),
        ({"budget": 0}, "budget=0"),
        ({"budget": None}, "budget=None"),
        ({"depth": 2.5}, "depth=2.5"),
        ({"n_rollouts": 10**9}, "n_rollouts"),
        ({"switch_penalty": 0.5}, "switch_penalty=0.5"),
        ({"lipschitz": 1.0}, "pair of constants"),
        ({"lipschitz": (1.0, np.nan)}, "pair of constants"),
        ({"true_model": "linear"}, "cannot be called"),
        ({"metric": lambda a, b: (a - b)[..., 0]}, "negative"),
        ({"metric": lambda a: 0.0}, "takes two observations"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        MCTSMoE(**options).evaluate(log_of(scattered(5)), always)


def test_a_plan_that_the_log_refutes_gives_way_to_its_better_expert():
    env = gym.make("Cancer-v0", start_variation=0.1, noise=0.05)
    logger, target = (gym_ope.reference_policy(env, "first_10", epsilon=e) for e in (0.4, 0))
    data = gym_ope.collect(env, logger, 50, seed=0)
    truth = gym_ope.true_value(env, target, gamma=0.95, n_episodes=2000)
    evaluators = ModelRollout(model="linear"), MCTSMoE(experts=["linear", "nearest"])
    alone, mixed = (
        e.evaluate(data, target, gamma=0.95).diagnostics["model_value"] for e in evaluators
    )
    assert abs(mixed / truth - 1) < 0.04 < abs(alone / truth - 1)


def test_networks_yield_to_a_rough_simulator_only_outside_the_log():
    def wave(states, actions, rng=None):
        return states + 0.2 + 0.15 * np.sin(3 * states), states[:, 0]

    def rough(states, actions):
        return wave(states, actions)[0] + 0.02, states[:, 0]

    first = np.random.default_rng(0).uniform(0, 1, (300, 1))
    data = replace(play(lambda *given: (*wave(*given), False), first, 6), horizon=25)
    estimate = MCTSMoE(experts=["neural", rough], n_rollouts=40).evaluate(data, always)
    places = estimate.trajectories.observations[:, 0]
    assert estimate.experts[places < 1.5].mean() < 0.1
    assert estimate.experts[places > data.next_observations.max() + 0.5].mean() > 0.8
