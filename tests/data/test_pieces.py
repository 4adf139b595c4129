"""A table that is read in pieces keeps its episodes whole, or is refused."""

import numpy as np
import pandas as pd
import pytest

import gym_ope
from gym_ope import Dataset, LogError
from gym_ope.data import LogWriter
from tests.data.logs import assert_same


def visits(count=6):
    rng, rows = np.random.default_rng(0), np.arange(4 * count)
    frame = pd.DataFrame({"episode": rows // 4, "step": rows % 4, "observation": rows % 2})
    frame["day"] = pd.Timestamp("2024-01-30") + pd.to_timedelta(frame["step"], unit="D")
    frame["elapsed"] = frame["day"] - frame["day"].min()
    return frame.assign(action=(rows + rows // 4) % 2, reward=rng.normal(size=len(rows)))


@pytest.mark.parametrize("step", ["step", "day", "elapsed", None])
@pytest.mark.parametrize("order", [1, -1])
def test_pieces_that_cut_episodes_are_refused(tmp_path, step, order):
    pieces = [piece for _, piece in visits().groupby(visits()["step"] < 2)][::order]
    first, second = (Dataset.from_dataframe(piece, step=step) for piece in pieces)
    LogWriter(tmp_path).append(first)
    message = r"Episode '0' is in two tables \(6 are\).*Split the table by episode"
    with pytest.raises(LogError, match=message):
        LogWriter(tmp_path).append(second)
    with pytest.raises(LogError, match=message):
        Dataset.concatenate([first, second])
    assert_same(gym_ope.load(tmp_path), first)


@pytest.mark.parametrize("step", ["step", "day", None])
def test_pieces_of_whole_episodes_give_the_whole_table(tmp_path, step):
    for _, piece in visits().groupby(visits()["episode"] // 2):
        LogWriter(tmp_path).append(Dataset.from_dataframe(piece, step=step))
    assert_same(gym_ope.load(tmp_path), Dataset.from_dataframe(visits(), step=step))


@pytest.mark.parametrize("options", [{}, {"episode": None}])
def test_ids_may_repeat_where_every_episode_starts_at_the_same_step(tmp_path, options):
    for _ in range(2):
        data = Dataset.from_dataframe(visits().eval("step = step + 1"), **options)
        LogWriter(tmp_path).append(data)
    assert len(gym_ope.load(tmp_path)) == 2 * len(data)


def test_a_dated_log_can_be_joined_with_its_own_slices_and_simulations():
    data = Dataset.from_dataframe(
        visits(40).assign(action=np.random.default_rng(1).integers(2, size=160)), step="day"
    )
    assert len(Dataset.concatenate([data, data[:2]])) == 42
    assert gym_ope.plan_logging(data, [lambda _: 0, lambda _: 1], width=0.8).episodes > 0
