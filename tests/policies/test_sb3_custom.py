"""Agents and inputs that are not SB3's stock ones are followed, or refused."""

import pickle
import sys

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, HerReplayBuffer
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    SquashedDiagGaussianDistribution,
)
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from gym_ope import RecordTraining, collect, evaluate
from gym_ope.errors import PolicyError, UnknownProbabilitiesError
from gym_ope.policies import as_policy, replay
from tests.policies.support import TORQUE, Mirror, Noise, at_start, make_model, vectors

STATES = vectors(40)


def overriding(model, rule):
    """Give the model a subclass whose `predict` passes its action through `rule`."""

    class Custom(type(model)):
        def predict(self, observation, *arguments, **options):
            action, state = super().predict(observation, *arguments, **options)
            return rule(self, observation, action), state

    model.__class__ = Custom
    return model


@pytest.mark.parametrize(
    "rule",
    [
        lambda model, seen, action: 2 if seen[0] > model.alarm else action,
        lambda model, seen, action: np.where(seen[:, 0] > model.alarm, 2, action),
    ],
    ids=["written for one observation", "written for a batch"],
)
def test_an_override_is_followed_even_where_no_probe_shows_it(rule):
    model = overriding(make_model("PPO"), rule)
    model.alarm = 100  # outside the observation space
    policy = pickle.loads(cloudpickle.dumps(as_policy(model)))
    states = np.float32([[0, 1, 0]] * 300 + [[200, 1, 0]] * 20)
    drawn = at_start(policy, states).sample(np.random.default_rng(0))
    stock = at_start(as_policy(model.policy), states[:1]).probabilities[0]
    assert set(drawn[300:]) == {2}
    np.testing.assert_allclose(np.bincount(drawn[:300]) / 300, stock, atol=0.1)
    np.testing.assert_array_equal(at_start(policy, states).sample(np.random.default_rng(0)), drawn)
    with pytest.raises(UnknownProbabilitiesError, match="code of its own"):
        at_start(policy, states).log_prob(drawn)
    data = collect(Noise(), as_policy(model, deterministic=True, epsilon=0.3), 2, seed=0)
    assert set(np.exp(data.log_propensities).round(6)) == {0.1, 0.8}


def test_an_overridden_recurrent_predict_keeps_its_state():
    model = make_model("RecurrentPPO", Noise(spaces.Box(-9, 9)))
    log = STATES[:6], np.zeros((6, 1)), np.array([0, 4, 6])
    stock = replay(as_policy(model), *log).distribution.mode()
    policy = as_policy(overriding(model, lambda _, __, action: -action))
    np.testing.assert_allclose(replay(policy, *log).distribution.mode(), -stock, atol=1e-5)


def test_an_override_that_remembers_is_refused():
    def smoothing(model, _, action):
        model.last = (action + getattr(model, "last", 0)) / 2
        return model.last

    with pytest.raises(PolicyError, match="depends on earlier calls"):
        as_policy(overriding(make_model("TD3"), smoothing))


@pytest.mark.parametrize(
    ("space", "has_density"), [(TORQUE, False), (spaces.Box(-1, 1, (2,)), True)]
)
def test_a_squashed_head_is_scaled_as_predict_scales_it(space, has_density):
    model = make_model("PPO", Noise(space))
    model.policy.action_dist = SquashedDiagGaussianDistribution(2)
    found = at_start(as_policy(model), STATES)
    np.testing.assert_allclose(
        found.mode(), model.predict(STATES, deterministic=True)[0], atol=1e-5
    )
    assert found.has_density == has_density


def test_a_head_that_draws_in_its_own_way_is_followed():
    class Last(CategoricalDistribution):
        def sample(self):
            return torch.full_like(self.mode(), 2)

    model = make_model("PPO")
    model.policy.action_dist = Last(3)
    assert set(as_policy(model).predict(STATES)[0]) == {2}


def test_a_change_that_only_the_comparison_shows_is_followed():
    model = make_model("SAC")
    model.policy.actor.register_forward_hook(lambda _, __, actions: -actions)
    expected = model.predict(STATES, deterministic=True)[0]
    np.testing.assert_allclose(at_start(as_policy(model), STATES).mode(), expected, atol=1e-5)


