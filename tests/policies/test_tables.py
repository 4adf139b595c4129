import numpy as np
import pytest
from gymnasium import spaces

from gym_ope.errors import PolicyError
from gym_ope.policies import as_policy, replay
from tests.policies.support import TORQUE, VECTOR, at_start

TABLE = np.array([[0.2, 0.8], [1.0, 0.0], [0.6, 0.4]])


def test_replay_keeps_the_table_and_an_index():
    states = np.random.default_rng(0).integers(3, size=1000)
    played = replay(as_policy(TABLE), states, np.zeros(1000, int), np.array([0, 400, 1000]))
    assert played.distribution.table.shape == (3, 2)
    np.testing.assert_array_equal(played.distribution.probabilities, TABLE[states])
    np.testing.assert_array_equal(played.context.steps, np.r_[0:400, 0:600])


def test_a_schedule_follows_the_step_and_refuses_to_be_outrun():
    policy = as_policy(np.stack([TABLE, TABLE[:, ::-1]]))
    states = np.array([0, 0, 2])
    played = replay(policy, states, states * 0, np.array([0, 2, 3]))
    assert played.distribution.probabilities[:, 0].tolist() == [0.2, 0.8, 0.6]
    with pytest.raises(PolicyError, match=r"Episode 0, step 2: The table covers 2 steps"):
        replay(policy, states, states * 0, np.array([0, 3]))


def test_epsilon_applies_after_deterministic():
    policy = as_policy(TABLE, deterministic=True, epsilon=0.3)
    found = at_start(policy, np.arange(3)).probabilities
    np.testing.assert_allclose(found, [[0.15, 0.85], [0.85, 0.15], [0.85, 0.15]])
    assert policy.description == "table, deterministic, epsilon 0.3"
    assert at_start(as_policy(TABLE, epsilon=1), np.arange(3)).mode().tolist() == [1, 0, 0]


def test_spaces_that_start_elsewhere_shift_rows_and_columns():
    policy = as_policy(TABLE, spaces.Discrete(2, start=7), deterministic=True)
    policy.check_observation_space(spaces.Discrete(3, start=-1))
    assert policy.predict(np.array([-1, 0, 1]))[0].tolist() == [8, 7, 7]


def test_the_table_is_copied_and_a_ready_policy_is_not():
    table = TABLE.copy()
    policy = as_policy(table)
    table[:] = 0.5
    assert as_policy(policy) is as_policy(policy, spaces.Discrete(2)) is policy
    np.testing.assert_array_equal(at_start(policy, np.arange(3)).probabilities, TABLE)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ([[0.5, 0.5], [0.5, 0.4]], {}, "state 1 sum to 0.9"),
        ([[[1, 0]], [[0.3, 0.3]]], {}, "state 0 at step 1 sum to 0.6"),
        ([[np.nan, 1]], {}, "NaN"),
        ([[1.5, -0.5]], {}, "negative"),
        ([0, 1, 1], {}, r"shape \(3,\)"),
        ([[1], [0.5, 0.5]], {}, "rectangle"),
        (TABLE, {"action_space": spaces.Discrete(3)}, "2 columns"),
        (TABLE, {"action_space": TORQUE}, "2 columns"),
        (TABLE, {"action_space": spaces.Dict(a=TORQUE)}, "not supported"),
        (TABLE, {"epsilon": 1.5}, "outside"),
        (TABLE, {"epsilon": np.nan}, "outside"),
        (TABLE, {"noise": 0.1}, "needs a Box"),
        (TABLE, {"frame_stack": 2}, "does not apply to a table"),
        (None, {}, "Cannot make a policy"),
    ],
)
def test_bad_tables_and_options_are_refused(table, options, message):
    with pytest.raises(PolicyError, match=message):
        as_policy(table, **options)


@pytest.mark.parametrize("space", [spaces.Discrete(4), VECTOR])
def test_other_observation_spaces_are_refused(space):
    with pytest.raises(PolicyError, match="one row for each Discrete state"):
        as_policy(TABLE, epsilon=0.1).check_observation_space(space)


@pytest.mark.parametrize("state", [-1, 3])
def test_a_state_outside_the_table_is_named(state):
    log = np.array([0, 1, state]), np.zeros(3, int), np.array([0, 1, 3])
    with pytest.raises(PolicyError, match=f"Episode b, step 1: .* none for state {state}"):
        replay(as_policy(TABLE), *log, episode_ids=["a", "b"])
