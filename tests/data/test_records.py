"""Gaps, outcomes, clusters and totals, as real records have them."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from gym_ope import Dataset, LogError, load
from gym_ope.data import Column, LogWriter
from gym_ope.data.header import fingerprint
from gym_ope.data.pieces import plan_pieces
from gym_ope.data.summary import describe_log
from tests.data.clinic import frame, read, study
from tests.data.logs import assert_same, random_log

FEATURES = ["lab", "ward"]


def gappy(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 7, 12)
    count = lengths.sum()
    table = pd.DataFrame(
        {
            "episode": np.repeat(range(12), lengths),
            "step": np.concatenate([range(length) for length in lengths]),
            "lab": rng.normal(size=count),
            "ward": rng.choice(["general", "icu", "theatre"], count),
        }
    )
    table[FEATURES] = table[FEATURES].mask(rng.random((count, 2)) < 0.4)
    return table.assign(action=0, reward=0)


def carried(table, name):
    measured = sorted(table[name][table["step"] == 0].dropna())
    usual = (
        measured[(len(measured) - 1) // 2] if name == "lab" else max(measured, key=measured.count)
    )
    for step, value in zip(table["step"], table[name], strict=True):
        if step == 0:
            latest, missing_for = usual, 0
        latest, missing_for = (latest, missing_for + 1) if pd.isna(value) else (value, 0)
        yield latest, missing_for


def exported(table):
    return Dataset.from_dataframe(table, observations=FEATURES).to_dataframe()


@pytest.mark.parametrize("seed", range(10))
def test_gaps_are_filled_as_a_plain_loop_fills_them(seed):
    table = gappy(seed)
    data = Dataset.from_dataframe(table.sample(frac=1, random_state=seed), observations=FEATURES)
    found = data.to_dataframe()
    for name in FEATURES:
        pairs = zip(found[name], found[f"{name}_missing_for"], strict=True)
        assert list(pairs) == list(carried(table, name))
    assert data.filled == table[FEATURES].isna().mean().to_dict()
    later = table.groupby("episode")[FEATURES].shift(-1).add_prefix("next_")
    assert_same(Dataset.from_dataframe(table.join(later), observations=FEATURES), data)


@pytest.mark.parametrize("seed", range(10))
def test_a_later_row_never_changes_an_earlier_step(seed):
    table = gappy(seed)
    changed, early = table.copy(), table["step"] < 2
    changed.loc[~early, FEATURES] = [99.5, "theatre"]
    before, after = exported(table), exported(changed)
    for name in FEATURES:
        counter = f"{name}_missing_for"
        assert before[counter][early].equals(after[counter][early])
        measured = before[counter] <= before["step"]
        assert before[name][early & measured].equals(after[name][early & measured])
        assert after[name][~measured & early].nunique() == 1


def test_counters_follow_the_users_columns_and_rules_see_them():
    data = read({"observation": [3, None, "NA", 0, 2]}, observations=["observation", "step"])
    assert data.layout.observations[2] == Column("observation_missing_for", gaps_in="observation")
    assert data.observation_space == spaces.Box(-np.inf, np.inf, (3,), np.float64)
    assert data.observations[2].tolist() == [3, 2, 2]
    stale = data.policy_from_rows(lambda rows: rows["observation_missing_for"] > 1)
    assert stale(data.observations).tolist() == [0, 0, 1, 0, 0]
    assert study().observation_space["pulse_missing_for"].shape == ()


def test_a_counter_avoids_the_name_of_another_column():
    columns = {"lab": [1, None, 2, 3, 4], "Lab missing for": [7] * 5}
    data = read(columns, observations=list(columns))
    assert data.layout.counters == {"lab": "lab_missing_for2"}
    assert_same(Dataset.from_dataframe(data.to_dataframe()), data)


def test_stated_next_observations_share_their_gaps_with_the_following_row():
    columns = {"lab": [1, None, None, 5, 6], "next_lab": [2, None, None, None, 7]}
    data = read(columns | {"next_step": [1, 2, 3, 1, 2]}, observations=["lab", "step"])
    assert data.observations[:, ::2].tolist() == [[1, 0], [2, 0], [2, 1], [5, 0], [6, 0]]
    assert data.next_observations[:, ::2].tolist() == [[2, 0], [2, 1], [2, 2], [6, 0], [7, 0]]


def test_a_listed_label_is_no_gap():
    columns = {"observation": ["EU", "NA", None, "EU", "EU"]}
    data = read(columns, categories={"observation": ["EU", "NA"]})
    assert data.observations["observation"].tolist() == [0, 1, 1, 0, 0]
    assert (data.filled, read(columns).filled) == ({"observation": 0.2}, {"observation": 0.4})


def test_a_given_space_gains_no_column(tmp_path):
    read({"observation": [3, None, 4, None, 2]}, observation_space=spaces.Discrete(5)).save(
        tmp_path
    )
    data = load(tmp_path)
    assert data.observations.tolist() == [3, 3, 4, 3, 2]
    assert (data.filled, data[1].filled) == ({"observation": 0.4}, {"observation": 0.5})


def test_tables_with_gaps_in_different_columns_join_as_the_error_says(tmp_path):
    whole, broken = [0.5, 1, 2, 3, 4], [0.5, None, 2, 3, 4]
    tables = [{"x": whole, "y": broken}, {"x": broken, "y": whole}]
    first, second = (read(table, observations=["x", "y"]) for table in tables)
    first.save(tmp_path)
    with pytest.raises(LogError, match=r"gaps_in=\['x', 'y'\]"):
        Dataset.concatenate([first, second])
    with pytest.raises(LogError, match=r"gaps_in=\['x', 'y'\]"):
        LogWriter(tmp_path).append(second)
    logs = [read(table, observations=["x", "y"], gaps_in=["x", "y"]) for table in tables]
    assert Dataset.concatenate(logs).filled == {"x": 0.1, "y": 0.1}


@pytest.mark.parametrize(
    ("values", "returns", "bounds"),
    [
        ([None, None, 2.5, None, -1], [2.5, -1], None),
        ([0, 0, 2.5, 0, 0], [2.5, 0], None),
        ([2.5, None, 2.5, -1, -1], [2.5, -1], None),
        (["Yes", "yes", "yes", "no", "NO"], [1, 0], (0, 1)),
        (["no", "", "yes", "", "no"], [1, 0], (0, 1)),
        ([None, None, False, True, True], [0, 1], (0, 1)),
        ([1, 1, 1, 0, 0], [1, 0], (0, 1)),
    ],
)
def test_an_outcome_is_paid_once(values, returns, bounds):
    data = read({"result": values}, outcome="result")
    assert data.rewards.tolist() == [0, 0, returns[0], 0, returns[1]]
    assert (data.reward_range, data.rewards_known) == (bounds, None)
    both = read({"result": values}, outcome="result", reward="reward")
    assert (both.returns().tolist(), both.reward_range) == ([3 + returns[0], 7 + returns[1]], None)


@pytest.mark.parametrize(
    ("columns", "terminated", "finished", "known"),
    [
        ({"result": [0, 0, 1, 0, None]}, [1, 0], [1, 0], None),
        ({"result": [0, 0, None, 0, 1]}, [1, 1], [0, 1], [1, 1, 0, 1, 1]),
        (
            {"result": [1, 1, 1, None, None], "terminated": [0, 0, 1, 0, 1]},
            [1, 1],
            [1, 0],
            [1] * 4 + [0],
        ),
        ({"result": [0, 0, 1, 0, 0], "terminated": [0, 0, 1, 0, 0]}, [1, 0], [1, 0], None),
    ],
)
def test_a_blank_outcome_is_lost(columns, terminated, finished, known):
    data = read(columns, outcome="result")
    assert data.terminated[[2, 4]].tolist() == terminated
    assert (data.finished.tolist(), data.returns().tolist()) == (finished, [1])
    np.testing.assert_equal(data.rewards_known, known)
    assert replace(data, rewards_known=None).finished.tolist() == terminated


@pytest.mark.parametrize("values", [[None, None, 5, None, 6], [0, 5, None, 6, None]])
def test_an_outcome_may_stand_on_or_before_a_closing_row(values):
    data = read({"result": values}, outcome="result", final_observation_row=True)
    assert (data.rewards.tolist(), data.returns().tolist()) == ([0, 5, 6], [5, 6])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"result": [1, 1, 0, 0, 0]}, "Row 0, column 'result': 1 conflicts with 0 in row 2"),
        ({"result": [1, 0, 1, 0, 0]}, "Row 1, .*0 conflicts with 1"),
        ({"result": [0, 0, 1, 1, None]}, "Row 3, .*conflicts with a blank in row 4"),
        ({"result": [0, 0, 1, 1, 1], "terminated": [0, 0, 1, 0, 0]}, "Row 4, .*marked as cut off"),
        ({"result": ["", "", "alive", "", "dead"]}, "Row 2, .*'alive'.*yes or no"),
        ({"result": ["", "", "yes", "", "maybe"]}, "Row 4, .*neither true nor false"),
        ({"result": [None] * 5}, "'result' is empty"),
    ],
)
def test_a_doubtful_outcome_is_named(columns, message):
    with pytest.raises(LogError, match=message):
        read(columns, outcome="result")


def test_a_repeated_outcome_is_not_summed_unasked():
    table = frame(
        episode=np.repeat(range(6), 3), step=[0, 1, 2] * 6, observation=0, action=0, reward=0
    )
    table["reward"] = table["episode"] % 2
    with pytest.raises(LogError, match=r"outcome='reward'.*sum_rewards=True"):
        Dataset.from_dataframe(table)
    assert Dataset.from_dataframe(table, outcome="reward").returns().mean() == 0.5
    summed = Dataset.from_dataframe(table, sum_rewards=True)
    assert Dataset.from_dataframe(summed.to_dataframe()).returns().mean() == 1.5
    assert Dataset.from_dataframe(table.assign(reward=-1)).returns().mean() == -3
    assert Dataset.from_dataframe(table[:6]).returns().tolist() == [0, 3]  # chance explains it


def subjects(*foot):
    rows = [["Ann", 50, 1, 2.5], ["Bo", 61, 0, None], ["Cy", 72, 1, 4], *foot]
    table = pd.DataFrame(rows, columns=["name", "age", "action", "gain"])
    return Dataset.from_dataframe(
        table, episode=None, observations="age", outcome="gain", reward_range=(1, 9)
    )


def test_one_row_for_each_subject():
    data = subjects()
    assert (data.horizon, data.terminated.all(), data.returns().tolist()) == (1, True, [2.5, 4])
    assert (data.rewards.tolist(), data.rewards_known.tolist()) == ([2.5, 0, 4], [1, 0, 1])
    assert len(subjects(["Di", 40, 1, 6.5])) == 4


@pytest.mark.parametrize(
    "foot",
    [
        [["TOTAL:", 61, 1, 3]],
        [["Grand total (n=3)", 61, 1, 3], ["Mean", 61, 1, 3]],
        [[None, None, None, 6.5]],
        [[None, 183, 2, 6.5]],
    ],
)
def test_a_totals_row_is_never_a_subject(foot):
    with pytest.raises(LogError, match="Row 3 is a totals row"):
        subjects(*foot)


def test_a_label_that_reads_total_is_no_totals_row():
    assert read({"action": ["total", "part", "part", "part", "total"]}).n_steps == 5
    assert read({"action": ["part"] * 4 + ["total"]}, action_labels=["part", "total"]).n_steps == 5
    with pytest.raises(LogError, match="Row 4 is a totals row"):
        read({"episode": [*"aaab", None], "reward": [0, 1, 2, 3, 6]})


def test_a_study_survives_every_round_trip(tmp_path):
    data = study()
    assert data.clusters.tolist() == ["north"] * 3 + ["south-west"] * 2 + ["north"]
    assert_same(pickle.loads(pickle.dumps(data)), data)
    assert_same(again := Dataset.from_dataframe(data.to_dataframe()), data)
    assert again.layout.names["cluster"] == data.layout.names["cluster"] == "site"
    assert Dataset.from_dataframe(data.to_dataframe(), outcome="survived").returns().tolist() == [1]
    assert_same(Dataset.concatenate(data), data)
    for episode in data:
        LogWriter(tmp_path).append(episode)
    assert_same(load(tmp_path), data)
    assert_same(plan_pieces(tmp_path)[0].read(), data)
    assert data[:2].rewards_known is None


def test_a_pickle_from_before_the_new_fields_opens():
    data, old = random_log(), Dataset.__new__(Dataset)
    new = ("clusters", "times", "rewards_known")
    old.__setstate__({name: value for name, value in vars(data).items() if name not in new})
    assert_same(old, data)


def test_the_fingerprint_follows_clusters_but_not_their_storage(tmp_path):
    data = study()[[0, 2]]
    data.save(tmp_path)
    assert fingerprint(load(tmp_path)) == fingerprint(data)
    assert fingerprint(replace(data, clusters=None)) != fingerprint(data)


def test_episodes_with_no_cluster_stay_apart_in_a_joined_log():
    joined = Dataset.concatenate([random_log(clusters=[7] * 6), random_log()])
    assert joined.clusters[joined.offsets[:-1]].tolist() == [
        *["7"] * 3,
        *(f"episode {number}" for number in (3, 4, 5)),
    ]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"clusters": [1, 2, 1, 1, 1, 1]}, "episode 0, step 1: the cluster changes from 1 to 2"),
        ({"clusters": [1, 1, 1, None, 1, 1]}, "Row 3 has no cluster id"),
        ({"clusters": [*"aaa", "", *"bb"]}, "episode 1, step 0: the cluster is blank"),
        ({"rewards_known": [1, 0, 1, 1, 1, 1]}, "step 1: .*does not end there"),
        ({"times": [np.inf] * 6}, "the time is infinite"),
    ],
)
def test_arrays_are_checked(columns, message):
    with pytest.raises(LogError, match=message):
        random_log(**columns)


def test_a_log_says_what_was_filled_and_lost():
    assert repr(study()) == (
        "Dataset(3 episodes (2 unfinished, 67%), 6 steps, horizon 3, no propensities, "
        "2 clusters, 50% of pulse filled)"
    )
    facts = describe_log(study())
    assert (facts["lost"], facts["clusters"], facts["filled"]) == (
        "67% of episodes",
        2,
        "pulse 50%",
    )
