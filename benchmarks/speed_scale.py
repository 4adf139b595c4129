"""Time and memory as logs grow, in memory and streamed from disk.

Run `python benchmarks/speed_scale.py [finite] [continuous] [shapes] [stream]`; all by default.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from gymnasium.spaces import Discrete
from speed_arrays import random_log
from speed_tools import (
    allocated_megabytes,
    best_times,
    in_new_process,
    print_head,
    print_row,
    process_megabytes,
    timed,
)

import gym_ope
from gym_ope.cli.scoring import evaluator_classes
from gym_ope.data import LogWriter
from gym_ope.evaluators import DR, PDIS, SCOPE, Auto

ENV, GAMMA = "SparseGrid-v0", 0.98
SIZES, STREAMED_STEPS = (10**5, 10**6, 10**7), 10**8


def safe(epsilon):
    return gym_ope.reference_policy(ENV, "safe", epsilon=epsilon)


def cost(evaluator, data, target, gamma=GAMMA):
    """Seconds and megabytes, each on a fresh copy of the log."""

    def run():
        return evaluator.evaluate(replace(data), target, gamma=gamma)

    megabytes = allocated_megabytes(run)
    return best_times(run, repeats=1 if megabytes > 1000 else 2)[0], megabytes


def growth(env, behaviour, target, n_episodes):
    data = gym_ope.collect(env, behaviour, n_episodes, seed=0)
    assert data.n_steps >= SIZES[-1]
    logs = [data[: np.searchsorted(data.offsets, size)] for size in SIZES]
    del data
    print_head(env, *(f"{size:,} steps" for size in SIZES), "Worst growth")
    for evaluator in (kind() for kind in evaluator_classes()):
        evaluator.evaluate(logs[0][:20], target, gamma=GAMMA)
        costs = [cost(evaluator, log, target) for log in logs]
        cells = (f"{seconds:.3g} s, {mb:,.0f} MB" for seconds, mb in costs)
        growth = max(large[0] / small[0] for small, large in pairwise(costs))
        print_row(f"`{evaluator.name}`", *cells, f"{growth:.1f}x")


def finite():
    growth(ENV, safe(0.5), safe(0.3), SIZES[-1] // 10)


def continuous():
    def balance(states):
        return (states @ [0.02, 0.05, 1, 0.3] > 0).astype(int)

    policy = partial(gym_ope.as_policy, balance, Discrete(2), batched=True)
    growth("CartPole-v1", policy(epsilon=0.6), policy(epsilon=0.55), SIZES[-1] // 100)


def shapes():
    make = partial(random_log, rng=np.random.default_rng(0), n_states=20)
    logs = {
        "20,000 episodes of 10 steps": make([10] * 20_000),
        "10,000 of 10 steps and one of 100,000": make([10] * 10_000 + [100_000]),
        "20,000 of 10 steps, horizon 1,000,000": make([10] * 20_000, horizon=10**6),
        "20,000 of 10 steps, 20,000 states": make([10] * 20_000, n_states=20_000),
    }
    evaluators = PDIS(), DR(), Auto()
    print_head("200,000 steps, gamma 1", *(f"`{evaluator.name}`" for evaluator in evaluators))
    for name, log in logs.items():
        costs = [cost(evaluator, *log, gamma=1.0) for evaluator in evaluators]
        print_row(name, *(f"{seconds * 1e3:,.0f} ms, {mb:.0f} MB" for seconds, mb in costs))


def write_log(path, n_steps):
    writer, written, episodes = LogWriter(path), 0, 0
    while written < n_steps:
        data = gym_ope.collect(ENV, safe(0.5), 200_000, seed=written)
        writer.append(data)
        written, episodes = written + data.n_steps, episodes + len(data)
    return written, episodes


def streamed(evaluator, path):
    seconds, estimate = timed(partial(evaluator.evaluate, path, safe(0.3), gamma=GAMMA))
    low, high = estimate.interval
    found = f"{estimate.value:.4f} [{low:.4f}, {high:.4f}]"
    used = estimate.diagnostics["episodes_used"]
    return f"{seconds:.0f}", f"{process_megabytes():,.0f}", found, f"{used:,}"


def stream():
    with tempfile.TemporaryDirectory() as path:
        n_steps, n_episodes = write_log(path, STREAMED_STEPS)
        truth = float(gym_ope.true_value(ENV, safe(0.3), gamma=GAMMA))
        print(f"\n{n_steps:,} steps in {n_episodes:,} episodes; the true value is {truth:.4f}.")
        print_head("From disk", "Seconds", "Peak MB", "Value and interval", "Episodes used")
        for evaluator in (PDIS(), SCOPE(), Auto()):
            print_row(f"`{evaluator.name}`", *in_new_process(streamed, evaluator, path))


if __name__ == "__main__":
    for study in (finite, continuous, shapes, stream):
        if study.__name__ in sys.argv or not sys.argv[1:]:
            study()
