"""Decide which of a table's rows are steps, and how each episode ends."""

from dataclasses import dataclass

import numpy as np

from gym_ope.batches import Array
from gym_ope.data.tables.cells import Table
from gym_ope.data.tables.numbers import read_flags
from gym_ope.data.tables.options import TableOptions
from gym_ope.data.tables.order import Order
from gym_ope.errors import LogError


@dataclass(frozen=True)
class Steps:
    """One entry a step. `rows` index the table; `now` and `after` index its observations."""

    rows: Array
    ids: Array
    ends: Array
    now: Array
    after: Array
    terminated: Array
    truncated: Array
    horizon: int | None
    final_observations_known: bool


def find_steps(
    table: Table,
    options: TableOptions,
    order: Order,
    following: Array,
    incomplete: Array,
    outcomes: Array | None,
) -> Steps:
    """`following` gives each sorted row's next observation, and -1 where it has none.

    A last row that is cut off with no next observation repeats its own. If it is `incomplete`,
    with no action or reward, it only supplies the final observation. At the horizon nothing
    follows, so it is terminal.
    """
    now, last = np.arange(len(following)), order.last
    terminal, cut = _flags(table, options, order)
    lengths = np.bincount(order.ranks) - options.final_observation_row
    horizon = options.horizon
    limit = horizon if isinstance(horizon, int | np.integer) else int(lengths.max())
    short = (lengths < limit)[order.ranks] & (options.episode is not None)
    if outcomes is not None:
        lost = last & np.isnan(outcomes)
        if options.terminated is None and options.truncated is None:
            terminal = terminal & ~lost
        terminal = terminal | lost & ~short
        ended = np.bincount(order.ranks, terminal)[order.ranks] > 0
        table.one("outcome", options.outcome)[order.rows].require(
            ~(last & short & ~ended & (np.abs(outcomes) > 0)),
            "is the outcome of an episode that is marked as cut off",
            "Mark the episode as terminated if that is its result, or else leave the cell blank.",
        )
    if options.final_observation_row:
        dropped = last
        terminal = terminal | np.roll(terminal & last, -1) & ~last
    else:
        open_ended = (following < 0) & ~terminal
        dropped = open_ended & short & incomplete
        if (at_horizon := open_ended & ~short).any():
            terminal, horizon = terminal | at_horizon, limit if horizon is None else horizon
    kept = now[~dropped]
    if len(kept) == 0:
        raise LogError(
            "No row has a next observation or ends its episode, so the table holds no whole step. "
            "Check episode=..., or give next_observations=..."
        )
    whole = Order(order.rows[kept], order.ranks[kept], order.ids)
    ends = whole.last
    unknown = following[kept] < 0
    stops = np.roll(dropped, -1)[kept] | unknown | (options.truncated is None)
    return Steps(
        rows=whole.rows,
        ids=whole.ids[whole.ranks],
        ends=ends,
        now=kept,
        after=np.where(unknown, kept, following[kept]),
        terminated=terminal[kept],
        truncated=cut[kept] | (ends & stops),
        horizon=horizon,
        final_observations_known=not unknown.any(),
    )


def _flags(table: Table, options: TableOptions, order: Order) -> tuple[Array, Array]:
    """Without a column or a word to the contrary, a last row is terminal."""
    last = order.last

    def column(keyword: str, name: str) -> Array:
        cells = table.one(keyword, name)[order.rows]
        stated = ~(last & cells.missing & options.final_observation_row)
        flags = np.zeros(len(last), bool)
        flags[stated] = read_flags(cells[stated])
        return flags

    cut = (
        np.zeros_like(last) if options.truncated is None else column("truncated", options.truncated)
    )
    if isinstance(options.terminated, str):
        return column("terminated", options.terminated), cut
    just_cut = np.roll(cut, 1) & options.final_observation_row
    return last & ~cut & ~just_cut & (options.terminated in (None, True)), cut
