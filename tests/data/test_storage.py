import json
import re
import shutil
import tracemalloc
from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from gym_ope import Dataset, LogError, load
from gym_ope.data import LogWriter, load_parts, parquet
from gym_ope.data.pieces import plan_pieces
from tests.data.logs import SPACES, assert_same, full_log, random_log


@pytest.mark.parametrize("kind", SPACES)
def test_every_space_round_trips(tmp_path, kind):
    data = random_log(kind=kind)
    data.save(tmp_path / "a" / "log")
    assert_same(load(tmp_path / "a" / "log"), data)


def test_every_optional_field_round_trips(tmp_path):
    full_log().save(tmp_path)
    assert_same(load(tmp_path), full_log())


def test_images_in_several_row_groups_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 10_000)
    data = random_log(kind="image", infos={"grid": np.arange(24).reshape(6, 2, 2)})
    assert pq.read_metadata(LogWriter(tmp_path).append(data)).num_row_groups > 1
    assert_same(load(tmp_path), data)


def test_a_saved_slice_keeps_its_horizon(tmp_path):
    data = random_log(terminated=np.zeros(6))[1:]
    data.save(tmp_path)
    assert_same(load(tmp_path), data)
    assert not load(tmp_path).finished.any()


def test_pandas_and_duckdb_read_a_log_of_unlike_parts(tmp_path):
    logs = [random_log(kind="nested", propensities=None), random_log(kind="nested", seed=1)]
    for log in logs:
        LogWriter(tmp_path).append(log)
    data = Dataset.concatenate(logs)
    frame = pd.read_parquet(tmp_path)
    np.testing.assert_array_equal(frame["reward"], data.rewards)
    np.testing.assert_array_equal(frame["log_propensity"], data.log_propensities)
    assert frame["observation"][7]["velocity"].tolist() == data.observations["velocity"][7].tolist()
    query = f"SELECT sum(reward) FROM '{tmp_path}/*.parquet' GROUP BY episode ORDER BY episode"
    np.testing.assert_allclose(np.ravel(duckdb.sql(query).fetchall()), data.returns())


def test_a_part_holds_only_plain_columns_and_json(tmp_path):
    schema = pq.read_schema(LogWriter(tmp_path).append(full_log()))
    assert list(schema.metadata) == [b"gym_ope"]
    header = json.loads(schema.metadata[b"gym_ope"], parse_constant=pytest.fail)
    assert (header["format"], header["horizon"], header["env_id"]) == (1, 4, "Clinic-v0")
    assert not re.search("binary|extension", str(schema.types))


def test_reopening_appends_and_saving_never_overwrites(tmp_path):
    first, second = random_log(seed=1), random_log((5, 1), seed=2)
    first.save(tmp_path)
    with pytest.raises(LogError, match=r"already holds a log.*append"):
        second.save(tmp_path)
    LogWriter(tmp_path).append(second)
    assert_same(load(tmp_path), Dataset.concatenate([first, second]))
    assert [part.horizon for part in load_parts(tmp_path)] == [5, 5]


@pytest.mark.parametrize("changes", [{"kind": "box"}, {"horizon": 9}, {"env_id": "Other-v0"}])
def test_episodes_of_another_env_are_kept_out(tmp_path, changes):
    random_log().save(tmp_path / "log")
    with pytest.raises(LogError, match="do not match the log"):
        LogWriter(tmp_path / "log").append(random_log(**changes))
    stray = LogWriter(tmp_path / "other").append(random_log(**changes))
    shutil.copy(stray, tmp_path / "log")
    with pytest.raises(LogError, match=f"{stray.name} does not match"):
        load(tmp_path / "log")


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:40] + bytes([content[40] ^ 1]) + content[41:],
        lambda content: content.replace(b'"horizon": null', b'"horizon": 1000'),
    ],
)
def test_a_damaged_part_is_named(tmp_path, damage):
    parts = [LogWriter(tmp_path).append(random_log(seed=seed)) for seed in range(3)]
    parts[1].write_bytes(damage(parts[1].read_bytes()))
    with pytest.raises(LogError, match=f"{parts[1].name} is damaged.*move it out"):
        load(tmp_path)
    parts[1].unlink()
    assert len(load(tmp_path)) == 6


def test_what_is_not_a_log_is_explained(tmp_path):
    with pytest.raises(LogError, match="There is no log"):
        load(tmp_path / "absent")
    with pytest.raises(LogError, match="is empty"):
        load(tmp_path)
    pd.DataFrame({"reward": [1]}).to_parquet(tmp_path / "table.parquet")
    with pytest.raises(LogError, match=r"table.parquet is not part of .*from_table"):
        load(tmp_path)
    with pytest.raises(LogError, match="is a file"):
        random_log().save(tmp_path / "table.parquet")


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(parquet, "_describe", lambda _: {"format": 3})
        random_log().save(tmp_path)
    with pytest.raises(LogError, match=r"log format 3.*Upgrade"):
        load(tmp_path)


def test_memory_follows_one_part_and_not_the_log(tmp_path):
    part = random_log([40], "image")

    def peak(path, count):
        tracemalloc.start()
        writer = LogWriter(path)
        for _ in range(count):
            writer.append(part)
        assert sum(data.n_steps for data in load_parts(path)) == 40 * count
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    peak(tmp_path / "warm-up", 1)
    assert peak(tmp_path / "long", 30) < 1.5 * peak(tmp_path / "short", 3)


def test_a_writer_checks_against_the_log_that_is_there_now(tmp_path):
    writer = LogWriter(tmp_path / "log")
    writer.append(random_log())
    with pytest.raises(LogError, match="do not match"):
        writer.append(random_log(kind="box"))
    shutil.rmtree(tmp_path / "log")
    random_log(kind="box").save(tmp_path / "log")
    with pytest.raises(LogError, match="do not match"):
        writer.append(random_log())
    writer.append(random_log(kind="box"))
    assert len(load(tmp_path / "log")) == 6


def test_a_large_part_is_decoded_a_row_group_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 100_000)
    data = random_log([5] * 100, "image")
    data.save(tmp_path)
    held = []
    monkeypatch.setattr(parquet, "_whole", lambda c: held.append(c.nbytes) or c.combine_chunks())
    assert_same(load(tmp_path), data)
    assert max(held) < data.observations.nbytes / 10


@pytest.mark.parametrize("name", ["Copy of {}.parquet", "{} (1).parquet"])
def test_a_copied_part_counts_once(name, tmp_path):
    part = LogWriter(tmp_path).append(random_log())
    LogWriter(tmp_path).append(random_log(seed=1))
    before = load(tmp_path)
    part.with_name(name.format(part.stem)).write_bytes(part.read_bytes())
    assert_same(load(tmp_path), before)
    assert sum(piece.n_steps for piece in plan_pieces(tmp_path)) == before.n_steps


def test_an_append_that_would_not_read_back_writes_nothing(tmp_path):
    writer, data = LogWriter(tmp_path), random_log(horizon=9)
    writer.append(data)
    LogWriter(tmp_path).append(replace(data, infos={"dose": np.ones((data.n_steps, 2))}))
    for change, message in [
        ({"infos": {"dose": np.ones((data.n_steps, 3))}}, r"in the shape \(2,\), not \(3,\)"),
        ({"rewards": data.rewards * np.nan}, "the reward is nan"),
        ({"reward_range": (50.0, 60.0)}, "widen reward_range"),
    ]:
        with pytest.raises(LogError, match=message):
            writer.append(replace(data, **change))
    assert len(load(tmp_path)) == 2 * len(data)
