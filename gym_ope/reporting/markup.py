"""HTML for notebooks, and the templates that the report shares with them."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from gym_ope.data.episodes import Episodes, percent
from gym_ope.data.layout import Column
from gym_ope.errors import printable
from gym_ope.reporting.style import label

if TYPE_CHECKING:
    from gym_ope.inference import Estimate
    from gym_ope.inference.comparison import Comparison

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


def comparison_html(comparison: "Comparison") -> str:
    return render("comparison", comparison=comparison)


def estimate_html(estimate: "Estimate") -> str:
    title, *lines = repr(estimate).split("\n  ")
    return render("summary", title=title, facts=[line.partition(": ")[::2] for line in lines])


def dataset_html(data: Episodes) -> str:
    return render("summary", title="Dataset", facts=describe_log(data).items())


def describe_log(data: Episodes) -> dict[str, Any]:
    logged = data.log_propensities
    known = 0 if logged is None else int(np.count_nonzero(~np.isnan(logged)))
    unfinished = np.count_nonzero(~data.finished)
    filled = ", ".join(f"{name} {percent(share)}" for name, share in data.filled.items())
    entries = {
        "env": data.env_id,
        "episodes": f"{len(data):,}" + (f" ({unfinished:,} unfinished)" if unfinished else ""),
        "lost": f"{percent(unfinished / len(data))} of episodes" if unfinished else None,
        "clusters": data.n_clusters,
        "steps": f"{data.n_steps:,}",
        "filled": _brief(filled) or None,
        "horizon": data.horizon,
        "propensities": {0: "none", data.n_steps: "logged"}.get(known, f"at {known:,} steps"),
        "reward range": data.reward_range and "{:g} to {:g}".format(*data.reward_range),
        "observation space": _brief(data.observation_space),
        "action space": _brief(data.action_space),
    }
    if data.layout is not None:
        entries["observation columns"] = _brief(", ".join(map(_column, data.layout.observations)))
        entries["action columns"] = _brief(", ".join(map(_column, data.layout.actions)))
    return {name: fact for name, fact in entries.items() if fact is not None}


def _column(column: Column) -> str:
    listed = ", ".join(map(str, column.labels or ()))
    return f"{column.name} [{label(listed, 80)}]" if listed else column.name


def _brief(value: Any) -> str:
    text = printable(" ".join(str(value).split()))
    return text if len(text) <= 600 else f"{text[:600]}…"
