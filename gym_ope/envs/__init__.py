"""Benchmark environments. Importing this package registers them with Gymnasium."""

from typing import Any

import gymnasium as gym


def _register(env_id: str, simulator: str, limit: int, **options: Any) -> None:
    gym.register(
        env_id,
        entry_point=f"gym_ope.envs.{simulator}Env",
        vector_entry_point=f"gym_ope.envs.{simulator}VectorEnv",
        max_episode_steps=limit,
        kwargs=options,
    )


_register("SparseGrid-v0", "grid:Grid", 100)
_register("DenseGrid-v0", "grid:Grid", 100, reward_density=0.9, pit_reward=-5.0)
_register("Cancer-v0", "cancer:Cancer", 30)
_register("HIV-v0", "hiv:HIV", 200)
_register("Sepsis-v0", "sepsis:Sepsis", 20)
_register("Navigation-v0", "navigation:Navigation", 16)
