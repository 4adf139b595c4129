"""A report says nothing of any one episode, unless it is asked to."""

import json
import re
import sys
from base64 import b64decode

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

import gym_ope
from gym_ope.cli import app
from gym_ope.display.privacy import shareable_rows
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.reporting.estimates import draw_returns
from gym_ope.reporting.states import draw_coverage

SECRETS = ("MRN-", "Saint", "kuru")


def patients(count=400):
    """Treatment helps at one site. Two patients have a rare disease, and one stands far out."""
    rng = np.random.default_rng(0)
    site, x = rng.choice(["Saint Ann", "Saint Bo", "Saint Cy"], count), rng.normal(size=count)
    treated = rng.random(count) < np.where(site == "Saint Ann", 0.7, 0.4)
    frame = pd.DataFrame({"site": site, "x": x, "z": rng.normal(size=count), "action": 1 * treated})
    frame["reward"] = 3.0 * treated * (site == "Saint Ann") + rng.normal(size=count)
    frame["disease"] = ["kuru"] * 2 + list(rng.choice(["flu", "gout"], count - 2))
    frame.loc[5, ["x", "reward"]] = 7.77, 17.77
    return frame.assign(episode=[f"MRN-{k}" for k in range(count)], step=0)


def read(frame, observations=("x", "site", "disease")):
    return gym_ope.Dataset.from_dataframe(frame, observations=observations, cluster="site")


@pytest.fixture(scope="module")
def comparison():
    return gym_ope.compare(read(patients()), {"treat": lambda _: 1})


def words_of(page):
    """The page, with its figures' own text in place of their encoding."""
    text = page.read_text(encoding="utf-8")
    return re.sub(r"base64,([^\"]+)", lambda found: b64decode(found[1]).decode(), text)


@pytest.mark.parametrize("by", ["site", "disease", "episode", ["site", "disease"], "x"])
def test_ids_and_rare_labels_are_withheld(comparison, tmp_path, by):
    if by == "episode":
        comparison = gym_ope.compare(read(patients(60)), {"treat": lambda _: 1})
    page = words_of(comparison.report(tmp_path / "out.html", by=by))
    assert "For whom" in page
    assert [secret for secret in (*SECRETS, "7.77]") if secret in page] == []


def test_they_are_shown_when_asked_for(comparison, tmp_path):
    page = words_of(comparison.report(tmp_path / "out.html", by="disease", identifiable=True))
    assert all(secret in page for secret in (*SECRETS, "site = Saint Ann", "may identify"))
    why = comparison.explain("treat")
    assert why.episodes.index[0] in page
    assert "MRN-" not in repr(why)


def test_clusters_are_numbered_by_size_and_keep_their_gains(comparison):
    segments = comparison.by("site")
    shared, by_size = segments.shareable(), sorted(segments, key=segments.sizes.get, reverse=True)
    assert list(shared) == [f"(in one cluster) {number}" for number in (1, 2, 3)]
    gains = [gain.value for gain in shared.gains("treat").values()]
    assert gains == [segments.gains("treat")[site].value for site in by_size]


@pytest.mark.parametrize(
    ("sizes", "shown"),
    [([11, 50], [11, 50]), ([90, 1, 40], [90]), ([6, 5, 40], [40]), ([0, 40], [40]), ([3], [])],
)
def test_a_small_row_cannot_be_had_by_subtraction(sizes, shown):
    assert np.array(sizes)[shareable_rows(np.array(sizes))].tolist() == shown


def test_the_steps_that_one_episode_reaches_are_withheld():
    rng, lengths = np.random.default_rng(0), np.r_[[2] * 100, [3] * 20, 4]
    frame = pd.DataFrame({"episode": np.arange(len(lengths)).repeat(lengths)})
    frame = frame.assign(observation=frame.groupby("episode").cumcount(), propensity=0.5)
    frame = frame.assign(action=rng.integers(2, size=len(frame)), reward=rng.random(len(frame)))
    found = gym_ope.compare(gym_ope.Dataset.from_dataframe(frame, step=None), [lambda _: 1])
    safe = found.run.explain(found, "policy 0", identifiable=False)
    assert list(found.explain("policy 0").steps.index) == ["0", "1", "2", "3"]
    assert list(safe.steps.index) == ["0", "1"]


def test_no_figure_has_a_mark_for_one_episode():
    data = read(patients().assign(propensity=0.5), ["x", "z"])
    problem = Problem(FittedLog(data), lambda _: [0.5, 0.5])
    ax = draw_coverage(problem, Figure().subplots(), identifiable=False)
    cells, dots = ax.collections
    assert not any(len(line.get_xdata()) for line in ax.lines)
    assert ax.get_xlim()[1] < 7
    corners = cells.get_coordinates()
    counts = np.histogram2d(*data.observations.T, [corners[0, :, 0], corners[:, 0, 1]])[0].T
    assert (cells.get_array().mask == (counts < 11)).all()
    assert 0 < len(dots.get_offsets()) < counts.size

    returns = {"usual": gym_ope.return_distribution(data, lambda _: [0.5, 0.5])}
    points = draw_returns(returns, Figure().subplots(), identifiable=False).lines[0].get_xdata()
    assert not np.isin(points, data.rewards).any()
    assert np.sum(data.rewards > points.max()) > 5


@pytest.mark.parametrize("flags", [[], ["--identifiable"]])
def test_the_command_shows_ids_labels_and_folders_only_when_asked(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    patients().to_csv(log := tmp_path / "cohort.csv")
    labels = json.dumps({"disease": ["flu", "gout", "kuru"]})
    words = ["compare", str(log), "@usual", "--observations", "x,disease", "--explain", "--json"]
    words += [f"--categories={labels}", "--report", str(tmp_path / "out.html"), *flags]
    monkeypatch.setattr(sys, "argv", ["gym-ope", *words])
    printed, page = CliRunner().invoke(app, words).stdout, words_of(tmp_path / "out.html")
    shown = [secret in page for secret in ("MRN-", "kuru", "cohort", tmp_path.name)]
    assert [*shown, "MRN-" in printed] == [bool(flags)] * 5
