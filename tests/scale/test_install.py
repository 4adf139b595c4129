"""Compiled code runs where it cannot be cached."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gym_ope

SCRIPT = """
import gym_ope
gym_ope.collect("Cancer-v0", lambda state: 1, 1)
table = [[0.25] * 4] * 16
data = gym_ope.collect("FrozenLake-v1", table, 100, seed=0)
print(gym_ope.__file__, gym_ope.evaluate(data, table).value)
"""


def test_a_read_only_install_works_without_a_home(tmp_path):
    package = tmp_path / "gym_ope"
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(gym_ope.__file__).parent, package, ignore=skipped)
    # A file in the place of each cache directory stops even root from writing there.
    for marker in package.rglob("__init__.py"):
        marker.with_name("__pycache__").touch()
    (scratch := tmp_path / "scratch").mkdir()
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), os.devnull)
    environment = {**os.environ, **nowhere, "TMPDIR": str(scratch)}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment)
    source, value = output.decode().split()
    table = [[0.25] * 4] * 16
    expected = gym_ope.evaluate(gym_ope.collect("FrozenLake-v1", table, 100, seed=0), table)
    assert (Path(source).parent, float(value)) == (package, expected.value)
    assert not list(scratch.iterdir())
