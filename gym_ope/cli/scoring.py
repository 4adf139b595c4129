"""`evaluate`, `compare` and `plan`."""

import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import isabstract, signature
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

import gym_ope
from gym_ope.cli.plumbing import Result
from gym_ope.cli.policies import FORMS, USUAL, Acting, Source
from gym_ope.cli.tables import LogPath, Table, split
from gym_ope.errors import PolicyError, printable

if TYPE_CHECKING:
    from gym_ope.evaluators import Evaluator

Gamma: TypeAlias = Annotated[float, typer.Option(help="The discount, from 0 to 1.")]
Seed: TypeAlias = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
Jobs: TypeAlias = Annotated[
    int | None, typer.Option("--jobs", "-j", help="Worker processes: one, or -1 for every core.")
]
Sources: TypeAlias = Annotated[list[str], typer.Argument(metavar="POLICY...", help=FORMS)]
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
    simulator: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="An imperfect model to correct.")
    ] = None
    exogenous: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Columns that actions cannot move.")
    ] = None
    action_features: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="A row for each action, its label first."),
    ] = None
    learner: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="A scikit-learn estimator to fit with."),
    ] = None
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
        if own := self._of_auto():
            if "effort" not in signature(kind).parameters:
                option = next(iter(own)).replace("_", "-")
                raise ValueError(
                    f"--{option} is among those that belong to Auto. Leave out --evaluator."
                )
            options |= own
        return kind(**options)

    def _of_auto(self) -> dict[str, Any]:
        from gym_ope.policies.convert import load_object

        given: dict[str, Any] = {}
        if (self.effort, self.device) != (1, "cpu"):
            given |= {"effort": self.effort, "device": self.device}
        if self.simulator:
            given["simulator"] = load_object(self.simulator)
        if self.exogenous:
            given["exogenous"] = [int(x) if x.isdecimal() else x for x in split(self.exogenous)]
        if self.action_features:
            from gym_ope.data.tables.files import read_labelled

            given["action_features"] = read_labelled(self.action_features)
        if self.learner:
            learner = load_object(self.learner)
            given["learner"] = learner() if isinstance(learner, type) else learner
        return given


@dataclass(frozen=True)
class Question:
    """What is asked of the log, besides the value of its reward."""

    score: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Score this column in place of the reward.")
    ] = None
    average: Annotated[bool, typer.Option("--average", help="The long-run reward a step.")] = False
    by: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Split by how episodes start.")
    ] = None

    @property
    def keywords(self) -> dict[str, Any]:
        return {"reward": self.score, "average": self.average}

    def add_segments(self, result: Any, texts: list[str], facts: dict[str, Any]) -> None:
        if self.by:
            segments = result.by(split(self.by))
            texts.append(str(segments))
            facts["segments"] = segments.records()


def evaluate(
    log: LogPath,
    policy: Source,
    scoring: Scoring,
    question: Question,
    acting: Acting,
    table: Table,
    rule: Rule = False,
    tails: Annotated[
        bool, typer.Option("--tails", help="Also the quantiles of the return.")
    ] = False,
    odds_ratio: Annotated[
        float | None, typer.Option(help="Also bound hidden confounding and dropout this strong.")
    ] = None,
) -> Result:
    """Estimate one policy's value, with an interval."""
    if (tails or odds_ratio is not None) and question.average:
        raise ValueError("--tails and --odds-ratio are about episodes. Leave out --average.")
    is_whole = bool(question.by or tails or odds_ratio is not None)
    evaluator, (data, example) = scoring.build(), _opened(table, log, [policy], acting, is_whole)
    (target,) = acting.for_log([policy], example, rule, scoring.seed)
    settings: dict[str, Any] = {
        "gamma": scoring.gamma,
        "seed": scoring.seed,
        "reward": question.score,
    }
    with _suggesting_rule([target], example, rule):
        estimate = evaluator.evaluate(data, target, **scoring.keywords, **question.keywords)
    facts = {**facts_of(estimate), "gamma": scoring.gamma, "diagnostics": estimate.diagnostics}
    texts = [str(estimate)]
    question.add_segments(estimate, texts, facts)
    if tails:
        returns, shares = (
            gym_ope.return_distribution(example, target, **settings),
            [0.05, 0.25, 0.5, 0.75, 0.95],
        )
        texts.append(str(returns))
        facts["tails"] = {
            "quantiles": dict(zip(shares, returns.quantile(shares), strict=True)),
            "worst_tenth": returns.cvar(0.1),
            "worst_tenth_interval": returns.cvar_interval(0.1),
            "verdict": returns.verdict,
        }
    if odds_ratio is not None:
        found = gym_ope.sensitivity(example, target, odds_ratio, **settings)
        texts.append(str(found))
        facts["sensitivity"] = {
            x: getattr(found, x) for x in ("odds_ratio", "bounds", "interval", "verdict")
        }
    return Result("\n\n".join(texts), facts)


