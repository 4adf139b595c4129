import json
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from typer.testing import CliRunner

import gym_ope
from gym_ope.cli import app
from gym_ope.cli.command import explain
from gym_ope.data.pieces import plan_pieces
from gym_ope.evaluators import PDIS
from tests.data.clinic import CSV
from tests.decisions.support import GAMMA, GRID, grid_log, safe
from tests.scale.logs import stored

RULES = """
import numpy as np

def chatty(state):
    print("thinking")
    return [0.25] * 4

def broken(state):
    return 1 / 0

def by_ward(rows):
    return np.where(rows["ward"] == "icu", "saline", "insulin")
"""
CLINIC = "--episode patient_id --step visit --observations ward,heart_rate --action drug"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    grid_log().save("log")
    np.save("uniform.npy", np.full((12, 4), 0.25))
    Path("my_rules.py").write_text(RULES)
    Path("clinic.csv").write_text(CSV)
    yield
    sys.modules.pop("my_rules", None)


def run(line, *more):
    return CliRunner().invoke(app, [*line.split(), *more], catch_exceptions=False)


def facts(line, *more):
    result = run(line, *more, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=pytest.fail)


def test_the_demo_puts_every_evaluator_beside_the_exact_value():
    result = facts("demo")
    assert result["exact"] == gym_ope.true_value(GRID, safe(0.1), gamma=GAMMA)
    values = {row["evaluator"]: row["value"] for row in result["estimates"]}
    assert {"IS", "PDIS", "DR", "MRDR", "SCOPE", "FQE", "Auto"} <= values.keys()
    assert values["Auto"] == pytest.approx(result["exact"], abs=0.2)
    assert list(values.values()) == pytest.approx([result["exact"]] * len(values), abs=5)


def test_collect_stores_what_the_library_collects():
    result = facts(f"collect {GRID} @safe --epsilon 0.4 -n 500 --seed 0 --out new")
    assert (result["episodes"], result["policy"]) == (500, safe(0.4).description)
    assert gym_ope.load("new").to_dataframe().equals(grid_log().to_dataframe())


def test_collect_adds_to_a_log_only_when_told():
    line = f"collect {GRID} uniform.npy -n 10 --out log"
    assert "--append" in run(line).stderr
    assert run(line, "--append").exit_code == 0
    assert len(gym_ope.load("log")) == 510


def test_appending_with_the_same_seed_gives_new_episodes():
    for _ in range(2):
        run(f"collect {GRID} @uniform -n 10 --seed 0 --out twice --append")
    first, second = gym_ope.load("twice").lengths.reshape(2, 10).tolist()
    assert first != second


def test_collect_passes_on_the_envs_options():
    line = "collect FrozenLake-v1 my_rules:chatty -n 5 --horizon 3 --info-key prob --out lake"
    result = facts(line, "--env-kwargs", '{"map_name": "8x8"}')
    assert (result["observation_space"], result["horizon"]) == ("Discrete(64)", 3)
    assert result["infos"] == ["prob"]


def test_inspect_describes_a_log():
    result = facts("inspect log --gamma 0.98")
    assert (result["env_id"], result["steps"]) == (GRID, grid_log().n_steps)
    assert result["mean_return"] == pytest.approx(grid_log().returns(GAMMA).mean())
    assert result["least_propensity"] == pytest.approx(0.1)
    assert "Discrete(12)" in run("inspect log").stdout


@pytest.mark.parametrize(
    ("flags", "evaluate"),
    [("", gym_ope.evaluate), ("--evaluator pdis --weighted", PDIS(weighted=True).evaluate)],
)
def test_evaluate_agrees_with_the_library(flags, evaluate):
    line = f"evaluate log @safe --epsilon 0.2 --gamma 0.98 {flags}"
    result, expected = facts(line), evaluate(grid_log(), safe(0.2), gamma=GAMMA)
    assert (result["value"], tuple(result["interval"])) == (expected.value, expected.interval)
    assert run(line).stdout == f"{expected}\n"


def test_what_a_policy_prints_stays_out_of_the_result():
    assert facts("evaluate log my_rules:chatty")["value"] == pytest.approx(
        facts("evaluate log uniform.npy")["value"]
    )


def test_an_infinite_interval_is_null():
    Path("one.csv").write_text("episode,step,observation,action,reward\n1,0,0,1,1\n")
    np.save("coin.npy", [[0.5, 0.5]])
    assert facts("evaluate one.csv coin.npy")["interval"] == [None, None]
    assert facts("compare one.csv coin.npy")["rows"][0]["low"] is None


