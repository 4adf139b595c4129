"""Read the action distribution of each family of SB3 policy network."""

from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from stable_baselines3.common import distributions as sb3

from gym_ope.batches import Array, Batch, Space, map_leaves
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
from gym_ope.policies.distributions.discrete import off_and_on
from gym_ope.policies.sb3.dense import dense_outputs

Family: TypeAlias = Literal["recurrent", "maskable", "actor-critic", "gaussian actor", "greedy"]
_NAN = (
    "The network returned NaN. Check the observation, and whether the policy's weights "
    "have diverged."
)


def family_of(network: Any) -> Family:
    if hasattr(network, "lstm_actor"):
        return "recurrent"
    if any(kind.__name__ == "MaskableActorCriticPolicy" for kind in type(network).__mro__):
        return "maskable"
    if hasattr(network, "get_distribution"):
        return "actor-critic"
    actor = getattr(network, "actor", None)
    return "gaussian actor" if hasattr(actor, "get_action_dist_params") else "greedy"


def model_decision(
    model: Any, family: Family, observations: Batch, masks: Array | None = None, lstm: Batch = None
) -> Decision:
    """What `model.predict` samples from, and a recurrent network's next (hidden, cell).

    `observations` are as the network's env would return them, and `lstm` has its rows first.
    """
    network = model.policy
    if network.training:
        network.set_training_mode(False)
    epsilon = float(getattr(model, "exploration_rate", 0.0))
    if (outputs := dense_outputs(network, observations)) is not None:
        return Decision(_from_outputs(network, family, outputs, epsilon))
    tensors, _ = network.obs_to_tensor(observations)
    try:
        with torch.no_grad():
            if family == "greedy":
                actions = _numpy(network._predict(tensors, deterministic=True))
                return Decision(_greedy(network, actions, epsilon))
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
        return _greedy(network, outputs if isinstance(space, Box) else outputs.argmax(1), epsilon)
    if not isinstance(space, Box):
        return _from_logits(outputs, space)
    mean = validation.finite(outputs).reshape(-1, *space.shape)
    std = np.exp(_numpy(network.log_std.detach())).reshape(space.shape)
    return ClippedGaussian(mean, std * np.ones_like(mean), space)


def _stochastic(
    network: Any, family: Family, tensors: Any, masks: Array | None, lstm: Batch
) -> Decision:
    space = network.action_space
    if family == "recurrent":
        states = map_leaves(lambda part: _layers_first(part, network.device), lstm)
        starts = torch.zeros(len(lstm[0]), device=network.device)
        head, states = network.get_distribution(tensors, states, starts)
        return Decision(_read(head, space), tuple(_numpy(part).swapaxes(0, 1) for part in states))
    if family == "maskable":
        allowed = None if masks is None else masks.copy()
        return Decision(_read(network.get_distribution(tensors, action_masks=allowed), space))
    if family == "actor-critic":
        return Decision(_read(network.get_distribution(tensors), space))
    mean, log_std, extras = network.actor.get_action_dist_params(tensors)
    head = network.actor.action_dist.proba_distribution(mean, log_std, **extras)
    return Decision(_read(head, space))


def _greedy(network: Any, actions: Array, epsilon: float) -> Distribution:
    """A network with one action a state. DQN's epsilon gets a coin for each row."""
    space = network.action_space
    if not isinstance(space, Box):
        return Categorical.greedy(actions, int(space.n), epsilon=epsilon)
    actions = validation.finite(actions).reshape(len(actions), *space.shape)
    return point_mass(network.unscale_action(actions) if network.squash_output else actions, space)


def _read(head: Any, space: Space) -> Distribution:
    """Copy the numbers out of one of SB3's distribution objects, which its next call reuses."""
    parts = head.distributions if hasattr(head, "distributions") else head.distribution
    if isinstance(space, Box):
        squashed = isinstance(head, sb3.SquashedDiagGaussianDistribution)
        squashed = squashed or getattr(head, "bijector", None) is not None
        mean, std = (_numpy(p).reshape(-1, *space.shape) for p in (parts.loc, parts.scale))
        kind = SquashedGaussian if squashed else ClippedGaussian
        return kind(validation.finite(mean), std, space)
    if isinstance(parts, list):
        return from_logits(np.concatenate([_numpy(p.logits) for p in parts], axis=1), space)
    return _from_logits(_numpy(parts.logits), space)


def _from_logits(logits: Array, space: Space) -> Distribution:
    return from_logits(off_and_on(logits) if isinstance(space, MultiBinary) else logits, space)


def _layers_first(state: Array, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(np.ascontiguousarray(state.swapaxes(0, 1), np.float32), device=device)


def _numpy(tensor: torch.Tensor) -> Array:
    return tensor.cpu().numpy()
