"""What a new process loads."""

import subprocess
import sys
from pathlib import Path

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


@pytest.mark.parametrize(
    "code", ["import gym_ope.callbacks", "from gym_ope import OffPolicyEvalCallback"]
)
def test_a_callback_without_its_extra_gives_the_command_that_installs_it(code, monkeypatch):
    monkeypatch.delitem(sys.modules, "gym_ope.callbacks", raising=False)
    monkeypatch.setitem(sys.modules, "stable_baselines3.common.callbacks", None)
    with pytest.raises(ImportError, match=r'stable_baselines3.*pip install "gym-ope\[sb3\]"$'):
        exec(code)


def test_the_api_reference_lists_every_exported_name():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    listed = {line.rpartition(".")[2] for line in page.splitlines() if line.startswith(":::")}
    modules = gym_ope, gym_ope.evaluators, gym_ope.reporting, gym_ope.benchmark
    assert {name for module in modules for name in module.__all__} - listed == {"envs"}


def test_results_show_themselves_with_only_what_lies_below_them(tmp_path):
    lines, loaded = run(f"""
from gym_ope import Comparison, Estimate
from gym_ope.inference import Uncertainty
old, new = (Estimate(value=x, uncertainties=(Uncertainty(x, 0.1),)) for x in (1.0, 2.0))
comparison = Comparison(dict(new=new), old)
page = comparison.report({str(tmp_path / "out.html")!r}).read_text(encoding="utf-8")
print("<table" in new._repr_html_(), "Best: new" in comparison._repr_html_(), "<img" in page)
""")
    assert lines == ["True True True"]
    assert not {"gym_ope.evaluators", "gym_ope.reporting"} & loaded
