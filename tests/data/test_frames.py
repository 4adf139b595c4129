from datetime import date

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from gym_ope import Dataset, LogError, load
from gym_ope.batches import is_finite_space
from tests.data.clinic import frame, read
from tests.data.logs import SPACES, assert_same, full_log, random_log

DRUGS = ["none", "Saline", "insulin", "none", "none"]


def hours(*values):
    return pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(values, unit="h")


def test_without_ending_columns_last_rows_are_terminal():
    data = read()
    assert data.next_observations.tolist() == [1, 4, 4, 2, 2]
    assert data.terminated.tolist() == [False, False, True, False, True]
    assert data.returns().tolist() == [3, 7]
    assert (data.log_propensities, data.final_observations_known) == (None, False)


@given(st.permutations(range(5)))
def test_the_order_of_rows_does_not_matter(order):
    table = frame(action=DRUGS, propensity=[0.1, 0.2, 0.3, 0.4, 0.5])
    assert_same(Dataset.from_dataframe(table.iloc[order]), Dataset.from_dataframe(table))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"step": hours(0, 4, 8, 50, 54)}, {}),
        ({"step": hours(0, 1, 90, 3, 20)}, {}),
        ({"step": hours(0, 4, 8, 0, 8)}, {"allow_gaps": True}),
        ({"step": [date(2023, month, 1) for month in (1, 2, 3, 7, 8)]}, {}),
        ({"step": pd.to_timedelta([0, 4, 8, 0, 4], unit="h")}, {}),
        ({"step": [1, 2, 3, 1, 2]}, {}),
        ({"step": [0, 1, 2, 3, 4]}, {}),
        ({"step": [0, 4, 8, 0, 4]}, {}),
        ({"step": np.array([0, 1, 60, 0, 7]) + 1_700_000_000}, {}),
        ({"step": None}, {"step": None}),
        ({"reward": None, "gain": range(5)}, {"rewards": "gain", "actions": "action"}),
        ({"observation": [0.0, 1.0, 4.0, 0.0, 2.0], "notes": [None, 1, "x", [], {}]}, {}),
        ({"observation": pd.array([0, 1, 4, 0, 2], "Int64")}, {}),
        ({"action": pd.Categorical([1, 0, 1, 1, 0], [1, 0])}, {}),
    ],
)
def test_equivalent_tables_give_one_log(columns, options):
    assert_same(read(columns, **options), read(), ignore=["times"])


def test_only_dates_give_times():
    times = read({"step": hours(8, 4, 0, 50, 54)}).times
    assert times.tolist() == [1_704_067_200 + 3600 * hour for hour in (0, 4, 8, 50, 54)]
    assert read({"step": pd.to_timedelta([0, 4, 8, 0, 4], unit="h")}).times is read().times is None


@pytest.mark.parametrize("convert", [pa.table, pl.from_arrow, duckdb.from_arrow])
def test_any_frame_that_speaks_arrow_is_read(convert):
    columns = {
        "action": DRUGS,
        "observation": [0, None, 4, 0, 2],
        "ill": [True, None] + [False] * 3,
    }
    columns["step"] = [date(2023, month, 1) for month in (1, 2, 3, 7, 8)]
    options = {"observations": ["observation", "ill"]}
    other = convert(pa.table(frame().to_dict("list") | columns))
    assert_same(Dataset.from_dataframe(other, **options), read(columns, **options))


def test_columns_may_be_in_the_index_and_ids_may_span_columns():
    assert_same(Dataset.from_dataframe(frame().set_index(["episode", "step"])), read())
    data = read({"stay": [1, 1, 2, 1, 1], "step": [0, 1, 0, 0, 1]}, episode=["episode", "stay"])
    assert data.episode_ids.tolist() == ["a/1", "a/2", "b/1"]


def test_whole_numbers_keep_their_values():
    data = read({"observation": [7, 900, 7, 7, 8], "action": [1, 3, 1, 1, 3]})
    assert (data.observation_space, data.action_space) == (spaces.Discrete(901), spaces.Discrete(4))
    assert (data.observations[1], data.actions.tolist()) == (900, [1, 3, 1, 1, 3])
    assert read({"action": [-1, 1, 0, 0, 0]}).action_space == spaces.Discrete(3, start=-1)


