import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["sb3_agent", "training_log", "clinic_csv"])
def test_the_estimate_covers_the_truth(name):
    found = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    (low, high), truth = found["estimate"].interval, found["truth"]
    assert low - 2 * truth.standard_error <= truth <= high + 2 * truth.standard_error
    assert found["estimate"].value == pytest.approx(truth, rel=0.25)


def test_the_vector_loop_gains_a_log():
    data = runpy.run_path(str(EXAMPLES / "vector_loop.py"))["envs"].dataset
    assert data.n_steps > 5000
    assert data.log_propensities is not None
