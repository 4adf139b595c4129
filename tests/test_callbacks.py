import random
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from sb3_contrib import CrossQ, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import (
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

import gym_ope
from gym_ope import OffPolicyEvalCallback, PolicyError
from gym_ope.evaluators import PDIS, Evaluator
from gym_ope.inference import Concern, Estimate, Uncertainty
from tests.decisions.support import GAMMA, GRID, grid_log

OFF_POLICY = {"learning_starts": 8, "batch_size": 8, "train_freq": 4, "buffer_size": 100}


def small():
    return {"policy_kwargs": {"net_arch": [8]}, "seed": 0}


def random_log(env_id, n_episodes=20):
    space = gym.make(env_id).action_space
    uniform = gym_ope.as_policy(lambda _: np.zeros(space.shape, space.dtype), space, epsilon=1.0)
    return gym_ope.collect(env_id, uniform, n_episodes, seed=0, horizon=10)


@dataclass(frozen=True)
class Scripted(Evaluator):
    """Gives these values in turn. One in a list is unsupported."""

    values: list = field(default_factory=list)

    def estimate(self, problem):
        value = self.values.pop(0)
        concerns = (Concern("unsupported", "Too far."),) * isinstance(value, list)
        value = float(np.sum(value))
        return Estimate(value=value, uncertainties=(Uncertainty(value, 1),), concerns=concerns)


class Noisy(PDIS):
    """Draws from every global generator, as a user's own evaluator may."""

    def estimate(self, problem):
        random.random(), np.random.rand(), torch.rand(1)  # noqa: NPY002
        return super().estimate(problem)


def train_on_script(values, *children, **options):
    callback = OffPolicyEvalCallback(
        grid_log(), *children, eval_freq=10, evaluator=Scripted(list(values)), **options
    )
    model = A2C("MlpPolicy", GRID, **small()).learn(10 * len(values), callback=callback)
    return model, callback


def test_it_reports_and_keeps_the_best_checkpoint(tmp_path):
    data = grid_log(1.0, 300)
    data.save(tmp_path / "log")
    folders = {"log_path": tmp_path / "scores", "best_model_save_path": tmp_path / "best"}
    callback = OffPolicyEvalCallback(
        tmp_path / "log", eval_freq=128, gamma=GAMMA, deterministic=False, **folders
    )
    model = PPO("MlpPolicy", GRID, n_steps=128, learning_rate=0.003, **small())
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(512, callback=callback)
    values = [estimate.value for estimate in callback.estimates]
    logged = pd.read_csv(tmp_path / "progress.csv").dropna(subset="ope/value")
    history = np.load(tmp_path / "scores" / "evaluations.npz")
    assert logged["ope/value"].tolist() == pytest.approx(values)
    assert history["results"].mean(axis=1).tolist() == values
    assert logged["time/total_timesteps"].tolist() == history["timesteps"].tolist()
    assert callback.evaluations_timesteps == [128, 256, 384, 512]
    best = tmp_path / "best" / "best_model.zip"
    assert list(best.parent.iterdir()) == [best]
    assert gym_ope.evaluate(data, best, gamma=GAMMA).value == pytest.approx(max(values))
    assert len(set(values)) == 4


def test_the_best_checkpoint_keeps_its_own_statistics(tmp_path):
    data, evaluator = random_log("CartPole-v1", 100), PDIS()
    callback = OffPolicyEvalCallback(
        data, eval_freq=20, best_model_save_path=tmp_path, deterministic=False, evaluator=evaluator
    )
    model = A2C("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1", 2)), **small())
    model.learn(230, callback=[gym_ope.RecordTraining(), callback])
    statistics = tmp_path / "best_vecnormalize.pkl"
    saved = gym_ope.as_policy(tmp_path / "best_model.zip", vec_normalize=statistics)
    assert evaluator.evaluate(data, saved).value == pytest.approx(callback.best_mean_reward)
    assert "normalised" in callback.best_estimate.policy


@pytest.mark.filterwarnings("ignore:The log supported no checkpoint")
@pytest.mark.parametrize(
    ("algorithm", "env_id", "options"),
    [
        (PPO, "CartPole-v1", {"n_steps": 16, "batch_size": 16, "n_epochs": 1}),
        (RecurrentPPO, "CartPole-v1", {"n_steps": 16, "batch_size": 16, "n_epochs": 1}),
        (DQN, "CartPole-v1", OFF_POLICY),
        (SAC, "Pendulum-v1", {"use_sde": True, **OFF_POLICY}),
        (CrossQ, "Pendulum-v1", OFF_POLICY),
    ],
)
def test_training_goes_as_it_would_without(algorithm, env_id, options):
    def trained(callback):
        network = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
        model = algorithm(network, VecNormalize(make_vec_env(env_id)), **options, **small())
        return model.learn(48, callback=callback).policy.state_dict()

    callback = OffPolicyEvalCallback(random_log(env_id), eval_freq=7, evaluator=Noisy())
    torch.testing.assert_close(trained(callback), trained(None), rtol=0, atol=0)
    assert len(callback.estimates) == 6
    assert "deterministic" in callback.estimates[0].policy


def test_an_unsupported_estimate_is_never_the_best():
    _, callback = train_on_script([1, [40], 3, 2])
    assert (callback.best_mean_reward, callback.last_mean_reward) == (3, 2)


def test_it_says_when_nothing_was_supported(tmp_path):
    with pytest.warns(UserWarning, match="none is the best. Too far"):
        _, callback = train_on_script([[5], [6]], best_model_save_path=tmp_path, verbose=0)
    assert callback.best_estimate is None
    assert not list(tmp_path.iterdir())


def test_sb3s_stopping_callbacks_work():
    model, _ = train_on_script([1, [9], 6, 7], StopTrainingOnRewardThreshold(5))
    assert model.num_timesteps == 30
    model, _ = train_on_script([1, 2, 1, 1, 1, 1], None, StopTrainingOnNoModelImprovement(1))
    assert model.num_timesteps == 40


def test_a_log_of_another_env_fails_before_training():
    model = A2C("MlpPolicy", "CartPole-v1", **small())
    with pytest.raises(PolicyError):
        model.learn(100, callback=OffPolicyEvalCallback(grid_log()))
    assert model.num_timesteps == 0