@pytest.mark.parametrize(
    ("values", "options", "numbers", "count"),
    [
        (DRUGS, {}, [1, 2, 0, 1, 1], 3),
        (DRUGS, {"action_labels": ["none", "other", "saline", "insulin"]}, [0, 2, 3, 0, 0], 4),
        (DRUGS, {"categories": {"action": ["Saline", "none", "insulin"]}}, [1, 0, 2, 1, 1], 3),
        (pd.Categorical(DRUGS, ["none", "insulin", "Saline"]), {}, [0, 2, 1, 0, 0], 3),
        ([True] * 5, {}, [1] * 5, 2),
        ([0, 500, 250, 0, 0], {"action_labels": np.array([0, 250, 500])}, [0, 2, 1, 0, 0], 3),
        ([0.5, 0.0, 1.0, 0.5, 0.5], {"categorical": "action"}, [1, 0, 2, 1, 1], 3),
        (["NA", "Aa", "AA", "NA", "NA"], {"action_labels": ["AA", "Aa", "NA"]}, [2, 1, 0, 2, 2], 3),
    ],
)
def test_named_actions_are_numbered_predictably(values, options, numbers, count):
    data = read({"action": values}, **options)
    assert (data.actions.tolist(), data.action_space) == (numbers, spaces.Discrete(count))


def test_several_action_columns_are_numbered_with_the_first_slowest():
    columns = {"fluid": [0, 2, 1, 0, 0]}
    data = read(columns, action=["action", "fluid"])
    assert (data.actions.tolist(), data.action_space) == ([3, 2, 4, 3, 0], spaces.Discrete(6))
    data = read(columns, action=["action", "fluid"], action_space=spaces.MultiDiscrete([2, 3]))
    assert data.actions[1].tolist() == [0, 2]


def test_features_give_finite_spaces_where_they_can():
    columns = {"ward": list("xyxxz"), "pulse": [60, 180, 72, 80, 91], "mask": [0, 1, 0, 0, 1]}
    finite = read(columns, observations=["ward", "observation", "mask"])
    assert finite.observation_space == spaces.MultiDiscrete([3, 5, 2])
    assert (finite.observations[4].tolist(), finite.masks) == ([2, 2, 1], None)
    measured = read(columns, observations=["pulse", "observation"])
    assert measured.observation_space == spaces.Box(-np.inf, np.inf, (2,), np.float64)
    mixed = read(columns, observations=["ward", "pulse"])
    assert mixed.observation_space["ward"] == spaces.Discrete(3)
    assert mixed.observations["pulse"].tolist() == columns["pulse"]
    both = {"observations": ["ward", "pulse"], "categorical": ["pulse"]}
    assert is_finite_space(read(columns, **both).observation_space)
    assert isinstance(read(continuous="observation").observation_space, spaces.Box)


def test_flags_are_the_same_as_text_and_as_booleans():
    flags, options = [True, False, True, True, False], {"observations": ["flag", "reward"]}
    columns = {"reward": np.arange(5) / 2}
    data = read({**columns, "flag": flags}, **options)
    assert data.observations[:, 0].tolist() == flags
    assert_same(read({**columns, "flag": [str(flag).upper() for flag in flags]}, **options), data)


def test_measurements_with_a_unit_do_not_pass_for_labels():
    table = pd.DataFrame({"episode": range(40), "step": 0, "action": 0, "reward": 0})
    table["observation"] = [f"{weight} kg" for weight in range(50, 90)]
    with pytest.raises(LogError, match="'50 kg' looks like a measurement"):
        Dataset.from_dataframe(table)
    assert Dataset.from_dataframe(table, categorical="observation").observation_space.n == 40


def test_a_column_of_vectors_fills_a_box():
    vectors = np.linspace(0, 1, 10, dtype=np.float32).reshape(5, 2)
    data = read({"observation": list(vectors)}, observation_space=spaces.Box(0, 1, (2,)))
    np.testing.assert_array_equal(data.observations, vectors, strict=True)


@pytest.mark.parametrize("options", [{"terminated": False}, {"truncated": "cut"}])
def test_a_cut_off_last_row_is_a_step_that_repeats_its_observation(options):
    data = read({"cut": [0, 0, 1, 0, 1]}, **options)
    assert (data.lengths.tolist(), data.finished.tolist()) == ([3, 2], [True, False])
    assert (data.observations[-1], data.next_observations[-1], data.rewards[-1]) == (2, 2, 4)
    assert data.truncated.tolist() == [False] * 4 + [True]
    assert not data.final_observations_known
    alone = read(
        {"cut": [0, 1, 1, 0, 1], "episode": list("aacbb"), "step": [0, 1, 0, 0, 1]}, **options
    )
    assert alone.lengths.tolist() == [2, 2, 1]


