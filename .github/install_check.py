"""Install the last commit in clean venvs outside the checkout, and use it: `make install-check`.

The two arguments are the oldest and the newest Python, each a version or a path.
"""

import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

UV = "uv==0.14.1"
EXTRAS = "[sb3,minari]"  # Minari needs h5py, which has no build for the newest Python.

CORE = """
import gymnasium as gym
env = gym.make("gym_ope:SparseGrid-v0")
env.reset(seed=0)
env.step(0)

import sys, gym_ope
assert gym_ope.__file__.startswith(sys.prefix), gym_ope.__file__
assert open("report.html", encoding="utf-8").read().count("data:image/svg+xml") >= 4
"""
# Polars is no dependency of ours, so the newest meets the lowest pyarrow and pandas that we allow.
POLARS = """
import polars as pl
table = pl.DataFrame({"episode": [0, 1, 2], "step": 0, "reward": [1.0, 0.0, 1.0]})
words = pl.Series(["wait", "treat", "wait"])
for kind in (pl.String, pl.Categorical, pl.Enum(["treat", "wait"])):
    data = gym_ope.Dataset.from_dataframe(
        table.with_columns(observation=words.cast(kind), action=words.cast(kind))
    )
    assert data.actions.tolist() == [1, 0, 1], (kind, data.layout)
"""
EXPORTED = """
import pickle, torch
network, data = torch.nn.Linear(4, 2), gym_ope.collect("CartPole-v1", lambda _: [0.5, 0.5], 5)
rows = ({0: torch.export.Dim("rows")},)
program = torch.export.export(network, (torch.zeros(2, 4),), dynamic_shapes=rows)
torch.export.save(program, "network.pt2")
saved = pickle.loads(pickle.dumps(gym_ope.as_policy("network.pt2", data.action_space)))
values = [gym_ope.evaluators.PDIS().evaluate(data, each).value for each in (network, saved)]
assert abs(values[0] / values[1] - 1) < 1e-4, values
"""
# Fails unless each requirement is installed at the very version that we declare as its floor.
FLOORS = """
from importlib.metadata import requires, version
from packaging.requirements import Requirement
from packaging.version import Version
for each in map(Requirement, requires("gym-ope")):
    if each.marker is None or WITH_EXTRAS:
        (floor,) = (Version(bound.version) for bound in each.specifier if bound.operator == ">=")
        found = Version(version(each.name))
        assert found.release[: len(floor.release)] == floor.release, f"{each}, but got {found}"
"""
AGENT = """
from stable_baselines3 import A2C
import gym_ope
callback = gym_ope.OffPolicyEvalCallback("log", eval_freq=10, deterministic=False, verbose=0)
A2C("MlpPolicy", "SparseGrid-v0").learn(10, callback=callback).save("agent.zip")
assert gym_ope.evaluate("log", "agent.zip").policy == callback.estimates[0].policy
gym_ope.evaluators.FQE(regressor="neural").evaluate(gym_ope.load("log")[:20], "agent.zip")
"""
MINARI = """
import gym_ope
data = gym_ope.load("log")[:20]
assert gym_ope.Dataset.from_minari(data.to_minari("grid-v0")).n_steps == data.n_steps
"""
# Ends by printing the last message, whose command is then run.
WITHOUT_EXTRAS = """
import gym_ope, gym_ope.benchmark, pathlib
from gym_ope.evaluators import FQE, ModelRollout
pathlib.Path("agent.zip").touch()
def coin(observation):
    return [0.5, 0.5]
data = gym_ope.collect("CartPole-v1", coin, 10, seed=0)
ModelRollout(model="neural").evaluate(data, coin)
for extra, code in [
    ("sb3", "import gym_ope.callbacks"),
    ("sb3", "gym_ope.RecordTraining"),
    ("sb3", "gym_ope.as_policy('agent.zip')"),
    ("sb3", "gym_ope.benchmark.run({'FQE': FQE()}, ['CartPole 20'])"),
    ("minari", "gym_ope.Dataset.from_minari('poles-v0')"),
    ("minari", "data.to_minari('poles-v0')"),
]:
    try:
        exec(code)
        message = "no error"
    except ImportError as error:
        message = str(error)
    assert message.endswith(f'Run: pip install "gym-ope[{extra}]"'), (code, message)
print(message)
"""


