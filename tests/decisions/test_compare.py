import random
from dataclasses import dataclass, field
from itertools import combinations
from math import inf

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import gym_ope
from gym_ope import Comparison, Estimate, PolicyError, compare
from gym_ope.evaluators import DR, PDIS, Evaluator
from gym_ope.inference import Uncertainty
from tests.decisions.support import GAMMA, GRID, grid_log, noisy_bandit, picking_one, safe

EPSILONS = {"loose": 0.5, "tight": 0.1, "middling": 0.3}


@pytest.fixture(scope="module")
def ranked():
    policies = {name: safe(epsilon) for name, epsilon in EPSILONS.items()}
    return compare(grid_log(), policies, gamma=GAMMA)


def estimate(value, error=0.0, influence=None, **parts):
    uncertainties = (Uncertainty(value, error, **parts),)
    return Estimate(value=value, uncertainties=uncertainties, influence=influence)


def mean_of(samples, **parts):
    return estimate(samples.mean(), stats.sem(samples), samples - samples.mean(), **parts)


def among(**estimates):
    return Comparison(estimates, behaviour=estimate(0.0))


def test_policies_rank_by_their_true_values(ranked):
    assert ranked.ranking == list(ranked) == ["tight", "middling", "loose"]
    assert (ranked.best, ranked.contenders, len(ranked)) == ("tight", ["tight"], 3)
    assert ranked.probability_best["tight"] > 0.99
    truths = {name: gym_ope.true_value(GRID, safe(e), gamma=GAMMA) for name, e in EPSILONS.items()}
    for name, other in combinations(truths, 2):
        low, high = ranked.difference(name, other, level=0.99).interval
        assert low < truths[name] - truths[other] < high


def test_each_estimate_is_that_of_evaluate(ranked):
    for name, epsilon in EPSILONS.items():
        alone = gym_ope.evaluate(grid_log(), safe(epsilon), gamma=GAMMA)
        assert (ranked[name].value, ranked[name].interval) == (alone.value, alone.interval)


def test_the_behaviour_is_a_row_but_never_the_best():
    result = compare(grid_log(), {"worse": safe(0.6)}, gamma=GAMMA)
    assert result.behaviour.value == pytest.approx(grid_log().returns(GAMMA).mean())
    assert result["(behaviour)"] is result.behaviour
    assert (result.best, result.probability_best) == ("worse", {"worse": 1.0})
    assert result.to_dataframe().index.tolist() == ["(behaviour)", "worse"]
    assert "worse, which is worse than the behaviour" in str(result)


def test_an_unfinished_episode_does_not_lower_the_behaviours_value():
    lengths = np.array([3, 3, 1, 2] * 10)
    steps = np.concatenate([np.arange(length) for length in lengths])
    data = gym_ope.Dataset.from_arrays(
        episode=np.arange(len(lengths)).repeat(lengths),
        observations=steps,
        actions=0 * steps,
        rewards=1 + 0 * steps,
        next_observations=steps + 1,
        terminated=steps == 2,
        truncated=0 * steps,
        propensities=1 + 0 * steps,
        observation_space=Discrete(4),
        action_space=Discrete(2),
    )
    result = compare(data, [lambda state: 0], evaluator=PDIS())
    assert result.behaviour.value == pytest.approx(3)


def test_the_table_and_the_frame_hold_every_row(ranked):
    frame = ranked.to_dataframe()
    assert frame.index.tolist() == ["tight", "middling", "(behaviour)", "loose"]
    assert [line.split()[0] for line in str(ranked).splitlines()[1:5]] == frame.index.tolist()
    assert tuple(frame.loc["tight", ["low", "high"]]) == ranked["tight"].interval
    assert frame["gain"].tolist() == pytest.approx(frame["value"] - ranked.behaviour.value)
    assert frame["probability_best"].sum() == pytest.approx(1)
    assert "table, sampling, epsilon 0.1" in str(ranked)


def test_a_list_names_paths_and_positions(tmp_path):
    np.save(tmp_path / "a.npy", picking_one(0.9))
    result = compare(noisy_bandit(0), [picking_one(0.1), tmp_path / "a.npy"], evaluator=PDIS())
    assert result.ranking == [str(tmp_path / "a.npy"), "policy 0"]


def test_workers_change_nothing():
    policies = {epsilon: safe(epsilon) for epsilon in (0.2, 0.3, 0.5)}
    one, two = (
        compare(grid_log(), policies, gamma=GAMMA, evaluator=DR(), n_jobs=n) for n in (1, 2)
    )
    assert one.records() == two.records()


def test_workers_do_not_change_a_functions_own_draws():
    policies = {"any": lambda state: random.randrange(4), "most": lambda state: random.randrange(3)}
    one, two = (compare(grid_log(), policies, gamma=GAMMA, n_jobs=n) for n in (1, 2))
    assert one.records() == two.records()


