import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from gym_ope import Dataset, LogError
from gym_ope.batches import take
from tests.data.logs import NESTED, SPACES, assert_same, columns, full_log, random_log

LENGTHS = st.lists(st.integers(1, 5), min_size=2, max_size=6)
PER_STEP = ("episode", "observations", "actions", "rewards", "next_observations", "terminated")


def test_columns_and_counts():
    data = random_log((3, 1, 2))
    assert (len(data), data.n_steps, data.horizon) == (3, 6, 3)
    assert data.offsets.tolist() == [0, 3, 4, 6]
    assert data.steps.tolist() == [0, 1, 2, 0, 0, 1]
    assert data.episodes.tolist() == [0, 0, 0, 1, 2, 2]
    np.testing.assert_allclose(np.exp(data.log_propensities), columns()["propensities"])
    assert repr(full_log()) == (
        "Dataset(Clinic-v0: 3 episodes (1 unfinished, 33%), 6 steps, horizon 4, with propensities)"
    )


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))]
)
def test_a_dataset_and_its_copies_are_immutable(clone):
    given_columns = columns(kind="nested")
    data = clone(Dataset.from_arrays(**given_columns))
    given_columns["rewards"][0] = 99
    assert data.rewards[0] != 99
    for array in (data.rewards, data.offsets, data.observations["parts"][0], data.steps):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    with pytest.raises(AttributeError):
        data.horizon = 9


@given(LENGTHS, st.randoms(use_true_random=False))
def test_interleaved_episodes_are_grouped(lengths, random):
    plain = columns(lengths, propensities=None)
    turns = plain["episode"].copy()
    random.shuffle(turns)
    rows = np.argsort(np.argsort(turns, kind="stable"))
    data = Dataset.from_arrays(**{**plain, **{name: plain[name][rows] for name in PER_STEP}})
    assert_same(data[np.argsort(data.episode_ids)], Dataset.from_arrays(**plain))


@given(LENGTHS, st.floats(0, 1))
def test_returns_match_a_loop(lengths, gamma):
    data = random_log(lengths)
    expected = [sum(gamma**t * r for t, r in enumerate(episode.rewards)) for episode in data]
    np.testing.assert_allclose(data.returns(gamma), expected, atol=1e-12)


def test_an_unfinished_episode_has_no_return_and_termination_wins():
    data = random_log(terminated=[0, 0, 0, 1, 0, 0], truncated=[0, 0, 1, 1, 0, 1])
    assert data.finished.tolist() == [True, True, False]
    assert data.truncated.tolist() == [False, False, True, False, False, True]
    assert len(data.returns()) == 2


@given(LENGTHS, st.sampled_from(sorted(SPACES)))
def test_slices_concatenate_to_the_whole(lengths, kind):
    data = random_log(lengths, kind)
    assert_same(Dataset.concatenate([data[:1], data[1:]]), data)


@given(LENGTHS, st.floats(0.01, 0.99))
def test_split_shares_out_every_episode_once(lengths, share):
    first, second = random_log(lengths).split(share)
    assert sorted([*first.episode_ids, *second.episode_ids]) == list(range(len(lengths)))
    assert abs(len(first) - share * len(lengths)) <= 1


def test_indexing_picks_episodes_with_every_column():
    data = full_log()
    assert_same(Dataset.concatenate(data), data)
    assert data[[2, 0, 0]].episode_ids.tolist() == ["é", "007", "007#2"]
    assert data[-1].log_propensities is None
    assert data[data.lengths > 1].infos["visits"].tolist() == [0, 1, 2, 4, 5]


def test_joined_slices_keep_the_horizon_so_that_cut_episodes_stay_unfinished():
    data = random_log(terminated=np.zeros(6))
    joined = Dataset.concatenate([data[1], data[2]])
    assert (joined.horizon, joined.finished.any()) == (3, False)


def test_logs_of_different_behaviour_join():
    known = random_log(infos={"cost": np.ones(6)})
    joined = Dataset.concatenate([known, random_log(propensities=None)])
    np.testing.assert_array_equal(joined.log_propensities, [*known.log_propensities, *[np.nan] * 6])
    np.testing.assert_array_equal(joined.infos["cost"], [1] * 6 + [np.nan] * 6)
    assert joined.episode_ids.tolist() == list(range(6))


