"""What is needed to repeat a comparison."""

import hashlib
import platform
import sys
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from gym_ope.data import Column, Dataset
from gym_ope.data.dataset import percent
from gym_ope.data.header import fingerprint
from gym_ope.data.storage import read_headers
from gym_ope.errors import printable
from gym_ope.reporting.names import label

if TYPE_CHECKING:
    from gym_ope.evaluators.comparison import Run

_ALWAYS = ("gym-ope", "gymnasium", "numpy", "scipy", "numba", "scikit-learn")
_IF_LOADED = ("pandas", "torch", "stable_baselines3", "sb3_contrib")


def log_facts(data: Dataset) -> dict[str, Any]:
    logged = data.log_propensities
    known = 0 if logged is None else int(np.count_nonzero(~np.isnan(logged)))
    unfinished = np.count_nonzero(~data.finished)
    filled = ", ".join(f"{name} {percent(share)}" for name, share in data.filled.items())
    facts = {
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
        facts["observation columns"] = _brief(", ".join(map(_column, data.layout.observations)))
        facts["action columns"] = _brief(", ".join(map(_column, data.layout.actions)))
    return {name: fact for name, fact in facts.items() if fact is not None}


def run_facts(run: "Run") -> dict[str, Any]:
    settings = {
        "evaluator": repr(run.evaluator),
        "gamma": run.gamma,
        **({"average": True} if run.is_average else {}),
        "seed": "None, so the run cannot be repeated exactly" if run.seed is None else run.seed,
    }
    if run.streamed is None:
        return {**settings, "log fingerprint": fingerprint(run.data), **log_facts(run.data)}
    parts = read_headers(run.streamed)
    names = " ".join(part.name for part in parts)  # Each holds its part's checksum.
    return {
        **settings,
        "log fingerprint": f"{hashlib.sha256(names.encode()).hexdigest()[:16]}, of its parts",
        **log_facts(run.data),
        "episodes": f"a random {len(run.data):,} of them are plotted",
        "steps": f"{sum(sum(header['groups']) for header in parts.values()):,}",
    }


def versions() -> str:
    packages = [f"{name} {version(name)}" for name in _ALWAYS]
    packages += [f"{n} {sys.modules[n].__version__}" for n in _IF_LOADED if n in sys.modules]
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return ", ".join([*packages, system])


def _column(column: Column) -> str:
    listed = ", ".join(map(str, column.labels or ()))
    return f"{column.name} [{label(listed, 80)}]" if listed else column.name


def _brief(value: Any) -> str:
    text = printable(" ".join(str(value).split()))
    return text if len(text) <= 600 else f"{text[:600]}…"
