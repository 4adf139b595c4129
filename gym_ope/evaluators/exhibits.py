"""The parts of a report that need the log and the policies."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from gym_ope.batches import is_finite_space
from gym_ope.data import Dataset
from gym_ope.data.header import fingerprint
from gym_ope.data.storage import read_headers
from gym_ope.data.summary import describe_log
from gym_ope.display.page import Picture, image
from gym_ope.display.privacy import FEWEST_EPISODES
from gym_ope.display.style import label, size_for
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.replays import Replays
from gym_ope.evaluators.comparison import Run
from gym_ope.evaluators.distribution import distribution_of
from gym_ope.inference.comparison import Comparison
from gym_ope.inference.explanation import Explanation, as_text
from gym_ope.nuisance.behaviour_policy import BehaviourPolicy
from gym_ope.nuisance.columns import id_columns, shareable_observations
from gym_ope.nuisance.problem import Problem
from gym_ope.reporting.estimates import draw_returns, plot_explanation
from gym_ope.reporting.replays import draw_replays
from gym_ope.reporting.states import draw_coverage
from gym_ope.reporting.weights import draw_balance, draw_sizes, draw_tails, plot_calibration

_MOST_ACTIONS = 12
_LEADERS = 4


def exhibits(comparison: Comparison, run: Run, leader: Any, identifiable: bool) -> dict[str, Any]:
    """Sections by their names in the template. The leading policies are asked to act again."""
    names = list(dict.fromkeys([leader, *comparison.ranking]))[:_LEADERS]
    problems = {name: run.problem(comparison, name) for name in names}
    sections: dict[str, Any] = {
        "evidence": list(_evidence_pictures(comparison, run, problems, identifiable)),
        "leaders": _LEADERS,
        "facts": _describe_run(run, identifiable),
    }
    if run.streamed is None and comparison.difference(leader).verdict != "unsupported":
        explanation = run.explain(comparison, leader, problems[leader], identifiable=identifiable)
        sections["explanation"] = explanation.tables(identifiable=identifiable)
        if len(explanation.regions):
            sections["evidence"].append(_gain_picture(explanation))
    log = problems[leader].log
    is_box = not is_finite_space(log.data.action_space)
    if not log.has_propensities and (is_box or log.behaviour.logits is not None):
        usual = log.shared(BehaviourPolicy)
        overlap = usual.overlap()
        overlap = overlap if is_box else overlap.nlargest(_MOST_ACTIONS, "taken")
        balance = usual.balance() if identifiable else _shareable_balance(usual, log.given)
        pictures = _behaviour_pictures(usual, balance)
        sections["behaviour"] = usual.description, pictures, as_text(overlap)
    return sections


def _evidence_pictures(
    comparison: Comparison, run: Run, problems: dict[Any, Problem], identifiable: bool
) -> Iterator[Picture]:
    """How the log bears on the leading policies. The first of their `problems` is the leader's."""
    leader, problem = next(iter(problems.items()))
    kept = run.kept.get(leader)
    target = kept and kept.episodes
    yield Picture(
        f"Where {label(leader, 60)} goes",
        "Its episodes are simulated in a model fitted to the log. The estimate rests on "
        "little wherever the policy goes often and the log has few steps.",
        image(lambda ax: draw_coverage(problem, ax, None, target, identifiable)),
    )
    yield from _replay_pictures(problem, identifiable)
    weights = {name: own.weights for name, own in problems.items() if not own.policy.samples_only}
    if weights:
        yield Picture(
            "Effective sample size",
            "About how many of a policy's own episodes the log is worth to importance weights, "
            "step by step. An estimate from a model can be sound where this is low.",
            image(lambda ax: draw_sizes(weights, ax)),
        )
    if not run.data.finished.any() or run.log.span is not None:
        return
    if weights:
        yield Picture(
            "The weight tail",
            "A curve that starts high means that a few episodes carry most of the weight.",
            image(lambda ax: draw_tails(weights, ax)),
        )
    distributions = {
        name: distribution_of(own, comparison[name] if name in run.kept else None)
        for name, own in problems.items()
        if name in weights or name in run.kept
    }
    supported = {n: each for n, each in distributions.items() if each.verdict != "unsupported"}
    if supported and (identifiable or run.data.finished.sum() >= 2 * FEWEST_EPISODES):
        yield Picture(
            "Returns",
            "Further right is better. Where importance weights say little, a curve is simulated "
            "in the model. A policy whose curve the log does not support is left out.",
            image(lambda ax: draw_returns(supported, ax, identifiable=identifiable)),
        )


def _replay_pictures(problem: Problem, identifiable: bool) -> Iterator[Picture]:
    if problem.log.is_one_step or (len(problem.data) < FEWEST_EPISODES and not identifiable):
        return
    replays = models_of(problem.log).default.shared(Replays)
    hidden = () if identifiable else id_columns(problem.log.given)
    column = next(name for name in replays.worst_numbers() if name not in hidden)
    yield Picture(
        "How the model replays the log",
        "It takes the logged actions of episodes that it has not seen. Shown is the number "
        "that it follows least well. Bands are a standard deviation each way.",
        image(lambda ax: draw_replays(replays, column, 3 * identifiable, ax, identifiable)),
    )


def _gain_picture(explanation: Explanation) -> Picture:
    size = size_for(len(explanation.regions) + 2)
    return Picture(
        f"Where {label(explanation.name, 60)} gains",
        "The parts add up to the gain, and their 95% intervals hold all at once.",
        image(lambda ax: plot_explanation(explanation, ax=ax), size),
    )


def _shareable_balance(usual: BehaviourPolicy, data: Dataset) -> pd.DataFrame:
    """Its rows are named for a column, or for a column and a label."""
    columns, table = shareable_observations(data, slice(None)), usual.balance()
    labelled = {name: values for name, values in columns.items() if values.dtype.kind == "U"}
    labels = [f"{name}_{text}" for name, values in labelled.items() for text in np.unique(values)]
    return table[table.index.isin([*columns, *labels])]


def _behaviour_pictures(usual: BehaviourPolicy, balance: pd.DataFrame) -> list[Picture]:
    return [
        Picture(
            "Calibration",
            "Held-out probabilities against how often those actions were taken. A sound model of "
            "the behaviour follows the line.",
            image(lambda ax: plot_calibration(usual, ax=ax)),
        ),
        Picture(
            "Covariate balance",
            "How far the columns differ between actions, before and after weighting. Below 0.1 "
            "is usually taken as balanced.",
            image(lambda ax: draw_balance(balance, ax)),
        ),
    ]


def _describe_run(run: Run, identifiable: bool) -> dict[str, Any]:
    facts = describe_log(run.data, identifiable=identifiable)
    settings = {
        "evaluator": repr(run.evaluator),
        "gamma": run.gamma,
        **({"average": True} if run.is_average else {}),
        "seed": "None, so the run cannot be repeated exactly" if run.seed is None else run.seed,
    }
    if run.streamed is None:
        return {**settings, "log fingerprint": fingerprint(run.data), **facts}
    parts = read_headers(run.streamed)
    names = " ".join(part.name for part in parts)  # Each holds its part's checksum.
    return {
        **settings,
        "log fingerprint": f"{hashlib.sha256(names.encode()).hexdigest()[:16]}, of its parts",
        **facts,
        "episodes": f"a random {len(run.data):,} of them are plotted",
        "steps": f"{sum(sum(header['groups']) for header in parts.values()):,}",
    }
