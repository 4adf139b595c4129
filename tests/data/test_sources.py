"""What Polars, Arrow, Stata, Excel and SAS write means what it meant there."""

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gym_ope import Dataset, LogError
from tests.data.clinic import CSV, frame, read, read_text
from tests.data.logs import assert_same

DRUGS = ["wait", "drug", "wait", "wait", "drug"]


def polars_table(kind):
    return pl.DataFrame(frame(action=DRUGS).to_dict("list")).cast({"action": kind})


def arrow_table():
    table = pa.table(frame(action=DRUGS))
    return table.set_column(3, "action", table["action"].dictionary_encode())


@pytest.mark.parametrize(
    ("make", "labels"),
    [
        (lambda: polars_table(pl.Categorical), ("drug", "wait")),
        (arrow_table, ("drug", "wait")),
        (lambda: duckdb.from_arrow(arrow_table()), ("drug", "wait")),
        (lambda: polars_table(pl.Enum(["wait", "scan", "drug"])), ("wait", "scan", "drug")),
        (lambda: pa.table(frame(action=pd.Categorical(DRUGS, DRUGS[:2]))), ("wait", "drug")),
    ],
)
def test_a_dictionary_keeps_its_order_only_if_it_has_one(tmp_path, make, labels):
    expected = read({"action": DRUGS}, action_labels=labels)
    assert_same(Dataset.from_dataframe(table := make()), expected)
    path = tmp_path / "log.parquet"
    pq.write_table(table, path) if isinstance(table, pa.Table) else table.write_parquet(str(path))
    assert_same(Dataset.from_table(path), expected)


def stata(folder, columns, labels, **options):
    frame(**columns).to_stata(folder / "log.dta", write_index=False, value_labels=labels)
    return Dataset.from_table(folder / "log.dta", **options)


def test_stata_labels_keep_their_numbers(tmp_path):
    columns = {"action": [3, 0, 2, 2, 0], "observation": [1, 2, 2, 1, 3]}
    labels = {"action": {0: "none", 1: "low", 2: "mid", 3: "high"}}
    labels["observation"] = {1: "icu", 2: "other", 3: "other"}
    data = stata(tmp_path, columns, labels)
    assert_same(data, read(columns), ignore=["layout"])
    assert data.layout.actions[0].labels == ("none", "low", "mid", "high")
    assert data.layout.observations[0].labels == ("0", "icu", "other (2)", "other (3)")
    rule = data.policy_from_rows(lambda rows: np.where(rows["observation"] == "icu", "mid", "none"))
    assert rule(data.observations).tolist() == [2, 0, 0, 2, 0]


def test_a_labelled_next_observation_is_numbered_as_the_observation(tmp_path):
    columns = {"observation": [0, 1, 1, 0, 1], "next_observation": [1, 1, 2, 1, 2]}
    labels = {name: {0: "well", 1: "ill", 2: "dead"} for name in columns}
    assert_same(stata(tmp_path, columns, labels), read(columns), ignore=["layout"])


@pytest.mark.parametrize(
    "labels",
    [
        {"died": {0: "Alive", 1: "Dead"}},
        {"step": {0: "Baseline", 1: "Week 4", 2: "Week 8"}},
        {"step": {0: "Baseline"}},
        {"observation": {0: "no pain", 10: "worst"}},
        {"unused": {0: "other", 1: "other"}},
    ],
)
def test_labelled_outcomes_visits_and_scales_are_their_numbers(tmp_path, labels):
    columns = {"observation": [0, 3, 10, 5, 9], "died": [0, 0, 1, 0, 0], "unused": [0, 1, 0, 1, 1]}
    assert_same(stata(tmp_path, columns, labels, outcome="died"), read(columns, outcome="died"))


def test_a_labelled_no_is_0_and_a_code_for_no_answer_is_no_amount(tmp_path):
    labels = {"lived": {1: "Yes", 2: "No"}}
    data = stata(tmp_path, {"lived": [1, 1, 1, 2, 2]}, labels, outcome="lived")
    assert data.returns().tolist() == [1, 0]
    labels = {"lived": {1: "vivant", 9: "inconnu"}}
    with pytest.raises(LogError, match="Row 4, column 'lived': 'inconnu' is not a finite number"):
        stata(tmp_path, {"lived": [1, 1, 1, 9, 9]}, labels, outcome="lived")


def test_stata_codes_that_labels_cannot_keep_need_a_choice(tmp_path):
    given = {"observation": [-1, 0, 1, 1, 0]}, {"observation": {-1: "down", 0: "flat", 1: "up"}}
    with pytest.raises(LogError, match=r"codes -1 to 1.*categorical=.*continuous="):
        stata(tmp_path, *given)
    assert stata(tmp_path, *given, categorical="observation").observations.tolist()[:2] == [0, 1]
    assert stata(tmp_path, *given, continuous="observation").observations[0] == -1


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_passed_over(tmp_path, state):
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as writer:
        frame(reward=0.0).to_excel(writer, sheet_name="old", index=False)
        frame().to_excel(writer, sheet_name="current", index=False)
    book = openpyxl.load_workbook(path)
    book["old"].sheet_state, book.active = state, 1
    book.save(path)
    assert_same(Dataset.from_table(path), read())


def test_a_table_behind_a_cover_sheet_is_pointed_out(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as writer:
        pd.DataFrame({"Ward report": ["March"]}).to_excel(writer, sheet_name="cover")
        frame().to_excel(writer, sheet_name="rows")
    with pytest.raises(LogError, match=r"first sheet, 'cover'.*\['rows'\], move"):
        Dataset.from_table(path)


def test_a_formula_that_failed_is_no_missing_measurement(tmp_path):
    frame(observation=[0, 1, "#N/A", "#DIV/0!", 2]).to_excel(path := tmp_path / "log.xlsx")
    with pytest.raises(LogError, match=r"Row 5, column 'observation': '#DIV/0!' is not a number\."):
        Dataset.from_table(path)


def test_serial_dates_are_dates():
    dates = pd.Timestamp("2024-03-01 08:10") + pd.to_timedelta([0, 1, 2, 5, 6], unit="D")
    serials = (dates - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    assert_same(read({"step": serials}), read({"step": dates}))


def test_a_dot_is_missing(tmp_path):
    dotted, blank = (read_text(tmp_path, CSV.replace("82.25", mark)) for mark in (".", ""))
    assert_same(dotted, blank)
    with pytest.raises(LogError, match="column 'episode': the value is missing"):
        read({"episode": list("aaa..")})


@pytest.mark.parametrize("episode", ["episode", ["site", "episode"]])
def test_sites_that_differ_in_case_are_one(episode):
    typed, clean = ["St Bo", "ST BO ", "St Bo", "st\xa0bo", "St Bo"], ["St Bo"] * 5
    logs = [read({"site": names}, cluster="site", episode=episode) for names in (typed, clean)]
    assert_same(*logs)
    with pytest.raises(LogError, match="'a' may or may not mean 'A'"):
        read({"site": list("AAAaa")}, cluster="site")
