import numpy as np
import pytest
from scipy import stats
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv

from gym_ope.errors import UnknownProbabilitiesError
from gym_ope.policies import training_distribution
from gym_ope.policies.distributions import join
from tests.policies.support import THREE, TORQUE, Noise, make_model, vectors

N_ENVS = 4


class Watch(BaseCallback):
    def __init__(self):
        super().__init__()
        self.distributions, self.actions, self.log_probs = [], [], []

    def _on_step(self):
        masks = self.locals.get("action_masks")
        self.distributions.append(training_distribution(self.model, self.model._last_obs, masks))
        self.actions.append(self.locals["actions"].copy())
        self.log_probs.append(self.locals.get("log_probs"))
        return True


def watch(name, space, steps, **settings):
    callback, env = Watch(), DummyVecEnv([lambda: Noise(space)] * N_ENVS)
    make_model(name, env, **settings).learn(steps * N_ENVS, callback)
    return callback


@pytest.mark.parametrize("name", ["PPO", "A2C", "TRPO", "MaskablePPO", "RecurrentPPO"])
def test_on_policy_probabilities_are_those_of_the_rollout(name):
    seen = watch(name, THREE, 16)
    found = [d.log_prob(a) for d, a in zip(seen.distributions, seen.actions, strict=True)]
    np.testing.assert_allclose(found, np.array(seen.log_probs), atol=1e-5)


@pytest.mark.parametrize("name", ["DQN", "QRDQN"])
def test_the_warm_up_and_the_epsilon_schedule_are_followed_to_the_step(name):
    schedule = {"exploration_fraction": 0.5, "exploration_final_eps": 0.0}
    seen = watch(name, THREE, 20, learning_starts=3 * N_ENVS, **schedule)
    epsilons = [3 * distribution.probabilities.min() for distribution in seen.distributions]
    np.testing.assert_allclose(epsilons, np.r_[1, 1, 1, np.arange(7, 0, -1) / 10, [0] * 10])
    for distribution, actions in zip(seen.distributions[10:], seen.actions[10:], strict=True):
        np.testing.assert_array_equal(distribution.mode(), actions)


@pytest.mark.parametrize(
    ("name", "warm_up"), [("TD3", 0), ("DDPG", 0), ("SAC", 0), ("TD3", 10_000)]
)
def test_action_noise_is_in_the_envs_units_and_applies_in_the_warm_up(name, warm_up):
    noise = NormalActionNoise(np.array([0.2, 0.0]), np.array([0.3, 0.6]))
    seen = watch(name, TORQUE, 400, action_noise=noise, learning_starts=warm_up, train_freq=200)
    actions = np.concatenate(seen.actions)
    distribution = join(seen.distributions, [N_ENVS] * 400)
    assert np.isfinite(distribution.log_prob(actions)).all()
    own, centre = distribution.sample(np.random.default_rng(0)), distribution.mode()
    assert stats.ks_2samp(own - centre, actions - centre).pvalue.min() > 1e-5
    on_bound = [((a == TORQUE.low) | (a == TORQUE.high)).mean(axis=0) for a in (own, actions)]
    np.testing.assert_allclose(*on_bound, atol=0.07)


def test_a_noiseless_td3_is_uniform_and_then_a_point_mass():
    seen = watch("TD3", TORQUE, 3)
    np.testing.assert_allclose(np.exp(seen.distributions[1].log_prob(seen.actions[1])), 1 / 2)
    assert not seen.distributions[2].has_density
    np.testing.assert_allclose(seen.distributions[2].mode(), seen.actions[2], atol=1e-5)


def test_exploration_without_per_step_probabilities_is_refused():
    drifting = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))
    with pytest.raises(UnknownProbabilitiesError, match="OrnsteinUhlenbeckActionNoise"):
        watch("TD3", TORQUE, 1, action_noise=drifting)
    with pytest.raises(UnknownProbabilitiesError, match="gSDE"):
        watch("PPO", TORQUE, 1, use_sde=True)
    with pytest.raises(UnknownProbabilitiesError, match="gSDE"):
        watch("SAC", TORQUE, 1, use_sde=True, use_sde_at_warmup=True, train_freq=4)
    with pytest.raises(UnknownProbabilitiesError, match="changing its weights"):
        training_distribution(make_model("ARS"), vectors(1))
