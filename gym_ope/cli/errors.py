"""Errors as one plain message, in the words of the command line."""

import re
import traceback
from collections.abc import Collection
from pathlib import Path

import gymnasium as gym

from gym_ope.errors import LogError, PolicyError

# A keyword with its value, if any: `episode=`, horizon=..., step=None, categorical=['ward'].
_KEYWORD = re.compile(
    r"(?<![\w'\"])`?([a-z_]+)=(\.\.\.|\[[^][]*\]|\{[^{}]*\}|True|False|None|(?=[-\d('`]))`?"
)
_OPPOSITES = {"dayfirst": "--monthfirst", "vec_normalize": "--vec-normalize none"}


def explain(error: Exception, options: Collection[str]) -> str:
    """Our own errors say what to do. Any other may come from the user's code, so say where."""
    place, notes = traceback.extract_tb(error.__traceback__)[-1], getattr(error, "__notes__", [])
    is_ours = Path(__file__).parents[1] in Path(place.filename).parents
    if isinstance(error, LogError | PolicyError) or (is_ours and isinstance(error, ValueError)):
        text = _KEYWORD.sub(lambda found: _as_option(found, options), str(error))
    elif isinstance(error, gym.error.UnregisteredEnv):
        text = f"{error} If a package or a file of yours registers it, write module:id."
    elif isinstance(error, OSError | gym.error.Error) or (
        is_ours and isinstance(error, ImportError)
    ):
        text = str(error)
    else:
        text = (
            f"{type(error).__name__}: {error} ({Path(place.filename).name}, line {place.lineno}). "
            "Add --debug to see the whole traceback."
        )
    return "\n".join([text, *notes])


def _as_option(found: re.Match[str], options: Collection[str]) -> str:
    """The library names its keywords. One that is an option here is written as that option."""
    keyword, value = found.groups()
    before = found.string[: found.start()]
    if keyword not in options or re.search(r"\w\([^()]*$", before):  # part of a Python call
        return found[0]
    option = f"--{keyword.replace('_', '-')}"
    if value == "False":
        return _OPPOSITES.get(keyword, f"{option} false")
    if value in ("True", "...") or found[0].endswith("=`"):
        return option
    if value.startswith("{"):
        value = "'{}'".format(value.replace("'", '"'))
    return f"{option} " + ("''" if value == "None" else value.strip("[]").replace("', '", ","))
