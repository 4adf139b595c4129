"""Default networks run in NumPy, and every other network as SB3 runs it."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn.utils import prune

from gym_ope.errors import PolicyError
from gym_ope.policies import as_policy
from gym_ope.policies.sb3 import networks
from gym_ope.policies.sb3.networks import dense_outputs
from tests.policies.support import THREE, TORQUE, Noise, at_start, make_model, vectors

STATES = vectors(200)


@pytest.mark.parametrize("layers", [[], [8, 5]])
@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("PPO", THREE),
        ("PPO", spaces.MultiDiscrete([2, 3])),
        ("PPO", spaces.MultiBinary(3)),
        ("A2C", TORQUE),
        ("DQN", THREE),
        ("TD3", TORQUE),
    ],
)
def test_numpy_and_torch_give_one_distribution(name, space, layers, monkeypatch):
    model = make_model(name, Noise(space), policy_kwargs={"net_arch": layers})
    assert dense_outputs(model.policy, STATES) is not None
    quick = at_start(as_policy(model), STATES)
    monkeypatch.setattr(networks, "dense_outputs", lambda *_: None)
    plain = at_start(as_policy(model), STATES)
    np.testing.assert_allclose(quick.mode(), plain.mode(), atol=1e-5)
    if plain.has_density:
        actions = plain.sample(np.random.default_rng(0))
        np.testing.assert_allclose(quick.log_prob(actions), plain.log_prob(actions), atol=1e-4)


def _hooked(network):
    network.action_net.register_forward_hook(lambda layer, inputs, output: -output)


def _patched(network):
    network.mlp_extractor.forward_actor = lambda features: -features.repeat(1, 3)[:, :8]


def _other_activation(network):
    network.mlp_extractor.policy_net[1] = nn.Softplus()


def _pruned(network):
    prune.l1_unstructured(network.action_net, "weight", 0.5)
    with torch.no_grad():
        network.action_net.weight_orig *= -1


def _retrained(network):
    network.action_net.weight = nn.Parameter(-network.action_net.weight)


@pytest.mark.parametrize("change", [_hooked, _patched, _other_activation, _pruned, _retrained])
def test_a_network_changed_after_wrapping_is_followed(change):
    model = make_model("PPO")
    policy = as_policy(model)
    before = at_start(policy, STATES).probabilities
    change(model.policy)
    after = at_start(policy, STATES).probabilities
    expected = model.policy.get_distribution(torch.as_tensor(STATES)).distribution.probs.detach()
    assert np.abs(after - before).max() > 0.01
    np.testing.assert_allclose(after, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_weights_that_diverge_later_are_refused(name):
    model = make_model(name)
    policy = as_policy(model)
    with torch.no_grad():
        for weights in model.policy.parameters():
            weights.fill_(np.nan)
    with pytest.raises(PolicyError, match="NaN"):
        at_start(policy, STATES)