def compare(
    log: LogPath,
    policies: Sources,
    scoring: Scoring,
    question: Question,
    acting: Acting,
    table: Table,
    rule: Rule = False,
    metrics: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Further columns to score.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say where the leader's gain arises.")
    ] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page to share.")
    ] = None,
) -> Result:
    """Rank several policies, and the one that made the log."""
    if report is not None:
        from gym_ope.reporting.page import report_path

        report_path(report)  # A wrong name fails before the work is done.
    is_whole = bool(question.by or explain)
    evaluator, (data, example) = scoring.build(), _opened(table, log, policies, acting, is_whole)
    targets = _targets(policies, acting, example, rule, scoring.seed)
    options = {"evaluator": evaluator, "metrics": split(metrics or []), **scoring.keywords}
    with _suggesting_rule(targets.values(), example, rule):
        result = gym_ope.compare(data, targets, **options, **question.keywords)
    if report is not None:
        notes = {"command": shlex.join(["gym-ope", *sys.argv[1:]])}
        result.report(report, notes, by=question.by and split(question.by))
        print(f"Wrote {printable(report)}")
    facts = {
        "best": result.best,
        "ranking": result.ranking,
        "contenders": result.contenders,
        "gamma": scoring.gamma,
        "rows": result.records(),
    }
    texts = [str(result)]
    if result.metrics:
        facts["metrics"] = {name: each.records() for name, each in result.metrics.items()}
    question.add_segments(result, texts, facts)
    if explain:
        found = result.explain(result.best or result.ranking[0])
        texts.append(str(found))
        facts["explanation"] = {"name": found.name} | {
            name: getattr(found, name).reset_index().to_dict("records")
            for name in ("differences", "regions", "actions", "steps", "episodes")
        }
    return Result("\n\n".join(texts), facts)


def plan(
    log: LogPath,
    policies: Sources,
    scoring: Scoring,
    acting: Acting,
    table: Table,
    rule: Rule = False,
    width: Annotated[float | None, typer.Option(help="Of a difference's 95% interval.")] = None,
    max_loss: Annotated[float, typer.Option(help="What logging may lose in an episode.")] = inf,
) -> Result:
    """Say how to log next, and how much, to settle a comparison."""
    evaluator, data = scoring.build(), table.open(log)
    targets = _targets(policies, acting, data, rule, scoring.seed)
    options: dict[str, Any] = {"gamma": scoring.gamma, "seed": scoring.seed, "evaluator": evaluator}
    with _suggesting_rule(targets.values(), data, rule):
        found = gym_ope.plan_logging(data, targets, width=width, max_loss=max_loss, **options)
    names = "episodes", "width", "current_width", "verdict", "reason"
    facts = {name: getattr(found, name) for name in names}
    gain = {"gain": found.gain.value, "gain_interval": found.gain.interval}
    return Result(
        str(found), {"shares": found.policy.shares, "switch": found.policy.switch, **facts, **gain}
    )


def _opened(
    table: Table, log: Path, sources: list[str], acting: Acting, is_whole: bool
) -> tuple["gym_ope.Dataset | Path", "gym_ope.Dataset"]:
    if is_whole or acting.modify or USUAL in sources:
        return (data := table.open(log)), data
    return table.open_to_score(log)


def _targets(
    sources: list[str], acting: Acting, data: "gym_ope.Dataset", rule: bool, seed: int
) -> dict[str, "gym_ope.Policy"]:
    if len(set(sources)) < len(sources):
        raise PolicyError("A policy is listed twice. Give each one once.")
    return dict(
        zip(map(printable, sources), acting.for_log(sources, data, rule, seed), strict=True)
    )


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
