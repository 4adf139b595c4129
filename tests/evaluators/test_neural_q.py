"""Fitted Q by a network, on vectors and on images."""

import numpy as np
import pytest
from gymnasium import spaces

import gym_ope
from gym_ope.benchmark.baselines import NeuralFQE
from gym_ope.nuisance.fitting import fit_chosen_values
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from tests.dynamics.dynamics_logs import TWO, play, starts


def drift(states, actions, rng=None):
    return 0.5 * states + np.reshape(actions, (-1, 1)) - 0.5, states[:, 0], False


@pytest.mark.parametrize("gamma", [1.0, 0.8])
def test_q_matches_the_exact_values_at_every_step(gamma):
    data = play(drift, starts(400, 1), 8)
    problem = Problem(FittedLog(data, gamma), lambda _: 1)
    values = fit_chosen_values(problem, problem.log.folds(2), "neural").control.v
    left = 8 - data.steps
    exact = [
        sum(gamma**k * (1 + (x - 1) / 2**k) for k in range(n))
        for (x,), n in zip(data.observations, left, strict=True)
    ]
    assert np.abs(values - exact).mean() < 0.05 * np.abs(exact).max()


def test_a_target_that_reads_the_step_is_followed():
    data = play(drift, starts(600, 1), 4)
    found = NeuralFQE().evaluate(data, lambda state, step: int(step == 0)).value
    assert found == pytest.approx(0 + 0.5 - 0.25 - 0.625, abs=0.2)


@pytest.mark.parametrize("shape", [(24, 24, 1), (24, 24)])
def test_auto_reads_images_by_convolution_where_none_can_be_drawn(shape):
    rng = np.random.default_rng(0)

    def show(states):
        images = rng.integers(100, size=(len(states), 24, 24), dtype=np.uint8)
        rows, columns = rng.integers(23, size=len(states)), (11 + 10 * states[:, 0]).astype(int)
        for down in (0, 1):
            images[np.arange(len(states)), rows + down, columns] = 255
        return images.reshape(-1, *shape)

    def inwards(images):
        return 1 * (images.reshape(len(images), -1).argmax(axis=1) % 24 < 16)

    space = spaces.Box(0, 255, shape, np.uint8)
    data = play(drift, starts(600, 1), 4, show=show, space=space)
    states, truth = starts(20_000, 1, seed=1), 0.0
    for _ in range(4):
        states, rewards, _ = drift(states, inwards(show(states)))
        truth += rewards.mean()
    estimate = gym_ope.evaluate(data, gym_ope.as_policy(inwards, TWO, batched=True))
    assert "convolutional" in estimate.diagnostics["method"]
    assert estimate.value == pytest.approx(truth, abs=0.3)
    assert estimate.interval[0] < truth < estimate.interval[1]
