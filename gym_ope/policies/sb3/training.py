"""The distribution that an SB3 model explores with inside `learn()`."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.noise import NormalActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from gym_ope.batches import Array, Batch, count_rows
from gym_ope.errors import UnknownProbabilitiesError
from gym_ope.extras import private
from gym_ope.policies import validation
from gym_ope.policies.distributions import Distribution, uniform, with_noise
from gym_ope.policies.distributions.continuous import bounds
from gym_ope.policies.sb3.agent import refuse_nonzero_start
from gym_ope.policies.sb3.networks import family_of, is_stock, model_decision, predicts_as_stock


def exploration(
    model: Any, observations: Batch, masks: Array | None, stepped: bool
) -> Distribution:
    refuse_nonzero_start(model)
    n_rows, space = count_rows(observations), model.action_space
    family = family_of(model.policy)
    if isinstance(model, OnPolicyAlgorithm):
        _refuse_persistent_noise(model)
        # Training acts by `forward`. One that is overridden alone no longer fits the distribution.
        network = model.policy
        _require(is_stock(network, "forward") or not is_stock(network, "get_distribution"))
        masks = validation.masks(masks, n_rows, space)
        lstm = _lstm_state(model) if family == "recurrent" else None
        return model_decision(model, family, observations, masks, lstm).distribution
    if not isinstance(model, OffPolicyAlgorithm):
        raise UnknownProbabilitiesError(
            f"{type(model).__name__} explores by changing its weights, not its actions, so its "
            "training steps have no probabilities. Log the trained agent with collect instead."
        )
    _require(is_stock(model, "_sample_action"))
    warming_up = model.num_timesteps - stepped * model.n_envs < model.learning_starts
    if warming_up and not (model.use_sde and model.use_sde_at_warmup):
        chosen: Distribution = uniform(n_rows, space)
    else:
        _refuse_persistent_noise(model)
        _require(predicts_as_stock(model))
        chosen = model_decision(model, family, observations).distribution
    if model.action_noise is None or not isinstance(space, Box):
        return chosen
    # SB3 adds the noise during the warm-up too.
    shift, std = _in_env_units(model.action_noise, space)
    return with_noise(chosen, n_rows, space, std, shift) if std.any() or shift.any() else chosen


def _require(is_known: bool) -> None:
    if not is_known:
        raise UnknownProbabilitiesError(
            "The model overrides the method that picks its actions, so their probabilities are "
            "not known. Evaluators will fit them from the log."
        )


def _refuse_persistent_noise(model: Any) -> None:
    """gSDE has per-step probabilities only if its noise matrix is redrawn before every step."""
    if not model.use_sde or model.sde_sample_freq == 1:
        return
    if hasattr(model, "train_freq"):
        redrawn = model.train_freq.frequency == 1 and model.train_freq.unit.value == "step"
    else:
        redrawn = model.n_steps == 1
    if not redrawn:
        raise UnknownProbabilitiesError(
            "The model explores with gSDE, whose noise persists from step to step, so its actions "
            "have no per-step probabilities. Train with sde_sample_freq=1."
        )


def _lstm_state(model: Any) -> Batch:
    """The state before the step: the model replaces it only after its callbacks have run."""
    running = ~np.asarray(private(model, "_last_episode_starts"), bool)[:, None, None]
    state = private(model, "_last_lstm_states").pi
    return tuple(part.cpu().numpy().swapaxes(0, 1) * running for part in state)


def _in_env_units(noise: Any, space: Box) -> tuple[Array, Array]:
    """The mean and standard deviation of noise that SB3 adds to actions scaled to [-1, 1]."""
    if isinstance(noise, VectorizedActionNoise):
        noise = noise.noises[0]
    if type(noise) is not NormalActionNoise:
        raise UnknownProbabilitiesError(
            f"The model explores with {type(noise).__name__}. Only independent Gaussian noise has "
            "per-step probabilities; Ornstein-Uhlenbeck noise, for one, persists from step to "
            "step. Train with NormalActionNoise."
        )
    low, high = bounds(space)
    return private(noise, "_mu") * (high - low) / 2, private(noise, "_sigma") * (high - low) / 2
