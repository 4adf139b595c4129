"""The `gym-ope` command. The library loads inside each command, so that `--help` stays quick."""

from typing import Annotated

import typer

import gym_ope
from gym_ope.cli.command import command
from gym_ope.cli.logs import collect, inspect
from gym_ope.cli.scoring import compare, demo, evaluate, plan

app = typer.Typer(
    name="gym-ope",
    help="Estimate what a policy is worth from a log of another policy's episodes.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for function in (demo, collect, inspect, evaluate, compare, plan):
    app.command()(command(function))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gym-ope {gym_ope.__version__}")
        raise typer.Exit


@app.callback()
def _start(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    """Holds the options that belong to no command."""
