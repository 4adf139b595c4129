"""An RL Zoo run: one of its models, with the statistics, frame stack and wrappers of its config."""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from gym_ope.batches import Array, Space, leaves, stack, take
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.agreement import MismatchError, attempt, check_agent, episode_starts
from gym_ope.policies.base import Context, Decision, Policy
from gym_ope.policies.batching import require_memory, samples, unstack
from gym_ope.policies.randomness import globals_preserved
from gym_ope.policies.sb3.archive import load_model

if TYPE_CHECKING:
    from gym_ope.data import Dataset

_LOG_THROUGH_THEM = "Log the env with the run's wrappers on, and pass wrapped=True."
# Published runs use these PyBullet and retired MuJoCo envs, which few users can still build.
_TIME_LIMITS = {
    r"(Ant|HalfCheetah|Hopper|Humanoid|Walker2D)BulletEnv-v0": 1000,
    r"ReacherBulletEnv-v0": 150,
    r"(Ant|HalfCheetah|Hopper|Humanoid|Swimmer|Walker2d)-v[23]": 1000,
}
_MADE_UP_REWARDS = [1.0, -1.0, 0.5, 100.0, -100.0] * 4
_N_LOGGED_STEPS = 50


@dataclass(frozen=True)
class ZooRun:
    model: Any
    statistics: Path | None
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
            env: Any = self._playback([kind for kind, _ in listed])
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

    def _playback(self, wrappers: list[Any]) -> _Playback:
        env_id = self.arguments["env"]
        options = self.arguments.get("env_kwargs") or self.config.get("env_kwargs") or {}
        limit = next((n for ids, n in _TIME_LIMITS.items() if re.fullmatch(ids, env_id)), None)
        if limit and len(wrappers) == 1 and str(wrappers[0]).endswith(".TimeFeatureWrapper"):
            # It appends one number, and reads nothing of the env but its time limit.
            shown = self.model.observation_space
            raw = slice(len(shown.low) // self.frame_stack - 1)
            space = gym.spaces.Box(shown.low[raw], shown.high[raw], dtype=shown.dtype)
            spec = EnvSpec(env_id, max_episode_steps=options.get("max_episode_steps", limit))
            return _Playback(space, self.model.action_space, spec)
        for package in self.arguments.get("gym_packages") or ():
            import_module(package)
        if env_id not in gym.registry:
            with suppress(ImportError):
                import_module("rl_zoo3.import_envs")  # RL Zoo registers other packages' envs.
        with gym.make(env_id, **options) as real:
            playback = _Playback(real.observation_space, real.action_space, real.spec)
        return playback


def load_run(archive: Path, folder: Path) -> ZooRun:
    """The model in `archive`, under the config.yml in `folder`."""
    config, arguments = (_read(folder / f"{name}.yml") for name in ("config", "args"))
    # A resumed run is normalised whatever its config says. The Hub spells the name differently.
    statistics = next(folder.glob("vec*normalize.pkl"), None)
    if statistics is None and config.get("normalize"):
        statistics = folder / "vecnormalize.pkl"
    frame_stack = config.get("frame_stack") or 1
    return ZooRun(load_model(archive), statistics, frame_stack, config, arguments)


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
    """Stands in for the real env. It shows what it is told to, and notes what is asked of it."""

    def __init__(self, observation_space: Space, action_space: Space, spec: EnvSpec | None) -> None:
        self.observation_space, self.action_space, self.spec = observation_space, action_space, spec
        self.raw_space = copy.deepcopy(observation_space)  # some wrappers overwrite the env's
        self.told: tuple[Any, float, dict[str, Any]] = None, 0.0, {}
        self.actions: list[Any] = []

    def reset(self, **_: Any) -> Any:
        observation, _reward, info = self.told
        return observation, info

    def step(self, action: Any) -> Any:
        self.actions.append(action)
        observation, reward, info = self.told
        return observation, reward, False, False, info


class _FullInfo(dict[str, Any]):
    """Has something other than the default under every key."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> float:
        return 1.0

    def get(self, key: str, default: Any = None) -> Any:
        return 1.0 if default is None else np.add(default, 1)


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
        rng, rewards = np.random.default_rng(0), _MADE_UP_REWARDS
        spaces = self.observation_space, self.action_space
        observations, actions = (samples(space, len(rewards), rng) for space in spaces)
        _check_playback(wrappers, observations, actions, rewards)

    def check_observation_space(self, space: Space) -> None:
        if not validation.same_layout(self._wrappers.unwrapped.raw_space, space):
            remedy = "If the run's wrappers have been applied already, pass wrapped=True."
            raise validation.observation_mismatch(self.observation_space, space, remedy)

    def check_masks(self, masks: Array | None) -> None:
        self.base.check_masks(masks)

    def for_log(self, data: Dataset) -> Policy:
        super().for_log(data)
        for rows in episode_starts(data, _N_LOGGED_STEPS):
            observations, rewards = unstack(take(data.observations, rows)), data.rewards[rows]
            _check_playback(self._wrappers, observations, data.actions[rows], rewards)
        check_agent(self, data)
        return self

    def decide(self, context: Context) -> Decision:
        envs, shown = self._advance(context)
        decision = self.base.decide(shown)
        return Decision(decision.distribution, (envs, decision.memory))

    def agent_actions(
        self, context: Context, draws: int, rng: np.random.Generator, deterministic: bool = False
    ) -> Array:
        return self.base.agent_actions(self._advance(context)[1], draws, rng, deterministic)

    def _advance(self, context: Context) -> tuple[Array, Context]:
        """Each row's wrappers after its step, and what they show to `base`."""
        require_memory(context)
        earlier, inner = context.memory or ((), None)
        actions: Any = context.previous_actions
        envs, shown = np.empty(len(context), object), []
        for row, observation in enumerate(unstack(context.observations)):
            starts = context.steps[row] == 0
            envs[row] = _copy(self._wrappers if starts else earlier[row])
            shown.append(_show(envs[row], observation, None if starts else actions[row]))
        observations = stack(shown, self._wrappers.observation_space)
        return envs, replace(context, observations=observations, memory=inner)


def _check_playback(wrappers: Any, observations: Any, actions: Any, rewards: Any) -> None:
    """Playback gives fresh wrappers no rewards or infos. Refuse those to which that matters."""

    def play(env: Any, paid: Any = None, info: type[dict[str, Any]] = dict) -> Array:
        shown = []
        for step, observation in enumerate(observations):
            action = actions[step - 1] if step else None
            reward = 0.0 if paid is None else float(paid[step - 1])
            shown.append(copy.deepcopy(_show(env, observation, action, reward, info())))
        return np.concatenate(
            [leaf.ravel() for leaf in leaves(stack(shown, env.observation_space))]
        )

    with attempt(), globals_preserved():
        ours = play(used := _copy(wrappers))
        trials: dict[str, Callable[[], Array]] = {
            "draw random numbers": lambda: play(_copy(wrappers)),
            "carry state from one episode to the next": lambda: play(used),
            "read the reward": lambda: play(_copy(wrappers), rewards),
            "read the env's info": lambda: play(_copy(wrappers), info=_FullInfo),
        }
        for cause, trial in trials.items():
            with attempt():
                if not np.array_equal(trial(), ours, equal_nan=True):
                    raise MismatchError(
                        f"The run's wrappers {cause}, so what the model sees does not follow from "
                        f"an episode's observations and actions. {_LOG_THROUGH_THEM}"
                    )


def _copy(env: Any) -> Any:
    """Rollouts branch from a logged step, so no step may change the wrappers before it."""
    shared: dict[int, Any] = {}
    layer = env
    while layer is not None:
        shared |= {id(v): v for v in vars(layer).values() if isinstance(v, gym.Space | EnvSpec)}
        layer = getattr(layer, "env", None)
    return copy.deepcopy(env, shared)


def _show(env: Any, observation: Any, action: Any, reward: float = 0.0, info: Any = None) -> Any:
    """What the wrappers make of the observation that followed `action`, or else a reset."""
    core = env.unwrapped
    core.told, core.actions = (copy.deepcopy(observation), reward, {} if info is None else info), []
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
