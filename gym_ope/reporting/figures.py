"""The figures of a report, as SVG images with captions."""

import warnings
from base64 import b64encode
from collections.abc import Callable, Iterator
from io import BytesIO
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gym_ope.evaluators.comparison import Run
from gym_ope.evaluators.distribution import distribution_of
from gym_ope.inference.comparison import Comparison
from gym_ope.inference.explanation import Explanation
from gym_ope.nuisance.behaviour_policy import BehaviourPolicy
from gym_ope.nuisance.problem import Problem
from gym_ope.reporting import style
from gym_ope.reporting.coverage import draw_coverage
from gym_ope.reporting.intervals import plot_estimates, plot_explanation, size_for
from gym_ope.reporting.names import label
from gym_ope.reporting.returns import plot_returns
from gym_ope.reporting.weights import draw_sizes, draw_tails, plot_balance, plot_calibration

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


def evidence_pictures(
    comparison: Comparison, run: Run, problems: dict[Any, Problem]
) -> Iterator[Picture]:
    """How the log bears on the leading policies. The first of their `problems` is the leader's."""
    leader, problem = next(iter(problems.items()))
    kept = run.kept.get(leader)
    yield Picture(
        f"Where {label(leader, 60)} goes",
        "Its episodes are simulated in a model fitted to the log. The estimate rests on "
        "little wherever the policy goes often and the log has few steps.",
        _image(lambda ax: draw_coverage(problem, ax, target=kept and kept.episodes)),
    )
    weights = {name: own.weights for name, own in problems.items() if not own.policy.samples_only}
    if weights:
        yield Picture(
            "Effective sample size",
            "About how many of a policy's own episodes the log is worth to importance weights, "
            "step by step. An estimate from a model can be sound where this is low.",
            _image(lambda ax: draw_sizes(weights, ax)),
        )
    if not run.data.finished.any() or run.log.span is not None:
        return
    if weights:
        yield Picture(
            "The weight tail",
            "A curve that starts high means that a few episodes carry most of the weight.",
            _image(lambda ax: draw_tails(weights, ax)),
        )
    distributions = {
        name: distribution_of(own, (comparison[name], run.kept[name]) if name in run.kept else None)
        for name, own in problems.items()
        if name in weights or name in run.kept
    }
    if supported := {n: each for n, each in distributions.items() if each.verdict != "unsupported"}:
        yield Picture(
            "Returns",
            "Further right is better. Where importance weights say little, a curve is simulated "
            "in the model. A policy whose curve the log does not support is left out.",
            _image(lambda ax: plot_returns(supported, ax=ax)),
        )


def gain_picture(explanation: Explanation) -> Picture:
    size = size_for(len(explanation.regions) + 2)
    return Picture(
        f"Where {label(explanation.name, 60)} gains",
        "The parts add up to the gain, and their 95% intervals hold all at once.",
        _image(lambda ax: plot_explanation(explanation, ax=ax), size),
    )


def behaviour_pictures(usual: BehaviourPolicy) -> list[Picture]:
    return [
        Picture(
            "Calibration",
            "Held-out probabilities against how often those actions were taken. A sound model of "
            "the behaviour follows the line.",
            _image(lambda ax: plot_calibration(usual, ax=ax)),
        ),
        Picture(
            "Covariate balance",
            "How far the columns differ between actions, before and after weighting. Below 0.1 "
            "is usually taken as balanced.",
            _image(lambda ax: plot_balance(usual, ax=ax)),
        ),
    ]


def _image(draw: Callable[[Axes], Axes], size: tuple[float, float] = style.SIZE) -> str:
    """A data URI. No script runs in an SVG that is shown as an image."""
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure, content = Figure(figsize=size, layout="constrained"), BytesIO()
        draw(style.axes(figure.subplots()))
        figure.savefig(content, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{b64encode(content.getvalue()).decode()}"