def test_what_depends_on_the_log_is_fitted_once():
    @dataclass(frozen=True, eq=False)
    class Counting(Evaluator):
        fits: list = field(default_factory=list)

        def fit(self, log):
            self.fits.append(log)

        def estimate(self, problem):
            problem.log.shared(self.fit)
            return PDIS().estimate(problem)

    compare(grid_log(), [safe(0.2), safe(0.3), safe(0.4)], evaluator=(counting := Counting()))
    assert len(counting.fits) == 1


@pytest.mark.parametrize(
    ("policies", "words"),
    [
        ({}, "at least one"),
        ("a.zip", "gym_ope.evaluate"),
        (np.full((12, 4), 0.25), "gym_ope.evaluate"),
        (["a.zip", "a.zip"], "twice"),
        ({"(behaviour)": None}, "Use another"),
        ({"fine": np.full((12, 4), 0.25), "odd": np.full((12, 2), 0.5)}, "^odd: "),
        ({"wild": lambda state: 9}, "^wild: "),
    ],
)
def test_bad_policies_are_named(policies, words):
    with pytest.raises(PolicyError, match=words):
        compare(grid_log(), policies)


def test_other_bad_arguments(ranked):
    with pytest.raises(TypeError, match="instance"):
        compare(grid_log(), [safe(0.1)], evaluator=PDIS)
    with pytest.raises(KeyError, match="Choose from"):
        ranked["absent"]
    with pytest.raises(ValueError, match="level=95"):
        ranked.difference("tight", level=95)
    assert "absent" not in ranked


def test_a_paired_difference_is_the_textbook_one():
    rng = np.random.default_rng(0)
    first = rng.standard_normal(200)
    second = first + 0.1 * rng.standard_normal(200)
    difference = among(a=mean_of(first), b=mean_of(second)).difference("a", "b", simultaneous=False)
    gaps = first - second
    assert difference.standard_error == pytest.approx(stats.sem(gaps))
    assert difference.interval == pytest.approx(
        stats.t.interval(0.95, 199, gaps.mean(), stats.sem(gaps)), abs=0.05 * stats.sem(gaps)
    )


def test_estimates_without_influence_are_independent():
    result = among(a=estimate(5.0, 3.0), b=mean_of(np.array([-4.0, 4.0])))
    assert result.difference("a", "b").standard_error == pytest.approx(5)
    assert result.probability_best["a"] == pytest.approx(stats.norm.cdf(1), abs=0.01)


def test_only_sampling_error_cancels():
    samples = np.random.default_rng(0).standard_normal(100)
    first, second = mean_of(samples, ignorance=(1.0, 0.0)), mean_of(samples, unseen=(0.0, 0.01))
    low, high = among(a=first, b=second).difference("a", "b", simultaneous=False).interval
    assert (low, high) == pytest.approx((-1.01, 0), abs=1e-6)


def test_an_unbounded_estimate_is_an_even_chance():
    result = among(lost=estimate(1.0, inf), known=estimate(2.0, 0.1))
    assert result.difference("lost", "known").interval == (-inf, inf)
    assert result.contenders == ["known", "lost"]
    assert result.probability_best["lost"] == pytest.approx(0.5, abs=0.02)
    assert "inf" in str(result)


def test_equal_policies_share_their_chance():
    same = mean_of(np.random.default_rng(0).standard_normal(100) + 5)
    chances = among(a=same, b=same, c=estimate(0.0, 0.1)).probability_best
    assert chances == pytest.approx({"a": 0.5, "b": 0.5, "c": 0}, abs=0.02)


@given(st.integers(0, 1000), st.floats(0, 3), st.floats(0, 3))
def test_a_difference_mirrors_and_grows_with_the_number_of_pairs(seed, unseen, ignorance):
    first, second = np.random.default_rng(seed).standard_normal((2, 8))
    result = among(
        a=mean_of(first, unseen=(unseen, 0)), b=mean_of(second, ignorance=(0, ignorance))
    )
    low, high = result.difference("a", "b").interval
    assert result.difference("b", "a").interval == pytest.approx((-high, -low))
    inner_low, inner_high = result.difference("a", "b", simultaneous=False).interval
    assert low < inner_low < inner_high < high


def test_simultaneous_intervals_hold_all_at_once():
    chances, differences, values = [0.1, 0.3, 0.6, 0.9], [], []
    for seed in range(200):
        policies = {chance: picking_one(chance) for chance in chances}
        result = compare(noisy_bandit(seed), policies, evaluator=PDIS(weighted=True))
        truths = {**{chance: chance for chance in chances}, "(behaviour)": 0.5}
        pairs = [
            (truths[a] - truths[b], result.difference(a, b)) for a, b in combinations(truths, 2)
        ]
        differences.append(all(d.interval[0] <= gap <= d.interval[1] for gap, d in pairs))
        values.append(all(a <= c <= b for c, (a, b) in result.simultaneous_intervals().items()))
    assert np.mean(differences) >= 0.93
    assert np.mean(values) >= 0.93
    assert result.contenders == [0.9]
