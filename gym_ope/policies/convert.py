"""`as_policy`: the one door from whatever the user has to a `Policy`."""

from os import PathLike
from typing import Any

import numpy as np

from gym_ope.batches import Space
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.base import Policy
from gym_ope.policies.callables import CallablePolicy
from gym_ope.policies.exploration import Modified
from gym_ope.policies.loading import load_object
from gym_ope.policies.tables import TablePolicy

# The options that only some kinds of policy take.
_OPTIONS = {
    "a Stable-Baselines3 model": {"vec_normalize", "frame_stack"},
    "a torch module": {"outputs", "samples_only"},
    "a function": {"samples_only"},
}


def as_policy(
    obj: Any,
    action_space: Space | None = None,
    *,
    deterministic: bool = False,
    epsilon: float = 0.0,
    noise: Any = 0.0,
    batched: bool = False,
    seed: int | None = None,
    samples_only: bool | None = None,
    outputs: str | None = None,
    vec_normalize: Any = None,
    frame_stack: int | None = None,
) -> Policy:
    """Turn an SB3 model, a table, a function, a torch module or a classifier into a `Policy`.

    A string or path names a saved model, a .npy table or `module:function`. A `Policy` that no
    option changes is returned as it is.

    Args:
        action_space: The env's. Models and tables know their own, and are checked against it.
        deterministic: Take the greedy action, as SB3's `evaluate_policy` does.
        epsilon: Then take a uniform action with this probability.
        noise: The standard deviation of Gaussian noise on Box actions, in the env's units.
        batched: The function takes and returns batches. Its own `batched` attribute counts too.
        seed: Seeds the draws of `predict`.
        samples_only: Whether the function samples the actions it returns. None finds out.
        outputs: What a torch module returns: "logits", "probabilities" or "actions".
        vec_normalize: The model's VecNormalize, its saved file, or False. None uses its env's.
        frame_stack: How many observations the model reads at a time. None uses its env's.

    >>> policy = as_policy([[0.2, 0.8], [1.0, 0.0]], deterministic=True, epsilon=0.1)
    >>> policy.description
    'table, deterministic, epsilon 0.1'
    >>> action, _ = policy.predict(0)
    >>> policy.last_prediction.distribution.probabilities
    array([[0.05, 0.95]])
    """
    if isinstance(obj, str | PathLike):
        obj = load_object(obj)
    if action_space is not None:
        validation.check_supported(action_space)
    options = {
        "samples_only": samples_only,
        "outputs": outputs,
        "vec_normalize": vec_normalize,
        "frame_stack": frame_stack,
    }
    kind = _kind(obj)
    for name, value in options.items():
        if value is not None and name not in _OPTIONS.get(kind, ()):
            raise PolicyError(f"The option {name} does not apply to {kind}. Leave it out.")
    policy = _adapt(obj, kind, action_space, deterministic, batched, options)
    if action_space is not None:
        validation.check_action_space(policy.action_space, action_space)
    if deterministic or epsilon or np.any(noise):
        policy = Modified(policy, deterministic, epsilon, noise)
    if seed is not None:
        policy.seed(seed)
    return policy


def _kind(obj: Any) -> str:
    """Tell by the names of its classes, so that no library is imported to ask."""
    ancestors = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(obj).__mro__}
    if isinstance(obj, Policy):
        return "a Policy"
    if ("stable_baselines3", "BaseAlgorithm") in ancestors:
        return "a Stable-Baselines3 model"
    if ("stable_baselines3", "BasePolicy") in ancestors:
        raise PolicyError("This is a model's policy network. Pass the model itself, or its zip.")
    if ("torch", "Module") in ancestors:
        return "a torch module"
    if ("sklearn", "BaseEstimator") in ancestors and not callable(obj):
        return "a scikit-learn estimator"
    if callable(obj) and not isinstance(obj, type):
        return "a function"
    if isinstance(obj, list | tuple) or hasattr(obj, "__array__"):
        return "a table"
    raise PolicyError(
        f"Cannot make a policy from {obj!r:.100}. Give a Stable-Baselines3 model or its zip, a "
        "probability table, a function, a torch module or a scikit-learn estimator."
    )


def _adapt(
    obj: Any,
    kind: str,
    space: Space | None,
    deterministic: bool,
    batched: bool,
    options: dict[str, Any],
) -> Policy:
    if isinstance(obj, Policy):
        return obj
    if kind == "a table":
        return TablePolicy(obj, space)
    if kind == "a Stable-Baselines3 model":
        from gym_ope.policies.sb3.agent import AgentPolicy, refuse_persistent_noise

        if not deterministic:
            refuse_persistent_noise(obj)
        return AgentPolicy(obj, options["vec_normalize"], options["frame_stack"])
    if space is None:
        raise PolicyError(
            f"The action space of {kind} is not known. Call as_policy(policy, env.action_space)."
        )
    if kind == "a function":
        batched = batched or getattr(obj, "batched", False)
        return CallablePolicy(obj, space, batched, options["samples_only"])
    if kind == "a torch module":
        from gym_ope.policies.modules import ModuleFunction

        function = ModuleFunction(obj, space, options["outputs"])
        return CallablePolicy(function, space, True, options["samples_only"], type(obj).__name__)
    from gym_ope.policies.estimators import EstimatorFunction

    return CallablePolicy(EstimatorFunction(obj, space), space, True, False, type(obj).__name__)
