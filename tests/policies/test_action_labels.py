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


def log():
    names = {"episode": "id", "action": "dose", "reward": "y", "propensity": "p"}
    return gym_ope.Dataset.from_dataframe(
        TABLE.assign(done=True),
        observations=["age"],
        step=None,
        action_labels=[1, 2, 50],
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
