"""The report: one HTML page that needs no other file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from gym_ope.inference.comparison import Comparison
from gym_ope.reporting.figures import LEADERS, evidence_pictures, leader_of, ranking_picture
from gym_ope.reporting.markup import render
from gym_ope.reporting.provenance import run_facts, versions


def report_path(path: str | PathLike[str]) -> Path:
    """Only a page may be overwritten, so that a slip cannot cost a model or a table."""
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ValueError(f"{path} is not a name for a web page. Give one such as report.html.")
    return path


def write_report(
    comparison: Comparison, path: str | PathLike[str], notes: Mapping[str, Any]
) -> Path:
    path, run = report_path(path), comparison.run
    page = render(
        "report",
        comparison=comparison,
        ranking=ranking_picture(comparison),
        evidence=evidence_pictures(comparison, run) if run else [],
        leader=leader_of(comparison),
        leaders=LEADERS,
        facts={**notes, **(run_facts(run) if run else {}), "versions": versions()}.items(),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
    return path
