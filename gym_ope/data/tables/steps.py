"""Put a table's rows in order, and decide which are steps and how each episode ends."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from gym_ope.batches import Array
from gym_ope.data.tables.columns import FILL_IN, TEXT, Table, TableColumn, is_listed
from gym_ope.data.tables.options import TableOptions
from gym_ope.data.tables.parsing import NumberReader, read_flags, read_seconds, usual_spellings
from gym_ope.errors import LogError

MAX_ID_LENGTH = 200
_EPOCH_SECONDS = 1e9  # nobody counts steps from here
# A spreadsheet stores a date as days since 1899. These are the years 1980 to 2059.
_SERIAL_DAYS, _SERIAL_1970, _DAY = (29_221, 58_441), 25_569, 86_400
_GAP_REMEDY = "Add the missing row, or give allow_gaps=True if these rows are consecutive steps."


@dataclass(frozen=True)
class RowOrder:
    """The table's positions in sorted order. The one at `rows[i]` is in episode `ids[ranks[i]]`."""

    rows: Array
    ranks: Array
    ids: Array
    # Each sorted row's seconds since 1970, where steps are dates.
    times: Array | None = None
    # The number at which every episode starts, if there is one.
    first_step: int | None = None

    @cached_property
    def last(self) -> Array:
        return np.append(self.ranks[1:] != self.ranks[:-1], True)


def sort_rows(table: Table, options: TableOptions, numbers: NumberReader) -> RowOrder:
    """Episodes are sorted by id, so that the order of the table's rows does not matter."""
    if options.episode is None:
        ranks = ids = np.arange(len(table.columns[0]))
    else:
        ranks, ids = read_ids(table.find("episode", options.episode), options)
    if options.step is None:
        rows = np.argsort(ranks, kind="stable")
        return RowOrder(rows, ranks[rows], ids, first_step=0 if options.episode is None else None)
    advice = ", or give step=None if each episode's rows are in order"
    column = table.one("step", options.step, advice)
    times, whole, origin = _times(column, options, numbers)
    rows = np.lexsort((times, ranks))
    order = RowOrder(rows, ranks[rows], ids, None if origin is None else origin + times[rows])
    _check_steps(column[rows], times[rows], order, whole, options.allow_gaps)
    firsts = times[rows][np.roll(order.last, 1)]
    return replace(order, first_step=int(firsts[0])) if whole and not np.ptp(firsts) else order


def read_ids(columns: list[TableColumn], options: TableOptions) -> tuple[Array, Array]:
    """Each row's rank among the distinct ids, and those ids."""
    for column in columns:
        codes, texts = column.distinct  # 'NA' may be an id, so it is not missing
        column.require(
            ~texts.isin(["", "."]).to_numpy(bool)[codes], column.describe_missing, FILL_IN
        )
    first, *others = (_respelled(c) if is_listed(c.name, options.cluster) else c for c in columns)
    if first.is_numeric and not others:
        ids, ranks = np.unique(first.series.to_numpy(), return_inverse=True)
        return ranks, ids
    if others:
        parts = [
            pd.Series(c.distinct[1].array[c.distinct[0]], c.series.index) for c in (first, *others)
        ]
        first = TableColumn(first.name, parts[0].str.cat(parts[1:], sep="/"))
    if first.distinct[1].str.endswith("\0").any():  # padding, which NumPy's text cannot hold
        first = TableColumn(first.name, first.series.astype(TEXT).str.rstrip("\0"))
    codes, texts = first.distinct
    first.require(
        (texts.str.len() <= MAX_ID_LENGTH).to_numpy(bool)[codes],
        f"is longer than {MAX_ID_LENGTH} characters",
        "Give shorter ids.",
    )
    first.require(
        ~texts.str.normalize("NFKC").str.lower().duplicated().to_numpy()[codes],
        "differs from an earlier id only in letter case or in how an accent or space is stored",
        "Spell them alike if they are the same, or rename one.",
    )
    by_number = texts.str.zfill(int(texts.str.len().max())) if texts.str.isdigit().all() else texts
    ids = texts.to_numpy(str)
    ranked = np.lexsort((ids, by_number.to_numpy(str)))
    return np.argsort(ranked)[codes], ids[ranked]


