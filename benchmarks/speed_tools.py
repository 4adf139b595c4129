"""What the speed benchmarks share. Times are CPU seconds."""

import json
import re
import subprocess
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = ROOT / ".venv" / "peers" / "bin" / "python"


def timed(run):
    start = time.process_time()
    result = run()
    return time.process_time() - start, result


def best_times(*runs, repeats=15):
    """The best time of each run. They take turns, to share the machine's noise."""
    rounds = [[timed(run)[0] for run in runs] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


def allocated_megabytes(run):
    """The most memory that `run` holds at once, besides its inputs."""
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def process_megabytes():
    """This process's peak resident memory, on Linux."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peer(script, *arguments):
    """Run a script of benchmarks/peers in the peers' venv. Its last line of output is JSON."""
    command = [PEERS, "-m", f"peers.{script}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def print_head(*names):
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
