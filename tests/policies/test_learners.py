import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from scipy import special, stats
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from gym_ope import Dataset
from gym_ope.errors import PolicyError
from gym_ope.evaluators import PDIS
from gym_ope.policies import as_policy
from tests.policies.support import THREE, TORQUE, at_start, vectors

STATES = vectors(40)
LABELS = 2 * (STATES[:, 0] > 0)
RARE = 1 * (STATES[:, 0] > 1)


class Head(nn.Module):
    def __init__(self, finish, width=3):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.finish = nn.Linear(3, width), finish

    def forward(self, observations):
        return self.finish(self.linear(observations))

    def scores(self):
        return self.linear(torch.as_tensor(STATES)).detach().numpy()


@pytest.mark.parametrize(
    "finish",
    [
        nn.Identity(),
        nn.Softmax(-1),
        nn.LogSoftmax(-1),
        nn.Dropout(0.5),
        lambda logits: torch.distributions.Categorical(logits=logits),
    ],
)
def test_every_way_to_state_a_softmax_gives_the_same_policy(finish):
    module = Head(finish)
    found = at_start(as_policy(module, THREE), STATES.astype(np.float64)).probabilities
    np.testing.assert_allclose(found, special.softmax(module.scores(), axis=1), atol=1e-6)
    assert all(part.training for part in module.modules())


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cast", [None, torch.float32])
def test_a_softmax_in_half_precision_gets_no_second_one(precision, cast):
    module = Head(lambda logits: logits.softmax(-1).to(cast)).to(precision)

    def function(observation):
        return module(torch.as_tensor(observation).to(precision))

    own = function(STATES).detach().double().numpy()
    for source, outputs in [(module, None), (module, "probabilities"), (function, None)]:
        for rows in (slice(1), slice(None)):
            found = at_start(as_policy(source, THREE, outputs=outputs), STATES[rows]).probabilities
            np.testing.assert_allclose(found, own[rows], atol=0.005)


def test_modules_read_discrete_states_as_their_first_layer_expects():
    linear, embedding = nn.Linear(5, 3, bias=False), nn.Embedding(5, 3)
    for module, logits in [(linear, linear.weight.T), (embedding, embedding.weight)]:
        found = at_start(as_policy(module, THREE), np.array([4, 0])).probabilities
        np.testing.assert_allclose(found, logits.softmax(1).detach()[[4, 0]], atol=1e-6)


def test_box_modules_are_point_masses_or_gaussians():
    module = Head(nn.Identity(), 2)
    point = at_start(as_policy(module, TORQUE), STATES)
    np.testing.assert_allclose(point.mode(), module.scores().clip(TORQUE.low, TORQUE.high))
    assert not point.has_density
    normal = Head(lambda mean: torch.distributions.Normal(mean, 0.5), 2)
    found = at_start(as_policy(normal, TORQUE), STATES).log_prob(np.full((40, 2), 0.25))
    np.testing.assert_allclose(found, stats.norm.logpdf(0.25, normal.scores(), 0.5).sum(1), 1e-6)


def test_a_module_that_samples_is_detected():
    policy = as_policy(Head(lambda x: torch.distributions.Categorical(logits=x).sample()), THREE)
    assert not at_start(policy, STATES).has_density


@pytest.mark.parametrize(
    ("finish", "outputs"), [(nn.Identity(), "logits"), (nn.Sigmoid(), "probabilities")]
)
def test_floats_for_bits_must_be_declared_unless_the_last_layer_tells(finish, outputs):
    module, space = Head(finish), spaces.MultiBinary(3)
    with pytest.raises(PolicyError, match="outputs="):
        at_start(as_policy(module, space), STATES)
    sequential = as_policy(nn.Sequential(module.linear, *[finish] * (outputs != "logits")), space)
    for policy in (as_policy(module, space, outputs=outputs), sequential):
        found = np.exp(at_start(policy, STATES).log_prob(np.ones((40, 3))))
        np.testing.assert_allclose(found, special.expit(module.scores()).prod(axis=1), atol=1e-6)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Head(nn.Identity(), 4), "needs 3 logits"),
        (Head(lambda x: (x, x)), "returned a tuple"),
        (Head(lambda x: x * np.nan), "NaN"),
        (Head(lambda x: x.softmax(-1) + 1e-3), "sum to 1.003"),
        (Head(lambda x: torch.distributions.Normal(x, 1)), "does not fit"),
    ],
)
def test_bad_modules_are_refused(module, message):
    with pytest.raises(PolicyError, match=message):
        at_start(as_policy(module, THREE), STATES)


def test_a_class_that_was_never_seen_gets_no_probability():
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(STATES, LABELS)
    found = at_start(as_policy(pipeline, THREE), STATES).probabilities
    np.testing.assert_allclose(found, np.insert(pipeline.predict_proba(STATES), 1, 0, 1), atol=1e-6)


def test_named_features_are_matched_to_dict_keys():
    frame = pd.DataFrame({"pulse": STATES[:, 0], "age": STATES[:, 1]})
    policy = as_policy(DecisionTreeClassifier(random_state=0).fit(frame, LABELS), THREE)
    observations = {"age": STATES[:, 1:2], "pulse": STATES[:, :1]}
    np.testing.assert_array_equal(at_start(policy, observations).mode(), LABELS)


