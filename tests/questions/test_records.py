"""Gaps, dropout, clusters, unknown outcomes and the fitted behaviour."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import gym_ope
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.simulation import roll_out
from gym_ope.evaluators import (
    DR,
    FQE,
    IS,
    MAGIC,
    MRDR,
    PDIS,
    SCOPE,
    Auto,
    DoubleRL,
    GreedyMoE,
    ModelRollout,
)
from gym_ope.evaluators.base import behaviour_estimate
from gym_ope.inference.conclusion import NO_CONFOUNDING
from gym_ope.inference.confounding import e_value
from gym_ope.inference.evidence import deviations
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from tests.coverage import covers
from tests.questions.worlds import (
    RNG,
    always,
    as_rule,
    coin,
    from_steps,
    often,
    read,
    true_value,
    visits,
    width,
)

EVALUATORS = [
    IS(weighted=True),
    PDIS(weighted=True),
    DR(),
    MRDR(),
    SCOPE(),
    MAGIC(),
    FQE(),
    DoubleRL(),
    ModelRollout(),
    GreedyMoE(),
    Auto(),
]
each_evaluator = pytest.mark.parametrize("evaluator", EVALUATORS, ids=lambda each: each.name)


@pytest.fixture(scope="module")
def thinned():
    return read(visits(4000, 0, dropout=0.35)[0], propensity="chance")


@each_evaluator
def test_dropout_that_the_log_explains_is_corrected(evaluator, thinned):
    estimate, truth = evaluator.evaluate(thinned, as_rule(thinned, often)), true_value(often)
    assert thinned.returns().mean() - true_value() > 0.7
    assert abs(estimate.value - truth) < 0.3
    assert covers(estimate, truth)
    assert estimate.diagnostics["share_lost"] == pytest.approx(1 - thinned.finished.mean())
    assert any("not at random" in warning for warning in estimate.warnings)


def test_so_are_the_behaviours_own_value_and_the_distribution(thinned):
    assert covers(own := behaviour_estimate(FittedLog(thinned)), true_value())
    assert width(own) < 0.7
    returns = gym_ope.return_distribution(thinned, as_rule(thinned, expit))
    whole = read(visits(50_000, 1)[0]).returns()
    assert returns.quantile(0.5) == pytest.approx(np.median(whole), abs=0.25)
    assert np.median(thinned.returns()) - np.median(whole) > 0.7


def test_cuts_at_random_get_kaplan_and_meiers_weights():
    table = visits(2000, 0)[0]
    log = FittedLog(
        data := read(table[table["step"] <= RNG(0).integers(8, size=2000)[table["episode"]]])
    )
    assert log.censoring.name is None
    for step in range(1, 4):
        share = np.sum(data.lengths > step) / np.sum(data.lengths >= step)
        assert log.censoring.logs[data.steps == step] == pytest.approx(-np.log(share))


def test_a_state_after_a_cut_is_drawn_from_like_rows():
    table = visits(3000, 0, dropout=0.3)[0]
    log = FittedLog(read(table))
    rows = log.last_rows[log.unfinished]
    before, after = log.data.observations[rows, 0], log.data.next_observations[rows, 0]
    noise = after - 0.9 * before + 0.5 * log.data.actions[rows]
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.4), abs=0.05)
    whole = FittedLog(read(table.assign(level=table["level"].round().clip(-1, 1).astype(int))))
    assert set(whole.data.next_observations) == {-1, 0, 1}
    assert np.array_equal(whole.afresh().data.next_observations, whole.data.next_observations)


def test_sensitivity_widens_for_dropout_that_the_log_does_not_explain(thinned):
    policy = as_rule(thinned, expit)
    none, some = (gym_ope.sensitivity(thinned, policy, 1, dropout_odds_ratio=x) for x in (1, 2))
    assert none.bounds == pytest.approx([none.estimate.value] * 2)
    assert some.bounds[0] < none.bounds[0] - 0.1 < none.bounds[1] + 0.1 < some.bounds[1]
    assert "dropout by 2 times" in repr(some)
    whole = read(visits(300, 0)[0], propensity="chance")
    assert np.ptp(gym_ope.sensitivity(whole, policy, 1, dropout_odds_ratio=5).bounds) < 1e-9


@pytest.mark.parametrize("kind", ["numbers", "categories"])
def test_outcomes_that_went_unrecorded_are_weighted_for(kind):
    def trial(seed):
        rng = RNG(seed)
        frail = rng.normal(size=1500) if kind == "numbers" else rng.choice([-1, 1], 1500)
        action = rng.integers(2, size=1500)
        outcome = action - 2 * frail + rng.normal(size=1500)
        outcome[rng.random(1500) < expit(frail + action - 1.5)] = np.nan
        table = pd.DataFrame({"frail": frail, "action": action, "y": outcome, "propensity": 0.5})
        data = gym_ope.Dataset.from_dataframe(
            table, episode=None, observations="frail", outcome="y"
        )
        assert data.returns().mean() > 0.7
        return gym_ope.compare(data, {"all": always(1)})

    found = [trial(seed) for seed in range(12)]
    assert sum(covers(each["all"], 1) for each in found) >= 11
    assert sum(covers(each.behaviour, 0.5) for each in found) >= 11
    assert np.mean([each["all"].value for each in found]) == pytest.approx(1, abs=0.05)


def test_rules_meet_stale_values_in_rollouts():
    def strict(seen):
        return 1.0 * (seen > -0.5)

    data = read(visits(3000, 0, steps=6, missing=0.6)[0])
    estimate = ModelRollout().evaluate(data, as_rule(data, strict))
    truth = true_value(strict, steps=6, missing=0.6)
    assert truth - true_value(strict, steps=6) > 0.9
    assert abs(estimate.value - truth) < 0.35
    assert covers(estimate, truth)
    simulated = estimate.trajectories
    (level, count), (next_level, next_count) = (
        simulated.observations.T,
        simulated.next_observations.T,
    )
    assert np.mean(next_count > 0) == pytest.approx(0.6, abs=0.03)
    assert np.array_equal(next_level == level, next_count == count + 1)


def test_rounded_measurements_with_gaps_are_not_taken_for_a_table():
    table = visits(3000, 0, steps=4, missing=0.4)[0].round({"level": 0})
    gappy, whole = read(table), read(table.fillna({"level": 0}))
    assert "a table" in gym_ope.evaluate(whole, as_rule(whole, often)).diagnostics["method"]
    assert "gaps" in gym_ope.evaluate(gappy, as_rule(gappy, often)).diagnostics["method"]


def test_a_rule_that_misnames_a_column_is_told_the_names(thinned):
    usual = gym_ope.behaviour_policy(thinned)
    for make in (thinned.policy_from_rows, usual.modified):
        with pytest.raises(gym_ope.PolicyError, match=r"asked for 'Level'.*\['level'"):
            gym_ope.evaluate(thinned, make(lambda rows: rows["Level"] > 0))


def rolled(data, policy):
    problem = Problem(FittedLog(data), policy)
    return roll_out(problem, models_of(problem.log).fit("linear"), 1000).trajectories


def test_gaps_keep_their_rhythm_and_their_company():
    table = visits(600, 0, steps=6)[0]
    table["twin"] = table["level"] + RNG(0).normal(size=len(table))
    table["timed"] = np.where(table["step"] % 3 == 0, RNG(1).normal(size=len(table)), np.nan)
    table.loc[RNG(2).random(len(table)) < 0.4, ["level", "twin"]] = np.nan
    data = read(table, observations=["level", "twin", "timed"])
    simulated = rolled(data, as_rule(data, often))
    level, twin, timed = simulated.observations[:, 3:].T
    assert np.mean(level == twin) > 0.9
    assert np.mean(timed == simulated.steps % 3) > 0.97


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 6), min_size=2, max_size=8), st.integers(0, 99))
def test_clustered_errors_are_the_jackknifes(sizes, seed):
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    scores = RNG(seed).normal(size=len(clusters))
    without = np.array([scores[clusters != k].mean() for k in range(len(sizes))])
    variance = (len(sizes) - 1) * np.mean((without - scores.mean()) ** 2)
    assert np.sum(deviations(scores, clusters) ** 2) == pytest.approx(variance)


def test_intervals_cover_with_few_clusters_and_not_without_them():
    truth, hits = true_value(often), {"site": 0, None: 0}
    for seed in range(40):
        table = visits(600, seed, sites=0.7)[0]
        for cluster in hits:
            data = read(table, cluster=cluster, propensity="chance")
            hits[cluster] += covers(PDIS(weighted=True).evaluate(data, as_rule(data, often)), truth)
    assert hits["site"] >= 36
    assert hits[None] <= 28


@each_evaluator
def test_every_evaluator_respects_clusters(evaluator):
    table = visits(600, 0, sites=1.5)[0]
    logs = [read(table, cluster=cluster, propensity="chance") for cluster in (None, "site")]
    plain, clustered = (evaluator.evaluate(data, as_rule(data, expit)) for data in logs)
    assert clustered.standard_error > 2.5 * plain.standard_error


def test_folds_hold_whole_clusters_unless_models_adjust_for_them():
    table = visits(300, 0)[0]
    for observations, n_pairs in ((["level"], 12), (["level", "site"], 60)):
        log = FittedLog(read(table, cluster="site", observations=observations))
        assert len({*zip(log.clusters, log.folds().scorer, strict=True)}) >= 0.9 * n_pairs
        assert len({*zip(log.clusters, log.folds().scorer, strict=True)}) <= n_pairs


def test_one_cluster_supports_nothing_and_clusters_widen_the_band():
    table = visits(600, 0, sites=1.0)[0]
    lone = read(table.assign(site=3), cluster="site", propensity="chance")
    assert PDIS().evaluate(lone, as_rule(lone, often)).verdict == "unsupported"
    bands = []
    for cluster in (None, "site"):
        data = read(table, cluster=cluster, propensity="chance")
        bands.append(
            np.ptp(gym_ope.return_distribution(data, as_rule(data, expit)).cdf_interval(0))
        )
    assert bands[1] > 2 * bands[0]


@each_evaluator
def test_the_assumption_of_no_confounding_is_stated_alike(evaluator):
    table = visits(200, 0)[0]
    bare, known = read(table), read(table, propensity="chance")
    assert evaluator.evaluate(bare, as_rule(bare, often)).warnings[-1] == NO_CONFOUNDING.text
    assert NO_CONFOUNDING not in evaluator.evaluate(known, as_rule(known, often)).concerns


def test_e_values():
    deaths = np.array([0, 1, 1, 1.0])
    assert e_value(0.8, 0.1, deaths) == pytest.approx(2 + np.sqrt(2))
    assert e_value(0.8, 0, deaths) == 1
    ratio = np.exp(0.91 * 0.5)
    spread = np.array([-2, 0, 2]) / np.sqrt(2 / 3)
    assert e_value(0, -1, spread) == pytest.approx(ratio + np.sqrt(ratio * (ratio - 1)))


def test_drift_is_named_by_the_dates_and_not_invented():
    def warnings(shift, seed):
        table = visits(800, seed)[0]
        day = RNG(seed).permutation(800)[table["episode"]]
        table["reward"] += shift * (day > 400)
        table["step"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day + table["step"], "D")
        data = read(table, propensity="chance")
        return " ".join(gym_ope.evaluate(data, as_rule(data, often)).warnings)

    assert "The log drifts" in warnings(0.5, 0)
    assert not any("drifts" in warnings(0, seed) for seed in range(5))


def test_the_fitted_behaviour_is_the_logging_policy():
    data = read(visits(2000, 0)[0])
    usual = gym_ope.behaviour_policy(data)
    levels = np.linspace(-2, 2, 9)
    usual.predict(levels[:, None])
    assert usual.last_prediction.distribution.probabilities[:, 1] == pytest.approx(
        expit(levels), abs=0.05
    )
    calibration, balance = usual.calibration().query("cases > 300"), usual.balance().loc["level"]
    assert calibration["observed"].to_numpy() == pytest.approx(calibration["predicted"], abs=0.05)
    assert balance["after"] < 0.05 < 0.3 < balance["before"]
    assert usual.overlap()["taken"].to_numpy() == pytest.approx(np.bincount(data.actions) / 8000)


def test_usual_care_except_covers_and_carries_the_error_of_its_fit():
    def spare(rows):
        return np.where(rows["level"] < -1, 0, rows["action"])

    gain, hits, errors = true_value(lambda seen: expit(seen) * (seen >= -1)) - true_value(), 0, []
    for seed in range(10):
        data = read(visits(500, seed)[0])
        usual = gym_ope.behaviour_policy(data)
        found = gym_ope.compare(data, {"usual": usual, "spare": usual.modified(spare)})
        hits += covers(found.difference("spare", simultaneous=False), gain, within=0.25)
        errors.append(found.difference("usual").value)
        assert "fitted behaviour" in found["spare"].evidence.doubts
    assert hits >= 9
    assert np.abs(errors).max() < 0.15


def test_a_function_that_consults_the_behaviour_gets_its_error_too():
    """In a trial whose effect is huge, all the error of usual care is in how often it treats."""
    rng = RNG(0)
    table = pd.DataFrame({"x": rng.normal(size=400), "action": rng.integers(2, size=400)})
    table["reward"] = 10.0 * table["action"] + rng.normal(0, 0.1, 400)
    data = gym_ope.Dataset.from_dataframe(table, episode=None, observations="x", sum_rewards=True)
    usual = gym_ope.behaviour_policy(data)

    def wrapped(seen):
        context = gym_ope.policies.Context(seen, np.zeros(len(seen), int))
        return usual.decide(context).distribution.probabilities

    found = gym_ope.evaluate(data, gym_ope.as_policy(wrapped, data.action_space, batched=True))
    assert found.value == pytest.approx(table["reward"].mean(), abs=0.05)
    assert found.standard_error == pytest.approx(5 / np.sqrt(400), rel=0.15)


def test_some_action_columns_can_be_changed_and_workers_agree():
    table = visits(300, 0)[0]
    table["rest"] = RNG(0).choice(["bed", "walk"], len(table))
    data = read(table, action=["action", "rest"])
    usual = gym_ope.behaviour_policy(data)
    walking = usual.modified(lambda rows: {"rest": "walk"})
    tables = [
        each.predict(data.observations[:5]) and each.last_prediction.distribution.probabilities
        for each in (usual, walking)
    ]
    assert tables[1][:, 1::2] == pytest.approx(tables[0].reshape(5, 2, 2).sum(axis=2))
    one, two = (gym_ope.compare(data, [usual, walking], n_jobs=n).records() for n in (1, 2))
    assert one == two
    with pytest.raises(gym_ope.PolicyError, match="some of the keys"):
        gym_ope.evaluate(data, usual.modified(lambda rows: {"dose": 1}))


def test_doses_can_be_shifted():
    def act(states, rng):
        return 0.5 * states + rng.normal(size=states.shape), np.ones(len(states))

    def step(states, doses, rng):
        return 0.5 * states + rng.normal(size=states.shape), doses[:, 0] + states[:, 0]

    data = from_steps(
        step, RNG(0).normal(size=(500, 1)), act, 3, 0, actions=Box(-9, 9, (1,), np.float64)
    )
    data = replace(data, log_propensities=None)
    usual = gym_ope.behaviour_policy(data)
    gain = gym_ope.compare(
        data, {"more": usual.modified(lambda rows: rows["action_0"] + 0.3)}
    ).difference("more")
    assert covers(gain, 0.9, within=0.5)
    assert width(gain) < 1
    assert usual.calibration()["observed"].to_numpy() == pytest.approx(
        usual.calibration()["predicted"], abs=0.05
    )


def test_joint_actions_have_a_fitted_behaviour():
    def act(states, rng):
        return np.column_stack([states[:, 0] > 0, rng.integers(3, size=len(states))]), np.ones(
            len(states)
        )

    data = from_steps(
        lambda s, a, _: (-s, a[:, 1] * 1.0),
        RNG(0).normal(size=(300, 1)),
        act,
        2,
        0,
        actions=MultiDiscrete([2, 3]),
    )
    usual = gym_ope.behaviour_policy(data := replace(data, log_propensities=None))
    assert usual.predict(np.array([[2.0], [-2.0]]), deterministic=True)[0][:, 0].tolist() == [1, 0]
    assert covers(gym_ope.evaluate(data, usual), 2)


def test_fits_are_kept_for_the_next_call_but_not_pickled(monkeypatch):
    def step(states, actions, rng):
        return 0.5 * states + actions[:, None], states[:, 0]

    data, shift = from_steps(step, RNG(0).normal(size=(100, 1)), coin, 5, 0), [0.0]
    first = gym_ope.evaluate(data, always(1))
    monkeypatch.setattr("gym_ope.dynamics.fitting.Search", pytest.fail)
    assert gym_ope.evaluate(data, always(1)).interval == first.interval
    assert not pickle.loads(pickle.dumps(data)).fits

    def model(states, actions):
        return step(states, actions, None)[0], states[:, 0] + shift[0]

    evaluator = ModelRollout(model=model)
    before = evaluator.evaluate(data, always(1))
    shift[0] = 1.0
    after = evaluator.evaluate(data, always(1))
    assert after.diagnostics["model_value"] == pytest.approx(before.diagnostics["model_value"] + 5)
    assert after.value == pytest.approx(before.value, abs=0.05)


def test_a_later_target_refits_no_features_of_fitted_q(monkeypatch):
    data = from_steps(
        lambda s, a, _: (0.5 * s + a[:, None], s[:, 0]), RNG(0).normal(size=(100, 1)), coin, 3, 0
    )
    alone = DR().evaluate(replace(data), always(0))
    DR().evaluate(data, always(1))
    monkeypatch.setattr("gym_ope.nuisance.fitted_q.RidgeQ._decompose", pytest.fail)
    assert DR().evaluate(data, always(0)).interval == alone.interval


@pytest.mark.parametrize("has_overlap", [True, False])
def test_a_large_table_tells_misfit_propensities_from_a_lack_of_overlap(has_overlap):
    rng = RNG(0)
    x = rng.normal(size=(60_000, 3))
    chances = 0.1 + 0.8 * (x[:, 0] > 0.5) * (x[:, 1] < 0.3)
    treated = rng.random(len(x)) < chances * (has_overlap | (x[:, 2] < 1))
    table = pd.DataFrame(x).add_prefix("x").assign(action=1 * treated)
    table["outcome"] = chances + treated + rng.normal(size=len(x))
    data = gym_ope.Dataset.from_dataframe(
        table, episode=None, observations=["x0", "x1", "x2"], outcome="outcome"
    )
    estimate = gym_ope.evaluate(data, always(1))
    assert covers(estimate, chances.mean() + 1)
    assert width(estimate) < 0.08 if has_overlap else width(estimate) > 1
    assert estimate.diagnostics["mass_outside_data"] == pytest.approx(
        0 if has_overlap else 0.16, abs=0.06
    )
