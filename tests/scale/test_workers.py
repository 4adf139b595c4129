"""Results do not depend on where the work runs, and Ctrl-C stops it."""

import os
import signal
import subprocess
import sys

import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster

import gym_ope
from gym_ope.data.pieces import Piece
from gym_ope.evaluators import DR, SCOPE, Auto
from gym_ope.evaluators.answering import solve_log
from tests.scale.logs import GAMMA, grid_log, grid_policy, stored, stream_of

TARGET = grid_policy(0.3)


def results(path, n_jobs):
    stream = stream_of(path, 3, whole_sample=False, n_jobs=n_jobs)
    estimates = [solve_log(evaluator, stream, TARGET) for evaluator in (DR(), Auto())]
    policies = {"near": TARGET, "far": grid_policy(0.1)}
    estimates.append(gym_ope.compare(path, policies, gamma=GAMMA, n_jobs=n_jobs)["far"])
    data = gym_ope.collect("DenseGrid-v0", TARGET, 5000, seed=0, n_jobs=n_jobs)
    splits = SCOPE(train_share=0.3, n_repeats=20).evaluate(path, TARGET, n_jobs=n_jobs)
    resampled = [*splits.split_values, *splits.interval]
    return np.hstack(
        [data.rewards, resampled, *([e.value, *e.interval, *e.influence] for e in estimates)]
    )


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = stored(grid_log(), tmp_path_factory.mktemp("log"))
    return path, results(path, 1)


def test_processes_change_nothing(log):
    assert np.array_equal(results(log[0], 2), log[1])


def test_dask_workers_read_the_parts_themselves(log, monkeypatch):
    monkeypatch.delattr(Piece, "read")  # in this process only
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        assert np.array_equal(results(log[0], -1), log[1])


STUCK = """
import signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
import gym_ope
from tests.scale.logs import stream_of

def stuck(*_):
    print("working", flush=True)
    time.sleep(600)

class Stuck(gym_ope.evaluators.PDIS):
    estimate = stuck

path, table = sys.argv[1], [[0.25] * 4] * 12
"""


@pytest.mark.parametrize(
    "call",
    [
        "list(stream_of(path, n_jobs=2).each(stuck, 'Waiting'))",
        "gym_ope.compare(path, [table, table], evaluator=Stuck(), n_jobs=2)",
    ],
)
def test_ctrl_c_stops_the_workers(call, log):
    command = [sys.executable, "-c", STUCK + call, str(log[0])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline().startswith("working")
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            # The pipes close only once every worker has gone too.
            errors = process.communicate(timeout=60)[1]
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in errors
