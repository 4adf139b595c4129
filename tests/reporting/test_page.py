import pickle
import random
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import gym_ope
from gym_ope.data.header import fingerprint
from gym_ope.evaluators import FQE, PDIS
from tests.decisions.support import GAMMA, grid_log, safe
from tests.reporting.support import COST, NAMES, WARD, odd_table


class Page(HTMLParser):
    """The tags, text and addresses that a browser would find."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, text):
        self.texts += [text.strip()] if text.strip() else []

    def after(self, text):
        return self.texts[self.texts.index(text) + 1]

    def figure_texts(self):
        figures = (ElementTree.fromstring(b64decode(a.partition(",")[2])) for a in self.addresses)
        return [set(figure.itertext()) for figure in figures]


def report(comparison, folder):
    return Page(comparison.report(folder / "out.html").read_text(encoding="utf-8"))


def test_the_page_holds_the_answer_its_evidence_and_its_settings(tmp_path):
    policies, evaluator = {"a": safe(0.3), "b": safe(1.0)}, PDIS(weighted=True)
    comparison = gym_ope.compare(grid_log(), policies, gamma=GAMMA, seed=7, evaluator=evaluator)
    figures = pyplot.get_fignums()
    page = report(comparison, tmp_path / "new")
    assert pyplot.get_fignums() == figures
    assert page.after("Off-policy evaluation") == comparison.conclusion
    assert comparison["b"].verdict != "reliable"
    assert comparison["b"].reason in page.texts
    assert float(page.after("a")) == pytest.approx(comparison["a"].value, rel=1e-3)
    settings = [page.after(name) for name in ("evaluator", "gamma", "seed", "log fingerprint")]
    assert settings == ["PDIS(weighted=True)", "0.98", "7", fingerprint(grid_log())]
    assert f"numpy {np.__version__}" in page.after("versions")
    assert [address[:18] for address in page.addresses] == ["data:image/svg+xml"] * 7
    again = comparison.report(tmp_path / "again.html")
    assert again.read_bytes() == (tmp_path / "new" / "out.html").read_bytes()


def test_names_stay_text_in_the_page_its_figures_and_notebooks(tmp_path):
    data, chances = odd_table(), ([0.5, 0.5, 0], [0.2, 0.8, 0], [0, 0, 1], [1, 0, 0])
    names = [*NAMES, "nul\0 \u65b9"]
    policies = {name: lambda _, row=row: row for name, row in zip(names, chances, strict=True)}
    comparison = gym_ope.compare(data, policies, evaluator=PDIS())
    assert comparison["_hidden"].interval == (-np.inf, np.inf)
    page, shown = report(comparison, tmp_path), [*NAMES, "nul\\x00 \u65b9"]
    estimate = replace(comparison["_hidden"], policy=NAMES[0])
    cells = [Page(each._repr_html_()) for each in (comparison, estimate, data)]
    assert not {"script", "b", "i"} & page.tags.union(*(cell.tags for cell in cells))
    assert set(shown) <= set(page.texts) & set(cells[0].texts) & page.figure_texts()[3]
    assert "as_policy(p, epsilon=0.1)" in page.texts  # as code, with no backticks
    assert "_hidden" not in page.figure_texts()[5]
    assert {COST, WARD} <= page.figure_texts()[1]
    assert (cells[1].after("policy"), cells[1].after("unsupported")) == (NAMES[0], estimate.reason)
    assert cells[2].after("observation columns") == f"{COST}, {WARD} [$a_$, <i>icu]"


def test_an_unsupported_leader_is_not_called_best():
    comparison = gym_ope.compare(grid_log(0.0), {"wild": safe(1.0)}, evaluator=PDIS())
    assert comparison.conclusion.startswith("No answer")
    assert comparison.best is None


def test_a_policy_that_only_samples_gets_the_plots_that_need_no_weights(tmp_path):
    comparison = gym_ope.compare(grid_log(), [lambda _: random.randrange(4)], evaluator=FQE())
    page = report(comparison, tmp_path)
    assert len(page.addresses) == 4
    assert any("returns is not shown" in text for text in page.texts)


def test_the_report_reuses_the_model_that_the_comparison_fitted(tmp_path, monkeypatch):
    comparison = gym_ope.compare(odd_table(), [lambda _: [0.5, 0.5, 0]])
    monkeypatch.setattr("gym_ope.dynamics.fitting.Search", pytest.fail)
    page = report(comparison, tmp_path)
    assert "target, simulated" in page.figure_texts()[1]
    assert not any("not shown" in text for text in page.texts)


def test_a_policy_that_has_changed_since_is_refused(tmp_path):
    chances = [0.25] * 4
    comparison = gym_ope.compare(grid_log(), {"live": lambda _: chances}, evaluator=PDIS())
    chances[:] = 0.1, 0.7, 0.1, 0.1
    with pytest.raises(gym_ope.PolicyError, match="live has changed"):
        report(comparison, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_pickle_drops_the_log_and_policies_and_its_report_says_so(tmp_path):
    comparison = gym_ope.compare(grid_log(), {"a": lambda _: [0.25] * 4}, evaluator=PDIS())
    page = report(pickle.loads(pickle.dumps(comparison)), tmp_path)
    assert len(page.addresses) == 1
    assert any("no longer holds its log" in text for text in page.texts)


def test_the_fingerprint_survives_storage_and_shows_any_change(tmp_path):
    for place, data in enumerate((grid_log(), odd_table())):
        data.save(tmp_path / str(place))
        assert fingerprint(gym_ope.load(tmp_path / str(place))) == fingerprint(data)
    data = grid_log()
    changed = [
        data[::-1],
        replace(data, horizon=101),
        replace(data, log_propensities=None),
        replace(data, rewards=data.rewards + 1e-9 * (np.arange(data.n_steps) == 77)),
    ]
    assert len({fingerprint(each) for each in (data, *changed)}) == 5


def test_the_coverage_of_a_one_step_log_needs_no_model(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(2, size=(400, 2)), columns=["observation", "action"])
    frame = frame.assign(reward=rng.normal(size=400), action=frame["action"] * frame["observation"])
    data = gym_ope.Dataset.from_dataframe(frame, episode=None)
    monkeypatch.setattr("gym_ope.dynamics.fitting.Search", pytest.fail)
    texts = report(gym_ope.compare(data, [lambda _: 1]), tmp_path).figure_texts()[1]
    (untried,) = (text for text in texts if text.startswith("never logged"))
    share = float(untried.split()[2].rstrip("%")) / 100
    assert share == pytest.approx((frame["observation"] == 0).mean(), abs=0.05)
