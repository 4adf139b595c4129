import errno
import gc
import os
import signal
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from gym_ope import LogError, RecordTrajectories, load
from gym_ope.recording import buffers
from tests.recording.support import (
    Pictured,
    assert_by_step,
    assert_counts,
    assert_same,
    by_step,
    limited,
    run,
)


def test_episodes_reach_the_disk_unasked_and_flush_writes_only_ended_ones(tmp_path):
    env = RecordTrajectories(limited(), by_step, path=tmp_path)
    run(env, lambda _: 0, 100)
    assert 10 < len(load(tmp_path)) <= 100
    env.reset()
    env.step(0)
    env.flush()
    assert_same(load(tmp_path), env.dataset[:100])
    env.close()
    assert_same(load(tmp_path), env.dataset)
    assert load(tmp_path).finished.tolist() == [True] * 100 + [False]
    assert_counts(load(tmp_path))
    assert_by_step(load(tmp_path))


def test_a_slow_env_writes_each_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(buffers, "PART_SECONDS", 0)
    env = RecordTrajectories(limited(), path=tmp_path)
    run(env, lambda _: 0, 5)
    assert len(load(tmp_path)) == 5


def test_reopening_appends_and_another_env_is_refused(tmp_path):
    for _ in range(2):
        env = RecordTrajectories(limited(), path=tmp_path)
        run(env, lambda _: 0, 3)
        env.close()
    assert (len(env.dataset), len(load(tmp_path))) == (3, 6)
    with pytest.raises(LogError, match="another directory"):
        RecordTrajectories(gym.make("FrozenLake-v1"), path=tmp_path)
    assert len(load(tmp_path)) == 6


def test_a_vector_env_loses_no_step_between_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(buffers, "PART_STEPS", 30)
    envs = RecordTrajectories(SyncVectorEnv([limited] * 4), by_step, path=tmp_path)
    envs.reset(seed=0)
    n_steps = sum(np.count_nonzero(envs.step([0, 1, 2, 0])[1]) for _ in range(50))
    assert load(tmp_path).finished.all()
    envs.close()
    assert len(list(tmp_path.glob("*.parquet"))) > 4
    assert load(tmp_path).n_steps == n_steps
    assert_counts(load(tmp_path))


def test_several_processes_share_one_log(tmp_path):
    make = partial(limited, lengths=[4])
    envs = AsyncVectorEnv([lambda: RecordTrajectories(make(), by_step, path=tmp_path)] * 2)
    envs.reset(seed=0)
    for _ in range(50):
        envs.step([0, 1])
    envs.close()
    assert load(tmp_path).lengths.tolist() == [4] * 20
    assert_counts(load(tmp_path))


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(buffers, "PART_BYTES", 100_000)
    env = RecordTrajectories(Pictured(limited(limit=50, lengths=[50])), path=tmp_path)
    run(env, lambda _: 0, 10)
    tracemalloc.start()
    for _ in range(100):  # 1.7 MB of observations
        run(env, lambda _: 0, 1)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 400_000
    assert len(env.dataset) == 110


def test_after_a_full_disk_nothing_is_lost(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    env = RecordTrajectories(limited(lengths=[2]), path=tmp_path)
    run(env, lambda _: 0, 3)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            env.flush()
    assert len(load(tmp_path)) == 1
    env.close()
    assert len(load(tmp_path)) == 3


def test_a_dropped_recorder_writes_what_it_held(tmp_path):
    run(RecordTrajectories(limited(), path=tmp_path), lambda _: 0, 4)
    gc.collect()
    assert len(load(tmp_path)) == 4


SCRIPT = """
import os, signal, sys
from gym_ope import RecordTrajectories
from tests.recording.support import limited, run

env = RecordTrajectories(limited(), path=sys.argv[1])
run(env, lambda _: 0, 5)
env.reset()
env.step(0)
assert "torch" not in sys.modules
if sys.argv[2] == "kill":
    env.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("ending", "status", "finished"),
    [("kill", -signal.SIGKILL, [True] * 5), ("exit", 0, [True] * 5 + [False])],
)
def test_a_process_that_never_closes_leaves_a_sound_log(tmp_path, ending, status, finished):
    command = [sys.executable, "-c", SCRIPT, tmp_path, ending]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == status
    assert load(tmp_path).finished.tolist() == finished
