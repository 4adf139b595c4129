"""The network trainer and its likelihoods, on arrays with known answers."""

from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from gym_ope.learners import network
from gym_ope.learners.designs import Design
from gym_ope.learners.likelihood import Columns
from gym_ope.learners.network import Ensemble, Soap
from gym_ope.parallel import thrifty_threads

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
    optimiser = Soap([weights], 0.1, 0.0, precision)
    for update in range(200):
        weights.grad = inputs.mT @ inputs @ (weights - truth)
        optimiser.param_groups[0]["lr"] = 0.1 * (1 - update / 200)
        optimiser.step()
    return float((weights - truth).abs().mean())


def test_the_rotation_undoes_correlated_inputs():
    assert descend(torch.float32) < descend(None) / 5


def test_without_the_rotation_it_is_adamw():
    rng = np.random.default_rng(0)
    ours = torch.tensor(rng.normal(size=(1, 3, 2)), dtype=torch.float32)
    theirs = ours.clone().requires_grad_()
    soap, adam = (
        Soap([ours], 0.01, 0.1, None),
        torch.optim.AdamW([theirs], 0.01, (0.9, 0.99), 1e-12, 0.1),
    )
    for _ in range(20):
        ours.grad = theirs.grad = torch.tensor(rng.normal(size=(1, 3, 2)), dtype=torch.float32)
        soap.step()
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


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_training_resumes_from_the_state_dicts_of_a_module_and_its_optimiser(precision):
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(2, 8, 3))).float()
    one, other = (Ensemble(2, (3, 3), DEEP._replace(width=16), "cpu", seed) for seed in (0, 1))
    optimisers = {each: Soap(each.parameters(), 0.01, 0.1, precision) for each in (one, other)}

    def train(networks):
        for _ in range(5):
            networks.zero_grad()
            (networks(x) - x**2).square().sum().backward()
            optimisers[networks].step()

    train(one)
    other.load_state_dict(one.state_dict())
    optimisers[other].load_state_dict(deepcopy(optimisers[one].state_dict()))
    train(one)
    train(other)
    assert torch.equal(one(x), other(x))


def briefly_trained(design, n_inputs=3, n_numbers=2, n_flags=5, n_items=0):
    """The predictions of a copy, whose odd sizes leave most networks' matrices unaligned."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, n_inputs)), rng.normal(size=(300, n_numbers))
    x[:, -1], flags = rng.integers(7, size=300), 1.0 * (rng.random((300, n_flags)) < 0.3)
    rows, design = [np.arange(300)] * 5, design._replace(updates=6)
    fit = Columns(x, y, flags, np.arange(n_flags), rows, design, "cpu", 0, n_items)
    return np.hstack(deepcopy(fit)(x, np.arange(300) % 6))


@contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


CALLERS_SETTINGS = [torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu"), doubles]


@pytest.mark.parametrize("n_workers", [1, 2])
@pytest.mark.parametrize("design", [SMALL, DEEP])
@pytest.mark.parametrize("setting", CALLERS_SETTINGS)
def test_the_callers_torch_settings_change_nothing(setting, design, n_workers, monkeypatch):
    expected = briefly_trained(design, n_items=7)
    monkeypatch.setattr(network, "count_workers", lambda: n_workers)
    with setting():
        np.testing.assert_array_equal(briefly_trained(design, n_items=7), expected)


@pytest.mark.parametrize("n_threads", [1, 2])
@pytest.mark.parametrize("design", [SMALL, DEEP._replace(width=128, batch=512)])
@pytest.mark.parametrize("sizes", [(3, 2, 5), (6, 6, 1), (7, 5, 1, 7)])
def test_networks_train_alike_however_they_are_shared_out(design, sizes, n_threads, monkeypatch):
    found, usual = [], torch.get_num_threads()
    torch.set_num_threads(n_threads)
    try:
        for n_workers in (1, 2, 5):
            monkeypatch.setattr(network, "count_workers", lambda count=n_workers: count)
            with thrifty_threads():
                found.append(briefly_trained(design, *sizes))
    finally:
        torch.set_num_threads(usual)
    np.testing.assert_array_equal(found[1:], [found[0]] * 2)