def _respelled(column: TableColumn) -> TableColumn:
    """A cluster's name is a label, so 'North' and 'NORTH' are one site."""
    if column.is_numeric:
        return column
    spellings = usual_spellings(column, "Spell them alike if they are the same, or rename one.")
    texts = pd.array(spellings, TEXT)[column.distinct[0]]
    return TableColumn(column.name, pd.Series(texts, column.series.index))


def _times(
    column: TableColumn, options: TableOptions, numbers: NumberReader
) -> tuple[Array, bool, float | None]:
    """Each row's time, whether those might count steps, and the origin of dates."""
    column.require_present()
    is_dated = options.date_format or column.series.dtype.kind in "mM"
    if is_dated or np.isnan(numbers.attempt(column)).mean() > 0.5:
        times, origin = read_seconds(column, options)
        return times, False, origin
    times = numbers.read(column)
    if _SERIAL_DAYS[0] <= times.min() and times.max() < _SERIAL_DAYS[1]:
        return ((times - _SERIAL_1970) * _DAY).round(3), False, 0.0
    return times, bool((times == times.round()).all() and times.min() < _EPOCH_SECONDS), None


def _check_steps(
    column: TableColumn, times: Array, order: RowOrder, whole: bool, allow_gaps: bool
) -> None:
    first = np.roll(order.last, 1)
    spacing = np.diff(times, prepend=0)

    def place(row: int) -> str:
        return f"episode {order.ids[order.ranks[row]].item()!r}"

    def before(row: int) -> str:
        return f"{column.shown(row - 1)} (row {column.series.index[row - 1]})"

    column.require(
        first | (spacing > 0),
        lambda row: f"{place(row)} has a duplicate of step {before(row)}",
        "Remove one of the rows, or give each its own step.",
    )
    if allow_gaps or first.all():
        return
    counts = whole and spacing[~first].min() <= 2
    column.require(
        first | (spacing <= (1 if counts else _longest_regular(spacing[~first]))),
        lambda row: f"{place(row)} has a gap between {before(row)} and {column.shown(row)}",
        _GAP_REMEDY,
    )
    restarts = counts and times.min() in (0, 1) and not pd.Index(times).is_unique
    column.require(
        ~first | (times == times.min()) | (not restarts),
        lambda row: (
            f"{place(row)} has a gap before its first step, {column.shown(row)}: "
            f"others start at {times.min():g}"
        ),
        _GAP_REMEDY,
    )


def _longest_regular(spacing: Array) -> float:
    """The longest interval that is not a gap. Only times that keep a rhythm can have gaps."""
    usual = float(np.quantile(spacing, 0.5, method="lower"))
    is_regular = np.mean(np.abs(spacing - usual) <= 0.11 * usual) > 0.5  # 0.11 allows February
    return 1.75 * usual if is_regular else np.inf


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
    order: RowOrder,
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
    whole = RowOrder(order.rows[kept], order.ranks[kept], order.ids)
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


def _flags(table: Table, options: TableOptions, order: RowOrder) -> tuple[Array, Array]:
    """Without a column or a word to the contrary, a last row is terminal."""
    last = order.last

    def read(keyword: str, name: str) -> Array:
        column = table.one(keyword, name)[order.rows]
        stated = ~(last & column.missing & options.final_observation_row)
        flags = np.zeros(len(last), bool)
        flags[stated] = read_flags(column[stated])
        return flags

    cut = np.zeros_like(last) if options.truncated is None else read("truncated", options.truncated)
    if isinstance(options.terminated, str):
        return read("terminated", options.terminated), cut
    just_cut = np.roll(cut, 1) & options.final_observation_row
    return last & ~cut & ~just_cut & (options.terminated in (None, True)), cut
