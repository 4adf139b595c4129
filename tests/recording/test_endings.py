"""When an episode has ended, how long it may be, and which reward it is paid."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3 import A2C
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from gym_ope import (
    LogError,
    RecordTraining,
    RecordTrajectories,
    collect,
    evaluate,
    load,
    true_value,
)
from tests.recording.support import Counter, Repeat, assert_counts, by_step, limited, run


class Ledge(gym.Env):
    """Pays 1 a step, and reports a fall as a truncation. Action 1 falls more often."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, self.np_random.random() < (0.1, 0.4)[action], {}


def test_evaluate_and_true_value_agree_that_the_envs_truncation_ends_an_episode():
    target, exact = np.full((2, 2), 0.5), (1 - 0.75**12) / 0.25
    data = collect(partial(limited, Ledge, 12), np.tile([0.7, 0.3], (2, 1)), 1500, seed=0)
    assert (data.horizon, data.finished.all()) == (12, True)
    assert evaluate(data, target).value == pytest.approx(exact, abs=0.3)
    assert true_value(partial(limited, Ledge, 12), target) == pytest.approx(exact, abs=0.3)


@pytest.mark.parametrize("make", [Ledge, partial(limited, Ledge, 50)])
def test_only_the_users_cut_leaves_an_episode_unfinished_on_disk(make, tmp_path):
    env = RecordTrajectories(make(), path=tmp_path)
    run(env, lambda _: 1, 20)
    env.reset(seed=0)
    assert not env.step(0)[3]
    env.close()
    assert load(tmp_path).finished.tolist() == [True] * 20 + [False]


def skipping(counts=(4,), length=99):
    return Repeat(limited(limit=40, lengths=[length]), counts)


@pytest.mark.parametrize(
    "make",
    [
        skipping,
        partial(skipping, length=9),  # the limit never shows in the log
        partial(skipping, counts=(8, 4, 6), length=19),
        lambda: gym.wrappers.TimeLimit(skipping(), 30),
        lambda: gym.wrappers.MaxAndSkipObservation(skipping(counts=(2,)), 2),
    ],
)
def test_the_horizon_counts_the_agents_steps(make, tmp_path):
    for source in (make(), make, SyncVectorEnv([make] * 2), DummyVecEnv([make] * 2)):
        data = collect(source, by_step, 5, seed=0)
        assert (data.horizon, data.finished.all()) == (10, True)
    for _ in range(2):  # the second adds to a log whose horizon is not the stated limit
        env = RecordTrajectories(make(), path=tmp_path)
        run(env, lambda _: 0, 2)
        env.close()
    assert (load(tmp_path).horizon, load(tmp_path).finished.tolist()) == (10, [True] * 4)


def test_a_frame_skip_is_counted_in_another_process_and_in_training():
    remote = AsyncVectorEnv([partial(skipping, length=9)])
    assert collect(remote, by_step, 2).horizon == 10
    remote.close()
    recorder = RecordTraining()
    A2C("MlpPolicy", skipping(length=9), seed=0).learn(5, callback=recorder)
    assert recorder.dataset.horizon == 10


def test_the_autoreset_mode_is_the_envs_own_where_metadata_is_shared():
    env = SyncVectorEnv([limited] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    env.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    assert_counts(collect(env, by_step, 9, seed=0))


def test_a_reward_wrapper_above_a_monitor_is_scored_and_named(recwarn):
    def clipped(env):
        return gym.wrappers.ClipReward(env, 0, 0.25)

    collect(Monitor(clipped(limited())), by_step, 2)
    assert not recwarn
    with pytest.warns(UserWarning, match="ClipReward returns are the ones scored"):
        data = collect(DummyVecEnv([lambda: clipped(Monitor(limited()))]), by_step, 2)
    assert set(data.rewards) == {0.25}


def test_minigrids_mission_is_refused_with_the_wrapper_that_drops_it():
    minigrid = pytest.importorskip("minigrid")
    env = gym.make("MiniGrid-Empty-5x5-v0")
    for log in (RecordTrajectories, partial(collect, policy=lambda _: 2, n_episodes=1)):
        with pytest.raises(LogError, match="ImgObsWrapper"):
            log(env)
    assert len(collect(minigrid.wrappers.ImgObsWrapper(env), lambda _: 2, 1, horizon=2)) == 1


def test_a_private_attribute_that_is_gone_is_named():
    env = gym.wrappers.TimeLimit(Counter(), 5)
    del env._max_episode_steps
    with pytest.raises(RuntimeError, match=r"TimeLimit._max_episode_steps.*Upgrade gym-ope"):
        RecordTrajectories(env)
