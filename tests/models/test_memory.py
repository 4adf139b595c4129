"""What a model remembers, and the rules that a user gives it."""

import pickle
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy.stats import binom

import gym_ope
from benchmarks.corpus.figures import study
from benchmarks.corpus.generated import plant
from gym_ope.dynamics.exogenous import replayed_entries
from gym_ope.dynamics.history import History
from gym_ope.evaluators import SCOPE, Auto
from gym_ope.learners.stepwise import select_terms
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.traces import Filters, Series, Trace
from tests.coverage import covers
from tests.dynamics.dynamics_logs import play, spring_log
from tests.evaluators.test_checking import chance

RNG = np.random.default_rng


def test_forward_selection_finds_the_true_terms_and_no_others():
    rng = RNG(0)
    x, noise = rng.normal(size=(5000, 12)), rng.standard_t(3, (5000, 2))
    assert not len(select_terms(x, noise + x[:, :2], 4, 20).variables)
    signal = x[:, 0] * x[:, 7] + np.maximum(x[:, 1], 0) + 0.5 * x[:, 9]
    terms = select_terms(x, signal[:, None] + 0.3 * noise, 4, 20)
    assert terms.is_complete
    assert set(terms.variables[terms.variables >= 4]) == {7, 9}
    terms(x, values := np.empty((5000, len(terms.variables))))
    design = np.c_[np.ones(5000), x[:, :4], values]
    assert np.std(signal - design @ np.linalg.lstsq(design, signal)[0]) < 0.03


def test_traces_are_those_of_a_plain_loop():
    data = plant("drift", 1).log(0, 300)
    log = FittedLog(data)
    wanted = [
        Trace("observations", 1, "lag", 3),
        Trace("observations", 0, "average", 8),
        Trace("changes", 0, "lag", 1),
        Trace("actions", 0, "lag", 5),
        Trace("actions", 0, "first"),
        Trace("squared actions", 0, "total"),
        Trace("steps", 0, "total"),
    ]
    assert set(wanted) <= set(log.shared(Series).traces(data.horizon))
    model, episode = History(log, wanted), data[1:2]
    found = model.view(model.replay(episode)).covariates
    seen, doses = log.encoder.encode(episode.observations), episode.actions[:, 0]
    doses, average = doses / data.actions.std(), seen[0, 0]
    for t in range(episode.n_steps):
        change, late = seen[t, 0] - seen[max(t - 1, 0), 0], doses[t - 5] * (t >= 5)
        plain = seen[max(t - 3, 0), 1], average, change, late, doses[0] * (t > 0)
        np.testing.assert_allclose(found[t], [*plain, doses[:t] @ doses[:t], t], atol=1e-5)
        average += (seen[t, 0] - average) / 8


@pytest.mark.parametrize("trait", ["dead-time", "seasons"])
def test_a_generated_plants_policies_are_ranked(trait):
    found = study(replace(plant(trait, 7), true_episodes=60), 0, steps=8000)
    assert found["gain error"] < 0.2
    assert found["covered"] >= 0.8
    assert found["wrong"] == 0


def cliff():
    def step(states, actions, rng):
        after = 0.9 * states + 0.4 * actions[:, None] - 0.2 + rng.normal(0, 0.1, states.shape)
        return after, jagged(states, actions, after), falls(states, actions, after)

    return step, play(step, RNG(0).normal(0, 0.3, (150, 1)), 10)


def jagged(observations, actions, after):
    return np.sin(60 * after[:, 0] ** 2) + actions


def falls(observations, actions, after):
    return after[:, 0] > 0.8


def test_history_is_a_floor_and_a_key_of_the_cache(tmp_path):
    data = cliff()[1]
    assert "no history" in repr(gym_ope.fit(data, cache=tmp_path))
    model = gym_ope.fit(data, history=3, cache=tmp_path)
    assert "the last 3 actions and the last 3 observations" in repr(model)
    with pytest.raises(ValueError, match="from 0 to 100"):
        Auto(history=-1)


def test_known_rules_are_applied_to_the_rollouts():
    step, data = cliff()
    auto = Auto(reward_function=jagged, termination_function=falls)
    found = auto.evaluate(data, chance(0.8))
    rows = found.trajectories
    moves = rows.observations, rows.actions, rows.next_observations
    np.testing.assert_allclose(rows.rewards, jagged(*moves))
    np.testing.assert_array_equal(rows.terminated, falls(*moves))
    starts = data.observations[data.steps == 0].repeat(50, axis=0)
    real = play(step, starts, 10, lambda states, rng: 1 * (rng.random(len(states)) < 0.8))
    assert covers(found, real.returns().mean(), within=2)
    doses = gym_ope.compare(
        data, [chance(0.8)], evaluator=auto, metrics={"x": lambda r: r["action"]}
    )
    assert doses["policy 0"].value == found.value


@pytest.mark.parametrize(
    "wrong",
    [
        {"reward_function": lambda *step: jagged(*step) + 0.05},
        {"reward_function": lambda *step: -jagged(*step) + 1},
        {"termination_function": lambda observations, actions, after: after[:, 0] > 0.7},
    ],
)
def test_a_rule_that_the_log_refutes_is_not_used(wrong):
    data = cliff()[1]
    found = Auto(**wrong).evaluate(data, chance(0.8))
    assert found.value == gym_ope.evaluate(data, chance(0.8)).value
    assert any(f"refutes {next(iter(wrong))}" in warning for warning in found.warnings)


