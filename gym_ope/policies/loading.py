"""Find the policy that a path or a `module:name` string stands for."""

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

from gym_ope.errors import PolicyError
from gym_ope.extras import needs_extra
from gym_ope.policies.exports import OnnxFile, import_package


def load_object(source: str | PathLike[str]) -> Any:
    """The model or table in a file, an RL Zoo run, or the object named by `module:name`."""
    text = fspath(source)
    for path in (Path(text), Path(f"{text}.zip")):
        if path.is_file() and path.suffix != ".py":
            return _load_file(path)
    if configs := sorted(Path(text).glob("*/config.yml")):
        with needs_extra("sb3", f"Loading {text}"):
            from gym_ope.policies.sb3.zoo import load_run

            return load_run(configs[0].parent)
    module, _, name = text.rpartition(":")
    if module and all(part.isidentifier() for part in name.split(".")) and name[-4:] != ".zip":
        return _import_object(module, name)
    raise PolicyError(
        f"There is no saved policy at {text!r}. Give a Stable-Baselines3 zip, the folder of one "
        "RL Zoo run, an ONNX, TorchScript or d3rlpy file, a .npy table, or module:function."
    )


def _load_file(path: Path) -> Any:
    if path.suffix == ".npy":
        return _load_table(path)
    if path.suffix == ".onnx":
        return OnnxFile(path)
    if path.suffix == ".d3":
        return _load_d3rlpy(path)
    if _is_torchscript(path):
        return import_package("torch", path).jit.load(path, map_location="cpu")
    with needs_extra("sb3", f"Loading {path}"):
        from gym_ope.policies.sb3.archive import load_model

    return load_model(path)


def _load_d3rlpy(path: Path) -> Any:
    try:
        return import_package("d3rlpy", path).load_learnable(str(path), device="cpu:0")
    except (pickle.UnpicklingError, EOFError) as error:
        raise PolicyError(f"Cannot load {path}: {error} Give the file that save wrote.") from error


def _is_torchscript(path: Path) -> bool:
    """It is a zip too, and has no suffix of its own."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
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
