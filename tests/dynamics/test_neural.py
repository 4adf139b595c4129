"""Networks as dynamics: physics, noisy records, and what they cost."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
from gymnasium import spaces

import gym_ope
from gym_ope.dynamics.fitting import models_of
from gym_ope.evaluators import Auto
from gym_ope.learners.designs import Training
from gym_ope.nuisance.log import FittedLog
from tests.dynamics.dynamics_logs import TWO, answer, fitted, play, starts

RNG = np.random.default_rng
MIXING = RNG(1).normal(size=(12, 12)) / 2


def bend(states, actions, rng=None):
    after = 0.8 * states + 0.4 * np.sin(states @ MIXING + np.reshape(actions, (-1, 1)))
    return after, after[:, 0], False


@cache
def physics():
    return play(bend, starts(200, 12), 20)


def test_deep_networks_learn_physics_far_better_than_any_ridge_and_know_their_error():
    model = fitted(physics())
    best, second = sorted(model.families.values())[:2]
    assert model.name == "deep networks"
    assert model.families[model.name] == best < second / 2
    assert model.own_error > 0.3
    states = physics().observations[::40]
    alone = [answer(model, states, member=member) for member in range(1, 6)]
    together = answer(model, states).observations
    np.testing.assert_allclose(np.mean([x.observations for x in alone], 0), together, atol=1e-3)


def test_effort_buys_accuracy_and_the_interval_covers():
    data, states, truth = physics(), starts(4000, 12, seed=5), 0.0
    for _ in range(20):
        states, rewards, _ = bend(states, np.ones(len(states)))
        truth += rewards.mean()
    hasty, usual = (Auto(effort=effort).evaluate(data, lambda _: 1) for effort in (0.15, 1))
    assert usual.diagnostics["held_out_error"] < 0.8 * hasty.diagnostics["held_out_error"]
    assert "ensemble" in usual.evidence.doubts
    assert all(each.interval[0] < truth < each.interval[1] for each in (hasty, usual))


def test_training_is_seeded_and_leaves_torch_as_it_was():
    before, found = torch.get_rng_state(), []
    for _ in range(2):
        with torch.no_grad():
            log = FittedLog(physics()).informed(Training(0.05))
            found.append(answer(fitted(log, "neural"), starts(5, 12)).observations)
    assert np.array_equal(*found)
    assert torch.equal(before, torch.get_rng_state())


def patient(states, actions, rng):
    """Columns: static, the last action, a flag, a count, a lab that is seldom drawn, and noise."""
    count, age = len(states), states[:, 0]
    flag = rng.random(count) < 1 / (1 + np.exp(-2 * age * (2 * actions - 1)))
    lab = np.where(rng.random(count) < 0.2, states[:, 4] + rng.normal(size=count), states[:, 4])
    noise = rng.normal(size=(count, 3))
    after = np.column_stack([age, actions, flag, rng.poisson(2, count), lab, noise])
    clicked = rng.random(count) < 1 / (1 + np.exp(-2 * age * (2 * actions - 1)))
    return after, 1.0 * clicked, rng.random(count) < np.where(clicked, 0.02, 0.2)


def test_each_column_of_a_record_keeps_its_own_kind():
    first = patient(starts(1500, 8), np.zeros(1500), RNG(0))[0]
    model = fitted(FittedLog(play(patient, first, 12)), "neural")
    states = np.tile([0.8, 0, 0, 2, 0.3, 0, 0, 0], (20_000, 1))
    after, rewards, ended = answer(model, states, rng=RNG(1))
    chance = 1 / (1 + np.exp(-1.6))
    np.testing.assert_allclose(after[:, :2], np.tile([0.8, 1], (20_000, 1)), atol=1e-9)
    assert set(after[:, 2]) == set(rewards.round(9)) == {0, 1}
    assert (after[:, 2].mean(), rewards.mean()) == pytest.approx((chance, chance), abs=0.05)
    assert (after[:, 3] == after[:, 3].round()).all()
    assert after[:, 3].mean() == pytest.approx(2, abs=0.1)
    assert ended[rewards > 0.5].mean() == pytest.approx(0.02, abs=0.015)
    assert ended[rewards < 0.5].mean() == pytest.approx(0.2, abs=0.05)
    assert after[:, 5].std() == pytest.approx(1, abs=0.1)


def test_a_sensor_at_its_limit_stays_there():
    def sensed(states, actions, rng):
        after = bend(states[:, :12], actions)[0]
        return np.column_stack([after, np.minimum(after[:, 0] + 1.5, 1)]), after[:, 0], False

    first = sensed(starts(200, 13), np.zeros(200), None)[0]
    data = play(sensed, first, 15)
    logged = models_of(FittedLog(data).informed(Training(0.5))).fit("neural")
    rows = np.flatnonzero((data.observations[:, 12] == 1) & (data.next_observations[:, 0] > 0))
    drawn = logged.step(rows, RNG(0))[1].observations[:, 12]
    assert np.isclose(drawn, 1, rtol=0, atol=1e-12).mean() > 0.95


def test_rare_items_are_not_taken_for_the_average_one():
    qualities, many = RNG(0).normal(size=2000), spaces.Discrete(2000)
    data = play(lambda s, a, rng: (rng.normal(size=s.shape), 0 * a, False), starts(5000), 4)
    items = RNG(1).integers(2000, size=data.n_steps)
    rewards = qualities[items] + RNG(2).normal(size=data.n_steps)
    log = gym_ope.Dataset.from_arrays(
        episode=data.episodes,
        observations=data.observations,
        actions=items,
        rewards=rewards,
        next_observations=data.next_observations,
        terminated=data.terminated,
        truncated=data.truncated,
        propensities=np.full(data.n_steps, 1 / 2000),
        observation_space=data.observation_space,
        action_space=many,
    )
    best = np.argsort(-qualities)[:50]
    target = gym_ope.as_policy(
        lambda s: best[(abs(s[:, 0]) * 1e4).astype(int) % 50], many, batched=True
    )
    estimate, truth = gym_ope.evaluate(log, target), 4 * qualities[best].mean()
    assert estimate.diagnostics["model_value"] == pytest.approx(truth, rel=0.3)
    # Ten rows show this target's own choice, so how an item suits a state is left open.
    assert qualities.mean() + truth / 2 < estimate.interval[0] < truth < estimate.interval[1]
    chances = np.isin(np.arange(2000), best) / 50
    mixed = gym_ope.as_policy(lambda s: np.tile(chances, (len(s), 1)), many, batched=True)
    low, high = gym_ope.evaluate(log, mixed).interval
    assert low < truth < high < low + truth / 2


def test_the_few_columns_that_matter_survive_among_hundreds():
    def step(states, actions, rng):
        after = 0.7 * states + 0.7 * rng.normal(size=states.shape)
        after[:, 7] += actions - 0.5
        return after, states[:, 7] + states[:, 300] * (2 * actions - 1), False

    data = play(step, RNG(0).normal(size=(280, 600)), 5)
    estimate = gym_ope.evaluate(
        data, gym_ope.as_policy(lambda s: 1 * (s[:, 300] > 0), TWO, batched=True)
    )
    assert estimate.diagnostics["model_value"] == pytest.approx(5 * 0.8, abs=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"effort": 0}, "Give 4"), ({"effort": "high"}, "Give 4"), ({"device": "abacus"}, "cpu")],
)
def test_a_bad_effort_or_device_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        Auto(**options)


def test_an_exact_law_needs_no_torch():
    code = (
        "import sys, gym_ope\n"
        "log = gym_ope.collect('CartPole-v1', lambda s: [0.5, 0.5], 200, seed=0)\n"
        "gym_ope.evaluate(log, lambda s: int(s[3] > 0), gamma=0.9)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_threads_change_no_answer_and_are_given_back():
    usual, values = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            values.append(Auto(effort=0.05).evaluate(physics(), lambda _: 1).value)
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(usual)
    assert values[0] == values[1]