def test_a_last_row_that_neither_column_marks_is_truncated():
    data = read({"terminated": [0, 0, 1, 0, 0], "truncated": [0] * 5})
    assert data.truncated.tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("blank", ["action", "reward"])
@pytest.mark.parametrize("options", [{"terminated": False}, {"truncated": "cut"}])
def test_an_incomplete_last_row_only_supplies_the_final_observation(options, blank):
    data = read({"cut": [0, 0, 1, 0, 1], blank: [0, 1, 2, 3, None]}, **options)
    assert (data.lengths.tolist(), data.finished.tolist()) == ([3, 1], [True, False])
    assert (data.next_observations[-1], data.truncated[-1]) == (2, True)
    assert data.returns().tolist() == [3]
    assert not read({"cut": [0, 0, 1, 0, 1]}, horizon=9, **options).finished.any()


def test_next_observations_may_hold_new_labels_and_be_blank_at_the_end():
    columns = {"observation": list("xyyxx"), "next_observation": ["y", "y", None, "x", "w"]}
    data = read({**columns, "terminated": ["no", "no", "YES", "no", "no"]})
    assert data.observations.tolist() == [1, 2, 2, 1, 1]
    assert data.next_observations.tolist() == [2, 2, 2, 1, 0]
    assert data.truncated.tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("cut", [[0, 0, None, 0, 1], [0, 0, None, 1, None]])
def test_a_closing_row_may_hold_only_the_final_observation(cut):
    columns = {"action": [1, 0, None, 1, None], "reward": [0, 1, None, 3, None], "truncated": cut}
    data = read(columns, final_observation_row=True)
    assert (data.next_observations.tolist(), data.final_observations_known) == ([1, 4, 2], True)
    assert data.terminated.tolist() == [False, True, False]
    assert data.truncated.tolist() == [False, False, True]


@pytest.mark.parametrize("kind", ["discrete", "box", "scalar", "nested", "full"])
def test_to_dataframe_round_trips_with_no_keywords(tmp_path, kind):
    data = random_log(kind=kind) if kind in SPACES else full_log()
    assert_same(Dataset.from_dataframe(data.to_dataframe()), data)
    data.to_dataframe().to_parquet(tmp_path / "table.parquet")
    assert_same(Dataset.from_table(tmp_path / "table.parquet"), data)


def test_names_and_labels_survive_storage_and_come_back(tmp_path):
    columns = {"action": DRUGS, "ill": [True, False, True, True, True], "site": ["01"] * 5}
    data = read(
        columns, observations=["ill", "step"], action=["action", "observation"], infos="site"
    )
    data.save(tmp_path)
    table = load(tmp_path).to_dataframe()
    assert (table["action"].tolist(), table["ill"].tolist()) == (DRUGS, columns["ill"])
    assert table["info_site"].tolist() == columns["site"]
    assert_same(Dataset.from_dataframe(table), data)


