from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from scipy import stats
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from gym_ope import LogError, RecordTraining, load
from tests.recording.support import Keyed, MaskedCounter, Pictured, assert_counts, limited

ON_POLICY = {"seed": 0, "n_steps": 16}
OFF_POLICY = {
    "seed": 0,
    "learning_starts": 10,
    "batch_size": 8,
    "buffer_size": 100,
    "train_freq": 8,
}


class Watch(BaseCallback):
    """Keeps `read(callback)` from every step."""

    def __init__(self, read):
        super().__init__()
        self.read, self.seen = read, []

    def _on_step(self):
        self.seen.append(self.read(self))
        return True


def learn(model, n_steps, read=lambda _: None):
    recorder, watch = RecordTraining(), Watch(read)
    model.learn(n_steps, callback=[recorder, watch])
    return recorder.dataset, np.array(watch.seen)


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=20)


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch")
@pytest.mark.parametrize("algorithm", [PPO, A2C, TRPO, MaskablePPO, RecurrentPPO])
def test_on_policy_propensities_are_those_that_the_model_trained_on(algorithm):
    env = limited(MaskedCounter) if algorithm is MaskablePPO else limited()
    network = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
    model = algorithm(network, env, learning_rate=0.03, **ON_POLICY)
    data, logs = learn(model, 48, lambda watch: watch.locals["log_probs"].item())
    np.testing.assert_allclose(data.log_propensities, logs, atol=1e-5)
    assert np.ptp(logs) > 0.05
    assert data.truncated.any()  # SB3 adds a value to these rewards after the callback
    assert_counts(data)
    assert (data.masks is not None) == (algorithm is MaskablePPO)


def test_clipped_actions_are_logged_with_their_tail_mass():
    model = A2C("MlpPolicy", pendulum(), policy_kwargs={"log_std_init": 1}, n_steps=40, seed=0)
    data, seen = learn(
        model, 40, lambda w: (w.locals["clipped_actions"].item(), w.locals["log_probs"].item())
    )
    np.testing.assert_array_equal(data.actions[:, 0], seen[:, 0])
    clipped = np.abs(seen[:, 0]) == 2
    assert 5 < clipped.sum() < 35
    np.testing.assert_allclose(data.log_propensities[~clipped], seen[~clipped, 1], atol=1e-5)
    tail = stats.norm.sf(2, scale=np.e)  # an untrained mean is nearly 0
    np.testing.assert_allclose(np.exp(data.log_propensities[clipped]), tail, atol=0.01)


@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
def test_the_warm_up_and_the_epsilon_schedule_are_followed(algorithm):
    def read(watch):
        greedy, _ = watch.model.predict(watch.model._last_obs, deterministic=True)
        return greedy.item(), watch.model.exploration_rate

    model = algorithm("MlpPolicy", limited(), exploration_fraction=0.8, **OFF_POLICY)
    data, seen = learn(model, 40, read)
    epsilon = np.where(np.arange(40) < 10, 1, seen[:, 1])
    expected = epsilon / 3 + (1 - epsilon) * (data.actions == seen[:, 0])
    np.testing.assert_allclose(np.exp(data.log_propensities), expected)
    assert len(set(epsilon)) > 20


def test_the_warm_up_counts_steps_over_all_envs():
    model = DQN("MlpPolicy", DummyVecEnv([limited] * 4), exploration_fraction=0.01, **OFF_POLICY)
    data, _ = learn(model, 32)
    assert np.isclose(data.behaviour_probabilities, 1 / 3).all(axis=1).sum() == 12


@pytest.mark.parametrize("algorithm", [SAC, TQC, CrossQ])
def test_squashed_actions_have_their_density_in_the_envs_units(algorithm):
    def read(watch):
        tensor, _ = watch.model.policy.obs_to_tensor(watch.model._last_obs)
        mean, log_std, _ = watch.model.actor.get_action_dist_params(tensor)
        return mean.item(), log_std.exp().item()

    data, seen = learn(algorithm("MlpPolicy", pendulum(), **OFF_POLICY), 24, read)
    scaled = data.actions[:, 0].astype(float) / 2
    density = stats.norm.pdf(np.arctanh(scaled), *seen.T) / (1 - scaled**2) / 2
    density[:10] = 1 / 4
    np.testing.assert_allclose(np.exp(data.log_propensities), density, rtol=1e-3)


@pytest.mark.parametrize("algorithm", [TD3, DDPG])
def test_action_noise_is_rescaled_and_clipped(algorithm):
    low, high = np.float32([0.1]), np.float32([0.7])  # rescaling rounds at these bounds
    env = gym.wrappers.RescaleAction(pendulum(), low, high)
    noise = NormalActionNoise(np.zeros(1), np.ones(1))
    model = algorithm("MlpPolicy", env, action_noise=noise, **OFF_POLICY | {"learning_starts": 0})
    data, means = learn(model, 40, lambda w: w.model.predict(w.model._last_obs)[0].item())
    actions, normal = data.actions[:, 0], stats.norm(means, 0.3)
    expected = np.select(
        [actions == low, actions == high], [normal.cdf(low), normal.sf(high)], normal.pdf(actions)
    )
    np.testing.assert_allclose(np.exp(data.log_propensities), expected, rtol=1e-4)
    assert np.isin([low, high], actions).all()


