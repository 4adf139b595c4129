"""`evaluate`, `compare`, `plan`, and `demo`, which scores a task whose answer is known."""

import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Annotated, Any

import typer

import gym_ope
from gym_ope.cli.command import Printout
from gym_ope.cli.options import (
    USUAL,
    EvaluatorOptions,
    LogOptions,
    LogPath,
    PolicyOptions,
    QuestionOptions,
    Rule,
    Seed,
    Source,
    Sources,
    evaluator_classes,
    split,
)
from gym_ope.errors import PolicyError, printable

_DEMO_ENV, _DEMO_GAMMA = "SparseGrid-v0", 0.98


def evaluate(
    log: LogPath,
    policy: Source,
    scoring: EvaluatorOptions,
    question: QuestionOptions,
    policy_options: PolicyOptions,
    log_options: LogOptions,
    rule: Rule = False,
    tails: Annotated[
        bool, typer.Option("--tails", help="Also the quantiles of the return.")
    ] = False,
    odds_ratio: Annotated[
        float | None, typer.Option(help="Also bound hidden confounding and dropout this strong.")
    ] = None,
) -> Printout:
    """Estimate one policy's value, with an interval."""
    if (tails or odds_ratio is not None) and question.average:
        raise ValueError("--tails and --odds-ratio are about episodes. Leave out --average.")
    is_whole = bool(question.by or tails or odds_ratio is not None)
    evaluator, (data, example) = (
        scoring.build(),
        _opened(log_options, log, [policy], policy_options, is_whole),
    )
    (target,) = policy_options.for_log([policy], example, rule, scoring.seed)
    settings: dict[str, Any] = {
        "gamma": scoring.gamma,
        "seed": scoring.seed,
        "reward": question.score,
    }
    with _suggesting_rule([target], example, rule):
        estimate = evaluator.evaluate(data, target, **scoring.keywords, **question.keywords)
    fields = {
        **_estimate_fields(estimate),
        "gamma": scoring.gamma,
        "diagnostics": estimate.diagnostics,
    }
    texts = [str(estimate)]
    question.add_segments(estimate, texts, fields)
    if tails:
        returns = gym_ope.return_distribution(example, target, **settings)
        shares = [0.05, 0.25, 0.5, 0.75, 0.95]
        texts.append(str(returns))
        fields["tails"] = {
            "quantiles": dict(zip(shares, returns.quantile(shares), strict=True)),
            "worst_tenth": returns.cvar(0.1),
            "worst_tenth_interval": returns.cvar_interval(0.1),
            "verdict": returns.verdict,
        }
    if odds_ratio is not None:
        found = gym_ope.sensitivity(example, target, odds_ratio, **settings)
        texts.append(str(found))
        fields["sensitivity"] = {
            x: getattr(found, x) for x in ("odds_ratio", "bounds", "interval", "verdict")
        }
    return Printout("\n\n".join(texts), fields)


def compare(
    log: LogPath,
    policies: Sources,
    scoring: EvaluatorOptions,
    question: QuestionOptions,
    policy_options: PolicyOptions,
    log_options: LogOptions,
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
    identifiable: Annotated[
        bool,
        typer.Option("--identifiable", help="Let --report and --explain show single episodes."),
    ] = False,
) -> Printout:
    """Rank several policies, and the one that made the log."""
    if report is not None:
        from gym_ope.display.page import report_path

        report_path(report)  # A wrong name fails before the work is done.
    is_whole = bool(question.by or explain)
    evaluator, (data, example) = (
        scoring.build(),
        _opened(log_options, log, policies, policy_options, is_whole),
    )
    targets = _targets(policies, policy_options, example, rule, scoring.seed)
    options = {"evaluator": evaluator, "metrics": split(metrics or []), **scoring.keywords}
    with _suggesting_rule(targets.values(), example, rule):
        result = gym_ope.compare(data, targets, **options, **question.keywords)
    if report is not None:
        words = sys.argv[1:] if identifiable else [_masked(x, log, policies) for x in sys.argv[1:]]
        notes = {"command": shlex.join(["gym-ope", *words])}
        result.report(
            report, notes, by=question.by and split(question.by), identifiable=identifiable
        )
        print(f"Wrote {printable(report)}")
    fields = {
        "best": result.best,
        "ranking": result.ranking,
        "contenders": result.contenders,
        "gamma": scoring.gamma,
        "rows": result.records(),
    }
    texts = [str(result)]
    if result.metrics:
        fields["metrics"] = {name: each.records() for name, each in result.metrics.items()}
    question.add_segments(result, texts, fields)
    if explain:
        found = result.explain(result.best or result.ranking[0])
        texts.append(found.text(identifiable=identifiable))
        fields["explanation"] = {"name": found.name} | {
            name: getattr(found, name).reset_index().to_dict("records")
            for name in ("differences", "regions", "actions", "steps", *["episodes"] * identifiable)
        }
    return Printout("\n\n".join(texts), fields)


