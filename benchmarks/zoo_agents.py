"""The actors in a checkout of DLR-RM/rl-trained-agents, as plain arrays.

Its zips were saved with the old `gym`, so only their weights and statistics are read.
"""

import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

ACTORS = ("mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net", "q_net.")
OFF_POLICY_ACTORS = ("actor.latent_pi", "actor.mu")
MUJOCO = "a2c ars ppo sac tqc trpo"
# The env that the agents were trained on, their algorithms, and the deployed one.
AGENTS = {
    "Hopper-v5": ("Hopper-v3", MUJOCO, "trpo"),
    "HalfCheetah-v5": ("HalfCheetah-v3", MUJOCO, "ppo"),
    "Walker2d-v5": ("Walker2d-v3", "a2c ars ppo sac trpo", "trpo"),
    "Ant-v5": ("Ant-v3", "a2c ars ppo trpo", "trpo"),
    "LunarLander-v3": ("LunarLander-v2", "a2c dqn ppo trpo", "trpo"),
    "BipedalWalker-v3": ("BipedalWalker-v3", "a2c ppo trpo", "trpo"),
}
SUCCESSORS = (0, 0.05, 0.1, 0.1, 0.15, 0.2, 0.2, 0.3, 0.4, 0.5)


class Actor(NamedTuple):
    """`output` is "argmax", "tanh" or "clip"."""

    layers: list[tuple[np.ndarray, np.ndarray]]
    mean: np.ndarray | float
    deviation: np.ndarray | float
    limit: float
    relu: bool
    output: str

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        standard = (observations - self.mean) / self.deviation
        values = standard.clip(-self.limit, self.limit).astype(np.float32)
        for place, (weights, biases) in enumerate(self.layers):
            if place:
                values = np.maximum(values, 0) if self.relu else np.tanh(values)
            values = values @ weights + biases
        if self.output == "argmax":
            return values.argmax(axis=1)
        return np.tanh(values) if self.output == "tanh" else values.clip(-1, 1)

    def perturbed(self, size: float, seed: int) -> Actor:
        """With Gaussian noise on each layer's weights, as a share of their deviation."""
        rng, layers = np.random.default_rng(seed), []
        for weights, biases in self.layers:
            noise = size * weights.std() * rng.standard_normal(weights.shape)
            layers.append(((weights + noise).astype(np.float32), biases))
        return self._replace(layers=layers)


class Anything:
    def __init__(self, *arguments):
        pass

    def __setstate__(self, state):
        self.state = state


class StatisticsReader(pickle.Unpickler):
    """Keeps the arrays, and builds no other class."""

    def find_class(self, module, name):
        is_array = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")
        return super().find_class(module.replace(".core", "._core"), name) if is_array else Anything


def read_actor(checkout: Path, algorithm: str, env_id: str, is_discrete: bool) -> Actor:
    import torch

    run = checkout / algorithm / f"{env_id}_1"
    with zipfile.ZipFile(run / f"{env_id}.zip") as archive:
        state = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
        options = json.loads(archive.read("data"))["policy_kwargs"]
    layers = []
    for prefix in (*ACTORS, *OFF_POLICY_ACTORS):
        for name in (key for key in state if key.startswith(prefix) and key.endswith("weight")):
            weights, biases = state[name].numpy().T, state.get(name.replace("weight", "bias"))
            layers.append(
                (weights, np.zeros(weights.shape[1], "f") if biases is None else biases.numpy())
            )
    scaling = 0.0, 1.0, np.inf
    if (path := run / env_id / "vecnormalize.pkl").exists():
        saved = StatisticsReader(io.BytesIO(path.read_bytes())).load().state
        moments = saved["obs_rms"].state
        scaling = moments["mean"], np.sqrt(moments["var"] + saved["epsilon"]), saved["clip_obs"]
    is_on_policy = algorithm in ("a2c", "ppo", "trpo")
    relu = not is_on_policy or "ReLU" in str(options.get("activation_fn"))
    squashes = algorithm in ("sac", "tqc") or (algorithm == "ars" and len(layers) > 1)
    return Actor(
        layers, *scaling, relu, "argmax" if is_discrete else "tanh" if squashes else "clip"
    )


def cast(checkout: Path, env_id: str, kind: str) -> tuple[list[Actor], list[Actor]]:
    """The loggers and the targets, for a log that is "pooled", "deployed" or has "gaps"."""
    trained_on, algorithms, deployed = AGENTS[env_id]
    names = algorithms.split() if kind != "deployed" else [deployed]
    loggers = [read_actor(checkout, name, trained_on, "Lunar" in env_id) for name in names]
    if kind == "gaps":
        return loggers[::2], loggers[1::2]
    if kind == "pooled":
        return loggers, [each.perturbed(size, 1) for each in loggers for size in (0, 0.15)]
    return loggers, [loggers[0].perturbed(size, seed) for seed, size in enumerate(SUCCESSORS)]
