"""Run a function as a command: gather its options, then print its result or one plain error."""

import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, is_dataclass
from inspect import Parameter, Signature, signature
from math import isfinite
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
import typer

from gym_ope.errors import LogError, PolicyError, printable_lines

# A keyword with its value, if any: `episode=`, horizon=..., step=None, categorical=['ward'].
_KEYWORD = re.compile(
    r"(?<![\w'\"])`?([a-z_]+)=(\.\.\.|\[[^][]*\]|\{[^{}]*\}|True|False|None|(?=[-\d('`]))`?"
)
_OPPOSITES = {"dayfirst": "--monthfirst", "vec_normalize": "--vec-normalize none"}


class Printout(NamedTuple):
    """A command's result, for people and for scripts."""

    text: str
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class OutputOptions:
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
    debug: Annotated[bool, typer.Option("--debug", help="Show an error's traceback.")] = False


def command(function: Callable[..., Printout]) -> Callable[..., None]:
    """A Typer command. Each parameter that is a dataclass becomes an option for every field."""
    own = signature(function).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in own.items()
        if is_dataclass(parameter.annotation)
    }

    def run(**values: Any) -> None:
        if (folder := str(Path.cwd())) not in sys.path:
            sys.path.append(folder)  # for the user's own envs and networks
        output = _gather(OutputOptions, values)
        gathered = {name: _gather(group, values) for name, group in groups.items()}
        try:
            with _stdout_to_stderr():
                result = function(**values, **gathered)
        except Exception as error:
            if output.debug:
                raise
            message = explain(error, [each.name for each in parameters])
            print(f"Error: {printable_lines(message)}", file=sys.stderr)
            raise typer.Exit(1) from None
        text = json.dumps(_plain(result.fields), allow_nan=False) if output.as_json else result.text
        encoding = sys.stdout.encoding or "utf-8"  # A label may lie outside it.
        print(printable_lines(text).encode(encoding, "backslashreplace").decode(encoding))

    parameters = [parameter for name, parameter in own.items() if name not in groups]
    for group in (*groups.values(), OutputOptions):
        parameters += signature(group).parameters.values()
    vars(run)["__signature__"] = Signature(
        [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    run.__name__, run.__doc__ = function.__name__, function.__doc__
    return run


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """What a policy or an env prints goes to stderr, from workers and compiled code too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _gather(group: Any, values: dict[str, Any]) -> Any:
    return group(**{name: values.pop(name) for name in signature(group).parameters})


def _plain(value: Any) -> Any:
    """JSON's own types. It has no infinity, so a number that is not finite becomes null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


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
