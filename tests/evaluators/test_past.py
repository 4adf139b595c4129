"""Behaviours and dropout that depend on the past, and readings that are no measurements."""

from dataclasses import replace

import numpy as np
import pytest

import gym_ope
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.strays import find_strays
from gym_ope.policies import replay
from tests.dynamics.dynamics_logs import play, spring_log
from tests.evaluators.test_checking import chance

RNG = np.random.default_rng


def habits(stay, count=600):
    """The behaviour repeats its last action with the chance `stay`. No column shows that action."""

    def step(states, actions, rng):
        return np.c_[rng.normal(size=len(states)), actions], 1.0 * actions, False

    def choose(states, rng):
        return np.where(rng.random(len(states)) < stay, states[:, 1], 1 - states[:, 1]).astype(int)

    starts = np.c_[RNG(5).normal(size=count), RNG(1).integers(2, size=count)]
    return play(step, starts, 8, choose, show=lambda states: states[:, :1])


def test_propensities_follow_the_last_action():
    data = habits(0.9)
    repeats = data.actions == np.roll(data.actions, 1)
    true = np.where(data.steps == 0, 0.5, np.where(repeats, 0.9, 0.1))
    assert np.abs(np.exp(FittedLog(data).behaviour.log_propensities) - true).mean() < 0.03
    assert FittedLog(habits(0.5)).behaviour.filters is None


def test_the_fitted_behaviour_keeps_its_habits_in_new_episodes():
    usual, new = gym_ope.behaviour_policy(habits(0.9)), habits(0.5, 50)
    for policy in (usual, usual.modified(lambda rows: rows["action"])):
        found = replay(policy, new.observations + 0.01, new.actions, new.offsets).distribution
        chances = np.exp(found.log_prob(np.roll(new.actions, 1)))
        assert chances[new.steps > 0].mean() == pytest.approx(0.9, abs=0.04)


def test_dropout_follows_the_doses_so_far():
    whole = habits(0.5, 3000)
    doses = whole.actions.reshape(-1, 8)
    leaves = RNG(2).random(doses.shape) < 0.5 * (doses.cumsum(axis=1) - doses >= 2)
    kept = (leaves.cumsum(axis=1) - leaves == 0).ravel()
    names = "observations", "actions", "rewards", "next_observations", "terminated"
    data = gym_ope.Dataset.from_arrays(
        **{name: getattr(whole, name)[kept] for name in names},
        episode=whole.episodes[kept],
        truncated=(whole.truncated | leaves.ravel())[kept],
        observation_space=whole.observation_space,
        action_space=whole.action_space,
        horizon=8,
    )
    weights, last = FittedLog(data).presence[0], data.steps == 5
    taken = np.bincount(data.episodes, data.actions * (data.steps < 5))[data.episodes[last]]
    assert taken.mean() < 2.1
    assert np.average(taken, weights=weights[last]) == pytest.approx(2.5, abs=0.15)


def with_reading(data, rows, value):
    now, later = data.observations.copy(), data.next_observations.copy()
    now[rows, 1], later[np.subtract(rows, 1), 1] = value, value
    return replace(data, observations=now, next_observations=later)


@pytest.mark.parametrize("value", [-999, 99, 1e6])
def test_a_stray_reading_is_named_and_hardly_moves_the_answer(value):
    def noisy(states, actions, rng):
        after = 0.5 * states + 0.3 * actions[:, None] + rng.normal(0, 0.3, states.shape)
        return after, after.sum(axis=1), False

    data = play(noisy, RNG(0).normal(size=(200, 2)), 6)
    plain, found = (
        gym_ope.evaluate(x, chance(0.8)) for x in (data, with_reading(data, [8], value))
    )
    assert found.interval == pytest.approx(plain.interval, abs=0.1 * np.ptp(plain.interval))
    assert any("'observation_1' (1 row" in warning for warning in found.warnings)


def test_long_tails_and_spikes_that_matter_are_kept():
    data = spring_log()
    for seed in range(20):
        tails = RNG(seed).lognormal(0, 3, data.observations.shape)
        assert not find_strays(replace(data, observations=tails))
    spiked = with_reading(data, [25, 70], 1e4)
    assert [each.n_rows for each in find_strays(spiked)] == [2]
    assert not find_strays(replace(spiked, rewards=data.rewards - spiked.observations[:, 1]))
