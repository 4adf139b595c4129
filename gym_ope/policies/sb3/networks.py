"""Read the action distribution of each family of SB3 policy network.

The default MLPs run in NumPy on the model's own weights, where torch takes up to three times as
long. Every other network runs in torch.
"""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from stable_baselines3.td3.policies import Actor, TD3Policy
from torch import nn

from gym_ope.batches import Array, Batch, Space, map_leaves
from gym_ope.errors import UnknownProbabilitiesError
from gym_ope.policies import validation
from gym_ope.policies.base import Decision
from gym_ope.policies.distributions import (
    Categorical,
    ClippedGaussian,
    Distribution,
    SquashedGaussian,
    from_logits,
    point_mass,
)
from gym_ope.policies.distributions.discrete import choices, per_choice

type Family = Literal["recurrent", "maskable", "actor-critic", "gaussian actor", "greedy"]
_STOCK = ("stable_baselines3.", "sb3_contrib.")
_CUSTOM_HEAD = (
    "The network draws its actions in a way of its own, so their probabilities are not known. "
    "Use one of Stable-Baselines3's distributions, squashed only if squash_output is set."
)
_NAN = (
    "The network returned NaN. Check the observation, and whether the policy's weights "
    "have diverged."
)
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


def family_of(network: Any) -> Family:
    if hasattr(network, "lstm_actor"):
        return "recurrent"
    if any(kind.__name__ == "MaskableActorCriticPolicy" for kind in type(network).__mro__):
        return "maskable"
    if hasattr(network, "get_distribution"):
        return "actor-critic"
    return "gaussian actor" if hasattr(actor_of(network), "get_action_dist_params") else "greedy"


def network_of(model: Any) -> Any:
    """The policy network of a model, or a bare one itself."""
    return model if isinstance(model, BasePolicy) else model.policy


def actor_of(network: Any) -> Any:
    return getattr(network, "actor", network)


def is_stock(owner: Any, *methods: str) -> bool:
    """Whether those of these methods that `owner` has are still SB3's own."""
    found = (getattr(owner, name) for name in methods if hasattr(owner, name))
    homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in found)
    return vars(owner).keys().isdisjoint(methods) and all(h.startswith(_STOCK) for h in homes)


def predicts_as_stock(model: Any) -> bool:
    """Whether `predict` draws from the distribution that `model_decision` reads."""
    network = network_of(model)
    if family_of(network) == "gaussian actor" and not is_stock(actor_of(network), "forward"):
        return False
    return is_stock(model, "predict") and is_stock(network, "predict", "_predict", "unscale_action")


def model_decision(
    model: Any, family: Family, observations: Batch, masks: Array | None = None, lstm: Batch = None
) -> Decision:
    """What `model.predict` samples from, and a recurrent network's next (hidden, cell).

    `observations` are as the network's env would return them, and `lstm` has its rows first.
    """
    network = network_of(model)
    if network.training:
        network.set_training_mode(False)
    epsilon = float(getattr(model, "exploration_rate", 0.0))
    if (outputs := dense_outputs(network, observations)) is not None:
        return Decision(_from_outputs(network, family, outputs, epsilon))
    if family == "greedy":
        actions, _ = network.predict(observations, deterministic=True)
        return Decision(_greedy(network.action_space, actions, epsilon))
    tensors, _ = network.obs_to_tensor(observations)
    try:
        with torch.no_grad():
            return _stochastic(network, family, tensors, masks, lstm)
    except ValueError as error:
        # torch.distributions refuses NaN parameters, without saying in which row.
        if "invalid values" not in str(error):
            raise
        raise validation.RowError(_NAN) from error


def _from_outputs(network: Any, family: Family, outputs: Array, epsilon: float) -> Distribution:
    space = network.action_space
    validation.refuse_rows(np.isnan(outputs), lambda _: _NAN)
    if family == "greedy":
        if not isinstance(space, Box):
            return _greedy(space, outputs.argmax(1), epsilon)
        return _greedy(space, network.unscale_action(outputs.reshape(-1, *space.shape)), epsilon)
    if not isinstance(space, Box):
        return from_logits(per_choice(outputs, space), space)
    mean = validation.finite(outputs).reshape(-1, *space.shape)
    std = np.exp(_numpy(network.log_std.detach())).reshape(space.shape)
    return ClippedGaussian(mean, std * np.ones_like(mean), space)


def _stochastic(
    network: Any, family: Family, tensors: Any, masks: Array | None, lstm: Batch
) -> Decision:
    if family == "recurrent":
        states = map_leaves(lambda part: _layers_first(part, network.device), lstm)
        starts = torch.zeros(len(lstm[0]), device=network.device)
        head, states = network.get_distribution(tensors, states, starts)
        return Decision(_read(head, network), tuple(_numpy(part).swapaxes(0, 1) for part in states))
    if family == "maskable":
        allowed = None if masks is None else masks.copy()
        return Decision(_read(network.get_distribution(tensors, action_masks=allowed), network))
    if family == "actor-critic":
        return Decision(_read(network.get_distribution(tensors), network))
    actor = actor_of(network)
    mean, log_std, extras = actor.get_action_dist_params(tensors)
    return Decision(_read(actor.action_dist.proba_distribution(mean, log_std, **extras), network))


def _greedy(space: Space, actions: Array, epsilon: float) -> Distribution:
    """A network with one action a state. DQN's epsilon gets a coin for each row."""
    if not isinstance(space, Box):
        return Categorical.greedy(actions, choices(space)[0][0], epsilon=epsilon)
    return point_mass(validation.finite(actions), space)


def _read(head: Any, network: Any) -> Distribution:
    """Copy the numbers out of one of SB3's distribution objects, which its next call reuses."""
    space = network.action_space
    if not is_stock(head, "get_actions", "sample", "mode", "actions_from_params"):
        raise UnknownProbabilitiesError(_CUSTOM_HEAD)
    parts = head.distributions if hasattr(head, "distributions") else head.distribution
    if isinstance(space, Box):
        squashed = isinstance(head, sb3.SquashedDiagGaussianDistribution)
        squashed = squashed or getattr(head, "bijector", None) is not None
        # SB3 rescales to the bounds by the network's flag, whatever the head does.
        is_scaled = squashed == network.squash_output or (squashed and _is_unit(space))
        if not is_scaled or type(parts) is not torch.distributions.Normal:
            raise UnknownProbabilitiesError(_CUSTOM_HEAD)
        mean, std = (_numpy(p).reshape(-1, *space.shape) for p in (parts.loc, parts.scale))
        kind = SquashedGaussian if squashed else ClippedGaussian
        return kind(validation.finite(mean), std, space)
    if isinstance(parts, list):
        return from_logits(np.concatenate([_numpy(p.logits) for p in parts], axis=1), space)
    return from_logits(per_choice(_numpy(parts.logits), space), space)


def _is_unit(space: Box) -> bool:
    return bool((space.low == -1).all() and (space.high == 1).all())


def _layers_first(state: Array, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(np.ascontiguousarray(state.swapaxes(0, 1), np.float32), device=device)


def _numpy(tensor: torch.Tensor) -> Array:
    return tensor.cpu().numpy()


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
        extractor, stack = network.pi_features_extractor, body.policy_net
        head = [network.action_net]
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
