from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from gym_ope import reference_policy
from gym_ope.benchmark import Task, run
from gym_ope.benchmark.__main__ import main
from gym_ope.benchmark.exact import efficiency_bound
from gym_ope.envs.tabular import Tables
from gym_ope.evaluators import Auto, Evaluator
from gym_ope.inference import Estimate, Uncertainty


@dataclass(frozen=True)
class Contrary(Evaluator):
    def estimate(self, problem):
        value = -Auto().estimate(problem).value
        return Estimate(value=value, uncertainties=(Uncertainty(value, 0.0),))


def test_a_users_evaluator_and_task_are_measured():
    env = gym.make("SparseGrid-v0")
    targets = {str(e): reference_policy(env, "safe", epsilon=e) for e in (0.1, 0.4, 0.7)}
    tasks = {"mine": Task(env, targets["0.7"], targets, 100, 0.98)}
    table = run({"Auto": Auto(), "contrary": Contrary()}, tasks, n_logs=3)
    good, bad = (table[table["evaluator"] == name] for name in ("Auto", "contrary"))
    assert (good["spearman"].mean(), bad["spearman"].mean()) == pytest.approx((1, -1))
    assert bad["regret"].tolist() == pytest.approx([np.ptp(bad["truth"])] * 3)
    assert bad["mse"].tolist() == pytest.approx(4 * bad["truth"] ** 2, rel=0.1)
    assert good["regret"].max() == bad["coverage"].max() == 0


def test_results_do_not_depend_on_the_workers():
    one, two = (run({"Auto": Auto()}, ["SparseGrid 10"], n_logs=2, n_jobs=n) for n in (1, 2))
    assert one["mse"].tolist() == two["mse"].tolist()


def test_the_bound_of_a_bandit_is_the_textbook_one():
    shape = (1, 2, 2)
    rewards, ends = np.array([[[0.0, 2.0], [0.0, 6.0]]]), np.ones(shape, bool)
    tables = Tables(
        np.full(shape, 0.5), np.zeros(shape, int), rewards, ends, np.ones(1), np.zeros(1, int)
    )
    found = efficiency_bound(tables, np.array([[0.8, 0.2]]), np.array([[0.3, 0.7]]), 0.9, 5)
    assert found == pytest.approx(0.3**2 * 1 / 0.8 + 0.7**2 * 9 / 0.2)


def test_the_command_rewrites_only_the_marked_part_of_a_page(tmp_path):
    page, app = tmp_path / "page.md", typer.Typer()
    page.write_text("Before\n<!-- results -->\nstale\n<!-- end of results -->\nAfter\n")
    app.command()(main)
    result = CliRunner().invoke(app, ["SparseGrid 10", "--logs", "1", "--page", str(page)])
    assert result.exit_code == 0, result.exception
    text = page.read_text()
    assert text.startswith("Before")
    assert text.endswith("After\n")
    assert "| SparseGrid 10 | near |" in text
    assert "stale" not in text


def test_an_unknown_task_is_named():
    with pytest.raises(ValueError, match="no task 'Chess'"):
        run({"Auto": Auto()}, ["Chess"])