def plan(
    log: LogPath,
    policies: Sources,
    scoring: EvaluatorOptions,
    policy_options: PolicyOptions,
    log_options: LogOptions,
    rule: Rule = False,
    width: Annotated[float | None, typer.Option(help="Of a difference's 95% interval.")] = None,
    max_loss: Annotated[float, typer.Option(help="What logging may lose in an episode.")] = inf,
) -> Printout:
    """Say how to log next, and how much, to settle a comparison."""
    evaluator, data = scoring.build(), log_options.open(log)
    targets = _targets(policies, policy_options, data, rule, scoring.seed)
    options: dict[str, Any] = {"gamma": scoring.gamma, "seed": scoring.seed, "evaluator": evaluator}
    with _suggesting_rule(targets.values(), data, rule):
        found = gym_ope.plan_logging(data, targets, width=width, max_loss=max_loss, **options)
    names = "episodes", "width", "current_width", "verdict", "reason"
    fields = {name: getattr(found, name) for name in names}
    gain = {"gain": found.gain.value, "gain_interval": found.gain.interval}
    return Printout(
        str(found), {"shares": found.policy.shares, "switch": found.policy.switch, **fields, **gain}
    )


def demo(
    episodes: Annotated[int, typer.Option("--episodes", "-n", min=1, help="To log.")] = 1000,
    seed: Seed = 0,
) -> Printout:
    """Print each evaluator beside the exact value, on a grid."""
    from gym_ope.evaluators.base import solve
    from gym_ope.inference.comparison import aligned
    from gym_ope.nuisance.log import FittedLog
    from gym_ope.nuisance.problem import Problem
    from gym_ope.progress import track

    behaviour, target = (gym_ope.reference_policy(_DEMO_ENV, "safe", epsilon=e) for e in (0.3, 0.1))
    data = gym_ope.collect(_DEMO_ENV, behaviour, episodes, seed=seed)
    exact = gym_ope.true_value(_DEMO_ENV, target, gamma=_DEMO_GAMMA).value
    problem = Problem(FittedLog(data, _DEMO_GAMMA, seed), target)
    estimates = [solve(kind(), problem) for kind in track(evaluator_classes(), "Evaluators")]
    estimates.sort(key=lambda estimate: estimate.interval[0] - estimate.interval[1])  # widest first
    rows = [("evaluator", "estimate", "exact", "error", "95% interval", "verdict")]
    for estimate in estimates:
        numbers = f"{estimate.value:.3f}", f"{exact:.3f}", f"{estimate.value - exact:+.3f}"
        interval = "[{:.3f}, {:.3f}]".format(*estimate.interval)
        rows.append((estimate.evaluator, *numbers, interval, estimate.verdict))
    story = (
        f"Logged {episodes:,} episodes of {_DEMO_ENV} with 30% random moves: mean return "
        f"{data.returns(_DEMO_GAMMA).mean():.3f}.\n"
        "From that log alone, what is the policy with 10% random moves worth at gamma "
        f"{_DEMO_GAMMA}?"
    )
    fields = {
        "exact": exact,
        "gamma": _DEMO_GAMMA,
        "estimates": list(map(_estimate_fields, estimates)),
    }
    return Printout(f"{story}\n\n{aligned(rows)}", fields)


def _masked(word: str, log: Path, policies: list[str]) -> str:
    """A word of the command, without the log's name, folders or a table's labels.

    Policies are left as they are, because the report ranks them under those names.
    """
    if word.startswith("--") and "=" in word:
        option, _, value = word.partition("=")
        return f"{option}={_masked(value, log, policies)}"
    if (path := Path(word)) == log:
        return "LOG"
    if word.lstrip().startswith("{"):
        return "{...}"
    is_path = len(path.parts) > 1 and (path.parent.is_dir() or ".htm" in path.suffix.lower())
    return path.name if is_path and word not in policies else word


def _opened(
    log_options: LogOptions,
    log: Path,
    sources: list[str],
    policy_options: PolicyOptions,
    is_whole: bool,
) -> tuple[gym_ope.Dataset | Path, gym_ope.Dataset]:
    if is_whole or policy_options.modify or USUAL in sources:
        return (data := log_options.open(log)), data
    return log_options.open_to_score(log)


def _targets(
    sources: list[str],
    policy_options: PolicyOptions,
    data: gym_ope.Dataset,
    rule: bool,
    seed: int,
) -> dict[str, gym_ope.Policy]:
    if len(set(sources)) < len(sources):
        raise PolicyError("A policy is listed twice. Give each one once.")
    return dict(
        zip(map(printable, sources), policy_options.for_log(sources, data, rule, seed), strict=True)
    )


@contextmanager
def _suggesting_rule(
    policies: Iterable[gym_ope.Policy], data: gym_ope.Dataset, rule: bool
) -> Iterator[None]:
    """A rule that is given numbered observations fails in ways that do not name the cause."""
    try:
        yield
    except (PolicyError, LookupError, TypeError, AttributeError) as error:
        has_function = any(each.description.startswith("function") for each in policies)
        if has_function and data.layout is not None and not rule:
            error.add_note("If the function reads the table's own names and labels, add --rule.")
        raise


def _estimate_fields(estimate: gym_ope.Estimate) -> dict[str, Any]:
    names = "evaluator", "policy", "value", "interval", "standard_error", "verdict", "reason"
    return {name: getattr(estimate, name) for name in (*names, "warnings")}
