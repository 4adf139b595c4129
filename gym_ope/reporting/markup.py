"""HTML for notebooks, and the templates that the report shares with them."""

import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from gym_ope.data import Dataset
from gym_ope.errors import printable
from gym_ope.inference import Estimate
from gym_ope.inference.comparison import Comparison
from gym_ope.reporting.provenance import log_facts

_TEMPLATES = Environment(
    loader=PackageLoader("gym_ope.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _prose(text: str) -> Markup:
    """Escaped text, with what stands between backticks set as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


_TEMPLATES.filters.update(printable=printable, prose=_prose)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(**values)


def comparison_html(comparison: Comparison) -> str:
    return render("comparison", comparison=comparison)


def estimate_html(estimate: Estimate) -> str:
    title, *lines = repr(estimate).split("\n  ")
    return render("summary", title=title, facts=[line.partition(": ")[::2] for line in lines])


def dataset_html(data: Dataset) -> str:
    return render("summary", title="Dataset", facts=log_facts(data).items())
