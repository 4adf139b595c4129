"""Where a policy differs from the behaviour, and where its gain arises."""

from itertools import pairwise
from math import inf
from typing import Any

import numpy as np
import pandas as pd

from gym_ope.batches import Array, is_finite_space, take
from gym_ope.display.privacy import count_episodes, shareable_rows
from gym_ope.evaluators.checker import checker_of
from gym_ope.inference import Evidence
from gym_ope.inference.explanation import Explanation, divided
from gym_ope.inference.joint import Difference
from gym_ope.learners.regions import Regions
from gym_ope.nuisance import support
from gym_ope.nuisance.behaviour_policy import action_labels
from gym_ope.nuisance.columns import named_layout, named_observations, shareable_observations
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.states import number_rows

_MOST_PARTS, _MOST_EPISODES = 10, 10


def explain(
    problem: Problem,
    name: Any,
    gain: Evidence,
    stated: Difference,
    identifiable: bool,
) -> Explanation:
    """Unless it may be `identifiable`, it leaves out ids, rare labels and rows of few episodes."""
    log, data = problem.log, problem.data
    rows, gaps, residuals = checker_of(problem).valuation.advantages()
    episodes, steps, (followed, recorded) = data.episodes[rows], data.steps[rows], log.presence
    terms = gaps + problem.action_weights.shifts[rows] * recorded[rows] * residuals
    terms *= log.discounts[steps] * followed[rows] * (log.span.scale if log.span else 1.0)
    terms *= len(data) / len(np.unique(episodes))
    differs, wanted, logged, labels = _choices(problem, rows)

    def table(title: str, parts: Array, names: list[str]) -> pd.DataFrame:
        cells = parts * len(data) + episodes
        scores = np.bincount(cells, terms, len(names) * len(data)).reshape(len(names), -1)
        counts, changes = (np.bincount(parts, x, len(names)) for x in (None, differs))
        found = divided(gain, scores, changes)
        columns = {
            "decisions": counts / len(rows),
            "differs": changes / np.maximum(counts, 1),
            "gain": [part.value for part in found],
            "low": [part.interval[0] for part in found],
            "high": [part.interval[1] for part in found],
            "verdict": [part.verdict for part in found],
        }
        return pd.DataFrame(columns, pd.Index(names, name=title))

    def shown(frame: pd.DataFrame, parts: Array) -> pd.DataFrame:
        sizes = count_episodes(parts, episodes, len(frame))
        return frame if identifiable else frame[shareable_rows(sizes)]

    if identifiable:
        columns = named_observations(data, take(data.observations, rows))
    else:
        columns = shareable_observations(data, rows)
    train_mask = log.folds(2).scorer[episodes] == 0
    by_gain, by_change = (Regions(columns, x, train_mask) for x in (terms, differs))
    regions = table("region", by_gain.parts, by_gain.names)
    regions.insert(
        3, "per decision", regions["gain"] / (regions["decisions"] * data.lengths.mean())
    )

    ends = np.unique(np.linspace(0, steps.max() + 1, _MOST_PARTS + 1).round().astype(int))
    spans = [f"{a}" if b == a + 1 else f"{a} to {b - 1}" for a, b in pairwise(ends)]
    periods = np.searchsorted(ends, steps, "right") - 1

    common = np.argsort(-np.bincount(wanted, minlength=len(labels)), kind="stable")
    common = np.sort(common[: min(_MOST_PARTS, len(np.unique(wanted)))])
    places = np.full(len(labels), len(common))
    places[common] = np.arange(len(common))
    names = [labels[k] for k in common] + ["others"] * bool((places[wanted] == len(common)).any())
    actions = table("action", places[wanted], names)
    if logged is not None:
        shares = np.bincount(places[logged], minlength=len(names))[: len(names)] / len(rows)
        actions.insert(1, "logged", shares)

    differences = []
    for part, region in enumerate(by_change.names):
        own = by_change.parts == part
        entry = {"region": region, "decisions": own.mean(), "differs": differs[own].mean()}
        if logged is not None:
            entry["behaviour mostly"] = labels[np.bincount(logged[own]).argmax()]
        differences.append(entry | {"policy mostly": labels[np.bincount(wanted[own]).argmax()]})

    return Explanation(
        name=name,
        gain=stated,
        differences=shown(pd.DataFrame(differences), by_change.parts)
        .set_index("region")
        .sort_values("differs", ascending=False),
        steps=shown(table("step", periods, spans), periods),
        actions=shown(actions, places[wanted]),
        regions=shown(regions, by_gain.parts).sort_values("gain", key=np.abs, ascending=False),
        episodes=_leaned_on(problem, gain).head(_MOST_EPISODES if identifiable else 0),
    )


def _choices(problem: Problem, rows: Array) -> tuple[Array, Array, Array | None, list[str]]:
    """The chance that the target acts otherwise, and its and the logged actions among `labels`.

    A Box action is labelled by the dimension that moves most from the behaviour's mean.
    """
    data = problem.data
    if is_finite_space(data.action_space):
        assert problem.any_ratios is not None
        differs = 1 - np.exp(np.minimum(problem.any_ratios.logs[rows], 0))
        both = np.concatenate(
            [problem.target.take(rows).sample(problem.log.rng("advantages")), data.actions[rows]]
        )
        examples, codes = number_rows(both)
        return differs, codes[: len(rows)], codes[len(rows) :], action_labels(data, both[examples])
    shifts = support.standardised_actions(problem)[1][rows]
    axes, sizes = np.abs(shifts).argmax(axis=1), np.abs(shifts).max(axis=1)
    names = [f"{side} {c.name}" for c in named_layout(data).actions for side in ("lower", "higher")]
    codes = np.where(sizes > 0.25, 2 * axes + (shifts[np.arange(len(rows)), axes] > 0), len(names))
    return -np.expm1(-(sizes**2) / 2), codes, None, [*names, "about the same"]


def _leaned_on(problem: Problem, gain: Evidence) -> pd.DataFrame:
    data = problem.data
    errors = np.zeros(len(data)) if len(gain.influence) != len(data) else gain.influence
    errors = errors - errors.mean()
    chosen = np.argsort(-np.abs(errors), kind="stable")[:_MOST_EPISODES]
    totals = np.add.reduceat(problem.log.discounts[data.steps] * data.rewards, data.offsets[:-1])
    columns = {
        "gain without it": gain.value - errors[chosen] / max(len(data) - 1, 1),
        "share of variance": errors[chosen] ** 2 / (errors @ errors or inf),
        "return": np.where(problem.log.given.finished, totals, np.nan)[chosen],
        "steps": data.lengths[chosen],
    }
    return pd.DataFrame(columns, pd.Index(data.episode_ids[chosen], name="episode"))
