"""A comparison's report: the decision and the ranking, with what its run has to show."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gym_ope.display.intervals import draw_intervals
from gym_ope.display.page import Picture, image, report_path, write_page
from gym_ope.display.privacy import FEWEST_EPISODES
from gym_ope.display.style import size_for
from gym_ope.inference.estimate import rounded
from gym_ope.inference.joint import Difference

if TYPE_CHECKING:
    from gym_ope.inference.comparison import Comparison


def write_report(
    comparison: Comparison,
    path: str | PathLike[str],
    notes: Mapping[str, Any],
    by: Any,
    identifiable: bool,
) -> Path:
    path, run = report_path(path), comparison.run
    leader = comparison.ranking[0] if comparison.best is None else comparison.best
    sections: dict[str, Any] = dict.fromkeys(
        ["evidence", "explanation", "behaviour", "segments"], ()
    )
    if run is not None:
        sections |= run.exhibits(comparison, leader, identifiable)
    if by is not None:
        segments = comparison.by(by)
        sections["segments"] = (segments if identifiable else segments.shareable()).cells()
    return write_page(
        path,
        {**notes, **sections.pop("facts", {})},
        comparison=comparison,
        leader=leader,
        decision=_decision(comparison, leader),
        ranking=_ranking_picture(comparison),
        identifiable=identifiable,
        fewest=FEWEST_EPISODES,
        **sections,
    )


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


def _ranking_picture(comparison: Comparison) -> Picture:
    rows, behaviour = list(comparison.with_behaviour().items()), comparison.behaviour.value
    return Picture(
        "Values and intervals",
        "The dotted line is the behaviour policy, which made the log. An arrow is an interval "
        "that runs off the scale, or has no end.",
        image(lambda ax: draw_intervals(rows, ax, behaviour=behaviour), size_for(len(rows))),
    )
