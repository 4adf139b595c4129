"""Load a saved SB3 model, whose zip does not name its algorithm."""

import json
import random
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gym_ope.errors import PolicyError

# The first row whose settings are all saved wins. Settings, unlike the policy's module, also
# identify a model with a custom policy class.
_SIGNATURES = (
    ("sb3_contrib", "ARS", {"n_delta"}),
    ("sb3_contrib", "TRPO", {"cg_max_steps"}),
    ("sb3_contrib", "RecurrentPPO", {"_last_lstm_states"}),
    ("stable_baselines3", "PPO", {"clip_range"}),
    ("stable_baselines3", "A2C", {"gae_lambda"}),
    ("sb3_contrib", "QRDQN", {"exploration_fraction", "n_quantiles"}),
    ("stable_baselines3", "DQN", {"exploration_fraction"}),
    ("sb3_contrib", "TQC", {"top_quantiles_to_drop_per_net"}),
    ("sb3_contrib", "CrossQ", {"target_entropy", "policy_delay"}),
    ("stable_baselines3", "SAC", {"target_entropy"}),
    ("stable_baselines3", "TD3", {"target_policy_noise"}),
)
# Acting needs neither a replay buffer's memory nor the training schedules, which often fail to
# unpickle under another version of Python.
_UNUSED = {"buffer_size": 1, "learning_rate": 0.0, "lr_schedule": None, "clip_range": 0.0}


def load_model(path: Path) -> Any:
    """The saved model on the CPU. The global random generators are left as they were."""
    package, name = _algorithm(_settings(path), path)
    algorithm = getattr(import_module(package), name)
    with generators_preserved():
        return algorithm.load(path, device="cpu", custom_objects=_UNUSED)


@contextmanager
def generators_preserved() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch, which SB3 reseeds and uses."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _settings(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            return dict(json.loads(archive.read("data")))
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, TypeError) as error:
        raise PolicyError(
            f"{path} is not a saved Stable-Baselines3 model: {error}. Give the zip that "
            "model.save wrote."
        ) from error


def _algorithm(settings: dict[str, Any], path: Path) -> tuple[str, str]:
    if "maskable" in json.dumps(
        [settings.get(key, {}) for key in ("policy_class", "rollout_buffer_class")]
    ):
        return "sb3_contrib", "MaskablePPO"
    # DDPG is TD3 with no delay and no target smoothing.
    if settings.get("policy_delay") == 1 and settings.get("target_noise_clip") == 0:
        return "stable_baselines3", "DDPG"
    for package, name, keys in _SIGNATURES:
        if keys <= settings.keys():
            return package, name
    raise PolicyError(
        f"The algorithm that saved {path} is not one of Stable-Baselines3's or sb3-contrib's. "
        "Load it with its own class, and pass the model."
    )