def test_observations_may_be_listed_as_the_env_returned_them():
    plain = columns(kind="nested")
    listed = [take(plain["observations"], row) for row in range(6)]
    assert_same(random_log(kind="nested", observations=listed), Dataset.from_arrays(**plain))


def test_box_densities_may_exceed_one():
    assert random_log(kind="box", propensities=[3.0] * 6).log_propensities[0] == np.log(3)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rewards", np.nan, "the reward is nan. Give a finite reward"),
        ("rewards", np.inf, "the reward is inf. Give a finite reward"),
        ("rewards", None, "holds None, not a number. Give numbers"),
        ("propensities", 0.0, "could not have taken the logged action. Give"),
        ("propensities", -0.1, "the propensity is -0.1. Give"),
        ("propensities", np.nan, "the propensity is nan. Give"),
        ("propensities", 1.5, r"the propensity is 1.5. .* in \(0, 1\]"),
        ("actions", 2, "`actions` holds 2, not in Discrete.* Correct"),
        ("actions", 0.5, "`actions` holds 0.5, not in Discrete"),
        ("observations", 1, "`observations` holds 1, not in Discrete"),
        ("next_observations", np.nan, "`next_observations` holds nan"),
        ("terminated", 2, "`terminated` is 2. Give True or False"),
        ("terminated", True, "steps follow. Give the steps after an ending a new episode id"),
        ("behaviour_probabilities", [0.5, 0.5, 0.5], "sum to 1"),
        ("behaviour_probabilities", [1.5, -0.25, -0.25], "at least 0"),
        ("behaviour_probabilities", [0.5, 0.0, 0.5], "could not have taken the logged action"),
        ("behaviour_probabilities", [0.1, 0.8, 0.1], "gives the logged action 0.8"),
        ("masks", [0, 0, 0], "the mask allows no action"),
    ],
)
def test_a_bad_value_is_named_with_its_episode_step_and_remedy(name, value, message):
    good = columns((1, 3), episode=list("abbb"), actions=[0] * 4, propensities=[0.5] * 4)
    good |= {"masks": [[1, 1, 1]] * 4}
    good.setdefault(name, [[0.25, 0.5, 0.25]] * 4)
    good[name] = [value if row == 2 else old for row, old in enumerate(good[name])]
    with pytest.raises(LogError, match=f"In episode 'b', step 1: .*{message}"):
        Dataset.from_arrays(**good)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"episode": []}, "The log is empty"),
        ({"episode": [0, 0, 0, None, 2, 2]}, "Row 3 has no episode id"),
        ({"rewards": [1.0] * 5}, "`rewards` has 5 rows, but `episode` has 6"),
        ({"rewards": [[1.0]] * 5 + [[1.0, 2.0]]}, "differ in shape"),
        ({"observation_space": spaces.Box(0, 1, (4,))}, r"should have shape \(6, 4\)"),
        ({"observation_space": NESTED}, "as a dict of columns"),
        ({"observation_space": spaces.Text(5)}, "cannot hold `observations`"),
        ({"horizon": 2}, "episode 0, step 2: the episode runs past horizon=2"),
        ({"horizon": 0}, "not a number of steps"),
        ({"log_propensities": np.zeros(6)}, "not both"),
        ({"reward_range": (1, -1)}, "is not a range"),
        ({"reward_range": np.array([5, 6])}, "episode 0, step 0: .* widen reward_range"),
        ({"infos": {"x": [None] * 6}}, "Convert them to numbers or text"),
    ],
)
def test_a_bad_column_is_refused(changes, message):
    with pytest.raises(LogError, match=message):
        random_log(**changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data[:0], "selection is empty"),
        (lambda data: data.split(1.0), "share between 0 and 1"),
        (lambda data: data.returns(1.01), r"outside \[0, 1\]"),
        (lambda data: Dataset.concatenate([]), "no logs"),
        (lambda data: Dataset.concatenate([data, random_log(kind="box")]), "observation_space"),
        (lambda data: Dataset.concatenate([data, random_log([1], horizon=2)]), "horizon=2"),
    ],
)
def test_a_bad_request_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_log())
