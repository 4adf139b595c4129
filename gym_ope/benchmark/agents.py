"""The Stable-Baselines3 agents of the suite, trained once and kept in a directory."""

from pathlib import Path
from typing import Any

from gym_ope.extras import needs_extra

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
