"""The tasks of the suite: an env, a behaviour policy, targets and a log size.

Their Stable-Baselines3 agents are trained once, and kept in a directory.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from gym_ope.batches import Array
from gym_ope.benchmark.exact import efficiency_bound, greedy_table
from gym_ope.envs.tabular import tables_of
from gym_ope.extras import needs_extra
from gym_ope.policies import as_policy
from gym_ope.truth import reference_policy, true_value

_TRUTH_EPISODES = 5000
ENOUGH, SCARCE, HIDDEN, CONTINUOUS, RANKING = "enough", "scarce", "hidden", "continuous", "ranking"
CHECKPOINTS = 10
_PPO = {"learning_rate": 1e-3, "n_steps": 128, "batch_size": 256}
# For each env and algorithm: parallel envs, steps between checkpoints, and settings.
_RECIPES: dict[tuple[str, str], tuple[int, int, dict[str, Any]]] = {
    ("CartPole-v1", "PPO"): (8, 2048, _PPO),
    ("FrozenLake-v1", "PPO"): (8, 4096, _PPO),
    ("Acrobot-v1", "PPO"): (16, 8192, {**_PPO, "learning_rate": 2e-3, "n_epochs": 4}),
    ("CartPole-v1", "DQN"): (
        1,
        1536,
        {
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "train_freq": 256,
            "gradient_steps": 128,
            "target_update_interval": 10,
        },
    ),
    ("Pendulum-v1", "SAC"): (
        1,
        700,
        {"learning_rate": 2e-3, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}},
    ),
}


@dataclass(frozen=True)
class Task:
    """Log `n_episodes` of `behaviour` in `env`, and estimate each of the named `targets`.

    `group` picks the baselines. `bounds` gives a target's efficiency bound, where it is known.
    """

    env: gym.Env[Any, Any]
    behaviour: Any
    targets: dict[str, Any]
    n_episodes: int
    gamma: float = 0.99
    group: str = CONTINUOUS
    bounds: dict[str, float] = field(default_factory=dict)

    @cached_property
    def truths(self) -> dict[str, float]:
        return {
            name: float(true_value(self.env, policy, gamma=self.gamma, n_episodes=_TRUTH_EPISODES))
            for name, policy in self.targets.items()
        }


def _soft(table: Array, epsilon: float) -> Array:
    return np.asarray((1 - epsilon) * table + epsilon / table.shape[1])


def _finite(env_id: str, gamma: float, epsilon: float, size: int, group: str, _: Path) -> Task:
    """Epsilon-soft around a good policy. The near target explores less, and the far one more."""
    env = gym.make(env_id)
    tables = tables_of(env)
    assert tables is not None
    assert env.spec is not None
    own: dict[str, Array] = getattr(env.unwrapped, "reference_policies", dict)()
    good = own["safe"] if "safe" in own else greedy_table(tables)
    behaviour = _soft(good, epsilon)
    targets = {"near": _soft(good, epsilon / 3), "far": _soft(good, min(epsilon + 0.4, 1))}
    horizon = env.spec.max_episode_steps or 0
    bounds = {
        name: efficiency_bound(tables, behaviour, target, gamma, horizon) / size
        for name, target in targets.items()
    }
    return Task(env, behaviour, targets, size, gamma, group, bounds)


def _hidden_sepsis(_: Path) -> Task:
    env = gym.make("Sepsis-v0", hide_diabetes=True)
    behaviour = reference_policy(env, "clinician", epsilon=0.3)
    targets = {name: reference_policy(env, name) for name in ("clinician", "antibiotics")}
    return Task(env, behaviour, targets, 3000, 1.0, HIDDEN)


def _cancer(size: int, noise: float, hidden: bool, _: Path) -> Task:
    env = gym.make("Cancer-v0", start_variation=0.1, noise=noise)
    schedules = {"near": "first_10", "far": "every_third"}
    rules = {name: env.get_wrapper_attr("reference_policies")()[s] for name, s in schedules.items()}
    if hidden:  # A scan shows the tumour's size, and not its make-up.
        space = gym.spaces.Box(0, np.inf, (2,), np.float64)
        env = gym.wrappers.TransformObservation(env, _drug_and_size, space)
    targets = {
        name: as_policy(rule, env.action_space, batched=True) for name, rule in rules.items()
    }
    behaviour = as_policy(targets["near"], epsilon=0.4)
    return Task(env, behaviour, targets, size, 0.95, HIDDEN if hidden else CONTINUOUS)


def _drug_and_size(state: Array) -> Array:
    return np.array([state[0], state[1:].sum()], np.float64)


def _hiv(_: Path) -> Task:
    env = gym.make("HIV-v0", start_variation=0.05)
    targets = {"near": reference_policy(env, "feedback"), "far": reference_policy(env, "cycle")}
    return Task(env, as_policy(targets["near"], epsilon=0.2), targets, 50, 0.98)


def _around_ppo(env_id: str, size: int, agents: Path) -> Task:
    ppo = checkpoints(agents, env_id, "PPO")
    targets = {"PPO": as_policy(ppo[-1], deterministic=True)}
    if env_id == "CartPole-v1":
        targets["DQN"] = as_policy(checkpoints(agents, env_id, "DQN")[-1], deterministic=True)
    else:
        targets["early PPO"] = as_policy(ppo[2])
    return Task(gym.make(env_id), as_policy(targets["PPO"], epsilon=0.3), targets, size)


def _pendulum(agents: Path) -> Task:
    sac = checkpoints(agents, "Pendulum-v1", "SAC")
    targets = {"SAC": as_policy(sac[-1], deterministic=True), "early SAC": as_policy(sac[2])}
    return Task(gym.make("Pendulum-v1"), as_policy(targets["SAC"], noise=1.0), targets, 50)


def _ranking(env_id: str, size: int, agents: Path) -> Task:
    paths = checkpoints(agents, env_id, "PPO")
    targets = {f"checkpoint {index}": as_policy(path) for index, path in enumerate(paths)}
    behaviour = as_policy(paths[len(paths) // 2], epsilon=0.3)
    return Task(gym.make(env_id), behaviour, targets, size, group=RANKING)


TASKS: dict[str, Callable[[Path], Task]] = {
    **{
        f"{env_id.partition('-')[0]} {size}": partial(_finite, env_id, gamma, epsilon, size, group)
        for env_id, gamma, epsilon, sizes in [
            ("SparseGrid-v0", 0.98, 0.3, (10, 1000)),
            ("DenseGrid-v0", 0.98, 0.3, (10, 1000)),
            ("FrozenLake-v1", 0.99, 0.3, (20, 1000)),
            ("FrozenLake8x8-v1", 0.99, 0.3, (20, 500)),
            ("Sepsis-v0", 1.0, 0.3, (200, 20_000)),
        ]
        for size, group in zip(sizes, (SCARCE, ENOUGH), strict=True)
    },
    "Sepsis, diabetes hidden": _hidden_sepsis,
    "Cancer, size only": partial(_cancer, 200, 0.0, True),
    "Cancer 10": partial(_cancer, 10, 0.0, False),
    "Cancer 100": partial(_cancer, 100, 0.0, False),
    "Cancer 100, noisy": partial(_cancer, 100, 0.05, False),
    "HIV 50": _hiv,
    "CartPole 20": partial(_around_ppo, "CartPole-v1", 20),
    "CartPole 200": partial(_around_ppo, "CartPole-v1", 200),
    "Acrobot 100": partial(_around_ppo, "Acrobot-v1", 100),
    "Pendulum 50": _pendulum,
    "FrozenLake checkpoints": partial(_ranking, "FrozenLake-v1", 2000),
    "CartPole checkpoints": partial(_ranking, "CartPole-v1", 200),
}


def task_names() -> list[str]:
    """The built-in tasks. A number in a name is the log's episodes."""
    return list(TASKS)


def checkpoints(directory: Path, env_id: str, algorithm: str) -> list[Path]:
    """Ten snapshots of one training run, the earliest first."""
    paths = [directory / f"{env_id}-{algorithm}-{index}.zip" for index in range(CHECKPOINTS)]
    if paths[-1].exists():
        return paths
    with needs_extra("sb3", "Training this task's agent"):
        import stable_baselines3
        from stable_baselines3.common.env_util import make_vec_env
    n_envs, steps, settings = _RECIPES[env_id, algorithm]
    envs = make_vec_env(env_id, n_envs, seed=1)
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", envs, seed=1, **settings)
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        model.learn(steps, reset_num_timesteps=False).save(path)
    return paths
