"""Real processes that share a log, die while writing, or run out of room."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

from gym_ope import load
from gym_ope.data import LogWriter
from tests.data.logs import assert_same, random_log

PREAMBLE = """
import errno, itertools, os, resource, signal, sys
from gym_ope.data import LogWriter
from tests.data.logs import random_log
writer = LogWriter(sys.argv[1])
def part(mark):
    return random_log(rewards=[mark] * 6)
"""


def start(code, *arguments):
    command = [sys.executable, "-u", "-c", PREAMBLE + code, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes)


def marks_of_whole_parts(path):
    data = load(path)
    assert data.lengths.tolist() == [3, 1, 2] * (len(data) // 3)
    assert data.finished.all()
    return data.rewards[::6].astype(int).tolist()


def test_several_processes_append_at_once(tmp_path):
    code = """
first = int(sys.argv[2])
writer.append(part(first))
print("ready"); input()
for mark in range(first + 1, first + 15):
    writer.append(part(mark))
"""
    children = [start(code, tmp_path / "log", first) for first in (0, 15, 30)]
    assert [child.stdout.readline() for child in children] == ["ready\n"] * 3
    for child in children:
        print(file=child.stdin, flush=True)
    assert len(marks_of_whole_parts(tmp_path / "log")) >= 3  # reading is safe meanwhile
    for child in children:
        child.communicate(timeout=120)
        assert child.returncode == 0
    assert sorted(marks_of_whole_parts(tmp_path / "log")) == list(range(45))


def test_sigkill_loses_nothing_that_was_acknowledged(tmp_path):
    code = "for mark in itertools.count():\n    writer.append(part(mark)); print(mark)"
    with start(code, tmp_path) as child:
        acknowledged = [int(child.stdout.readline()) for _ in range(5)]
        child.kill()
        acknowledged += map(int, child.stdout.read().split())
    assert child.returncode == -signal.SIGKILL
    assert marks_of_whole_parts(tmp_path) in (acknowledged, [*acknowledged, len(acknowledged)])


def test_sigkill_in_the_middle_of_a_write_leaves_a_log_that_takes_more(tmp_path):
    code = """
writer.append(part(1))
os.fsync = lambda descriptor: (os.ftruncate(descriptor, 99), os.kill(os.getpid(), signal.SIGKILL))
writer.append(part(2))
"""
    with start(code, tmp_path) as child:
        assert child.wait(120) == -signal.SIGKILL
    assert marks_of_whole_parts(tmp_path) == [1]
    LogWriter(tmp_path).append(random_log(rewards=np.full(6, 3)))
    assert marks_of_whole_parts(tmp_path) == [1, 3]
    assert not (tmp_path / ".draft").exists()


def test_a_full_disk_leaves_the_log_as_it_was_and_the_call_can_be_repeated(tmp_path):
    code = """
writer.append(random_log([1], "image"))
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
try:
    writer.append(random_log([30], "image"))
except OSError as error:
    print(errno.errorcode[error.errno], error.filename); input()
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
writer.append(random_log([30], "image"))
"""
    with start(code, tmp_path) as child:
        assert child.stdout.readline() == f"EFBIG {tmp_path}\n"
        assert_same(load(tmp_path), random_log([1], "image"))
        assert not (tmp_path / ".draft").exists()
        child.communicate("\n", timeout=120)
    assert load(tmp_path).lengths.tolist() == [1, 30]
