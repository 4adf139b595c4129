"""Load a saved SB3 model, whose zip does not name its algorithm."""

import copy
import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.save_util import json_to_data

from gym_ope.errors import PolicyError
from gym_ope.extras import needs_extra
from gym_ope.policies.randomness import globals_preserved

# These two save the same settings as PPO, and differ in the class that their policy extends.
_POLICY_CLASSES = {
    "MaskableActorCriticPolicy": "MaskablePPO",
    "RecurrentActorCriticPolicy": "RecurrentPPO",
}
# Otherwise the first row whose settings are all saved wins.
_SIGNATURES = (
    ("sb3_contrib", "ARS", {"n_delta"}),
    ("sb3_contrib", "TRPO", {"cg_max_steps"}),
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
_UNUSED: dict[str, Any] = {
    "buffer_size": 1,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": {},
    "optimize_memory_usage": False,
    "learning_rate": 0.0,
    "lr_schedule": None,
    "clip_range": 0.0,
}


def load_model(path: Path) -> Any:
    """The saved model on the CPU. The global random generators are left as they were."""
    try:
        package, name = _algorithm(_settings(path), path)
        with needs_extra("sb3", "Its algorithm"):
            algorithm = getattr(import_module(package), name)
        with generators_preserved():
            return algorithm.load(path, device="cpu", custom_objects=copy.deepcopy(_UNUSED))
    except (ImportError, RuntimeError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise unloadable(path, error) from error


def unloadable(path: Path, error: Exception) -> PolicyError:
    remedy = "Check that the file is whole, and that any custom class's module can be imported."
    missing = str(getattr(error, "name", "")).partition(".")[0]
    if missing == "gym" or "shimmy" in str(error):
        remedy = "It was saved with the old gym package. To load it, run: pip install gym shimmy"
    return PolicyError(f"Cannot load {path}: {str(error).rstrip('.')}. {remedy}")


@contextmanager
def generators_preserved() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch, which SB3 reseeds and uses."""
    with globals_preserved(), torch.random.fork_rng():
        yield


def _settings(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            return dict(json.loads(archive.read("data")))
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, TypeError) as error:
        raise PolicyError(
            f"{path} is not a saved Stable-Baselines3 model: {error}. Give the zip that "
            "model.save wrote. For a torch module, pass the module, or a file that "
            "torch.export.save wrote."
        ) from error


def _algorithm(settings: dict[str, Any], path: Path) -> tuple[str, str]:
    saved = json_to_data(json.dumps({"policy_class": settings.get("policy_class")}))
    for kind in getattr(saved.get("policy_class"), "__mro__", ()):
        if kind.__name__ in _POLICY_CLASSES:
            return "sb3_contrib", _POLICY_CLASSES[kind.__name__]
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
