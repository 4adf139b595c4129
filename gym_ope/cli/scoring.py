"""`evaluate` and `compare`."""

import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import isabstract, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

import gym_ope
from gym_ope.cli.plumbing import Result
from gym_ope.cli.policies import FORMS, Acting, Source
from gym_ope.cli.tables import LogPath, Table
from gym_ope.errors import PolicyError, printable

if TYPE_CHECKING:
    from gym_ope.evaluators import Evaluator

Gamma: TypeAlias = Annotated[float, typer.Option(help="The discount, from 0 to 1.")]
Seed: TypeAlias = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
Jobs: TypeAlias = Annotated[
    int | None, typer.Option("--jobs", "-j", help="Worker processes: one, or -1 for every core.")
]
Rule: TypeAlias = Annotated[
    bool,
    typer.Option(
        "--rule", help="The function takes a DataFrame in the table's own names and labels."
    ),
]


@dataclass(frozen=True)
class Scoring:
    """The options that `evaluate` and `compare` share."""

    evaluator: Annotated[str, typer.Option(help="Such as PDIS, DR, SCOPE or FQE.")] = "Auto"
    weighted: Annotated[bool, typer.Option("--weighted", help="Its self-normalised form.")] = False
    effort: Annotated[float, typer.Option(help="A factor on how long networks train.")] = 1.0
    device: Annotated[str, typer.Option(help="Where networks run, such as cuda.")] = "cpu"
    gamma: Gamma = 1.0
    seed: Seed = 0
    jobs: Jobs = None

    @property
    def keywords(self) -> dict[str, Any]:
        return {"gamma": self.gamma, "seed": self.seed, "n_jobs": self.jobs}

    def build(self) -> "Evaluator[Any]":
        kinds = {kind.__name__.lower(): kind for kind in evaluator_classes()}
        if (kind := kinds.get(self.evaluator.lower())) is None:
            names = ", ".join(kind.__name__ for kind in kinds.values())
            raise ValueError(f"There is no evaluator {self.evaluator!r}. Choose from {names}.")
        options: dict[str, Any] = {"weighted": True} if self.weighted else {}
        if not options.keys() <= signature(kind).parameters.keys():
            raise ValueError(f"{kind.__name__} has no weighted form. Leave out --weighted.")
        if (self.effort, self.device) != (1, "cpu"):
            if "effort" not in signature(kind).parameters:
                raise ValueError("--effort and --device belong to Auto. Leave out --evaluator.")
            options |= {"effort": self.effort, "device": self.device}
        return kind(**options)


def evaluate(
    log: LogPath,
    policy: Source,
    scoring: Scoring,
    acting: Acting,
    table: Table,
    rule: Rule = False,
) -> Result:
    """Estimate one policy's value, with an interval."""
    evaluator, (data, example) = scoring.build(), table.open_to_score(log)
    (target,) = acting.for_log([policy], example, rule)
    with _suggesting_rule([target], example, rule):
        estimate = evaluator.evaluate(data, target, **scoring.keywords)
    facts = {**facts_of(estimate), "gamma": scoring.gamma, "diagnostics": estimate.diagnostics}
    return Result(str(estimate), facts)


def compare(
    log: LogPath,
    policies: Annotated[list[str], typer.Argument(metavar="POLICY...", help=FORMS)],
    scoring: Scoring,
    acting: Acting,
    table: Table,
    rule: Rule = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page to share.")
    ] = None,
) -> Result:
    """Rank several policies, and the one that made the log."""
    if len(set(policies)) < len(policies):
        raise PolicyError("A policy is listed twice. Give each one once.")
    if report is not None:
        from gym_ope.reporting.page import report_path

        report_path(report)  # A wrong name fails before the work is done.
    evaluator, (data, example) = scoring.build(), table.open_to_score(log)
    targets = dict(
        zip(map(printable, policies), acting.for_log(policies, example, rule), strict=True)
    )
    with _suggesting_rule(targets.values(), example, rule):
        result = gym_ope.compare(data, targets, evaluator=evaluator, **scoring.keywords)
    if report is not None:
        result.report(report, {"command": shlex.join(["gym-ope", *sys.argv[1:]])})
        print(f"Wrote {printable(report)}")
    facts = {
        "best": result.best,
        "ranking": result.ranking,
        "contenders": result.contenders,
        "gamma": scoring.gamma,
        "rows": result.records(),
    }
    return Result(str(result), facts)


@contextmanager
def _suggesting_rule(
    policies: Iterable["gym_ope.Policy"], data: "gym_ope.Dataset", rule: bool
) -> Iterator[None]:
    """A rule that is given numbered observations fails in ways that do not name the cause."""
    try:
        yield
    except (PolicyError, LookupError, TypeError, AttributeError) as error:
        has_function = any(each.description.startswith("function") for each in policies)
        if has_function and data.layout is not None and not rule:
            error.add_note("If the function reads the table's own names and labels, add --rule.")
        raise


def evaluator_classes() -> list[type["Evaluator[Any]"]]:
    from gym_ope import evaluators

    exported = (getattr(evaluators, name) for name in evaluators.__all__)
    return [
        kind
        for kind in exported
        if isinstance(kind, type) and issubclass(kind, evaluators.Evaluator)
        if not isabstract(kind)
    ]


def facts_of(estimate: "gym_ope.Estimate") -> dict[str, Any]:
    names = "evaluator", "policy", "value", "interval", "standard_error", "verdict", "reason"
    return {name: getattr(estimate, name) for name in (*names, "warnings")}
