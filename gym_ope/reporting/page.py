"""The report: one HTML page that needs no other file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from gym_ope.batches import is_finite_space
from gym_ope.evaluators.comparison import Run
from gym_ope.inference.comparison import Comparison
from gym_ope.inference.estimate import rounded
from gym_ope.inference.explanation import as_text
from gym_ope.inference.joint import Difference
from gym_ope.nuisance.behaviour_policy import BehaviourPolicy
from gym_ope.parallel import thrifty_threads
from gym_ope.policies.randomness import seeded_globals
from gym_ope.reporting.figures import (
    LEADERS,
    behaviour_pictures,
    evidence_pictures,
    gain_picture,
    leader_of,
    ranking_picture,
)
from gym_ope.reporting.markup import render
from gym_ope.reporting.provenance import run_facts, versions

_MOST_ACTIONS = 12


def report_path(path: str | PathLike[str]) -> Path:
    """Only a page may be overwritten, so that a slip cannot cost a model or a table."""
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ValueError(f"{path} is not a name for a web page. Give one such as report.html.")
    return path


def write_report(
    comparison: Comparison, path: str | PathLike[str], notes: Mapping[str, Any], by: Any = None
) -> Path:
    path, run, leader = report_path(path), comparison.run, leader_of(comparison)
    sections: dict[str, Any] = {"evidence": [], "explanation": None, "behaviour": None}
    if run is not None:
        with seeded_globals(run.log.seed), thrifty_threads():
            sections |= _sections(comparison, run, leader)
    page = render(
        "report",
        comparison=comparison,
        decision=_decision(comparison, leader),
        ranking=ranking_picture(comparison),
        segments=None if by is None else comparison.by(by).cells(),
        leader=leader,
        leaders=LEADERS,
        facts={**notes, **(run_facts(run) if run else {}), "versions": versions()}.items(),
        **sections,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
    return path


def _sections(comparison: Comparison, run: Run, leader: Any) -> dict[str, Any]:
    """Those that ask the leading policies for their actions again."""
    names = list(dict.fromkeys([leader, *comparison.ranking]))[:LEADERS]
    problems = {name: run.problem(comparison, name) for name in names}
    sections: dict[str, Any] = {"evidence": list(evidence_pictures(comparison, run, problems))}
    if run.streamed is None and comparison.difference(leader).verdict != "unsupported":
        explanation = run.explain(comparison, leader, problems[leader])
        sections["explanation"] = explanation.tables()
        sections["evidence"].append(gain_picture(explanation))
    log = problems[leader].log
    is_box = not is_finite_space(log.data.action_space)
    if not log.has_propensities and (is_box or log.behaviour.logits is not None):
        usual = log.shared(BehaviourPolicy)
        overlap = usual.overlap()
        overlap = overlap if is_box else overlap.nlargest(_MOST_ACTIONS, "taken")
        sections["behaviour"] = usual.description, behaviour_pictures(usual), as_text(overlap)
    return sections


def _decision(comparison: Comparison, leader: Any) -> list[str]:
    """What to do, in sentences. None of them repeats a verdict's reason."""
    if comparison.best is None:
        return ["Do not choose from this log. `gym_ope.plan_logging` says what to log next."]
    run, gain = comparison.run, comparison.difference(leader)
    unit = "a step" if run and run.is_average else "an episode"
    low, high = gain.interval
    is_sure = gain.verdict != "unsupported"
    if is_sure and low > 0:
        advice = f"The log favours switching to {leader}."
    elif is_sure and high < 0:
        advice = "The log favours keeping the behaviour."
    else:
        advice = (
            "The log does not settle whether to switch. `gym_ope.plan_logging` says what would."
        )
    sentences = [advice, f"{leader} changes the reward by {_in_words(gain)} {unit}."]
    sentences += [
        f"It changes {name} by {_in_words(each.difference(leader))}."
        for name, each in comparison.metrics.items()
    ]
    if run and not run.log.has_propensities and (strength := comparison.e_value(leader)) > 1:
        sentences.append(
            "To overturn this, a hidden factor would have to raise the chances of both the action "
            f"and the outcome about {strength:.2g} times (the E-value)."
        )
    return sentences


def _in_words(gain: Difference) -> str:
    value, low, high = (rounded(x, 3, "+") for x in (gain.value, *gain.interval))
    return f"{value} (between {low} and {high})"
