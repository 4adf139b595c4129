"""The options for records and for the further questions."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import gym_ope
from gym_ope.cli import app
from gym_ope.data.tables.files import read_labelled
from tests.questions.test_questions import chain_log
from tests.questions.worlds import visits

TABLE = "visits.csv --observations level,old --terminated done --infos cost --cluster site"
RULES = """
import numpy as np
from sklearn.linear_model import Ridge

def treat(rows):
    return 1 * (rows["level"] > -0.5)

def spare(rows):
    return rows["action"].where(rows["level"] > -1, 0)

def push(state):
    return 1

def same(states, actions):
    return states

def always(states, actions, after):
    return np.full(len(actions), 7)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_rules.py").write_text(RULES)
    visits(400, 0, steps=3, dropout=0.1)[0].to_csv("visits.csv", index=False)


def run(command):
    return CliRunner().invoke(app, shlex.split(command))


def facts(command):
    result = run(f"{command} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def read():
    return gym_ope.Dataset.from_table(
        "visits.csv", observations=["level", "old"], terminated="done", infos="cost", cluster="site"
    )


def test_evaluate_splits_scores_another_column_and_gives_tails_and_bounds():
    found = facts(
        f"evaluate {TABLE} own_rules:treat --rule --score cost --by old --tails --odds-ratio 1.5"
    )
    data = read()
    own = gym_ope.evaluate(
        data, data.policy_from_rows(lambda r: 1 * (r["level"] > -0.5)), reward="cost"
    )
    assert found["value"] == own.value
    assert found["segments"] == own.by(["old"]).records()
    assert found["tails"]["worst_tenth"] <= found["tails"]["quantiles"]["0.5"]
    assert found["sensitivity"]["bounds"][0] < found["sensitivity"]["bounds"][1]


def test_compare_modifies_usual_care_and_explains(tmp_path):
    found = facts(
        f"compare {TABLE} @usual own_rules:spare --modify --metrics cost --by old --explain "
        "--report out.html"
    )
    costs = {row["name"]: row["value"] for row in found["metrics"]["cost"]}
    assert (
        costs["own_rules:spare"] < costs["@usual"] == pytest.approx(costs["(behaviour)"], rel=0.05)
    )
    (gain,) = (row["gain"] for row in found["rows"] if row["name"] == found["explanation"]["name"])
    assert sum(part["gain"] for part in found["explanation"]["steps"]) == pytest.approx(gain)
    assert "For whom" in (tmp_path / "out.html").read_text(encoding="utf-8")


def test_average_and_plan():
    chain_log(0, 1500).save("long")
    found = facts("evaluate long own_rules:push --average")
    assert found["interval"][0] < 1.6126 < found["interval"][1] < 2.5
    chain_log(0, 5, 100).save("short")
    plan = facts("plan short own_rules:push --width 0.5 --max-loss 0")
    assert plan["current_width"] > plan["width"] == 0.5
    assert plan["episodes"] > 0
    assert sum(plan["shares"].values()) == pytest.approx(1)


def test_what_the_user_knows_reaches_auto():
    command = f"evaluate {TABLE} own_rules:treat --rule"
    assert "Ridge" in facts(f"{command} --learner own_rules:Ridge")["diagnostics"]["method"]
    assert any(
        "Actions move level" in text for text in facts(f"{command} --exogenous level")["warnings"]
    )
    assert "the last 2 actions" in facts(f"{command} --history 2")["diagnostics"]["method"]
    chain_log(0, 5, 100).save("short")
    for name in ("reward", "termination"):
        found = facts(f"evaluate short own_rules:push --{name}-function own_rules:always")
        assert any(f"refutes {name}_function" in text for text in found["warnings"])
    plain = facts(command)["value"]
    assert facts(f"{command} --simulator own_rules:same")["value"] == pytest.approx(plain, abs=0.2)
    Path("doses.csv").write_text("Doses\naction;strength;form\n1;0,5;pill\n\n0;0;none\n")
    assert read_labelled(Path("doses.csv")).loc[1].tolist() == [0.5, "pill"]
    assert facts(f"{command} --action-features doses.csv")["value"] == pytest.approx(plain, abs=0.2)
    assert "belong to Auto" in run(f"{command} --exogenous old --evaluator DR").output
