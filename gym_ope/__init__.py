"""Off-policy evaluation for Gymnasium and Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gym_ope import envs

if TYPE_CHECKING:
    from gym_ope.callbacks import OffPolicyEvalCallback as OffPolicyEvalCallback
    from gym_ope.callbacks import RecordTraining as RecordTraining
    from gym_ope.data import Dataset as Dataset
    from gym_ope.data import load as load
    from gym_ope.dynamics import Model as Model
    from gym_ope.dynamics import Outcome as Outcome
    from gym_ope.dynamics import State as State
    from gym_ope.errors import LogError as LogError
    from gym_ope.errors import PolicyError as PolicyError
    from gym_ope.evaluators import compare as compare
    from gym_ope.evaluators import evaluate as evaluate
    from gym_ope.evaluators import fit as fit
    from gym_ope.evaluators import plan_logging as plan_logging
    from gym_ope.evaluators import return_distribution as return_distribution
    from gym_ope.evaluators import sensitivity as sensitivity
    from gym_ope.inference import Estimate as Estimate
    from gym_ope.inference.comparison import Comparison as Comparison
    from gym_ope.nuisance.behaviour_policy import behaviour_policy as behaviour_policy
    from gym_ope.policies import Policy as Policy
    from gym_ope.policies import as_policy as as_policy
    from gym_ope.policies import check_policy as check_policy
    from gym_ope.recording import RecordTrajectories as RecordTrajectories
    from gym_ope.recording import collect as collect
    from gym_ope.truth import reference_policy as reference_policy
    from gym_ope.truth import true_value as true_value

# Public names load on first use, so that importing the package costs little more than Gymnasium.
_HOMES = {
    "Dataset": "data",
    "load": "data",
    "LogError": "errors",
    "PolicyError": "errors",
    "compare": "evaluators",
    "evaluate": "evaluators",
    "fit": "evaluators",
    "Model": "dynamics",
    "Outcome": "dynamics",
    "State": "dynamics",
    "behaviour_policy": "nuisance.behaviour_policy",
    "plan_logging": "evaluators",
    "return_distribution": "evaluators",
    "sensitivity": "evaluators",
    "Comparison": "inference.comparison",
    "Estimate": "inference",
    "Policy": "policies",
    "as_policy": "policies",
    "check_policy": "policies",
    "RecordTrajectories": "recording",
    "collect": "recording",
    "reference_policy": "truth",
    "true_value": "truth",
}
__all__ = ["envs"]
__all__ += _HOMES
# These need the sb3 extra, so `import *` leaves them out.
_HOMES |= {"OffPolicyEvalCallback": "callbacks", "RecordTraining": "callbacks"}
_MODULES = (
    "benchmark",
    "callbacks",
    "data",
    "errors",
    "evaluators",
    "policies",
    "recording",
    "reporting",
)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("gym-ope")
    if name in _MODULES:
        return import_module(f"gym_ope.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'gym_ope' has no attribute {name!r}")
    return getattr(import_module(f"gym_ope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "evaluators", "reporting"])
