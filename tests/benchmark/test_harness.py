"""A quick slice of the harness. Every term of the interval must be needed by some part of it."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from gym_ope import Estimate
from gym_ope.benchmark.harness import report, run_worlds, summarise_worlds
from gym_ope.benchmark.worlds import KINDS, draw
from gym_ope.evaluators import PDIS, Auto, DualDICE
from gym_ope.inference import Bound
from gym_ope.inference.evidence import OUTSIDE, UNTRIED

# The kind of world, the evaluator, the number of logs, and what is changed in each draw.
SLICE = {
    "tables": ("table", Auto(), 40, {}),
    "scarce tables": ("cumulative table", Auto(), 60, {"n_episodes": 16, "horizon": 1}),
    "heavy tails": ("heavy tails", Auto(), 80, {"horizon": 3}),
    "catastrophes": ("catastrophe", Auto(), 16, {}),
    "hidden traits": ("hidden trait", Auto(), 30, {"horizon": 20}),
    "long episodes": ("long", PDIS(weighted=True), 20, {}),
    "a poor model": ("cumulative table", DualDICE(), 5, {}),
    "deterministic loggers": ("deterministic logger", Auto(), 10, {"horizon": 1}),
}
LEAST_COVERAGE = 0.85


@cache
def answers(name):
    kind, evaluator, count, changes = SLICE[name]
    found = []
    for seed in range(count):
        world = replace(
            draw(kind, seed), has_propensities=kind != "deterministic logger", **changes
        )
        data, target = world.log(np.random.default_rng(seed)), world.targets[0]
        found.append((evaluator.evaluate(data, target), world.returns(target, seed + 1).mean()))
    return found


def coverage(name, change=lambda estimate: estimate):
    intervals = ((change(estimate).interval, truth) for estimate, truth in answers(name))
    return np.mean([low <= truth <= high for (low, high), truth in intervals])


def without(**parts):
    """Concludes again, with these parts of the evidence and of its rivals changed."""

    def stripped(evidence):
        evidence = replace(evidence, rivals={k: stripped(r) for k, r in evidence.rivals.items()})
        return replace(evidence, **{name: part(evidence) for name, part in parts.items()})

    return lambda estimate: Estimate.of(stripped(estimate.evidence))


def without_bound(name):
    return without(bounds=lambda evidence: {**evidence.bounds, name: Bound(0, 0)})


def without_skew(estimate):
    parts = tuple(replace(part, skew=(0, 0)) for part in estimate.uncertainties)
    return replace(estimate, uncertainties=parts)


TERMS = {
    "influence": without(influence=lambda evidence: 0 * evidence.influence),
    "skew": without_skew,
    **{name: without(**{name: lambda _: {}}) for name in ("doubts", "tails", "rivals")},
    OUTSIDE: without_bound(OUTSIDE),
    UNTRIED: without_bound(UNTRIED),
}


@pytest.mark.parametrize("name", SLICE)
def test_the_slice_covers_and_does_not_mislead(name):
    assert coverage(name) >= LEAST_COVERAGE
    misled = [
        estimate.verdict == "reliable" and not estimate.interval[0] <= truth <= estimate.interval[1]
        for estimate, truth in answers(name)
    ]
    assert np.mean(misled) <= 0.1


@pytest.mark.parametrize("name", ["tables", "heavy tails", "hidden traits"])
def test_the_slice_is_not_covered_by_width_alone(name):
    errors, widths = np.array(
        [(e.value - truth, np.ptp(e.interval)) for e, truth in answers(name)]
    ).T
    assert np.isfinite(widths).all()
    assert np.median(widths) < 7 * np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize("term", TERMS)
def test_the_slice_fails_without_any_one_term(term):
    assert min(coverage(name, TERMS[term]) for name in SLICE) < LEAST_COVERAGE


def test_standard_errors_are_too_small_without_the_replicates():
    def spread(change):
        found = answers("scarce tables")
        return np.sqrt(np.mean([((e.value - x) / change(e).standard_error) ** 2 for e, x in found]))

    assert spread(without()) < 1.3 < spread(without(replicates=lambda _: {}))


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_fixes_a_world_and_another_gives_a_fresh_one(kind):
    first, again, other = (draw(kind, seed).log(np.random.default_rng(0)) for seed in (1, 1, 2))
    assert np.array_equal(first.rewards, again.rewards)
    assert not np.array_equal(first.rewards, other.rewards)


def test_the_figures_are_counted_as_defined():
    shared = {"kind": "k", "answerable": True, "scale": 2.0, "seconds": 1.0, "truth": 0.0}
    rows = [
        (0, False, 0.0, -1.0, 1.0, "reliable"),
        (1, False, 2.0, 1.0, 3.0, "reliable"),
        (2, False, 2.0, 1.0, 3.0, "caution"),
        (3, False, 0.0, -np.inf, np.inf, "unsupported"),
        (0, True, 2.0, 1.0, 3.0, "reliable"),
        (1, True, 0.0, -1.0, 1.0, "reliable"),
    ]
    trials = pd.DataFrame(rows, columns=["seed", "is_gain", "value", "low", "high", "verdict"])
    found = summarise_worlds(trials.assign(**shared)).loc["k"]
    assert found[["coverage", "misled", "infinite"]].tolist() == [0.25, 0.25, 0.25]
    assert found[["error", "width", "score"]].tolist() == pytest.approx([0.5**0.5, 1, 21])
    assert found[["gain_coverage", "wrong_beats"]].tolist() == [0.5, 0.5]


def test_the_report_gives_the_worst_beside_the_mean():
    lines = report(summarise_worlds(run_worlds(PDIS(), ["table", "trial"], n_logs=2))).splitlines()
    assert [line.split("|")[1].strip() for line in lines[2:]] == [
        "table",
        "trial",
        "**Mean**",
        "**Worst**",
    ]
    with pytest.raises(ValueError, match="no kind of world 'chess'"):
        draw("chess", 0)
