"""Logs that a release wrote must always open, and the writer must still write the same.

The stored files are never written again: a change that fails here needs a new format number.
"""

import json
import math
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from gym_ope import Dataset, load
from gym_ope.batches import leaf_spaces, take
from gym_ope.data import LogWriter
from gym_ope.data.validation import ARRAY_SPACES
from tests.data.clinic import read, study
from tests.data.logs import assert_same

FORMAT_1 = Path(__file__).parent / "format-1"
FORMAT_2 = Path(__file__).parent / "format-2"
KINDS = Path(__file__).parent / "format-1-kinds"


def counting(space, n_rows=4):
    """A batch of `space` whose numbers count up and wrap around."""
    if isinstance(space, spaces.Dict):
        return {key: counting(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(counting, space))
    values = np.arange(n_rows * math.prod(space.shape)).reshape(n_rows, *space.shape)
    if isinstance(space, spaces.Box):
        return (values / 4 if space.dtype.kind == "f" else values).astype(space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return values % 3 % 2
    return space.start + values % (space.n if isinstance(space, spaces.Discrete) else space.nvec)


def log_of(observation_space, action_space, **options):
    observations = counting(observation_space)
    return Dataset.from_arrays(
        episode=[7, 7, -3],
        observations=take(observations, slice(3)),
        actions=counting(action_space, 3),
        rewards=[0.5, -1, 2],
        next_observations=take(observations, slice(1, 4)),
        terminated=[False, True, False],
        truncated=[False, False, True],
        observation_space=observation_space,
        action_space=action_space,
        **options,
    )


def table_log():
    columns = {
        "patient": ["007", "007", "é"],
        "step": [0, 1, 0],
        "ward": ["icu", "home", "icu"],
        "fever": [True, False, True],
        "pulse": [80.5, 70, 101],
        "drug": ["none", "A", "A"],
        "dose": [0, 0.5, 1],
        "outcome": [0, 1, -1],
    }
    return Dataset.from_dataframe(
        pd.DataFrame(columns),
        episode="patient",
        observations=["ward", "fever", "pulse"],
        action=["drug", "dose"],
        categorical="dose",
        reward="outcome",
    )


LOGS = {
    "discrete": lambda: log_of(
        spaces.Discrete(4, start=-1),
        spaces.Discrete(2, start=5),
        behaviour_probabilities=[[0.25, 0.75], [0, 1], [np.nan] * 2],
        reference_log_propensities=[-0.5, np.nan, np.nan],
        masks=[[True, True], [False, True], [True, True]],
        infos={
            "count": [1, 2, 3],
            "cost": [0.5, np.nan, 1],
            "alive": [True, True, False],
            "ward": ["icu", "", "é"],
            "names": [["a", "b"]] * 3,
            "grid": np.arange(12).reshape(3, 2, 2),
            "picture": np.arange(12, dtype=np.uint8).reshape(3, 2, 2),
        },
        horizon=2,
        env_id="Clinic-v0",
        reward_range=(-np.inf, 2),
    ),
    "box": lambda: log_of(
        spaces.Box(np.float32([-np.inf, 0]), np.float32([9, np.inf])),
        spaces.Box(-9, 9, (2, 2), np.float64),
        log_propensities=[1.5, -2, np.nan],
    ),
    "multi-discrete": lambda: log_of(
        spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32),
        spaces.MultiDiscrete([2, 3], start=[1, -1]),
        masks=np.ones((3, 5)),
    ),
    "multi-binary": lambda: log_of(spaces.MultiBinary([2, 3]), spaces.MultiBinary(2)),
    "image": lambda: log_of(spaces.Box(0, 255, (2, 2, 3), np.uint8), spaces.Box(-1, 1, ())),
    "nested": lambda: log_of(
        spaces.Tuple(
            [
                spaces.Dict(z=spaces.Box(-9, 9, (2,), np.int16), a=spaces.Discrete(2)),
                spaces.Box(0, 9, (2,), np.float16),
                spaces.Box(0, 255, (3,), np.uint8),
                spaces.Box(0, 1, (2,), np.bool_),
            ]
        ),
        spaces.Box(0, 9, (1,), np.int64),
    ),
    "table": table_log,
}


def assert_written_alike(part, stored):
    ours, theirs = pq.read_table(part), pq.read_table(stored)
    assert ours.schema.equals(theirs.schema)
    assert json.loads(ours.schema.metadata[b"gym_ope"]) == json.loads(
        theirs.schema.metadata[b"gym_ope"]
    )
    np.testing.assert_equal(*(table.drop(["episode"]).to_pydict() for table in (ours, theirs)))


@pytest.mark.parametrize("kind", LOGS)
def test_each_kind_of_stored_log_opens(kind):
    assert_same(load(KINDS / kind), LOGS[kind]())


@pytest.mark.parametrize("kind", LOGS)
def test_each_kind_of_log_is_written_as_it_was(tmp_path, kind):
    (stored,) = (KINDS / kind).glob("*.parquet")
    assert_written_alike(LogWriter(tmp_path).append(load(stored)), stored)


def test_the_parts_of_the_format_1_log_are_written_as_they_were(tmp_path):
    first, second = sorted(FORMAT_1.glob("*.parquet"))
    for stored in (first, second):
        assert_written_alike(LogWriter(tmp_path).append(load(stored)), stored)


def test_the_format_2_log_opens_and_is_written_as_it_was(tmp_path):
    assert_same(data := load(FORMAT_2), study())
    assert_written_alike(LogWriter(tmp_path).append(data), *FORMAT_2.glob("*.parquet"))


@pytest.mark.parametrize(
    ("columns", "options", "number"),
    [
        ({"site": [3, 3, 3, 10, 10]}, {"cluster": "site"}, 2),
        ({"step": pd.date_range("2024-01-01", periods=5)}, {}, 2),
        ({"observation": [0, None, 4, 0, 2]}, {}, 2),
        ({"reward": [0, 0, None, 0, 1]}, {"outcome": "reward"}, 2),
        ({}, {"terminated": False}, 2),
        ({"action": [1, 0, 1, 1, None]}, {"terminated": False}, 1),
        ({"reward": [0, 0, 1, 0, 1]}, {"outcome": "reward"}, 1),
    ],
)
def test_only_what_format_1_would_misread_needs_format_2(tmp_path, columns, options, number):
    part = LogWriter(tmp_path).append(data := read(columns, **options))
    assert json.loads(pq.read_metadata(part).metadata[b"gym_ope"])["format"] == number
    assert_same(load(tmp_path), data)


def test_the_stored_logs_cover_every_field_and_kind_of_space():
    logs = [load(FORMAT_2), *(load(KINDS / kind) for kind in LOGS)]
    for field in fields(Dataset):
        values = [getattr(log, field.name) for log in logs]
        assert any(value is not None for value in values), field.name
        if field.default is None or field.default is True:
            assert len({value is field.default for value in values}) == 2, field.name
    observed = {type(leaf) for log in logs for leaf in leaf_spaces(log.observation_space)}
    assert observed == {type(log.action_space) for log in logs} == set(ARRAY_SPACES)
    assert {spaces.Dict, spaces.Tuple} < {type(log.observation_space) for log in logs}


def test_the_format_1_log_opens_whole():
    data = load(FORMAT_1)
    assert data.observation_space == spaces.Dict(
        camera=spaces.Box(0, 255, (1, 2, 1), np.uint8),
        vitals=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-np.inf, 1, (2,))]),
    )
    assert data.action_space == spaces.Discrete(2)
    assert (data.horizon, data.env_id, data.reward_range) == (2, "Clinic-v0", (-1, np.inf))
    assert data.episode_ids.tolist() == ["007", "é"]
    assert data.offsets.tolist() == [0, 2, 3]
    for batch, first in ((data.observations, 0), (data.next_observations, 1)):
        assert batch["camera"].ravel().tolist() == list(range(2 * first, 2 * first + 6))
        assert batch["vitals"][0].tolist() == [1, 2, 3, 1][first : first + 3]
        assert batch["vitals"][1][:, 1].tolist() == [0, 0.25, 0.5, 0.75][first : first + 3]
    assert data.actions.tolist() == [0, 1, 1]
    assert data.rewards.tolist() == [0.5, -1, 2]
    assert data.terminated.tolist() == [False, True, False]
    assert data.truncated.tolist() == [False, False, True]
    assert data.masks.tolist() == [[True, True], [False, True], [True, True]]
    assert data.infos["ward"].tolist() == ["icu", "icu", "home"]
    np.testing.assert_allclose(np.exp(data.log_propensities), [0.25, 1, np.nan])
    np.testing.assert_array_equal(data.behaviour_probabilities[:, 1], [0.75, 1, np.nan])
    np.testing.assert_array_equal(data.reference_log_propensities, [-0.5, np.nan, np.nan])
