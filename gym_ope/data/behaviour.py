"""The checks on what a log says about its behaviour policy."""

from typing import Any

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Space
from gym_ope.data.validation import Rows, flags, floats
from gym_ope.errors import LogError

ROUNDING = 1e-5  # networks compute probabilities in float32
_IMPOSSIBLE = "the behaviour policy could not have taken the logged action"
_REMEDY = "Give the probability with which the policy that really acted chose the logged action"


def log_propensities(rows: Rows, plain: Any, logarithms: Any, space: Space) -> Array | None:
    """The column from whichever form was given. Only a logarithm may be NaN, for unknown."""
    if plain is not None and logarithms is not None:
        raise LogError("Give `propensities` or `log_propensities`, not both.")
    if plain is not None:
        logarithms = _logarithms(rows, floats(rows, "propensities", plain))
    elif logarithms is not None:
        logarithms = floats(rows, "log_propensities", logarithms)
    return None if known(logarithms) is None else _in_range(rows, logarithms, space)


def known(column: Array | None) -> Array | None:
    """The column, unless all of it is unknown."""
    return None if column is None or np.isnan(column).all() else column


def _logarithms(rows: Rows, plain: Array) -> Array:
    rows.require(
        plain >= 0,
        lambda row: f"the propensity is {plain[row]}",
        f"{_REMEDY}. Leave `propensities` out if they are unknown.",
    )
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(plain))


def _in_range(rows: Rows, column: Array, space: Space) -> Array:
    rows.require(
        column != -np.inf, lambda _: f"the propensity is 0, so {_IMPOSSIBLE}", f"{_REMEDY}."
    )
    is_density = isinstance(space, spaces.Box)
    with np.errstate(over="ignore"):
        rows.require(
            column != np.inf if is_density else ~(column > ROUNDING),
            lambda row: f"the propensity is {np.exp(column[row]):.6g}",
            f"{_REMEDY}: {'a finite density' if is_density else 'a number in (0, 1]'}.",
        )
    return column if is_density else np.minimum(column, 0.0)


def distributions(
    rows: Rows, values: Any, actions: Array, space: Space, logged: Array | None
) -> tuple[Array | None, Array | None]:
    """Whole distributions (a row of NaN is unknown), and the log-propensities they complete."""
    if values is None:
        return None, logged
    if not isinstance(space, spaces.Discrete):
        raise LogError("`behaviour_probabilities` needs Discrete actions. Give `propensities`.")
    table = floats(rows, "behaviour_probabilities", values, (int(space.n),))
    _require_distributions(rows, table)
    chosen = table[np.arange(len(rows)), actions - space.start]
    rows.require(chosen != 0, lambda _: f"its probability is 0, so {_IMPOSSIBLE}", f"{_REMEDY}.")
    implied = np.minimum(np.log(chosen), 0.0)
    if logged is not None:
        rows.require(
            ~(np.abs(logged - implied) > 1e-3),
            lambda row: (
                f"the propensity is {np.exp(logged[row]):.6g}, but "
                f"`behaviour_probabilities` gives the logged action {chosen[row]:.6g}"
            ),
            "Correct the one that is wrong, or give only `behaviour_probabilities`.",
        )
        implied = np.where(np.isnan(logged), implied, logged)
    return known(table), known(implied)


def _require_distributions(rows: Rows, table: Array) -> None:
    with np.errstate(invalid="ignore"):
        good = np.abs(table @ np.ones(table.shape[1]) - 1) <= 10 * ROUNDING
    if good.all() and table.min() >= 0:  # checks along short rows are slow
        return
    rows.require(
        (good & (table >= 0).all(axis=1)) | np.isnan(table).all(axis=1),
        lambda row: f"`behaviour_probabilities` is {table[row]}",
        "Give probabilities that are at least 0 and sum to 1.",
    )


def masks(rows: Rows, values: Any, space: Space) -> Array | None:
    """Action masks in MaskablePPO's layout: a flag for each choice of each action dimension."""
    if values is None:
        return None
    sizes = _choices(space)
    column = flags(rows, "masks", values, (int(sizes.sum()),))
    rows.require(
        np.logical_or.reduceat(column, np.cumsum(sizes) - sizes, axis=1),
        lambda _: "the mask allows no action",
        "Log the mask that held before the step, with True for each allowed action.",
    )
    return column


def _choices(space: Space) -> Array:
    if isinstance(space, spaces.Discrete):
        return np.array([space.n])
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().astype(np.int64)
    if isinstance(space, spaces.MultiBinary):
        return np.full(np.prod(space.shape), 2)
    raise LogError(f"Actions from {space} cannot be masked. Leave `masks` out.")
