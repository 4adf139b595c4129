"""Each page's code runs from top to bottom, in an empty directory."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = [page for page in PAGES if page.name.startswith("tutorial-")]


def code_of(page, language):
    """The page with all but its blocks of `language` left blank, so that line numbers match."""
    parts = re.split(rf"(?ms)(?<=^```{language}\n)(.*?)(?=^```$)", page.read_text())
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


def run(program, code, folder):
    (folder / "page").write_text(code)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        [*program, "page"], cwd=folder, env={**os.environ, "PATH": path}, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page not in TUTORIALS],
    ids=lambda page: page.name,
)
def test_python_blocks_run(page, tmp_path):
    code = code_of(page, "python")
    assert code.strip()
    run([sys.executable], code, tmp_path)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a tutorial in this process, and gives its variables."""
    monkeypatch.chdir(tmp_path)

    def variables_of(name):
        Path("page.py").write_text(code_of(ROOT / "docs" / f"tutorial-{name}.md", "python"))
        return runpy.run_path("page.py")

    return variables_of


def test_each_tutorial_has_its_own_test():
    names = [page.stem.removeprefix("tutorial-") for page in TUTORIALS]
    assert names == ["mujoco", "operations", "patients"]


def test_the_mujoco_tutorial_finds_the_true_values(follow):
    """Training differs between machines, so the checkpoints' values and order are not fixed."""
    found = follow("mujoco")
    comparison, truth = found["comparison"], found["truth"]
    assert truth[comparison.best] > 0.9 * max(truth.values())
    for name in truth:
        if comparison[name].verdict != "unsupported":
            assert comparison[name].value == pytest.approx(truth[name], rel=0.15)


def test_the_patient_tutorial_finds_the_gain(follow):
    found = follow("patients")
    comparison = found["comparison"]
    estimates = {"usual care": comparison.behaviour, "early fluids": comparison["early fluids"]}
    for name, estimate in estimates.items():
        assert estimate.interval[0] < found["truth"][name] < estimate.interval[1]
    assert comparison["early fluids"].verdict == "caution"
    assert comparison.difference("early fluids").interval[0] > 0
    assert "early fluids" in Path("audit.html").read_text(encoding="utf-8")


def test_the_operations_tutorial_leads_to_the_right_decision(follow):
    found = follow("operations")
    comparison = found["comparison"]
    assert comparison.contenders == ["lean"]
    for name, each in {"profit": comparison, **comparison.metrics}.items():
        low, high = each["lean"].interval
        assert low < found["truth"][name] < high
    assert comparison.metrics["waste"].difference("lean").interval[1] < 0
    assert "switching to lean" in Path("decision.html").read_text(encoding="utf-8")


def test_the_commands_run(tmp_path):
    code = code_of(ROOT / "docs" / "command-line.md", "bash")
    assert "gym-ope compare" in code
    run(["bash", "-e"], code, tmp_path)


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
