"""What a new process loads."""

import subprocess
import sys

import pytest

import gym_ope

HEAVY = {"torch", "numba", "sklearn", "scipy", "pandas", "pyarrow", "matplotlib"}
COMMAND = "from gym_ope.cli import app; app({}, standalone_mode=False)"


def run(code):
    """The lines that `code` prints, and the packages that it loads."""
    script = f"{code}\nimport sys; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE)
    *lines, modules = output.stdout.decode().splitlines()
    return lines, set(modules.split())


@pytest.mark.parametrize(
    "code",
    [
        "import gym_ope, gymnasium; gymnasium.spec('SparseGrid-v0')",
        COMMAND.format(["--help"]),
        COMMAND.format(["compare", "--help"]),
    ],
)
def test_starting_up_loads_nothing_heavy(code):
    assert not HEAVY & run(code)[1]


def test_the_demo_and_the_public_names_need_no_torch():
    lines, loaded = run("from gym_ope import *\n" + COMMAND.format(["demo"]))
    assert "torch" not in loaded
    assert any(line.startswith("SCOPE") and "44.986" in line for line in lines)


def test_every_listed_name_loads():
    for name in [*gym_ope.__all__, "OffPolicyEvalCallback", "RecordTraining"]:
        assert getattr(gym_ope, name).__name__.endswith(name)
    with pytest.raises(AttributeError, match="evalute"):
        _ = gym_ope.evalute
