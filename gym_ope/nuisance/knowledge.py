"""What the user knows about the world besides the log."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array
from gym_ope.data import Dataset
from gym_ope.data.layout import unpack
from gym_ope.inference import Check
from gym_ope.nuisance.columns import named_layout


class Knowledge(NamedTuple):
    """`Auto`'s arguments, checked against a log. `source` is that evaluator, and `exogenous`
    lists the entries of an observation that have passed the `checks`. `model` has been fitted
    already, and `cache` is a folder that may hold one."""

    source: Any = None
    simulator: Callable[..., Any] | None = None
    exogenous: Array | None = None
    action_features: Array | None = None
    regressor: Any = None
    classifier: Any = None
    checks: tuple[Check, ...] = ()
    model: Any = None
    cache: Path | None = None
    history: int = 0
    reward_function: Callable[..., Any] | None = None
    termination_function: Callable[..., Any] | None = None

    @property
    def rules(self) -> dict[str, Callable[..., Any]]:
        names = "reward_function", "termination_function"
        return {name: rule for name in names if (rule := getattr(self, name)) is not None}

    @property
    def needs_regression(self) -> bool:
        """Whether a table of the log would ignore it."""
        given = self.action_features, self.regressor, self.exogenous
        return self.history > 0 or any(each is not None for each in given)


def described_actions(data: Dataset, table: Any) -> Array:
    """(actions, features), standardised. A DataFrame's rows are found by the actions' labels."""
    import pandas as pd

    space = data.action_space
    if not isinstance(space, spaces.Discrete):
        raise ValueError(f"action_features describes Discrete actions, not {space}. Leave it out.")
    actions = np.arange(space.n) + space.start
    labels = list(unpack(actions, named_layout(data).actions, space).values())
    wanted = pd.MultiIndex.from_arrays(labels) if labels[1:] else pd.Index(labels[0])
    frame = pd.DataFrame(table)
    if not isinstance(table, pd.DataFrame | pd.Series) and len(frame) == len(wanted):
        frame.index = wanted
    if len(absent := wanted.difference(frame.index)) or not frame.index.is_unique:
        fault = f"has no row for {absent[0]!r}" if len(absent) else "lists an action twice"
        raise ValueError(
            f"action_features {fault}. Give one row for each of the {len(wanted):,} actions: an "
            "array in their order, or a DataFrame indexed by their labels."
        )
    frame = frame.loc[wanted].infer_objects()
    for name, column in frame.select_dtypes(exclude=["number", "bool", "category"]).items():
        if column.isna().any() or column.astype(str).str.fullmatch(r"[-+\d.,eE ]+").mean() > 0.5:
            raise ValueError(
                f"Column {name!r} of action_features has blanks, or numbers that are held as text. "
                "Write plain numbers with a decimal point, or make it a pandas category."
            )
    columns = pd.get_dummies(frame).to_numpy(float)
    if not np.isfinite(columns).all() or not (varies := np.ptp(columns, axis=0) > 0).any():
        raise ValueError(
            "action_features has a missing or infinite number, or no column that varies. Give "
            "finite numbers or labels that tell the actions apart."
        )
    columns = columns[:, varies]
    return np.asarray((columns - columns.mean(axis=0)) / columns.std(axis=0))
