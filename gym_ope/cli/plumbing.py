"""What every command shares: groups of options, and the two forms of output."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, is_dataclass
from inspect import Parameter, Signature, signature
from math import isfinite
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from gym_ope.cli.errors import explain
from gym_ope.errors import printable_lines


class Result(NamedTuple):
    """A command's result, for people and for scripts."""

    text: str
    facts: Mapping[str, Any]


@dataclass(frozen=True)
class Output:
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
    debug: Annotated[bool, typer.Option("--debug", help="Show an error's traceback.")] = False


def command(function: Callable[..., Result]) -> Callable[..., None]:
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
        output = _gather(Output, values)
        gathered = {name: _gather(group, values) for name, group in groups.items()}
        try:
            with _printing_aside():
                result = function(**values, **gathered)
        except Exception as error:
            if output.debug:
                raise
            message = explain(error, [each.name for each in parameters])
            print(f"Error: {printable_lines(message)}", file=sys.stderr)
            raise typer.Exit(1) from None
        text = json.dumps(_plain(result.facts), allow_nan=False) if output.as_json else result.text
        print(printable_lines(text))

    parameters = [parameter for name, parameter in own.items() if name not in groups]
    for group in (*groups.values(), Output):
        parameters += signature(group).parameters.values()
    vars(run)["__signature__"] = Signature(
        [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    run.__name__, run.__doc__ = function.__name__, function.__doc__
    return run


def json_object(option: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"""{option} {text} is not a JSON object. Write it as '{{"key": ...}}'.""")
    return value


@contextmanager
def _printing_aside() -> Iterator[None]:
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
