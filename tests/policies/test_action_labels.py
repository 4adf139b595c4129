"""A classifier that was fitted on a table's own action labels."""

import numpy as np
import pandas as pd
import pytest
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import gym_ope
from gym_ope.evaluators import PDIS

AGES = np.linspace(-1, 1, 300)
DOSES = np.tile([1, 2, 50], 100)
TABLE = pd.DataFrame({"id": range(300), "age": AGES, "dose": DOSES, "y": 10.0 * DOSES, "p": 1 / 3})


def log(table=TABLE, action="dose"):
    names = {"episode": "id", "action": action, "reward": "y", "propensity": "p"}
    columns = [action] if isinstance(action, str) else action
    return gym_ope.Dataset.from_dataframe(
        table.assign(done=True),
        observations=["age"],
        step=None,
        categories={name: sorted(set(table[name])) for name in columns},
        terminated="done",
        **names,
    )


@pytest.mark.parametrize("kind", [DecisionTreeClassifier, LinearSVC])
def test_numeric_labels_are_not_taken_for_action_numbers(kind):
    classifier = kind().fit(TABLE[["age"]], 1 + (AGES > 0))
    assert PDIS().evaluate(log(), classifier).value == pytest.approx(15, abs=0.3)


def test_classes_that_could_be_either_are_refused():
    classifier = DecisionTreeClassifier().fit(AGES[:, None], 1 + (AGES > 0))
    with pytest.raises(gym_ope.PolicyError, match="table's own columns"):
        PDIS().evaluate(log(), classifier)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("kind", [DecisionTreeClassifier, LinearSVC])
@pytest.mark.parametrize("labels", [("wait", "treat"), (50, 2)])
def test_labels_are_read_through_as_policy(labels, kind, deterministic):
    table = TABLE.assign(dose=np.tile(labels, 150), y=np.tile([0.0, 1.0], 150), p=0.5)
    data = log(table)
    classifier = kind().fit(table[["age"]], np.where(AGES > 0.5, labels[1], labels[0]))
    policy = gym_ope.as_policy(classifier, data.action_space, deterministic=deterministic)
    expected = 2 * np.mean((classifier.predict(table[["age"]]) == table["dose"]) * table["y"])
    assert PDIS().evaluate(data, policy).value == pytest.approx(expected)


@pytest.mark.parametrize("deterministic", [False, True])
def test_each_of_several_action_columns_has_its_labels(deterministic):
    fluids = np.tile([1, 2], 150)
    table = TABLE.assign(fluid=fluids, y=DOSES + 100.0 * fluids, p=1 / 6)
    data = log(table, action=["dose", "fluid"])
    wanted = np.where(AGES[:, None] > 0, [2, 1], [1, 2])
    classifier = DecisionTreeClassifier().fit(table[["age"]], wanted)
    policy = gym_ope.as_policy(classifier, data.action_space, deterministic=deterministic)
    assert PDIS().evaluate(data, policy).value == pytest.approx((102 + 201) / 2)
