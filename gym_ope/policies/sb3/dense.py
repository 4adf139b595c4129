"""SB3's default networks, run in NumPy on the model's own weights.

On layers this small, torch takes up to three times as long.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from stable_baselines3.td3.policies import Actor, TD3Policy
from torch import nn

from gym_ope.batches import Array, Batch

_LAYERS = {nn.Linear, nn.Tanh, nn.ReLU}
_HEADS = {
    *(sb3.CategoricalDistribution, sb3.MultiCategoricalDistribution),
    *(sb3.BernoulliDistribution, sb3.DiagGaussianDistribution),
}
_METHODS = {
    "extract_features",
    "obs_to_tensor",
    "forward",
    "forward_actor",
    "_predict",
    "get_distribution",
    "_get_action_dist_from_latent",
}


def dense_outputs(network: Any, observations: Batch) -> Array | None:
    """Logits or means, Q-values, or squashed actions. None for any network that is customised."""
    space = network.observation_space
    if not isinstance(space, Box) or space.dtype == np.uint8 or not (layers := _layers(network)):
        return None
    values = np.asarray(observations, np.float32).reshape(-1, layers[0].in_features)
    for layer in layers:
        if isinstance(layer, nn.Linear):
            weight, bias = layer.weight, layer.bias
            if not weight.is_cpu or weight.dtype != torch.float32 or bias is None:
                return None
            values = values @ weight.detach().numpy().T
            values += bias.detach().numpy()
        elif isinstance(layer, nn.Tanh):
            np.tanh(values, out=values)
        else:
            np.maximum(values, 0, out=values)
    return values


def _layers(network: Any) -> list[Any]:
    if type(network) is ActorCriticPolicy and type(network.mlp_extractor) is MlpExtractor:
        if type(network.action_dist) not in _HEADS or network.squash_output:
            return []
        body: Any = network.mlp_extractor
        extractor, stack, head = (
            network.pi_features_extractor,
            body.policy_net,
            [network.action_net],
        )
    elif type(network) is DQNPolicy and type(body := network.q_net) is QNetwork:
        extractor, stack, head = body.features_extractor, body.q_net, []
    elif type(network) is TD3Policy and type(body := network.actor) is Actor:
        extractor, stack, head = body.features_extractor, body.mu, []
    else:
        return []
    if type(extractor) is not FlattenExtractor or type(stack) is not nn.Sequential:
        return []
    layers = [*stack, *head]
    is_plain = type(layers[0]) is nn.Linear and _LAYERS.issuperset(map(type, layers))
    return layers if is_plain and _untouched([network, body, extractor, stack, *layers]) else []


def _untouched(modules: Iterable[nn.Module]) -> bool:
    """Hooks and patched methods, as from pruning, change what a module computes.

    torch has no public list of hooks. If it drops these, every network runs in torch.
    """
    return not any(
        getattr(module, "_forward_hooks", True)
        or getattr(module, "_forward_pre_hooks", True)
        or not vars(module).keys().isdisjoint(_METHODS)
        for module in modules
    )
