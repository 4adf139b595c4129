"""An RL Zoo run: its final model, with the statistics, frame stack and wrappers of its config."""

import copy
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from gym_ope.batches import Array, Space, stack
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.base import Context, Decision, Policy
from gym_ope.policies.batching import require_memory, unstack
from gym_ope.policies.sb3.archive import load_model

_LOG_THROUGH_THEM = "Log the env with the run's wrappers on, and pass wrapped=True."


@dataclass(frozen=True)
class ZooRun:
    model: Any
    statistics: Path | bool
    frame_stack: int
    config: dict[str, Any]
    arguments: dict[str, Any]

    def wrappers(self) -> Any:
        """The run's wrappers around a `_Playback`, or None if it has none."""
        for name, _ in _listed(self.config.get("vec_env_wrapper")):
            if not str(name).endswith(("VecMonitor", "VecCheckNan")):
                raise PolicyError(f"The run has the vec_env_wrapper {name}. {_LOG_THROUGH_THEM}")
        if not (listed := _listed(self.config.get("env_wrapper"))):
            return None
        try:
            for package in self.arguments.get("gym_packages") or ():
                import_module(package)
            options = self.arguments.get("env_kwargs") or self.config.get("env_kwargs") or {}
            with gym.make(self.arguments["env"], **options) as real:
                env: Any = _Playback(real)
            for kind, settings in listed:
                if isinstance(kind, str):
                    module, _, name = kind.rpartition(".")
                    kind = getattr(import_module(module), name)
                env = kind(env, **settings)
        except (ImportError, AttributeError, gym.error.Error) as error:
            raise PolicyError(
                f"Cannot build the run's env and wrappers ({error}). Install what they need, or "
                f"do without them here. {_LOG_THROUGH_THEM}"
            ) from error
        return env


def load_run(folder: Path) -> ZooRun:
    """`folder` holds config.yml, and lies beside the zip of the same name."""
    config, arguments = (_read(folder / f"{name}.yml") for name in ("config", "args"))
    model = load_model(folder.with_name(f"{folder.name}.zip"))
    statistics = folder / "vecnormalize.pkl" if config.get("normalize") else False
    return ZooRun(model, statistics, config.get("frame_stack") or 1, config, arguments)


def _read(path: Path) -> dict[str, Any]:
    """RL Zoo writes Python objects, which, like the zip beside them, can run code."""
    yaml = import_module("yaml")
    try:
        return dict(yaml.unsafe_load(path.read_bytes()))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise PolicyError(f"Cannot read {path}: {error}. Give it as RL Zoo saved it.") from error


def _listed(entry: Any) -> list[tuple[Any, dict[str, Any]]]:
    """A wrapper is a name, a class, or a dict from one of these to its settings."""
    entries = entry if isinstance(entry, list) else [entry] if entry else []
    return [next(iter(each.items())) if isinstance(each, dict) else (each, {}) for each in entries]


class _Playback(gym.Env[Any, Any]):
    """Stands in for the real env. It shows `observation`, and notes what is asked of it."""

    def __init__(self, real: gym.Env[Any, Any]) -> None:
        self.observation_space, self.action_space = real.observation_space, real.action_space
        self.spec = real.spec
        self.raw_space = copy.deepcopy(real.observation_space)  # some wrappers overwrite the env's
        self.observation: Any = None
        self.actions: list[Any] = []

    def reset(self, **_: Any) -> Any:
        return self.observation, {}

    def step(self, action: Any) -> Any:
        self.actions.append(action)
        return self.observation, 0.0, False, False, {}


class WrappedPolicy(Policy):
    """`base`, shown raw observations through wrappers. Each episode's memory is a copy of them."""

    uses_memory = True

    def __init__(self, base: Policy, wrappers: Any) -> None:
        self.base, self._wrappers = base, wrappers
        self.action_space = base.action_space
        self.observation_space = wrappers.unwrapped.raw_space
        self.uses_mask, self.samples_only = base.uses_mask, base.samples_only
        self.description = base.description.replace(", ", ", with the run's wrappers, ", 1)
        base.check_observation_space(wrappers.observation_space)

    def check_observation_space(self, space: Space) -> None:
        if not validation.same_layout(self._wrappers.unwrapped.raw_space, space):
            remedy = "If the run's wrappers have been applied already, pass wrapped=True."
            raise validation.observation_mismatch(self.observation_space, space, remedy)

    def check_masks(self, masks: Array | None) -> None:
        self.base.check_masks(masks)

    def decide(self, context: Context) -> Decision:
        require_memory(context)
        earlier, inner = context.memory or ((), None)
        actions: Any = context.previous_actions
        envs, shown = np.empty(len(context), object), []
        for row, observation in enumerate(unstack(context.observations)):
            starts = context.steps[row] == 0
            envs[row] = _copy(self._wrappers if starts else earlier[row])
            shown.append(_show(envs[row], observation, None if starts else actions[row]))
        observations = stack(shown, self._wrappers.observation_space)
        decision = self.base.decide(replace(context, observations=observations, memory=inner))
        return Decision(decision.distribution, (envs, decision.memory))


def _copy(env: Any) -> Any:
    """Rollouts branch from a logged step, so no step may change the wrappers before it."""
    shared: dict[int, Any] = {}
    layer = env
    while layer is not None:
        shared |= {id(v): v for v in vars(layer).values() if isinstance(v, gym.Space | EnvSpec)}
        layer = getattr(layer, "env", None)
    return copy.deepcopy(env, shared)


def _show(env: Any, observation: Any, action: Any) -> Any:
    """What the wrappers make of the observation that followed `action`, or else a reset."""
    core = env.unwrapped
    core.observation, core.actions = copy.deepcopy(observation), []
    try:
        shown = env.reset()[0] if action is None else env.step(action.copy())[0]
    except (AttributeError, KeyError) as error:
        raise PolicyError(
            f"The run's wrappers read more of the env than a log holds ({error}). "
            + _LOG_THROUGH_THEM
        ) from error
    if not np.array_equal(core.actions, [] if action is None else [action]):
        raise PolicyError(f"The run's wrappers change or repeat actions. {_LOG_THROUGH_THEM}")
    return shown