def test_training_through_an_overridden_predict_logs_no_propensities():
    recorder = RecordTraining()
    with pytest.warns(UserWarning, match="overrides the method"):
        overriding(make_model("DQN"), lambda _, __, action: 0 * action).learn(12, recorder)
    assert np.isnan(recorder.dataset.log_propensities).tolist() == [False] * 8 + [True] * 4


def test_a_custom_vec_wrapper_must_be_vouched_for():
    model = make_model("PPO", Mirror(DummyVecEnv([Noise])))
    data = collect(model.get_env(), model, 2, seed=0)
    with pytest.raises(PolicyError, match=r"through Mirror.*wrapped=True"):
        evaluate(data, model)
    found = at_start(as_policy(model, wrapped=True), data.observations).probabilities
    np.testing.assert_allclose(found, data.behaviour_probabilities, atol=1e-6)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: Mirror(VecNormalize(env)),
        lambda env: Mirror(VecFrameStack(env, 2)),
        lambda env: VecNormalize(VecNormalize(env)),
        type("Rescaled", (VecNormalize,), {}),
    ],
)
def test_a_change_that_no_log_holds_is_refused(wrap):
    with pytest.raises(PolicyError, match="No log holds that change"):
        as_policy(make_model("PPO", wrap(DummyVecEnv([Noise]))), wrapped=True)


@pytest.mark.parametrize("n_resets", [0, 1])
def test_statistics_that_were_never_loaded_are_refused(n_resets, tmp_path):
    own, fresh = (VecNormalize(DummyVecEnv([Noise])) for _ in range(2))
    make_model("PPO", own).learn(16).save(tmp_path / "agent")
    for _ in range(n_resets):
        fresh.reset()
    assert "normalised" in as_policy(PPO.load(tmp_path / "agent", own)).description
    with pytest.raises(PolicyError, match=r"VecNormalize\.load"):
        as_policy(PPO.load(tmp_path / "agent", fresh))
    with pytest.raises(PolicyError, match=r"VecNormalize\.load"):
        as_policy(tmp_path / "agent.zip", vec_normalize=fresh)


@pytest.mark.parametrize("space", [spaces.Box(30, 45, (1,)), spaces.Box(-99, 99, (1,), np.float64)])
def test_an_off_policy_zip_with_signs_of_normalisation_needs_its_statistics(space, tmp_path):
    for name, wrap in {"raw": lambda env: env, "normalised": VecNormalize}.items():
        env = wrap(DummyVecEnv([lambda: Noise(observation_space=space)]))
        make_model("DQN", env).learn(4).save(tmp_path / name)
    assert as_policy(tmp_path / "raw.zip").description == "DQN, sampling"
    with pytest.raises(PolicyError, match="trained under VecNormalize"):
        as_policy(tmp_path / "normalised.zip")


def test_a_maskable_agent_is_refused_where_there_are_no_masks():
    class Unmasked(Noise):
        action_masks = property()

    policy = as_policy(make_model("MaskablePPO"), epsilon=0.1)
    with pytest.raises(PolicyError, match="acts under action masks"):
        evaluate(collect(Unmasked(), lambda _: [0.2, 0.3, 0.5], 2), policy)
    with pytest.raises(PolicyError, match="acts under action masks"):
        collect(Unmasked(), policy, 2)


def test_a_her_zip_loads_without_its_env(tmp_path):
    env = BitFlippingEnv(3)
    model = DQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, buffer_size=9, seed=0)
    model.save(tmp_path / "her")
    policy = as_policy(tmp_path / "her.zip", deterministic=True)
    for seed in range(5):
        seen, _ = env.reset(seed=seed)
        assert policy.predict(seen)[0] == model.predict(seen, deterministic=True)[0]


def test_a_file_from_the_old_gym_names_what_loads_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", None)
    (tmp_path / "old.pkl").write_bytes(b"cgym.spaces.box\nBox\n.")
    with pytest.raises(PolicyError, match="pip install gym shimmy"):
        as_policy(make_model("PPO"), vec_normalize=tmp_path / "old.pkl")
