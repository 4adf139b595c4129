"""HTML for notebooks, and the templates that the report shares with them."""

import re
from collections.abc import Iterable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from gym_ope.errors import printable

_TEMPLATES = Environment(
    loader=PackageLoader("gym_ope.display"),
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


def summary_html(title: str, facts: Iterable[tuple[str, Any]]) -> str:
    return render("summary", title=title, facts=facts)