def test_an_exported_frame_may_be_edited():
    table = random_log(kind="box").to_dataframe().drop(columns="propensity")
    assert Dataset.from_dataframe(table).log_propensities is None
    data = Dataset.from_dataframe(table.assign(propensity=1.0), observations=["observation_1"])
    assert (data.observations.shape, data.log_propensities.tolist()) == ((6, 1), [0] * 6)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"reward": [0, 1, 2, None, 4]}, {}, "Row 3, column 'reward': the value is missing"),
        ({"episode": ["a", "a", None, "b", "b"]}, {}, "Row 2, column 'episode': .* missing"),
        ({"episode": ["a", "a", "A", "b", "b"]}, {}, "Row 2, column 'episode': .*letter case"),
        ({"episode": ["a"] * 3 + ["b" * 201] * 2}, {}, "Row 3, .*longer than 200 characters"),
        ({"action": ["x", "", "y", "x", "x"]}, {}, "Row 1, column 'action': .* missing"),
        ({"action": ["x", "N/A", "y", "x", "x"]}, {}, "Row 1, .*'N/A'.*categories="),
        ({"observation": ["m", "M", "m", "f", "f"]}, {}, "Row 1, .*may or may not mean 'm'"),
        ({"observation": [1, 2, "high", 3, 4]}, {}, "Row 2, .*not a number.*categorical="),
        ({"observation": ["5%", "6%", "7%", "5%", "5%"]}, {}, "Row 0, .*not a number"),
        ({"observation": ["[0.1 0.2]"] * 5}, {}, "Row 0, .*several values.*own column"),
        ({"observation": [[1, 2]] * 4 + [[1]]}, {}, "several values"),
        ({"observation": [1, 2, np.inf, 3, 4]}, {}, "Row 2, .*not a finite number"),
        ({"next_observation": [None, np.inf, 1, 1, 1]}, {}, "Row 1, column 'next_observation'"),
        ({"observation": [None] * 5}, {}, "Column 'observation' is empty"),
        ({"site": list("xxyzz")}, {"cluster": "site"}, "Row 2. .*changes from 'x' to 'y'"),
        ({"site": [1, 1, 1, None, 2]}, {"cluster": "site"}, "Row 3, column 'site': .* missing"),
        ({"episode": ["A b"] * 3 + ["A\xa0b"] * 2}, {}, "Row 3, .*space is stored"),
        ({"episode": None}, {}, "no column 'episode'.*episode=None"),
        ({}, {"reward": "reward", "outcome": "reward"}, "named twice"),
        ({"step": [0, 1, 1, 0, 1]}, {}, r"Row 2, column 'step': .*duplicate of step 1 \(row 1\)"),
        ({"step": [0, 1, 3, 0, 1]}, {}, "Row 2, column 'step': episode 'a' has a gap.*allow_gaps"),
        ({"step": [0, 1, 2, 1, 2]}, {}, "Row 3, column 'step': episode 'b' has a gap before"),
        ({"step": hours(0, 4, 8, 0, 8)}, {}, "Row 4, column 'step': episode 'b' has a gap"),
        ({"step": None}, {}, "no column 'step'.*step=None"),
        ({"terminated": [0, 0, 1, 0, "maybe"]}, {}, "Row 4, .*neither true nor false"),
        ({"terminated": [0, 1, 1, 0, 1]}, {}, "Row 1. In episode 'a', step 1: .*steps follow"),
        ({"step": [2, 1, 0, 0, 1], "propensity": [7, 1, 1, 1, 1]}, {}, "Row 0. .*step 2: .* is 7"),
        ({"action": DRUGS}, {"action_labels": ["none", "saline"]}, "Row 2, .*not among"),
        ({"action": DRUGS}, {"action_labels": ["none", "none"]}, "each label once"),
        ({"action": DRUGS}, {"action_space": spaces.Discrete(4)}, "do not fill action_space"),
        ({"action": [0, 1, 10**9, 0, 0]}, {}, "the limit is 10,000"),
        ({"action": [0.5] * 5}, {}, "categorical=.*continuous="),
        ({}, {"observation_space": spaces.Box(0, 1, (2,))}, "holds 2 numbers"),
        ({}, {"observations": ["action"]}, "named twice"),
        ({}, {"reward": "gain"}, "no column 'gain'.*`reward=`.*'episode', 'step'"),
        ({}, {"categorical": ["wrad"]}, "no column 'wrad'"),
    ],
)
def test_a_fault_is_named_with_its_row_and_column(columns, options, message):
    with pytest.raises(LogError, match=message):
        read(columns, **options)


def test_a_wrong_call_is_explained():
    with pytest.raises(TypeError, match=r"no keyword 'patient'. Choose from: episode, step"):
        read(patient="episode")
    with pytest.raises(TypeError, match="from_table"):
        Dataset.from_dataframe("clinic.csv")
    with pytest.raises(LogError, match="The table is empty"):
        Dataset.from_dataframe(frame()[:0])
    with pytest.raises(LogError, match="10,001 columns"):
        Dataset.from_dataframe(pd.DataFrame(np.zeros((1, 10_001))))


@pytest.mark.parametrize("suffixes", [["0", "1", "3", "12"], ["0", "1_0", "1_1", "2"]])
def test_a_gap_in_numbered_columns_drops_none(suffixes):
    columns = {f"observation_{suffix}": place + 0.5 for place, suffix in enumerate(suffixes)}
    rest = {"episode": [0], "step": 0, "action": 0, "reward": 1, "observation_time": 9.5}
    data = Dataset.from_dataframe(pd.DataFrame(rest | dict(reversed(columns.items()))))
    assert data.observations.tolist() == [[0.5, 1.5, 2.5, 3.5]]