def test_a_rule_of_one_row_is_explained():
    with pytest.raises(ValueError, match="takes batches"):
        Auto(reward_function=lambda *_: 1.0).evaluate(cliff()[1], chance(0.8))


def test_the_mean_so_far_and_the_logged_memory_are_those_of_a_plain_loop():
    data = plant("drift", 1).log(0, 300)
    log = FittedLog(data)
    filters = Filters(log.shared(Series), [Trace("observations", 0, "average", 0)])
    found, seen = filters.logged(data)[:, 0], log.encoder.encode(data.observations)[:, 0]
    for first, end in pairwise(data.offsets):
        plain = [np.mean([seen[first], *seen[first:row]]) for row in range(first, end)]
        np.testing.assert_allclose(found[first:end], plain, atol=1e-5)


def weather_and_tank(effect, count=80, seed=0):
    """The weather is a damped wave, of which `effect` times the tank's level is a part."""

    def step(states, actions, rng):
        level, wave, before = states.T
        after = 1.6 * wave - 0.8 * before + effect * level + rng.normal(0, 0.2, len(wave))
        level = 0.8 * level + 0.4 * actions - 0.2 + 0.1 * wave
        return np.c_[level, after, wave], -(level**2), False

    starts = RNG(seed).normal(0, 0.3, (count, 3))
    return play(step, starts, 50, seed=seed, show=lambda states: states[:, :2])


@pytest.mark.parametrize(("effect", "expected"), [(0.0, [1]), (0.15, [])])
def test_only_columns_that_no_action_reaches_are_replayed(effect, expected):
    found = [replayed_entries(FittedLog(weather_and_tank(effect, seed=seed))) for seed in range(5)]
    assert [each.tolist() for each in found] == [expected] * 5


@pytest.mark.parametrize("seed", [3, 4, 5])
def test_a_late_effect_is_not_taken_for_none(seed):
    assert not len(replayed_entries(FittedLog(plant("dead-time", seed).log(0, 10_000))))


def test_a_replay_that_nobody_asked_for_leaves_its_doubt_in_the_interval():
    data = weather_and_tank(0.0)
    found, told = (Auto(exogenous=x).evaluate(data, chance(0.9)) for x in (None, [1]))
    assert found.value == pytest.approx(told.value)
    assert np.ptp(found.interval) > 1.1 * np.ptp(told.interval)
    assert pickle.loads(pickle.dumps(model := gym_ope.fit(data))).diagnostics == model.diagnostics


def test_a_small_chance_of_ending_depends_on_the_state():
    def step(states, actions, rng):
        after = 0.8 * states + 0.4 * actions[:, None] - 0.2 + rng.normal(0, 0.1, states.shape)
        ended = rng.random(len(after)) < 0.003 * np.exp(3 * after[:, 0])
        return after, np.ones(len(after)), ended

    starts = np.zeros((400, 1))
    real = play(step, starts.repeat(10, 0), 30, lambda x, rng: 1 * (rng.random(len(x)) < 0.9))
    data = play(step, starts, 30)
    found, gap = gym_ope.evaluate(data, chance(0.9)), data.returns().mean() - real.returns().mean()
    assert abs(found.diagnostics["model_value"] - real.returns().mean()) < gap / 2


def test_a_time_limit_that_is_logged_as_a_termination_changes_nothing():
    data = spring_log()
    ended = replace(data, terminated=data.truncated, truncated=data.terminated)
    plain, found = (gym_ope.evaluate(each, chance(0.7)) for each in (data, ended))
    assert found.interval == pytest.approx(plain.interval, abs=0.1 * np.ptp(plain.interval))


def test_a_final_success_is_learned_from_every_row():
    def drift(states, actions, rng):
        return states + 0.2 * actions[:, None], np.zeros(len(states)), False

    def success(rows):
        return (rows["next_observation_0"] > 1) * (rows["step"] == 19)

    starts = RNG(0).uniform(0, 0.2, (60, 1))
    data = play(drift, starts, 20, lambda x, rng: 1 * (rng.random(len(x)) < 0.7))
    assert (data.next_observations[data.steps == 19] > 1).all()
    truth = binom.sf(4, 20, 0.25)
    assert abs(gym_ope.evaluate(data, chance(0.25), reward=success).value - truth) < 0.1
    both = gym_ope.compare(data, [chance(0.25)], metrics={"success": success})
    assert abs(both.metrics["success"]["policy 0"].value - truth) < 0.1


def late_reward(states, actions, rng):
    level, waiting = states.T
    level = 0.5 * level + waiting + rng.normal(0, 0.1, len(level))
    return np.c_[level, actions], 3 * waiting + level, False


def test_scope_shapes_with_the_value_that_a_memory_gives():
    options = {"show": lambda states: states[:, :1], "propensities": np.full(4000, 0.5)}
    data = play(late_reward, np.zeros((500, 2)), 8, **options)
    real = play(late_reward, np.zeros((20_000, 2)), 8, lambda x, rng: rng.random(len(x)) < 0.65)
    plain, found = (SCOPE(baseline=x).evaluate(data, chance(0.65)) for x in (True, "model"))
    assert covers(found, real.returns().mean(), within=2)
    assert found.standard_error < plain.standard_error