def test_a_table_is_read_by_its_own_names():
    result = facts(
        f"inspect clinic.csv {CLINIC} --reward outcome --action-labels none,saline,insulin"
    )
    assert result["labels"] == {"ward": ["general", "icu"], "drug": ["none", "saline", "insulin"]}
    assert (result["episodes"], result["steps_with_propensities"]) == (3, 0)
    result = facts(f"evaluate clinic.csv my_rules:by_ward --rule {CLINIC} --reward outcome")
    assert (result["policy"], result["verdict"]) == (
        "function by_ward, deterministic",
        "unsupported",
    )


def test_a_table_keeps_the_columns_that_no_option_names():
    frame = grid_log().to_dataframe()
    frame.to_parquet("grid.parquet")
    frame.to_csv("grid.csv", index=False)
    line = "evaluate {} uniform.npy --evaluator PDIS --gamma 0.9"
    expected = facts(line.format("log"))["value"]
    for table in ("grid.parquet", f"grid.csv --env {GRID}"):
        assert facts(line.format(table))["value"] == pytest.approx(expected)


def test_table_options_reach_the_reader():
    Path("t.csv").write_text("episode;observation;action;reward;propensity\n" + "a;x;1;0,5;1\n" * 3)
    line = "inspect t.csv --terminated false --horizon 9 --reward-range -1 1 --decimal ,"
    result = facts(
        line, "--step", "", "--propensity", "", "--categories", '{"observation": ["y", "x"]}'
    )
    assert (result["unfinished_episodes"], result["horizon"]) == (1, 9)
    assert (result["steps_with_propensities"], result["rewards"]) == (0, [0.5, 0.5])
    assert result["labels"] == {"observation": ["y", "x"]}


def test_compare_gives_each_checkpoint_its_own_statistics():
    data = gym_ope.collect("CartPole-v1", lambda state: [0.5, 0.5], 50, seed=0)
    data.save("poles")
    expected = {}
    for seed, name in enumerate("ab"):
        model = A2C("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), seed=seed).learn(20)
        model.save(name)
        model.get_vec_normalize_env().save(f"{name}.pkl")
        expected[f"{name}.zip"] = PDIS().evaluate(data, model).value
    line = "compare poles a.zip b.zip --evaluator PDIS --vec-normalize a.pkl --vec-normalize b.pkl"
    result = facts(line)
    values = {row["name"]: row["value"] for row in result["rows"]}
    assert values == pytest.approx({**expected, "(behaviour)": data.returns().mean()})
    assert result["best"] == result["ranking"][0] == max(expected, key=expected.get)
    A2C("MlpPolicy", "CartPole-v1", seed=0).save("raw")
    Path("coin.py").write_text("def toss(observation):\n    return [0.5, 0.5]")
    mixed = f"{line} raw.zip coin.py:toss --vec-normalize none --vec-normalize none"
    assert len(facts(mixed)["ranking"]) == 4


def test_workers_find_a_policy_in_the_working_directory():
    line = "compare log my_rules:chatty @safe --evaluator PDIS"
    command = [Path(sys.executable).with_name("gym-ope"), *line.split(), "--json", "--jobs", "2"]
    assert json.loads(subprocess.run(command, capture_output=True).stdout) == facts(line)


def test_names_are_not_markup():
    name = "[bold]:smile:[red].npy"
    Path("uniform.npy").rename(name)
    assert name in run("compare log @safe", name).stdout
    assert "[/red].zip" in run("evaluate log [/red].zip").stderr


def test_a_logs_env_id_imports_nothing():
    replace(grid_log(), env_id=f"my_rules:{GRID}").save("named")
    assert "no registered env" in run("evaluate named @safe").stderr
    assert "my_rules" not in sys.modules


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("inspect absent", "There is no log at absent"),
        ("inspect clinic.csv", "with --episode"),
        (f"evaluate clinic.csv my_rules:by_ward {CLINIC} --reward outcome", "add --rule"),
        (f"compare clinic.csv my_rules:by_ward {CLINIC} --reward outcome", "add --rule"),
        ("inspect log --reward outcome", "--reward is for tables"),
        ("inspect clinic.csv --categories [1]", "not a JSON object"),
        ("evaluate log absent.zip", "no saved policy"),
        (
            "evaluate log my_rules:broken",
            "ZeroDivisionError: division by zero (my_rules.py, line 9)",
        ),
        ("evaluate log @safe --gamma 2", "--gamma 2.0 is outside [0, 1]"),
        ("evaluate log @safe --evaluator best", "Choose from"),
        ("evaluate log @safe --evaluator FQE --weighted", "no weighted form"),
        ("evaluate log @safe --evaluator FQE --effort 2", "belong to Auto"),
        ("evaluate log @safe --effort 0", "Give 4"),
        ("evaluate log @safe --vec-normalize a --vec-normalize b", "2 times"),
        ("compare log @safe @unsafe", "@unsafe: "),
        ("compare log @safe @safe", "twice"),
        ("collect Absent-v0 @safe --out new", "module:id"),
        (f"collect {GRID} @safe --out clinic.csv", "is a file"),
        (f"collect {GRID} @safe --out new --env-kwargs slip=1", "not a JSON object"),
    ],
)
def test_an_error_is_one_plain_message(line, words):
    result = run(line, "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ")
    assert words in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("python", "shell"),
    [
        ("Name it with `episode=`.", "Name it with --episode."),
        ("Check episode=..., or give step=None", "Check --episode, or give --step ''"),
        ("Give dayfirst=True or dayfirst=False", "Give --dayfirst or --monthfirst"),
        (
            "with decimal=',' or categorical=['a b', 'c']",
            "with --decimal ',' or --categorical 'a b,c'",
        ),
        ("in categories={'ward': [...]} if", """in --categories '{"ward": [...]}' if"""),
        (
            "Use as_policy(p, epsilon=0.1) or n_folds=2",
            "Use as_policy(p, epsilon=0.1) or n_folds=2",
        ),
        ("The cell 'step=1' is no number", "The cell 'step=1' is no number"),
    ],
)
def test_a_remedy_names_options_and_not_keywords(python, shell):
    with pytest.raises(gym_ope.LogError) as caught:
        raise gym_ope.LogError(python)
    options = "episode", "step", "dayfirst", "decimal", "categorical", "categories", "epsilon"
    assert explain(caught.value, options) == shell