@pytest.mark.parametrize(
    "make",
    [
        partial(
            TD3,
            action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)),
            **OFF_POLICY,
        ),
        partial(A2C, use_sde=True, **ON_POLICY),
        partial(ARS, n_delta=1, seed=0),
    ],
    ids=["Ornstein-Uhlenbeck", "gSDE", "ARS"],
)
def test_exploration_without_per_step_probabilities_is_logged_without_them(make):
    model = make("MlpPolicy", pendulum())
    with pytest.warns(UserWarning, match="without propensities"):
        data, _ = learn(model, 32)
    assert data.log_propensities is None
    assert data.n_steps == model.num_timesteps
    assert data.lengths[0] == 20


@pytest.mark.parametrize(
    "prepare",
    [
        lambda venv: VecNormalize(venv, clip_obs=0.5),
        lambda venv: VecFrameStack(VecNormalize(venv), 3),
        lambda venv: VecNormalize(VecFrameStack(venv, 3)),
    ],
)
def test_the_log_is_raw_and_training_and_evaluation_are_undisturbed(prepare):
    def trained(*callbacks):
        model = A2C("MlpPolicy", prepare(DummyVecEnv([limited] * 2)), **ON_POLICY)
        scoring = prepare(DummyVecEnv([lambda: Monitor(limited())]))
        scorer = EvalCallback(scoring, eval_freq=16, n_eval_episodes=1, verbose=0)
        return model.learn(64, callback=[scorer, *callbacks]).policy.parameters_to_vector()

    recorder = RecordTraining()
    np.testing.assert_array_equal(trained(recorder), trained())
    assert recorder.dataset.n_steps == 64
    assert_counts(recorder.dataset)


def test_images_and_dicts_are_logged_as_the_env_gave_them():
    venv = VecFrameStack(DummyVecEnv([lambda: Pictured(limited())]), 2)
    data, _ = learn(A2C("MlpPolicy", venv, **ON_POLICY), 16)
    assert data.observations.shape == (16, 8, 7, 3)
    np.testing.assert_array_equal(data.observations[:, 2, 3, ::2], np.c_[data.steps, [7] * 16])
    venv = VecFrameStack(DummyVecEnv([lambda: Keyed(limited())]), 2)
    data, _ = learn(A2C("MultiInputPolicy", venv, **ON_POLICY), 16)
    np.testing.assert_array_equal(data.observations["step"][:, 0], data.steps)
    assert (data.observations["length"] > 0).all()


def test_subprocess_envs_are_written_to_disk(tmp_path):
    venv = SubprocVecEnv([partial(limited, lengths=[3])] * 2, start_method="fork")
    recorder = RecordTraining(tmp_path, info_keys=["count"])
    A2C("MlpPolicy", venv, **ON_POLICY).learn(32, callback=recorder)
    venv.close()
    assert load(tmp_path).finished.tolist() == [True] * 10
    recorder.close()
    data = load(tmp_path)
    assert data.n_steps == 32
    np.testing.assert_array_equal(data.infos["count"], data.steps + 1)
    assert_counts(data)


def test_episodes_carry_on_between_calls_and_none_is_logged_from_its_middle():
    model, recorder = A2C("MlpPolicy", limited(lengths=[5]), n_steps=4, seed=0), RecordTraining()
    for _ in range(3):
        model.learn(4, callback=recorder, reset_num_timesteps=False)
    assert recorder.dataset.lengths.tolist() == [5, 5, 2]
    late = RecordTraining()
    model.learn(8, callback=late, reset_num_timesteps=False)
    assert late.dataset.lengths.tolist() == [5]
    model.learn(4, callback=recorder)
    assert recorder.dataset.lengths.tolist() == [5, 5, 2, 4]
    assert_counts(recorder.dataset)
    assert_counts(late.dataset)


def test_an_evaluation_in_the_training_env_gets_no_propensities():
    model, recorder = A2C("MlpPolicy", limited(lengths=[4]), **ON_POLICY), RecordTraining()
    scorer = EvalCallback(model.get_env(), eval_freq=16, n_eval_episodes=1, verbose=0)
    model.learn(16, callback=[recorder, scorer])
    assert np.isnan(recorder.dataset.log_propensities).tolist() == [False] * 16 + [True] * 4


def test_misuse_is_explained():
    recorder = RecordTraining()
    with pytest.raises(LogError, match=r"model\.learn"):
        _ = recorder.dataset
    A2C("MlpPolicy", limited(), **ON_POLICY).learn(1, callback=recorder)
    with pytest.raises(LogError, match="another env"):
        A2C("MlpPolicy", pendulum(), **ON_POLICY).learn(1, callback=recorder)
