"""`as_policy`: turn whatever the user has, or the file that holds it, into a `Policy`.

The adapters that load torch are imported only when they are needed.
"""

import pickle
import sys
import zipfile
from contextlib import suppress
from functools import reduce
from importlib import import_module
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from gym_ope.batches import Array, Batch, Space
from gym_ope.errors import PolicyError, printable
from gym_ope.extras import needs_extra
from gym_ope.policies import validation
from gym_ope.policies.base import Policy
from gym_ope.policies.callables import CallablePolicy
from gym_ope.policies.distributions import Distribution
from gym_ope.policies.exploration import ModifiedPolicy
from gym_ope.policies.models import (
    D3rlpyFunction,
    EstimatorFunction,
    OnnxFile,
    OnnxFunction,
    import_package,
)
from gym_ope.policies.sb3.folders import config_folder, final_model
from gym_ope.policies.tables import TablePolicy

# The options that only some kinds of policy take.
_OPTIONS = {
    "a Stable-Baselines3 model": {"vec_normalize", "frame_stack", "wrapped"},
    "an RL Zoo run": {"vec_normalize", "frame_stack", "wrapped"},
    "a torch module": {"outputs", "samples_only"},
    "an ONNX model": {"outputs", "samples_only"},
    "a function": {"outputs", "samples_only"},
    "a d3rlpy algorithm": {"samples_only"},
}
# A package and a class that the object extends. The first that fits decides.
_CLASSES = {
    ("gym_ope", "Policy"): "a Policy",
    ("gym_ope", "ZooRun"): "an RL Zoo run",
    ("gym_ope", "OnnxFile"): "an ONNX model",
    ("stable_baselines3", "BaseAlgorithm"): "a Stable-Baselines3 model",
    ("stable_baselines3", "BasePolicy"): "a Stable-Baselines3 model",
    ("d3rlpy", "QLearningAlgoBase"): "a d3rlpy algorithm",
    ("torch", "Module"): "a torch module",
    ("torch", "ExportedProgram"): "a torch module",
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
    wrapped: bool = False,
) -> Policy:
    """Turn an agent, a table, a function, a torch module or a classifier into a `Policy`.

    An agent is an SB3 model, its policy network or a d3rlpy algorithm. A string or path names a
    saved agent, an RL Zoo run's folder, an ONNX, TorchScript or .pt2 file, a .npy table or
    `module:function`. A `Policy` that no option changes is returned as it is.

    Args:
        action_space: The env's. Models and tables know their own, and are checked against it.
        deterministic: Take the greedy action, as SB3's `evaluate_policy` does.
        epsilon: Then take a uniform action with this probability.
        noise: The standard deviation of Gaussian noise on Box actions, in the env's units.
        batched: The function takes and returns batches. Its own `batched` attribute counts too.
        seed: Seeds the draws of `predict`.
        samples_only: Whether the function samples the actions it returns. None finds out.
        outputs: What a function or network returns: "logits", "probabilities", "actions", or
            "values", of which it takes the greatest.
        vec_normalize: The model's VecNormalize, its saved file, or False. None uses its env's.
        frame_stack: How many observations the model reads at a time. None uses its env's.
        wrapped: The observations have already passed through the model's custom
            `VecEnvWrapper`s, or through the wrappers in an RL Zoo run's config.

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
        "wrapped": wrapped or None,
    }
    kind = _kind(obj)
    for name, value in options.items():
        if value is not None and name not in _OPTIONS.get(kind, ()):
            raise PolicyError(f"The option {name} does not apply to {kind}. Leave it out.")
    policy = _adapt(obj, kind, action_space, deterministic, batched, options)
    if action_space is not None:
        validation.check_action_space(policy.action_space, action_space)
    if deterministic or epsilon or np.any(noise):
        policy = ModifiedPolicy(policy, deterministic, epsilon, noise)
    if seed is not None:
        policy.seed(seed)
    return policy


def _kind(obj: Any) -> str:
    """Tell by the names of its classes, so that no library is imported to ask."""
    ancestors = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(obj).__mro__}
    if known := next((kind for name, kind in _CLASSES.items() if name in ancestors), None):
        return known
    if ("sklearn", "BaseEstimator") in ancestors and not callable(obj):
        return "a scikit-learn estimator"
    if callable(obj) and not isinstance(obj, type):
        return "a function"
    if isinstance(obj, list | tuple) or hasattr(obj, "__array__"):
        return "a table"
    raise PolicyError(
        f"Cannot make a policy from {obj!r:.100}. Give a Stable-Baselines3 model, a d3rlpy "
        "Q-learning algorithm, a table, a function, a torch module, a scikit-learn estimator, or "
        "the path of a saved policy."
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
    if kind in ("a Stable-Baselines3 model", "an RL Zoo run"):
        return _agent(obj, deterministic, options)
    if space is None:
        raise PolicyError(
            f"The action space of {kind} is not known. Call as_policy(policy, env.action_space)."
        )
    outputs, samples_only = options["outputs"], options["samples_only"]
    if kind == "a function":
        batched = batched or getattr(obj, "batched", False)
        return CallablePolicy(obj, space, batched, samples_only, outputs=outputs)
    name = type(obj).__name__
    function: Any
    if kind == "a torch module":
        from gym_ope.policies.modules import module_function

        function, name = module_function(obj, space, outputs), getattr(obj, "original_name", name)
    elif kind == "an ONNX model":
        function, name = OnnxFunction(obj, space, outputs), printable(obj.path.name)
    elif kind == "a d3rlpy algorithm":
        function = D3rlpyFunction(obj, space)
    else:
        function, samples_only = EstimatorFunction(obj, space, deterministic), False
    return CallablePolicy(function, space, True, samples_only, name, outputs, deterministic)


def _agent(obj: Any, deterministic: bool, options: dict[str, Any]) -> Policy:
    from gym_ope.policies.sb3.agent import AgentPolicy, refuse_held_noise
    from gym_ope.policies.sb3.zoo import WrappedPolicy, ZooRun

    statistics, n_frames, wrappers = options["vec_normalize"], options["frame_stack"], None
    if isinstance(obj, ZooRun):
        statistics = obj.statistics if statistics is None else statistics
        n_frames = obj.frame_stack if n_frames is None else n_frames
        obj, wrappers = obj.model, None if options["wrapped"] else obj.wrappers()
    if not deterministic:
        refuse_held_noise(obj)
    policy = AgentPolicy(obj, statistics, n_frames, bool(options["wrapped"]))
    return policy if wrappers is None else WrappedPolicy(policy, wrappers)


def load_object(source: str | PathLike[str]) -> Any:
    """The model or table in a file, an RL Zoo run, or the object named by `module:name`."""
    text = fspath(source)
    for path in (Path(text), Path(f"{text}.zip")):
        if path.is_file() and path.suffix != ".py":
            return _load_file(path)
    if Path(text).is_dir() and (archive := final_model(Path(text).resolve())):
        return _load_file(archive)
    module, _, name = text.rpartition(":")
    if module and all(part.isidentifier() for part in name.split(".")) and name[-4:] != ".zip":
        return _import_object(module, name)
    raise PolicyError(
        f"There is no saved policy at {text!r}. Give a Stable-Baselines3 zip, the folder of one "
        "RL Zoo run, an ONNX, TorchScript, .pt2 or d3rlpy file, a .npy table, or "
        "module:function."
    )


def _load_file(path: Path) -> Any:
    if path.suffix == ".npy":
        return _load_table(path)
    if path.suffix == ".onnx":
        return OnnxFile(path)
    if path.suffix == ".d3":
        return _load_d3rlpy(path)
    if path.suffix == ".pt2" or _holds(path, "/archive_format"):
        return _load_program(path)
    if _holds(path, "/constants.pkl"):
        from gym_ope.policies.modules import torchscript

        return torchscript().load(path, map_location="cpu")
    with needs_extra("sb3", f"Loading {path}"):
        from gym_ope.policies.sb3.archive import load_model
        from gym_ope.policies.sb3.zoo import load_run

        folder = config_folder(path)
        return load_model(path) if folder is None else load_run(path, folder)


def _load_d3rlpy(path: Path) -> Any:
    try:
        return import_package("d3rlpy", path).load_learnable(str(path), device="cpu:0")
    except (pickle.UnpicklingError, EOFError) as error:
        raise PolicyError(f"Cannot load {path}: {error} Give the file that save wrote.") from error


def _load_program(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return import_package("torch", path).export.load(file)
    except Exception as error:  # its errors share no base class
        raise PolicyError(
            f"Cannot load {path}: {error} Give a file that torch.export.save wrote, with this "
            "version of torch."
        ) from error


def _holds(path: Path, entry: str) -> bool:
    """torch's formats are zips too, and often share the suffix .pt."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith(entry) for name in archive.namelist())
    return False