def test_only_a_function_on_a_table_is_taken_for_a_rule():
    assert "--rule" not in run("evaluate log my_rules:by_ward").stderr


def test_the_version_is_the_installed_one():
    assert run("--version").stdout == f"gym-ope {version('gym-ope')}\n"


def test_debug_lets_the_error_through():
    with pytest.raises(ZeroDivisionError):
        run("evaluate log my_rules:broken --debug")


def test_compare_writes_a_report_with_its_command_and_keeps_stdout_for_the_result(monkeypatch):
    line = "compare log uniform.npy @safe --evaluator pdis --json --report pages/out.html"
    monkeypatch.setattr(sys, "argv", ["gym-ope", *line.split()])
    assert len(json.loads(run(line).stdout)["ranking"]) == 2
    page = Path("pages/out.html").read_text(encoding="utf-8")
    assert "gym-ope compare LOG uniform.npy @safe --evaluator pdis --json --report out.html" in page
    assert json.loads(run("inspect log --json").stdout)["fingerprint"] in page
    run(f"{line} --identifiable")
    assert f"gym-ope {line}" in Path("pages/out.html").read_text(encoding="utf-8")


def test_a_report_with_no_name_does_not_overwrite_the_policy_after_it():
    before = Path("uniform.npy").read_bytes()
    result = run("compare log --report uniform.npy @safe")
    assert result.exit_code == 1
    assert "report.html" in result.stderr
    assert Path("uniform.npy").read_bytes() == before


def test_a_large_log_is_scored_and_reported_without_being_loaded(monkeypatch):
    data = grid_log()
    stored(data, Path("parts"))
    monkeypatch.setattr(plan_pieces, "__defaults__", (data.n_steps // 3,))
    monkeypatch.setattr(gym_ope, "load", None, raising=False)
    options = "@safe --epsilon 0.2 --evaluator pdis --json"
    expected = pytest.approx(PDIS().evaluate(data, safe(0.2)).value)
    assert json.loads(run(f"evaluate parts {options}").stdout)["value"] == expected
    rows = json.loads(run(f"compare parts {options} --report out.html").stdout)["rows"]
    assert {row["name"]: row["value"] for row in rows}["@safe"] == expected
    page = Path("out.html").read_text(encoding="utf-8")
    assert "read in pieces" in page
    assert f">{data.n_steps:,}<" in page


def test_control_characters_in_a_log_reach_the_terminal_as_text():
    Path("odd.csv").write_text('episode,step,observation,action,reward\n1,0,"a\x1b[2J\nb",0,1\n')
    output = CliRunner().invoke(app, ["inspect", "odd.csv"], color=True).output
    assert "a\\x1b[2J\\nb" in output
    odd = replace(grid_log(), env_id="\x1b]0;title\x07")
    assert repr(odd).startswith("Dataset(\\x1b]0;title\\x07:")
    with pytest.raises(gym_ope.LogError, match=r"env_id is \\x1b]0;title\\x07,"):
        gym_ope.data.LogWriter("log").append(odd)


def test_a_label_that_the_terminal_cannot_encode_is_spelled_out():
    Path("odd.csv").write_bytes("episode,step,observation,action,reward\n1,0,Zoë,0,1\n".encode())
    assert "Zo\\xeb" in CliRunner(charset="ascii").invoke(app, "inspect odd.csv").stdout
