import pickle
import random

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import integrate, stats
from stable_baselines3.common.evaluation import evaluate_policy

from gym_ope.errors import PolicyError, UnknownProbabilitiesError
from gym_ope.policies import as_policy, check_policy, replay
from tests.policies.support import ALGORITHMS, THREE, TORQUE, Noise, at_start, make_model, vectors

PAIRS, BITS = spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)
STATES = vectors(12)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_saved_model_is_recognised_and_matches_its_agent(name, tmp_path):
    model = make_model(name)
    if name.endswith("DQN"):
        model.exploration_rate = 0.3
    model.save(tmp_path / "agent")
    policy = as_policy(tmp_path / "agent.zip")
    samples = name not in ("TD3", "DDPG", "ARS")
    assert policy.description == f"{name}, {'sampling' if samples else 'deterministic'}"
    assert check_policy(policy, n_draws=500 if samples else 100, n_states=4).p_value > 1e-6
    greedy = pickle.loads(cloudpickle.dumps(as_policy(model, deterministic=True)))
    expected = model.predict(STATES, deterministic=True)[0]
    np.testing.assert_allclose(greedy.predict(STATES)[0], expected, atol=1e-5)
    np.testing.assert_allclose(at_start(policy, STATES).mode(), expected, atol=1e-5)
    bare = pickle.loads(cloudpickle.dumps(as_policy(model.policy)))
    np.testing.assert_allclose(at_start(bare, STATES).mode(), expected, atol=1e-5)
    assert not bare.samples_only
    assert at_start(policy, STATES[:0]).mode().shape == expected[:0].shape


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("PPO", PAIRS),
        ("PPO", BITS),
        ("PPO", TORQUE),
        ("A2C", spaces.Box(-1, 1, (2, 1))),
        ("TRPO", PAIRS),
        ("MaskablePPO", PAIRS),
        ("MaskablePPO", BITS),
        ("RecurrentPPO", TORQUE),
        ("ARS", TORQUE),
    ],
)
def test_other_action_spaces_match_the_agent(name, space):
    model = make_model(name, Noise(space))
    assert check_policy(model, Noise(space), n_draws=400, n_states=4).p_value > 1e-6
    action, _ = as_policy(model).predict(STATES[0])
    assert action in space


@pytest.mark.parametrize("space", [THREE, PAIRS, BITS])
def test_log_probabilities_are_sb3s_and_survive_its_next_call(space):
    model = make_model("PPO", Noise(space))
    distribution = at_start(as_policy(model), STATES)
    actions = distribution.sample(np.random.default_rng(0))
    head = model.policy.get_distribution(torch.as_tensor(STATES))
    expected = head.log_prob(torch.as_tensor(actions).float()).detach()
    model.predict(vectors(3, seed=1))
    np.testing.assert_allclose(distribution.log_prob(actions), expected, atol=1e-5)


def test_check_policy_notices_a_loop_that_runs_deterministically():
    model = make_model("PPO")
    with pytest.raises(PolicyError, match="PPO, sampling does not match"):
        check_policy(model, act=lambda s: model.predict(s, deterministic=True)[0], n_draws=100)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_exploration_over_a_gaussian_agent_matches_its_draws(name):
    model = make_model(name, Noise(TORQUE))
    check = check_policy(model, noise=0.2, epsilon=0.1, n_draws=400, n_states=3)
    assert check.description == f"{name}, sampling, noise 0.2, epsilon 0.1"


def test_a_clipped_gaussian_puts_its_tails_on_the_bounds():
    model = make_model("PPO", Noise(spaces.Box(-1, 1)))
    normal = model.policy.get_distribution(torch.as_tensor(STATES)).distribution
    mean, std = normal.loc.detach().numpy()[:, 0], normal.scale.detach().numpy()[:, 0]
    found = at_start(as_policy(model), STATES).log_prob(np.ones((12, 1)))
    np.testing.assert_allclose(found, stats.norm.logsf(1, mean, std), rtol=1e-5)


@pytest.mark.parametrize("name", ["SAC", "TQC", "CrossQ"])
def test_a_squashed_density_integrates_to_one_in_the_envs_units(name):
    model = make_model(name, Noise(spaces.Box(-2, 2)))
    grid = 2 * np.tanh(np.linspace(-6.5, 6.5, 2001))
    distribution = at_start(as_policy(model), STATES[:1]).take(np.zeros(2003, int))
    *inside, low, high = np.exp(distribution.log_prob(np.r_[grid, -2, 2]))
    assert integrate.trapezoid(inside, grid) + low + high == pytest.approx(1, abs=0.005)


def test_crossq_does_not_learn_batch_statistics_from_a_log():
    model = make_model("CrossQ")
    before = {key: value.clone() for key, value in model.policy.state_dict().items()}
    together = at_start(as_policy(model), STATES).mode()
    np.testing.assert_allclose(at_start(as_policy(model), STATES[:1]).mode(), together[:1], 1e-5)
    assert all(torch.equal(before[key], value) for key, value in model.policy.state_dict().items())


