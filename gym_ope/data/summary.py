"""What a log holds, in words, for notebooks and reports."""

from typing import Any

import numpy as np

from gym_ope.data.episodes import Episodes, percent
from gym_ope.data.layout import Column
from gym_ope.display.style import label
from gym_ope.errors import printable


def describe_log(data: Episodes, *, identifiable: bool = True) -> dict[str, Any]:
    """The observations' labels are listed only if it may be `identifiable`: some name people."""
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
        observed = (_column(c) if identifiable else c.name for c in data.layout.observations)
        entries["observation columns"] = _brief(", ".join(observed))
        entries["action columns"] = _brief(", ".join(map(_column, data.layout.actions)))
    return {name: fact for name, fact in entries.items() if fact is not None}


def _column(column: Column) -> str:
    listed = ", ".join(map(str, column.labels or ()))
    return f"{column.name} [{label(listed, 80)}]" if listed else column.name


def _brief(value: Any) -> str:
    text = printable(" ".join(str(value).split()))
    return text if len(text) <= 600 else f"{text[:600]}…"
