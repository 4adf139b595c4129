"""The report: one HTML page that needs no other file, with its figures as SVG images."""

import hashlib
import platform
import sys
import warnings
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from gym_ope.batches import is_finite_space
from gym_ope.data.header import fingerprint
from gym_ope.data.storage import read_headers
from gym_ope.evaluators.comparison import Run
from gym_ope.evaluators.distribution import distribution_of
from gym_ope.inference.comparison import Comparison
from gym_ope.inference.estimate import rounded
from gym_ope.inference.explanation import Explanation, as_text
from gym_ope.inference.joint import Difference
from gym_ope.nuisance.behaviour_policy import BehaviourPolicy
from gym_ope.nuisance.problem import Problem
from gym_ope.parallel import thrifty_threads
from gym_ope.policies.randomness import seeded_globals
from gym_ope.reporting import style
from gym_ope.reporting.estimates import plot_estimates, plot_explanation, plot_returns, size_for
from gym_ope.reporting.markup import describe_log, render
from gym_ope.reporting.states import draw_coverage
from gym_ope.reporting.style import label
from gym_ope.reporting.weights import draw_sizes, draw_tails, plot_balance, plot_calibration

_MOST_ACTIONS = 12
_LEADERS = 4
# The browser sets the text, in any script. The salt makes equal figures equal bytes.
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "gym_ope", "axes.formatter.useoffset": False}
_ALWAYS = ("gym-ope", "gymnasium", "numpy", "scipy", "numba", "scikit-learn")
_IF_LOADED = ("pandas", "torch", "stable_baselines3", "sb3_contrib")


class Picture(NamedTuple):
    title: str
    caption: str
    source: str


def report_path(path: str | PathLike[str]) -> Path:
    """Only a page may be overwritten, so that a slip cannot cost a model or a table."""
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ValueError(f"{path} is not a name for a web page. Give one such as report.html.")
    return path


def write_report(
    comparison: Comparison, path: str | PathLike[str], notes: Mapping[str, Any], by: Any = None
) -> Path:
    path, run, leader = report_path(path), comparison.run, _leader(comparison)
    sections: dict[str, Any] = {"evidence": [], "explanation": None, "behaviour": None}
    if run is not None:
        with seeded_globals(run.log.seed), thrifty_threads():
            sections |= _sections(comparison, run, leader)
    page = render(
        "report",
        comparison=comparison,
        decision=_decision(comparison, leader),
        ranking=_ranking_picture(comparison),
        segments=None if by is None else comparison.by(by).cells(),
        leader=leader,
        leaders=_LEADERS,
        facts={**notes, **(_describe_run(run) if run else {}), "versions": _versions()}.items(),
        **sections,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
    return path


def _sections(comparison: Comparison, run: Run, leader: Any) -> dict[str, Any]:
    """Those that ask the leading policies for their actions again."""
    names = list(dict.fromkeys([leader, *comparison.ranking]))[:_LEADERS]
    problems = {name: run.problem(comparison, name) for name in names}
    sections: dict[str, Any] = {"evidence": list(_evidence_pictures(comparison, run, problems))}
    if run.streamed is None and comparison.difference(leader).verdict != "unsupported":
        explanation = run.explain(comparison, leader, problems[leader])
        sections["explanation"] = explanation.tables()
        sections["evidence"].append(_gain_picture(explanation))
    log = problems[leader].log
    is_box = not is_finite_space(log.data.action_space)
    if not log.has_propensities and (is_box or log.behaviour.logits is not None):
        usual = log.shared(BehaviourPolicy)
        overlap = usual.overlap()
        overlap = overlap if is_box else overlap.nlargest(_MOST_ACTIONS, "taken")
        sections["behaviour"] = usual.description, _behaviour_pictures(usual), as_text(overlap)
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


def _ranking_picture(comparison: Comparison) -> Picture:
    return Picture(
        "Values and intervals",
        "The dotted line is the behaviour policy, which made the log. An arrow is an interval "
        "that runs off the scale, or has no end.",
        _image(lambda ax: plot_estimates(comparison, ax=ax), size_for(len(comparison) + 1)),
    )


def _leader(comparison: Comparison) -> Any:
    """The policy that a report opens with."""
    return comparison.ranking[0] if comparison.best is None else comparison.best


def _evidence_pictures(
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


def _gain_picture(explanation: Explanation) -> Picture:
    size = size_for(len(explanation.regions) + 2)
    return Picture(
        f"Where {label(explanation.name, 60)} gains",
        "The parts add up to the gain, and their 95% intervals hold all at once.",
        _image(lambda ax: plot_explanation(explanation, ax=ax), size),
    )


def _behaviour_pictures(usual: BehaviourPolicy) -> list[Picture]:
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
        figure, content = Figure(figsize=size), BytesIO()
        FigureCanvasSVG(figure)
        draw(style.axes(figure.subplots()))
        # A figure that keeps a layout engine is drawn twice.
        figure.tight_layout(pad=0.3)
        figure.set_layout_engine(None)
        figure.savefig(content, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{b64encode(content.getvalue()).decode()}"


def _describe_run(run: Run) -> dict[str, Any]:
    settings = {
        "evaluator": repr(run.evaluator),
        "gamma": run.gamma,
        **({"average": True} if run.is_average else {}),
        "seed": "None, so the run cannot be repeated exactly" if run.seed is None else run.seed,
    }
    if run.streamed is None:
        return {**settings, "log fingerprint": fingerprint(run.data), **describe_log(run.data)}
    parts = read_headers(run.streamed)
    names = " ".join(part.name for part in parts)  # Each holds its part's checksum.
    return {
        **settings,
        "log fingerprint": f"{hashlib.sha256(names.encode()).hexdigest()[:16]}, of its parts",
        **describe_log(run.data),
        "episodes": f"a random {len(run.data):,} of them are plotted",
        "steps": f"{sum(sum(header['groups']) for header in parts.values()):,}",
    }


def _versions() -> str:
    packages = [f"{name} {version(name)}" for name in _ALWAYS]
    packages += [f"{n} {sys.modules[n].__version__}" for n in _IF_LOADED if n in sys.modules]
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return ", ".join([*packages, system])