class Case(NamedTuple):
    python: str
    source: str
    extras: str = ""
    lowest: bool = False

    def __str__(self) -> str:
        versions = "lowest" if self.lowest else "newest"
        return f"Python {self.python}, {self.source}{self.extras}, {versions} dependencies"


def run(*command: str | Path, folder: Path) -> str:
    """What a command prints. It stops the check if it fails."""
    variables = {**os.environ, "MINARI_DATASETS_PATH": str(folder), "PYTHONPATH": ""}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"Failed: {shlex.join(map(str, command))}\n{result.stdout}{result.stderr}")
    return result.stdout


def install(case: Case, uv: Path, clone: Path, folder: Path) -> None:
    run(uv, "venv", "--seed", "--python", case.python, folder=folder)
    into = uv, "pip", "install", "--python", ".venv"
    if case.lowest:  # To uv, a wheel's own requirements are not direct ones.
        extras = ["--all-extras"] if case.extras else []
        floors = "--resolution", "lowest-direct", "-r", clone / "pyproject.toml", *extras
        run(*into, *floors, folder=folder)
    (wheel,) = clone.glob("dist/*.whl")
    address = wheel.as_uri() if case.source == "wheel" else f"git+{clone.as_uri()}"
    run(*into, f"gym-ope{case.extras} @ {address}", "polars", folder=folder)


def use(case: Case, folder: Path) -> None:
    def shell(line: str, *more: str) -> str:
        program, *words = shlex.split(line)
        return run(folder / ".venv" / "bin" / program, *words, *more, folder=folder)

    if "SCOPE" not in (table := shell("gym-ope demo")):
        sys.exit(f"The demo printed no table:\n{table}")
    shell("gym-ope collect SparseGrid-v0 @safe --epsilon 0.4 -n 200 --seed 0 --out log")
    shell("gym-ope compare log @safe @uniform --epsilon 0.3 --report report.html")
    if case.lowest:
        shell("python -c", f"WITH_EXTRAS = {bool(case.extras)}" + FLOORS)
    shell("python -c", CORE + POLARS + EXPORTED)
    if case.extras:
        shell("python -c", AGENT + MINARI * (case.extras == EXTRAS))
    else:
        shell(shell("python -c", WITHOUT_EXTRAS).rpartition("Run: ")[2])
        shell("python -c", MINARI)


def main(oldest: str, newest: str) -> None:
    cases = [
        Case(oldest, "wheel", lowest=True),
        Case(oldest, "git"),
        Case(oldest, "git", EXTRAS),
        Case(newest, "wheel", "[sb3]"),
        Case(oldest, "wheel", EXTRAS, lowest=True),
    ]
    with TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        clone, uv = scratch / "clone", scratch / "tools" / "bin" / "uv"
        venv.create(scratch / "tools", with_pip=True)
        run(uv.with_name("pip"), "install", UV, folder=scratch)
        for python in (oldest, newest):  # A missing one fails before the slow part.
            run(uv, "venv", "--clear", "--python", python, folder=scratch)
        run("git", "clone", Path(__file__).resolve().parents[1], clone, folder=scratch)
        run(uv, "build", folder=clone)
        for number, case in enumerate(cases):
            print(f"{case}: ", end="", flush=True)
            (folder := scratch / str(number)).mkdir()
            install(case, uv, clone, folder)
            use(case, folder)
            print("ok")


if __name__ == "__main__":
    main(*sys.argv[1:])