def test_estimators_without_probabilities_are_deterministic():
    machine = LinearSVC().fit(STATES, LABELS)
    found = at_start(as_policy(machine, THREE), STATES).probabilities
    np.testing.assert_array_equal(found, np.eye(3)[machine.predict(STATES)])
    line = LinearRegression().fit(STATES, STATES[:, :2])
    expected = STATES[:, :2].clip(TORQUE.low, TORQUE.high)
    np.testing.assert_allclose(
        at_start(as_policy(line, TORQUE), STATES).mode(), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    "classifier",
    [
        FixedThresholdClassifier(LogisticRegression(), threshold=0.1),
        make_pipeline(StandardScaler(), TunedThresholdClassifierCV(LogisticRegression(C=0.01))),
        GridSearchCV(FixedThresholdClassifier(LogisticRegression()), {"threshold": [0.1]}, cv=2),
        FrozenEstimator(
            FixedThresholdClassifier(LogisticRegression(), threshold=0.1).fit(STATES, RARE)
        ),
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_classifier_with_a_threshold_follows_its_predict(classifier, deterministic):
    own = classifier.fit(STATES, RARE).predict(STATES)
    assert (own != classifier.predict_proba(STATES).argmax(1)).any()
    found = at_start(as_policy(classifier, THREE, deterministic=deterministic), STATES)
    np.testing.assert_array_equal(found.probabilities, np.eye(3)[own])


def test_probabilities_that_predict_does_not_follow_are_refused():
    class Cautious(LogisticRegression):
        def predict(self, features):
            return (self.predict_proba(features)[:, 1] > 0.1) * 1

    classifier = Cautious().fit(STATES, RARE)
    with pytest.raises(PolicyError, match="deterministic=True"):
        at_start(as_policy(classifier, THREE), STATES)
    found = at_start(as_policy(classifier, THREE, deterministic=True), STATES).mode()
    np.testing.assert_array_equal(found, classifier.predict(STATES))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_svc_draws_from_its_probabilities_and_is_greedy_by_its_predict():
    machine = SVC(C=0.1, probability=True, random_state=0).fit(STATES, RARE)
    found = at_start(as_policy(machine, spaces.Discrete(2)), STATES)
    np.testing.assert_allclose(found.probabilities, machine.predict_proba(STATES))
    np.testing.assert_array_equal(found.mode(), machine.predict(STATES))
    assert (found.mode() != found.probabilities.argmax(1)).any()


def test_one_hot_states_and_several_outputs():
    actions = np.array([[0, 2], [1, 0], [1, 1]])
    tree = DecisionTreeClassifier(random_state=0).fit(np.eye(3), actions)
    policy = as_policy(tree, spaces.MultiDiscrete([2, 3]))
    np.testing.assert_array_equal(at_start(policy, np.arange(3)).mode(), actions)


def test_bad_estimators_are_refused():
    with pytest.raises(PolicyError, match="not fitted"):
        as_policy(LogisticRegression(), THREE)
    lettered = LogisticRegression().fit(STATES, np.where(LABELS, "a", "b"))
    with pytest.raises(PolicyError, match="are not actions"):
        at_start(as_policy(lettered, THREE), STATES)
    with pytest.raises(PolicyError, match="reads 3 features, but an observation has 2"):
        at_start(as_policy(LogisticRegression().fit(STATES, LABELS), THREE), STATES[:, :2])


def test_named_features_are_matched_to_a_tables_columns_and_labels():
    frame = pd.DataFrame({"pulse": STATES[:, 0], "age": STATES[:, 1], "spare": STATES[:, 2]})
    frame["ward"] = np.where(STATES[:, 2] > 0, "east", "west")
    actions = (frame["pulse"] > 0) * 1 + (frame["ward"] == "west")
    encoder = make_column_transformer((OneHotEncoder(), ["ward"]), remainder="passthrough")
    model = make_pipeline(encoder, DecisionTreeClassifier(random_state=0))
    policy = as_policy(model.fit(frame[["pulse", "age", "ward"]], actions), THREE, epsilon=0.3)
    frame = frame.assign(episode=range(40), step=0, action=actions, reward=1.0, propensity=0.8)
    for columns in (["pulse", "age", "ward"], ["ward", "spare", "age", "pulse"]):
        data = Dataset.from_dataframe(frame, observations=columns)
        assert PDIS().evaluate(data, policy).value == pytest.approx(1)
    with pytest.raises(PolicyError, match=r"fitted on the columns \['age'\]"):
        PDIS().evaluate(
            Dataset.from_dataframe(frame, observations=["pulse", "spare", "ward"]), policy
        )


def test_an_envs_numbers_go_by_the_names_of_to_dataframe():
    frame = pd.DataFrame({"observation_2": STATES[:, 2], "observation_0": STATES[:, 0]})
    policy = as_policy(DecisionTreeClassifier(random_state=0).fit(frame, LABELS), THREE)
    np.testing.assert_array_equal(at_start(policy, STATES).mode(), LABELS)
