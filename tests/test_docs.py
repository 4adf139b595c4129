"""Each page's code runs from top to bottom, in a new process and an empty directory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path):
    code = code_of(page, "python")
    assert code.strip()
    run([sys.executable], code, tmp_path)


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
