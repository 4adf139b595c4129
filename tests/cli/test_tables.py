import json
import shlex

import pandas as pd
import pytest
from typer.testing import CliRunner

from gym_ope.cli import app

COLUMNS = "--observations lab --action drug"


@pytest.fixture(autouse=True)
def _tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        (patient, step, f"H{patient % 4}", None if step == 1 else patient / 2, "A", patient % 2)
        for patient in range(8)
        for step in range(2 if patient == 7 else 3)
    ]
    table = pd.DataFrame(rows, columns=["episode", "step", "site", "lab", "drug", "alive"])
    table.to_csv("repeated.csv", index=False)
    table["alive"] = table["alive"].mask(table["episode"] == 7)
    table.to_excel("lost.xlsx", index=False)
    table[table["step"] == 0].drop(columns=["episode", "step"]).to_stata("subjects.dta")


def inspect(line):
    return CliRunner().invoke(app, shlex.split(f"inspect {line} {COLUMNS}"), catch_exceptions=False)


def facts(line):
    result = inspect(f"{line} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_inspect_says_what_was_filled_and_lost():
    found = facts("lost.xlsx --outcome alive --cluster site")
    assert (found["clusters"], found["share_lost"]) == (4, 1 / 8)
    assert found["share_filled"] == {"lab": 8 / 23}


def test_a_repeated_reward_names_both_options():
    result = inspect("repeated.csv --reward alive")
    assert result.exit_code != 0
    assert "--outcome 'alive'" in result.output
    assert "--sum-rewards" in result.output
    assert facts("repeated.csv --outcome alive")["mean_return"] == pytest.approx(0.5)
    assert facts("repeated.csv --reward alive --sum-rewards")["mean_return"] == pytest.approx(
        11 / 8
    )


def test_one_row_for_each_subject():
    assert "--episode ''" in inspect("subjects.dta --outcome alive").output
    found = facts("subjects.dta --episode '' --outcome alive --gaps-in lab")
    assert (found["episodes"], found["horizon"], found["unfinished_episodes"]) == (8, 1, 1)
    assert "(2,)" in found["observation_space"]
