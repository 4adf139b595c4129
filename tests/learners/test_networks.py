"""The network trainer and its likelihoods, on arrays with known answers."""

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from gym_ope.learners import network
from gym_ope.learners.designs import Design
from gym_ope.learners.likelihood import Columns
from gym_ope.learners.network import Soap

SMALL = Design("small", 16, 2, 256, 500, 1e-2, 0.0, lasso=1e-3)
DEEP = Design("deep", 80, 3, 256, 300, 1e-2, 0.0)


@pytest.mark.parametrize(
    ("design", "precision"), [(SMALL, torch.float32), (DEEP, torch.float32), (DEEP, torch.bfloat16)]
)
def test_each_column_gets_its_mean_deviation_or_chances(design, precision, monkeypatch):
    monkeypatch.setattr(network, "_precision", lambda _: precision)
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.5, 1.5, (30_000, 3))
    means, deviations = x[:, :1] * x[:, 1:2], 0.3 * np.exp(x[:, 2:] / 2)
    chance, shares = expit(2 * x[:, :1]), softmax(x, axis=1)
    numbers = rng.normal(means, deviations)
    numbers[::3] = np.nan
    picks = (shares.cumsum(axis=1) < rng.random((len(x), 1))).sum(axis=1)
    flags = np.hstack([rng.random(chance.shape) < chance, np.eye(3)[picks]])
    fit = Columns(x, numbers, flags, np.array([0, 1, 1, 1]), [np.arange(len(x))], design, "cpu", 0)
    found = fit(x, np.zeros(len(x), int))
    for guess, truth in zip(found, (means, deviations, np.hstack([chance, shares])), strict=True):
        assert np.abs(guess - truth).mean() < 0.04


def test_a_member_learns_only_from_its_pool():
    x, y = np.zeros((200, 1)), np.repeat([[-1.0], [1.0]], 100, axis=0)
    pools = np.arange(200).reshape(2, 100)
    fit = Columns(x, y, x[:, :0], np.zeros(0), pools, SMALL._replace(updates=300), "cpu", 0)
    assert fit(x[:3], np.arange(3))[0].ravel() == pytest.approx([0, -1, 1], abs=0.05)


def descend(precision):
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(8, 8)))[0] * np.geomspace(1, 1e-2, 8)
    inputs = torch.tensor(rng.normal(size=(1, 200, 8)) @ mixing.T, dtype=torch.float32)
    weights, truth = torch.zeros(1, 8, 16), torch.tensor(rng.normal(size=(8, 16))).float()
    optimiser = Soap([weights], precision)
    for update in range(200):
        optimiser.step([inputs.mT @ inputs @ (weights - truth)], 0.1 * (1 - update / 200), 0.0)
    return float((weights - truth).abs().mean())


def test_the_rotation_undoes_correlated_inputs():
    assert descend(torch.float32) < descend(None) / 5


def test_without_the_rotation_it_is_adamw():
    rng = np.random.default_rng(0)
    ours = torch.tensor(rng.normal(size=(1, 3, 2)), dtype=torch.float32)
    theirs = ours.clone().requires_grad_()
    soap, adam = Soap([ours], None), torch.optim.AdamW([theirs], 0.01, (0.9, 0.99), 1e-12, 0.1)
    for _ in range(20):
        theirs.grad = torch.tensor(rng.normal(size=(1, 3, 2)), dtype=torch.float32)
        soap.step([theirs.grad], 0.01, 0.1)
        adam.step()
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


def test_inputs_that_are_constant_or_seldom_move_do_not_derail_training():
    rng = np.random.default_rng(0)
    x = np.zeros((5000, 60))
    x[:, ::2] = rng.normal(size=(5000, 30))
    x[:, :20] *= 20 * (rng.random((5000, 1)) < 0.002)
    y = np.sin(x[:, 20:30:2])
    fit = Columns(x, y, x[:, :0], np.zeros(0), [np.arange(5000)], DEEP, "cpu", 0)
    assert np.abs(fit(x, np.zeros(5000, int))[0] - y).mean() < 0.08
