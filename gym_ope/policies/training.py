"""`training_distribution`, kept apart from `sb3` so that torch loads only when it is called."""

from typing import Any

from gym_ope.batches import Array, Batch
from gym_ope.policies.distributions import Distribution


def training_distribution(
    model: Any, observations: Batch, masks: Array | None = None, *, stepped: bool = True
) -> Distribution:
    """What an SB3 model drew its latest actions from, inside `learn()`.

    Call it from a callback's `_on_step` with `model._last_obs`, the observations as the network
    saw them. Pass `stepped=False` if `num_timesteps` does not count this step yet. It covers the
    uniform warm-up, the epsilon schedule and Gaussian action noise, and raises
    `UnknownProbabilitiesError` for noise that persists between steps.

    >>> import numpy as np
    >>> from stable_baselines3 import DQN
    >>> model = DQN("MlpPolicy", "CartPole-v1", learning_starts=100)
    >>> training_distribution(model, np.zeros((1, 4), np.float32)).probabilities
    array([[0.5, 0.5]])
    """
    from gym_ope.policies.sb3.training import exploration

    return exploration(model, observations, masks, stepped)
