"""`reward=`, `metrics=`, `by` and rules see the rows of `to_dataframe`, and keep their index."""

import numpy as np
import pandas as pd
import pytest

import gym_ope
from gym_ope import LogError, PolicyError
from gym_ope.nuisance.columns import segment_members, with_reward
from tests.data.clinic import study
from tests.data.logs import SPACES, full_log, random_log


def offers():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=90), "action": rng.integers(2, size=90)})
    frame = frame.assign(reward=frame["x"] + frame["action"], cost=frame["action"] / 2)
    frame = frame.assign(ward=rng.choice(["b", "a"], 90), propensity=0.5)
    return gym_ope.Dataset.from_dataframe(
        frame, episode=None, observations=["x", "ward"], infos="cost"
    )


def test_a_returned_series_is_matched_by_its_index():
    data = offers()

    def net(rows):
        return pd.concat([rows.reward[rows.action == 0], (rows.reward - 0.5)[rows.action > 0]])

    def high(rows):
        return rows.sort_values("x").x > 0

    expected = data.rewards - data.infos["cost"]
    assert with_reward(data, net).rewards.tolist() == expected.tolist()
    found = gym_ope.compare(data, [lambda _: 1], metrics=[net], evaluator=gym_ope.evaluators.IS())
    assert found.metrics["net"].behaviour.value == pytest.approx(expected.mean())
    assert segment_members(data, high)[True].tolist() == (data.observations["x"] > 0).tolist()


def test_a_series_with_another_index_is_refused():
    data, lookup = offers(), pd.Series({"a": 0, "b": 1})

    def looked_up(rows):
        return lookup[rows["ward"]]

    for use in (with_reward, segment_members):
        with pytest.raises(LogError, match=r"index is not that of its rows.*to_numpy"):
            use(data, looked_up)
    with pytest.raises(PolicyError, match="index is not that of its rows"):
        data.policy_from_rows(looked_up)(data.observations)


@pytest.mark.parametrize("data", [full_log(), study(), *(random_log(kind=k) for k in SPACES)])
def test_a_reward_function_sees_all_of_the_exported_table(data):
    seen = []
    with_reward(data, lambda rows: seen.append(rows) or np.zeros(len(rows)))
    table = data.to_dataframe()
    if len(table.columns) < 2000:
        pd.testing.assert_frame_equal(seen[0][table.columns], table)


def test_segments_take_what_was_known_at_the_start_and_nothing_later():
    data = full_log()
    assert sorted(segment_members(data, "episode")) == sorted(data.episode_ids)
    assert list(segment_members(data, "info_ward")) == list(segment_members(data, "ward"))
    for later in ("action", lambda rows: rows.reward > 0, lambda rows: rows["terminated"]):
        with pytest.raises(LogError, match="follows from an episode's first action"):
            segment_members(data, later)
