"""Results do not depend on where the work runs, and Ctrl-C stops it."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster
from gymnasium.spaces import Discrete

import gym_ope
from gym_ope.data.pieces import Piece
from gym_ope.evaluators import DR, SCOPE, Auto
from gym_ope.evaluators.base import evaluate_on
from gym_ope.parallel import spread, workers
from tests.dynamics.dynamics_logs import play
from tests.scale.logs import GAMMA, grid_log, grid_policy, stored, stream_of

TARGET = grid_policy(0.3)


def results(path, n_jobs):
    with workers(n_jobs):
        stream = stream_of(path, 3, whole_sample=False)
        estimates = [evaluate_on(evaluator, stream, TARGET) for evaluator in (DR(), Auto())]
    policies = {"near": TARGET, "middle": grid_policy(0.2), "far": grid_policy(0.1)}
    estimates.append(gym_ope.compare(path, policies, gamma=GAMMA, n_jobs=n_jobs)["far"])
    data = gym_ope.collect("DenseGrid-v0", TARGET, 5000, seed=0, n_jobs=n_jobs)
    splits = SCOPE(train_share=0.3, n_repeats=20).evaluate(path, TARGET, n_jobs=n_jobs)
    resampled = [*splits.split_values, *splits.interval]
    return np.hstack(
        [data.rewards, resampled, *([e.value, *e.interval, *e.influence] for e in estimates)]
    )


def fitted_results(n_jobs):
    """Networks, propensities and a metric on a log of episodes; a stack on a one-step log."""
    rng = np.random.default_rng(0)

    def step(states, actions, rng):
        after = np.abs(states - np.roll(states, 1, axis=1)) + rng.normal(-1, 0.1, states.shape)
        after[:, 0] += actions - 0.5
        return after, states[:, 0] + states[:, 1] * actions, False

    targets = [
        gym_ope.as_policy(lambda s, cut=cut: 1 * (s[:, 1] > cut), Discrete(2), batched=True)
        for cut in (-1, 0, 1)
    ]
    logs = (play(step, rng.normal(size=(count, 7)), n) for count, n in [(450, 5), (600, 1)])
    found = [
        gym_ope.compare(
            replace(data, log_propensities=None, behaviour_probabilities=None),
            targets,
            evaluator=Auto(effort=0.3),
            metrics={"dose": lambda rows: rows["action"]},
            n_jobs=n_jobs,
        )
        for data in logs
    ]
    assert "networks" in found[0]["policy 2"].diagnostics["method"]
    every = (own[f"policy {k}"] for x in found for own in (x, x.metrics["dose"]) for k in range(3))
    return np.hstack([[e.value, *e.interval, *e.influence] for e in every])


@pytest.fixture(scope="module")
def fitted():
    return fitted_results(1)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = stored(grid_log(), tmp_path_factory.mktemp("log"))
    return path, results(path, 1)


def test_processes_change_nothing(log):
    assert np.array_equal(results(log[0], 2), log[1])


def test_members_folds_and_policies_spread_with_the_same_results(fitted):
    assert np.array_equal(fitted_results(2), fitted)


def test_the_multiprocessing_backend_changes_nothing(log, fitted):
    with joblib.parallel_config(backend="multiprocessing"):
        assert np.array_equal(results(log[0], 2), log[1])
        assert np.array_equal(fitted_results(2), fitted)


def test_a_backend_that_cannot_stream_its_results_still_gives_them():
    class Batched(joblib.parallel.ThreadingBackend):
        supports_return_generator = False

    with joblib.parallel_config(backend=Batched()), workers(2):
        assert list(spread(abs, [-1, -2, -3])) == [1, 2, 3]


def test_dask_workers_read_the_parts_themselves(log, fitted, monkeypatch):
    monkeypatch.delattr(Piece, "read")  # in this process only
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        assert np.array_equal(results(log[0], -1), log[1])
        # Arrays arrive at other alignments, which changes the order of some sums.
        assert fitted_results(-1) == pytest.approx(fitted, rel=0, abs=1e-10)


STUCK = """
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
import gym_ope
from gym_ope.parallel import workers
from tests.scale.logs import stream_of

def stuck(*_):
    print("working", flush=True)
    time.sleep(600)

class Stuck(gym_ope.evaluators.PDIS):
    def estimate(self, problem):
        return gym_ope.evaluators.PDIS().estimate(problem) if os.getpid() == parent else stuck()

path, table, parent = sys.argv[1], [[0.25] * 4] * 12, os.getpid()
"""


@pytest.mark.parametrize(
    "call",
    [
        "with workers(2): list(stream_of(path).each(stuck, 'Waiting'))",
        "gym_ope.compare(path, [table] * 3, evaluator=Stuck(), n_jobs=2)",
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