@pytest.mark.parametrize(("name", "final"), [("DQN", 0.05), ("QRDQN", 0.01)])
def test_epsilon_is_the_models_own_and_each_row_has_its_own_coin(name, final, tmp_path):
    model = make_model(name)
    policy = as_policy(model, seed=0)
    assert set(at_start(policy, STATES).probabilities.ravel()) == {0, 1}
    model.learn(16).save(tmp_path / "agent")
    greedy = np.eye(3)[model.predict(STATES, deterministic=True)[0]]
    for each in (policy, as_policy(str(tmp_path / "agent"))):
        found = at_start(each, STATES).probabilities
        np.testing.assert_allclose(found, (1 - final) * greedy + final / 3)
    assert policy.description == f"{name}, sampling"
    model.exploration_rate = 0.6
    actions, _ = policy.predict(STATES[[0] * 5000])
    assert (actions == greedy[0].argmax()).mean() == pytest.approx(0.6, abs=0.03)


def test_masks_rule_actions_out_and_an_empty_one_is_refused():
    model = make_model("MaskablePPO")
    policy, masks = as_policy(model, epsilon=0.2), np.arange(3) != np.arange(12)[:, None] % 3
    free = at_start(as_policy(model), STATES).probabilities * masks
    expected = 0.8 * free / free.sum(axis=1, keepdims=True) + 0.1 * masks
    np.testing.assert_allclose(at_start(policy, STATES, masks).probabilities, expected, atol=1e-6)
    assert policy.predict(STATES[0], action_masks=[False, False, True])[0] == 2
    masks[7] = False
    with pytest.raises(PolicyError, match="Episode 1, step 2: The action mask allows no action"):
        replay(policy, STATES, np.zeros(12, int), np.array([0, 5, 12]), masks)


def test_recurrent_replay_and_predict_carry_the_state_as_sb3_does():
    model, offsets = make_model("RecurrentPPO", Noise(spaces.Box(-9, 9))), np.array([0, 3, 4, 12])
    policy, expected, predicted = as_policy(model, deterministic=True), [], []
    theirs = ours = None
    for row, observation in enumerate(STATES):
        start = np.array([row in offsets])
        action, theirs = model.predict(observation, theirs, start, deterministic=True)
        expected.append(action)
        action, ours = policy.predict(observation, ours, start)
        predicted.append(action)
    played = replay(policy, STATES, np.zeros((12, 1)), offsets)
    np.testing.assert_allclose(played.distribution.mode(), expected, atol=1e-5)
    np.testing.assert_allclose(predicted, expected, atol=1e-5)
    assert np.abs(at_start(policy, STATES).mode() - expected).max() > 1e-3


def test_sb3s_own_evaluation_loop_runs_a_policy():
    model = make_model("RecurrentPPO")
    scores = []
    for agent in (model, as_policy(model)):
        model.get_env().seed(0)
        scores.append(evaluate_policy(agent, model.get_env(), 4, return_episode_rewards=True))
    assert scores[0] == scores[1]


@pytest.mark.parametrize("name", ["PPO", "SAC"])
@pytest.mark.parametrize("every", [-1, 1])
def test_gsde_is_not_taken_to_sample_since_predict_never_redraws_it(name, every):
    model = make_model(name, Noise(TORQUE), use_sde=True, sde_sample_freq=every)
    np.testing.assert_array_equal(model.predict(STATES)[0], model.predict(STATES)[0])
    for agent in (model, model.policy):
        with pytest.raises(UnknownProbabilitiesError, match="gSDE, whose noise persists"):
            as_policy(agent)
    assert check_policy(model, deterministic=True, n_draws=100).p_value == 1


def test_loading_and_checking_leave_the_global_generators_alone(tmp_path):
    make_model("DQN").save(tmp_path / "agent.zip")

    def draws_after(action):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)  # noqa: NPY002
        action()
        return random.random(), np.random.random(), torch.rand(1).item()  # noqa: NPY002

    checked = draws_after(lambda: check_policy(tmp_path / "agent.zip", n_draws=100))
    assert checked == draws_after(lambda: None)


def test_models_that_do_not_fit_are_refused():
    model = make_model("DQN")
    with pytest.raises(PolicyError, match="ignores the start"):
        as_policy(make_model("PPO", Noise(spaces.Discrete(3, start=1))))
    with pytest.raises(PolicyError, match="action space is Discrete"):
        as_policy(model, spaces.Discrete(4))
    with pytest.raises(PolicyError, match="action space is Box"):
        as_policy(make_model("SAC"), spaces.Box(-1, 1, (2,)))
    for space in (spaces.Box(0, 1, (4,)), spaces.Tuple([THREE]), spaces.Dict(x=THREE), THREE):
        with pytest.raises(PolicyError, match="observation space"):
            as_policy(model).check_observation_space(space)
    with pytest.raises(PolicyError, match="Episode 0, step 1: The observation holds NaN"):
        replay(as_policy(model), np.array([[0, 0, 0], [0, np.nan, 0]]), np.zeros(2), [0, 2])
    next(model.policy.parameters()).data[0] = np.nan
    with pytest.raises(PolicyError, match="weights hold NaN"):
        as_policy(model)
