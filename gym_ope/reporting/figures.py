"""The figures of a report, as SVG images with captions."""

import warnings
from base64 import b64encode
from collections.abc import Callable, Iterator
from io import BytesIO
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gym_ope.errors import PolicyError
from gym_ope.evaluators import return_distribution
from gym_ope.inference import Evidence
from gym_ope.inference.comparison import Comparison, Run
from gym_ope.inference.evidence import LOGGED
from gym_ope.nuisance.problem import Problem
from gym_ope.policies.randomness import seeded_globals
from gym_ope.reporting import style
from gym_ope.reporting.coverage import draw_coverage
from gym_ope.reporting.intervals import plot_estimates, size_for
from gym_ope.reporting.names import label
from gym_ope.reporting.returns import plot_returns
from gym_ope.reporting.weights import draw_sizes, draw_tails

LEADERS = 4
# The browser sets the text, in any script. The salt makes equal figures equal bytes.
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "gym_ope", "axes.formatter.useoffset": False}


class Picture(NamedTuple):
    title: str
    caption: str
    source: str


def ranking_picture(comparison: Comparison) -> Picture:
    return Picture(
        "Values and intervals",
        "The dotted line is the behaviour policy, which made the log. An arrow is an interval "
        "that runs off the scale, or has no end.",
        _image(lambda ax: plot_estimates(comparison, ax=ax), size_for(len(comparison) + 1)),
    )


def leader_of(comparison: Comparison) -> Any:
    """The policy that a report opens with."""
    return comparison.ranking[0] if comparison.best is None else comparison.best


def evidence_pictures(comparison: Comparison, run: Run) -> list[Picture]:
    """How the log bears on the leading policies, which are asked for their actions again."""
    leader = leader_of(comparison)
    names = list(dict.fromkeys([leader, *comparison.ranking]))[:LEADERS]
    problems = {name: Problem(run.log, run.policies[name]) for name in names}
    with seeded_globals(run.log.seed):
        for name, problem in problems.items():
            _ = problem.target  # Only a policy that has been asked knows if it only samples.
            if run.streamed is None:
                _check_unchanged(name, problem, comparison[name].evidence)
        weighable = {name: p for name, p in problems.items() if not p.policy.samples_only}
        coverage = Picture(
            f"Where {label(leader, 60)} goes",
            "Its episodes are simulated in a model fitted to the log. The estimate rests on "
            "little wherever the policy goes often and the log has few steps.",
            _image(lambda ax: draw_coverage(problems[leader], ax)),
        )
        return [coverage, *(_weight_pictures(run, weighable) if weighable else ())]


def _check_unchanged(name: Any, problem: Problem, before: Evidence | None) -> None:
    if before is None or problem.policy.samples_only:
        return
    if not np.array_equal(before.choices[LOGGED], problem.choices.prints):
        raise PolicyError(
            f"{name} has changed since it was compared, so its plots would not match its "
            "estimate. Compare again, and write the report before training further."
        )


def _weight_pictures(run: Run, problems: dict[Any, Problem]) -> Iterator[Picture]:
    weights = {name: problem.weights for name, problem in problems.items()}
    yield Picture(
        "Effective sample size",
        "About how many of a policy's own episodes the log is worth to importance weights, step "
        "by step. An estimate from a model can be sound where this is low.",
        _image(lambda ax: draw_sizes(weights, ax)),
    )
    if not run.data.finished.any():
        return
    yield Picture(
        "The weight tail",
        "A curve that starts high means that a few episodes carry most of the weight.",
        _image(lambda ax: draw_tails(weights, ax)),
    )
    distributions = {
        name: return_distribution(run.data, problem.policy, gamma=run.gamma, seed=run.seed)
        for name, problem in problems.items()
    }
    if supported := {n: each for n, each in distributions.items() if each.verdict != "unsupported"}:
        yield Picture(
            "Returns",
            "Further right is better. The curves rest on importance weights alone, so a policy "
            "whose weights support no estimate is left out.",
            _image(lambda ax: plot_returns(supported, ax=ax)),
        )


def _image(draw: Callable[[Axes], Axes], size: tuple[float, float] = style.SIZE) -> str:
    """A data URI. No script runs in an SVG that is shown as an image."""
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure, content = Figure(figsize=size, layout="constrained"), BytesIO()
        draw(style.axes(figure.subplots()))
        figure.savefig(content, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{b64encode(content.getvalue()).decode()}"
