from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from gym_ope import LogError, RecordTrajectories, as_policy
from tests.recording.support import (
    Counter,
    Keyed,
    MaskedCounter,
    allowed,
    assert_by_step,
    assert_counts,
    assert_same,
    by_step,
    limited,
)

MODES = list(AutoresetMode)
every_mode = pytest.mark.parametrize("mode", MODES)
every_kind = pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])


def run_vector(envs, act, n_steps):
    """Returns everything that `step` gave, and closes the envs."""
    (observations, _), results = envs.reset(seed=0), []
    for _ in range(n_steps):
        results.append(envs.step(act(observations))[:4])
        observations, _, terminated, truncated = results[-1]
        done = terminated | truncated
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and done.any():
            observations, _ = envs.reset(options={"reset_mask": done})
    envs.close()
    return results


def cycling(observations):
    return (observations[:, 0].astype(int) + 1) % 3


@every_kind
@every_mode
def test_every_real_step_is_logged_and_nothing_changes(kind, mode):
    make = partial(kind, [limited] * 3, autoreset_mode=mode)
    envs = RecordTrajectories(make(), by_step, info_keys=["count", "phase"])
    assert isinstance(envs, gym.vector.VectorEnv)
    results = run_vector(envs, cycling, 23)
    np.testing.assert_equal(results, run_vector(make(), cycling, 23))
    data = envs.dataset
    assert_counts(data)
    assert_by_step(data)
    assert data.n_steps == sum(np.count_nonzero(rewards) for _, rewards, _, _ in results)
    assert data.finished.sum() == sum((ended | cut).sum() for _, _, ended, cut in results)
    assert data.reward_range == (0.5, 2.5)
    np.testing.assert_array_equal(data.infos["count"], data.steps + 1)
    np.testing.assert_array_equal(data.infos["phase"], np.where(data.steps % 2, "even", ""))


@given(st.sampled_from(MODES), st.integers(1, 20), st.integers(1, 20), st.booleans())
def test_reused_buffers_never_reach_the_log(mode, n_envs, n_steps, copy):
    make = partial(limited, reuses_buffer=True)
    envs = RecordTrajectories(SyncVectorEnv([make] * n_envs, copy=copy, autoreset_mode=mode))
    run_vector(envs, cycling, n_steps)
    assert_counts(envs.dataset)


def test_a_buffer_overwritten_in_another_process_is_refused():
    make = partial(limited, lengths=range(6, 60), reuses_buffer=True)
    envs = RecordTrajectories(AsyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP))
    with pytest.raises(LogError, match="reuses its observation array"):
        run_vector(envs, cycling, 50)
    envs.close()


def test_running_episodes_are_kept_so_that_long_ones_are_not_lost():
    envs = RecordTrajectories(SyncVectorEnv([partial(limited, limit=50, lengths=[1, 50])] * 200))
    run_vector(envs, cycling, 10)
    data = envs.dataset
    is_long = data.observations[data.offsets[:-1], 1] == 50
    assert is_long.mean() == pytest.approx(0.5, abs=4 * 0.5 / np.sqrt(len(data)))
    np.testing.assert_array_equal(data.finished, ~is_long)


def test_a_partial_reset_cuts_off_only_its_own_envs():
    envs = RecordTrajectories(SyncVectorEnv([partial(limited, lengths=[3])] * 2))
    envs.reset()
    envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step([0, 0])
    assert envs.dataset.lengths.tolist() == [1, 2, 1]
    assert_counts(envs.dataset)


@every_mode
@pytest.mark.parametrize("through_predict", [False, True])
def test_policies_with_memory_follow_each_env(mode, through_predict):
    def rule(observation, history):
        return by_step([len(history)])

    policy = as_policy(rule, Counter.action_space, seed=0)
    envs = RecordTrajectories(SyncVectorEnv([limited] * 3, autoreset_mode=mode), policy)
    run_vector(envs, (lambda o: policy.predict(o)[0]) if through_predict else cycling, 20)
    assert_by_step(envs.dataset)
    assert (envs.dataset.reference_log_propensities is None) == through_predict


@every_kind
@every_mode
def test_masks_are_read_from_each_env(kind, mode):
    make = partial(limited, MaskedCounter)
    envs = RecordTrajectories(kind([make] * 2, autoreset_mode=mode), allowed)
    run_vector(envs, cycling, 12)
    data = envs.dataset
    np.testing.assert_array_equal(data.masks, np.arange(3) != data.steps[:, None] % 3)
    np.testing.assert_allclose(data.behaviour_probabilities, data.masks / 2)


@every_mode
def test_masks_are_read_from_infos(mode):
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 4}
    envs = RecordTrajectories(gym.make_vec("Taxi-v4", 2, **options))
    taxi = envs.envs[0].unwrapped
    run_vector(envs, lambda _: [0, 2], 11)
    expected = [taxi.action_mask(state) for state in envs.dataset.observations]
    np.testing.assert_array_equal(envs.dataset.masks, expected)


def test_set_propensity_takes_one_value_for_each_env():
    envs = RecordTrajectories(SyncVectorEnv([limited] * 2))
    envs.reset()
    envs.set_propensity([0.2, 0.7])
    envs.step([0, 1])
    np.testing.assert_allclose(np.exp(envs.dataset.log_propensities), [0.2, 0.7])
    with pytest.raises(LogError, match="episode 1, step 1"):
        envs.set_propensity([0.5, 2])
    with pytest.raises(ValueError, match="each of 2 envs"):
        envs.set_propensity([0.5] * 3)


def test_dict_observations_and_infos_as_a_list():
    envs = SyncVectorEnv([lambda: Keyed(limited())] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    envs = RecordTrajectories(gym.wrappers.vector.DictInfoToList(envs), info_keys=["count"])
    run_vector(envs, lambda _: [0, 0], 12)
    data = envs.dataset
    np.testing.assert_array_equal(data.next_observations["step"][:, 0], data.steps + 1)
    np.testing.assert_array_equal(data.infos["count"], data.steps + 1)


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "gym_ope:SparseGrid-v0"])
def test_the_id_and_the_time_limit_are_found(env_id, mode):
    envs = RecordTrajectories(gym.make_vec(env_id, 2, mode, max_episode_steps=3))
    run_vector(envs, lambda _: np.zeros(2, int), 8)
    data = envs.dataset
    assert (data.env_id, data.horizon) == (env_id.removeprefix("gym_ope:"), 3)
    assert data.lengths.tolist() == [3] * 4


def test_a_vector_reward_wrapper_voids_the_reward_range():
    envs = gym.wrappers.vector.TransformReward(SyncVectorEnv([limited]), lambda r: 10 * r)
    envs = RecordTrajectories(envs)
    run_vector(envs, cycling, 2)
    assert envs.dataset.reward_range is None


def test_half_steps_that_would_bypass_the_recorder_are_refused():
    envs = RecordTrajectories(AsyncVectorEnv([limited]))
    assert envs.get_attr("lengths") == ((2, 3, 9),)
    with pytest.raises(AttributeError, match="Call step or reset"):
        envs.step_async([0])
    envs.close()


def test_the_modes_agree_on_the_episodes():
    logs = []
    for mode in MODES:
        envs = RecordTrajectories(SyncVectorEnv([limited], autoreset_mode=mode), by_step)
        run_vector(envs, cycling, 40)
        logs.append(envs.dataset[:6])
    assert_same(logs[0], logs[1])
    assert_same(logs[0], logs[2])