def _load_table(path: Path) -> Any:
    try:
        return np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise PolicyError(f"{path} holds no table: {error} Write it with numpy.save.") from error


def _import_object(module: str, name: str) -> Any:
    """Import from the working directory too, which a console script leaves off the path."""
    folder, is_file = str(Path.cwd()), module.endswith(".py")
    if is_file:
        folder, module = str(Path(module).resolve().parent), Path(module).stem
    sys.path.insert(0, folder)
    try:
        home = import_module(module)
    except ImportError as error:
        raise PolicyError(
            f"Cannot import {module!r}: {error}. Run from the folder that holds it, or install it."
        ) from error
    finally:
        sys.path.remove(folder)
    if folder not in sys.path:
        sys.path.append(folder)  # Worker processes import the module again.
    if is_file and Path(home.__file__ or "").parent != Path(folder):
        raise PolicyError(f"Another module named {module!r} is already imported. Rename the file.")
    try:
        return reduce(getattr, name.split("."), home)
    except AttributeError as error:
        raise PolicyError(
            f"The module {module!r} has no {name!r}. Name a function, table or model in it."
        ) from error


def training_distribution(
    model: Any, observations: Batch, masks: Array | None = None, *, stepped: bool = True
) -> Distribution:
    """What an SB3 model drew its latest actions from, inside `learn()`.

    Call it from a callback's `_on_step` with `model._last_obs`, the observations as the network
    saw them. Pass `stepped=False` if `num_timesteps` does not count this step yet. It covers the
    uniform warm-up, the epsilon schedule and Gaussian action noise, and raises
    `UnknownProbabilitiesError` for noise that persists between steps.

    >>> import numpy as np
    >>> from stable_baselines3 import DQN
    >>> model = DQN("MlpPolicy", "CartPole-v1", learning_starts=100)
    >>> training_distribution(model, np.zeros((1, 4), np.float32)).probabilities
    array([[0.5, 0.5]])
    """
    from gym_ope.policies.sb3.training import exploration

    return exploration(model, observations, masks, stepped)
