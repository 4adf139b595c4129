from functools import partial

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
)

from gym_ope import RecordTrajectories, as_policy, collect
from tests.recording.support import (
    MaskedCounter,
    allowed,
    assert_by_step,
    assert_counts,
    assert_same,
    by_step,
    limited,
    run,
)

KINDS = {"dummy": DummyVecEnv, "subprocess": partial(SubprocVecEnv, start_method="fork")}


def run_vec(venv, act, n_steps):
    venv.seed(0)
    observations, results = venv.reset(), []
    for _ in range(n_steps):
        results.append(venv.step(act(observations))[:3])
        observations = results[-1][0]
    venv.close()
    return results


def cycling(observations):
    return (observations[:, 0].astype(int) + 1) % 3


def opinionated(venv):
    """An agent whose probabilities depend strongly on what it sees."""
    model = PPO("MlpPolicy", venv, n_steps=16, batch_size=16, n_epochs=1, seed=0)
    model.policy.action_net.weight.data *= 200
    return model


def probabilities(model, observations):
    with torch.no_grad():
        tensor, _ = model.policy.obs_to_tensor(observations)
        return model.policy.get_distribution(tensor).distribution.probs.numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_endings_and_masks_are_logged_and_nothing_changes(kind):
    make = partial(KINDS[kind], [partial(limited, MaskedCounter)] * 2)
    venv = RecordTrajectories(make(), by_step, info_keys=["count"])
    assert isinstance(venv, VecEnv)
    np.testing.assert_equal(run_vec(venv, cycling, 30), run_vec(make(), cycling, 30))
    data = venv.dataset
    assert (data.n_steps, data.reward_range) == (60, (0.5, 2.5))
    assert_counts(data)
    assert_by_step(data)
    np.testing.assert_array_equal(data.masks, np.arange(3) != data.steps[:, None] % 3)
    np.testing.assert_array_equal(data.infos["count"], data.steps + 1)


def test_a_reused_buffer_does_not_overwrite_the_terminal_observation():
    venv = RecordTrajectories(DummyVecEnv([partial(limited, reuses_buffer=True)] * 2))
    run_vec(venv, cycling, 20)
    assert_counts(venv.dataset)


@pytest.mark.parametrize("place", ["above", "beneath"])
def test_the_log_is_raw_while_statistics_move_and_frames_stack(place):
    def prepare(venv):
        return VecNormalize(VecFrameStack(venv, 2), clip_obs=1.0)

    raw = DummyVecEnv([limited])
    model = opinionated(prepare(raw))
    if place == "above":
        venv = RecordTrajectories(model.get_env(), model)
    else:
        venv = prepare(RecordTrajectories(raw, model))
        model.set_env(venv)
    seen = []

    def act(observations):
        seen.append(probabilities(model, observations)[0])
        return model.predict(observations)[0]

    run_vec(venv, act, 25)
    assert_counts(venv.dataset)
    np.testing.assert_allclose(venv.dataset.behaviour_probabilities, seen, atol=1e-5)


def test_a_policy_with_its_own_statistics_is_given_raw_observations():
    venv = VecNormalize(DummyVecEnv([limited] * 2))
    policy = as_policy(opinionated(venv).learn(32), epsilon=0.2)
    frozen = collect(limited(), policy, 30, seed=0)
    data = collect(venv, policy, 30, seed=0)
    assert_counts(data)
    known = dict(zip(map(tuple, frozen.observations), frozen.behaviour_probabilities, strict=True))
    expected = [known[tuple(observation)] for observation in data.observations]
    np.testing.assert_allclose(data.behaviour_probabilities, expected, atol=1e-5)


def test_training_later_does_not_change_what_was_recorded():
    model = opinionated(DummyVecEnv([limited]))
    env = RecordTrajectories(limited(), model)
    before = probabilities(
        model, np.array([s[0] for s in run(env, lambda o: model.predict(o)[0], 5)])
    )
    model.policy.action_net.weight.data *= -1
    np.testing.assert_allclose(env.dataset.behaviour_probabilities, before, atol=1e-5)


def test_evaluate_policy_and_learn_run_through_the_recorder():
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=16, batch_size=16, n_epochs=1, seed=0)
    venv = RecordTrajectories(make_vec_env("CartPole-v1", seed=0), model)
    returns, _ = evaluate_policy(model, venv, 3, return_episode_rewards=True)
    assert venv.dataset.returns().tolist() == returns
    assert (venv.dataset.env_id, venv.dataset.horizon) == ("CartPole-v1", 500)
    model.set_env(venv)
    model.learn(32)
    assert venv.dataset.n_steps == sum(returns) + 32


@pytest.mark.parametrize("kind", KINDS)
def test_collect_takes_a_vec_env(kind):
    venv = KINDS[kind]([partial(limited, MaskedCounter)] * 2)
    data, again = (collect(venv, allowed, 7, seed=0) for _ in range(2))
    venv.close()
    assert data.finished.tolist() == [True] * 7
    assert_counts(data)
    assert_same(data, again)


def test_an_agent_goes_to_the_workers_without_its_env():
    model = opinionated(KINDS["subprocess"]([limited]))
    data = collect(limited(), model, 40, seed=0, n_jobs=2)
    model.get_env().close()
    assert_same(data, collect(limited(), model, 40, seed=0))
    expected = probabilities(model, data.observations.copy())
    np.testing.assert_allclose(data.behaviour_probabilities, expected, atol=1e-5)
