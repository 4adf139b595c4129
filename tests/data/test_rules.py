import numpy as np
import pandas as pd
import pytest

from gym_ope import PolicyError, as_policy
from gym_ope.batches import take
from gym_ope.policies import Context
from tests.data.clinic import CSV, read, read_text
from tests.data.logs import random_log


@pytest.fixture
def clinic(tmp_path):
    """Wards icu, general, icu, icu, general; actions insulin, none, saline."""
    return read_text(tmp_path, CSV)


def probabilities(data, rule, **options):
    policy = as_policy(data.policy_from_rows(rule), data.action_space, **options)
    return policy.decide(Context(data.observations, data.steps)).distribution.probabilities


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("rule", "actions"),
    [
        (lambda rows: np.where(rows.ward == "icu", "saline", "none"), [2, 1, 2, 2, 1]),
        (lambda rows: rows.ward.map({"icu": "saline", "general": "none"})[::-1], [2, 1, 2, 2, 1]),
        (lambda rows: {"drug": np.where(rows.heart_rate > 90, "Insulin", "none")}, [0, 1, 0, 1, 1]),
        (lambda rows, step: np.where(step == 0, "none", "insulin"), [1, 0, 1, 1, 0]),
        (lambda rows: "saline", [2] * 5),
    ],
)
def test_a_rule_chooses_actions_by_name(clinic, rule, actions, batched):
    np.testing.assert_array_equal(probabilities(clinic, rule, batched=batched), np.eye(3)[actions])


@pytest.mark.parametrize("container", [dict, pd.DataFrame])
def test_a_rule_gives_probabilities_by_name(clinic, container):
    def rule(rows):
        treat = np.where(rows.ward == "icu", 0.75, 0.25)
        return container({"saline": treat, "none": 1 - treat})

    assert probabilities(clinic, rule)[:2].tolist() == [[0, 0.25, 0.75], [0, 0.75, 0.25]]


def test_a_rule_sets_several_action_columns():
    data = read({"fluid": ["no", "yes", "no", "no", "no"]}, action=["action", "fluid"])
    by_column = probabilities(data, lambda rows: {"fluid": "yes", "action": rows.observation > 1})
    assert by_column.argmax(axis=1).tolist() == [1, 1, 3, 1, 3]
    mixed = probabilities(data, lambda rows: {(0, "yes"): 0.25, (1, "no"): 0.75})
    assert mixed[0].tolist() == [0, 0.25, 0.75, 0]


def test_a_rule_gives_amounts_for_a_log_that_came_from_no_table():
    data = random_log(kind="box")
    policy = data.policy_from_rows(lambda rows: rows.observation_4)
    np.testing.assert_array_equal(policy(data.observations), data.observations[:, 1, 1:2])
    assert policy(take(data.observations, 2)) in data.action_space


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda rows: "aspirin", r"chose 'aspirin' for 'drug'. Return one of \['insulin'"),
        (lambda rows: 1, "chose 1 for 'drug'"),
        (lambda rows: ["none", "none"], r"shape \(2,\) for 5 rows"),
        (lambda rows: {"none": 0.5, "saline": 0.4}, "sum to"),
    ],
)
def test_a_bad_answer_is_explained(clinic, rule, message):
    with pytest.raises(PolicyError, match=message):
        probabilities(clinic, rule, batched=True)


@pytest.mark.parametrize("action", [2, 0.5, -1])
def test_a_number_outside_the_space_is_refused(action):
    with pytest.raises(PolicyError, match=r"not in Discrete\(2\)"):
        probabilities(read(), lambda rows: action)
