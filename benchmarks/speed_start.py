"""Imports, and the first small evaluation in a new process, however compiled code is cached."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from speed_tools import ROOT, print_head, print_row

TIMED = """
import time, gymnasium, gym_ope
from speed_tools import process_megabytes
space = gymnasium.spaces.Discrete(2)
data = gym_ope.collect("{}", {}, 200, seed=0)
start = time.process_time()
gym_ope.evaluate(data, {}, gamma=0.98)
print(time.process_time() - start, process_megabytes())
"""
COIN = "gym_ope.as_policy(lambda rows: 0.0 * rows[:, :2] + [{}, {}], space, batched=True)"
FIRST_CALLS = {
    "FrozenLake": TIMED.format("FrozenLake-v1", *["[[0.25] * 4] * 16"] * 2),
    "CartPole": TIMED.format("CartPole-v1", COIN.format(0.5, 0.5), COIN.format(0.4, 0.6)),
}


def seconds_of(command):
    def spent():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return spent() - before


def imports():
    commands = {
        "`import gymnasium`": [sys.executable, "-c", "import gymnasium"],
        "`import gym_ope`": [sys.executable, "-c", "import gym_ope"],
        "`gym-ope --help`": [Path(sys.executable).with_name("gym-ope"), "--help"],
    }
    rounds = [[seconds_of(command) for command in commands.values()] for _ in range(9)]
    times = [min(column) for column in zip(*rounds, strict=True)]
    print_head("New process", "ms", "Times Gymnasium's")
    for name, seconds in zip(commands, times, strict=True):
        print_row(name, f"{seconds * 1e3:.0f}", f"{seconds / times[0]:.2f}")


def first_call(script, folder, cache):
    """With a file in the place of each `__pycache__`, nobody can write beside the source."""
    settings = {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": str(ROOT / "benchmarks")}
    if cache == os.devnull:
        settings["HOME"] = os.devnull
    command, environment = [sys.executable, "-c", script], {**os.environ, **settings}
    seconds, megabytes = subprocess.check_output(command, cwd=folder, env=environment).split()
    return f"{float(seconds):.1f} s, {float(megabytes):.0f} MB"


def first_calls():
    print_head(
        "First `evaluate`", "Cold cache", "Warm cache", "Read-only, no home", "Read-only, warm"
    )
    for name, script in FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as folder:
            package, cache = Path(folder) / "gym_ope", Path(folder) / "cache"
            shutil.copytree(ROOT / "gym_ope", package, ignore=shutil.ignore_patterns("__pycache__"))
            cells = [first_call(script, folder, cache) for _ in ("cold", "warm")]
            for marker in list(package.rglob("__init__.py")):
                shutil.rmtree(marker.with_name("__pycache__"), ignore_errors=True)
                marker.with_name("__pycache__").touch()
            cells.append(first_call(script, folder, os.devnull))
            first_call(script, folder, cache)
            print_row(name, *cells, first_call(script, folder, cache))


if __name__ == "__main__":
    imports()
    first_calls()
