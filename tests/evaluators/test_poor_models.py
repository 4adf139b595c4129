"""Logs on which a regression runs away, or no dynamics fit."""

from dataclasses import replace

import numpy as np
import pytest

import gym_ope
from gym_ope.dynamics.rewards import RewardModel
from gym_ope.evaluators import DR, PDIS, ModelRollout
from gym_ope.nuisance.fitted_q import RidgeQ
from tests.dynamics.dynamics_logs import TWO, play, starts

EVEN = gym_ope.as_policy(lambda states: np.full((len(states), 2), 0.5), TWO, batched=True)


def with_even_propensities(data):
    return replace(data, log_propensities=np.full(data.n_steps, np.log(0.5)))


def bouncing(states, actions, rng):
    """Slow drift, with rare large kicks that also cost a lot."""
    kicked = rng.random((len(states), 1)) < 0.02
    after = 0.98 * states + rng.normal(size=states.shape) * np.where(kicked, 3.0, 0.02)
    ended = rng.random(len(states)) < 0.002 + 0.03 * (np.abs(after).max(axis=1) > 2)
    return after, after[:, 0] - states[:, 0] + actions - 100.0 * ended, ended


def test_fitted_values_that_run_away_are_fitted_again_more_stiffly(monkeypatch):
    data = with_even_propensities(play(bouncing, starts(40, 6), 200))
    plain, robust = (kind().evaluate(data, EVEN, gamma=0.995) for kind in (PDIS, DR))
    monkeypatch.setattr(RidgeQ, "increase_penalty", lambda _: False)
    unchecked = DR().evaluate(data, EVEN, gamma=0.995)
    assert robust.standard_error < 1.5 * plain.standard_error < unchecked.standard_error


def test_a_hidden_level_that_no_dynamics_replay_is_allowed_for():
    def drift(states, actions, rng):
        hidden = states[:, 1:]
        after = np.hstack([hidden + 2 * rng.normal(size=hidden.shape), hidden])
        return after, hidden[:, 0] + actions, False

    data = play(drift, 2 * starts(150), 12, show=lambda states: states[:, :1])
    estimate = gym_ope.evaluate(data, lambda _: 1)
    assert estimate.verdict == "caution"
    assert estimate.interval[0] < 12 < estimate.interval[1]
    assert estimate.value == pytest.approx(12, abs=3)


def test_a_noisy_models_reward_bias_is_taken_out(monkeypatch):
    def step(states, actions, rng):
        after = 0.5 * states + rng.normal(0, 0.3, states.shape)
        return after, states[:, 0] + actions, False

    data = play(step, starts(300, 1), 10)
    sound = ModelRollout().evaluate(data, lambda _: 1)
    paid = RewardModel.__call__
    monkeypatch.setattr(RewardModel, "__call__", lambda *arguments: paid(*arguments) - 0.1)
    biased = ModelRollout().evaluate(replace(data), lambda _: 1)
    assert biased.diagnostics["model_value"] == pytest.approx(sound.value - 1, abs=0.1)
    assert biased.value == pytest.approx(sound.value, abs=0.1)
    assert biased.standard_error == pytest.approx(sound.standard_error, rel=0.1)
