import pickle

import numpy as np
import pytest

import gym_ope
from gym_ope.evaluators import DR, FQE, IS, MRDR, PDIS, SCOPE, DoubleRL
from gym_ope.evaluators.base import solve
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.shaping import LinearControl, ScoreDesign, least_variance
from tests.coverage import covers

GRID = "SparseGrid-v0"
BEHAVIOUR, TARGET = (gym_ope.reference_policy(GRID, "safe", epsilon=e) for e in (0.3, 0.1))
TRUTH = gym_ope.true_value(GRID, TARGET, gamma=0.98)


@pytest.fixture(scope="module")
def data():
    return gym_ope.collect(GRID, BEHAVIOUR, 600, seed=0)


def score(data, evaluator):
    return evaluator.evaluate(data, TARGET, gamma=0.98)


def test_error_and_coverage_over_many_logs():
    pool = gym_ope.collect(GRID, BEHAVIOUR, 80 * 300, seed=1)
    paper = SCOPE(train_share=0.3, baseline=False)
    evaluators = [SCOPE(), paper, PDIS(), IS(weighted=True), DR(), MRDR(), FQE(), DoubleRL()]
    problems = [Problem(FittedLog(pool[i::80], 0.98, i), TARGET) for i in range(80)]
    results = [[solve(evaluator, problem) for problem in problems] for evaluator in evaluators]
    scope, split, pdis, *_ = (np.mean([(e.value - TRUTH) ** 2 for e in row]) for row in results)
    assert scope < min(pdis / 100, split)
    assert min(np.mean([covers(e, TRUTH) for e in row]) for row in results) >= 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"baseline": False},
        {"baseline": False, "features": lambda states: np.eye(12)[states]},
        {"baseline": False, "potential": "neural"},
        {"potential": lambda states: np.full(len(states), 47.0)},
        {"doubly_robust": True},
        {"weighted": True},
        {"train_share": 0.3, "n_repeats": 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_every_form_cuts_the_variance_and_keeps_the_value(data, options):
    estimate = score(data, SCOPE(**options))
    assert estimate.standard_error < score(data, PDIS()).standard_error / 5
    assert abs(estimate.value - TRUTH) < 4 * estimate.standard_error


def test_a_zero_potential_is_pdis(data):
    assert score(data, SCOPE(potential=np.zeros(12))).value == score(data, PDIS()).value


def test_the_closed_form_minimises_the_variance():
    rng = np.random.default_rng(0)
    gains = rng.normal(size=(5000, 3))
    scores = 7 + gains @ [1, -2, 0] + 0.1 * rng.normal(size=5000)
    assert least_variance(gains, scores, one_se_rule=False) == pytest.approx([-1, 2, 0], abs=0.02)
    assert not least_variance(gains[:40], rng.normal(size=40), one_se_rule=True).any()


def test_gains_are_what_a_potential_adds_to_the_scores(data):
    problem = Problem(FittedLog(data, 0.98), TARGET)
    features = problem.log.state_features
    design = ScoreDesign(problem.log, problem.weights)
    beta = np.random.default_rng(0).normal(size=features.width)
    shaped = solve(SCOPE(potential=lambda states: features(states) @ beta), problem)
    expected = solve(PDIS(), problem).value + (LinearControl(design, features).gains @ beta).mean()
    assert shaped.value == pytest.approx(expected)


def test_the_learned_potential_is_near_the_state_value(data):
    estimate = score(data, SCOPE())
    start = data.observations[0]
    assert estimate.potential(start) == pytest.approx(TRUTH, abs=1.5)
    assert estimate.potential([start, start]).tolist() == [estimate.potential(start)] * 2
    assert estimate.potential(start, step=data.horizon) == 0
    assert pickle.loads(pickle.dumps(estimate)).interval == estimate.interval


def test_algorithm_one(data):
    estimate = score(data, SCOPE(train_share="search", n_repeats=5, baseline=False))
    variances = estimate.diagnostics["variance_by_share"]
    assert estimate.diagnostics["train_share"] == min(variances, key=variances.get) < 0.8
    assert len(set(estimate.split_values)) == 5
    assert estimate.split_values.min() <= estimate.split_quantile(0.05) < estimate.value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"potential": "cubic"}, "unknown"),
        ({"train_share": 1.5}, "train_share"),
        ({"n_repeats": 0}, "at least 1"),
        ({"n_folds": 1}, "at least 2"),
        ({"features": lambda states: [1.0]}, "one finite row"),
        ({"potential": lambda states: np.eye(12)[states]}, "one number"),
    ],
)
def test_bad_options_are_explained(data, options, message):
    with pytest.raises(ValueError, match=message):
        score(data, SCOPE(**options))


@pytest.mark.parametrize("kind", [MRDR, SCOPE])
def test_normalising_does_not_spoil_a_fitted_control(kind):
    behaviour, target = (gym_ope.reference_policy(GRID, "safe", epsilon=e) for e in (0.5, 0.3))
    problem = Problem(
        FittedLog(gym_ope.collect("DenseGrid-v0", behaviour, 2000, seed=0), 0.97), target
    )
    plain, normalised = (solve(kind(weighted=w), problem).standard_error for w in (False, True))
    assert normalised < 1.5 * plain
